"""PyTorch to ONNX, fast and never silently wrong. Every name here is imported on first use."""

from onnxsmith._lazy import lazy_names

_find, __dir__, _listed = lazy_names(__name__)


def __getattr__(name: str) -> object:
    """The opsets and tensor types come from the installed onnx, so their modules list them."""
    if name == "__all__":  # `import *` has to work without torch
        types = filter(str.isupper, _find("onnx_types").__all__)
        names = {*_listed, *_find("onnx_opset").__all__, *types}
        with_torch = {"Program", "export", "exporter", "hub", "replace_torch_onnx"}
        return sorted(names - with_torch - {"__version__"})
    home = "onnx_opset" if name.startswith("opset") else "onnx_types" if name.isupper() else None
    return getattr(_find(home), name) if home else _find(name)
