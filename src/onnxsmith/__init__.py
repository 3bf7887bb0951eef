"""PyTorch to ONNX, fast and never silently wrong. Every name here is imported on first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxsmith._version import __version__ as __version__

if TYPE_CHECKING:
    from onnxsmith._public import *  # noqa: F403

_HOMES = {
    "export": "exporter",
    "Program": "exporter",
    "load": "ir",
    "save": "ir",
    "optimize": "optimizer",
    "inline": "optimizer",
    "rewrite": "rewriter",
    "rule": "rewriter",
    "compare": "verifier",
    "script": "language",
    "graph": "language",
    "OnnxFunction": "language",
    "decompile": "language",
    "traced": "language",
    "ModelBuilder": "language",
    "load_weights": "language",
    "Op": "ops",
    "Opset": "ops",
}
_PACKAGES = {
    *("diagnostics", "ir", "ops", "language", "rewriter"),
    *("optimizer", "verifier", "exporter", "hub"),
    *("evaluator", "onnx_opset", "onnx_types", "values"),
}


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"onnxsmith.{name}")
    if name.endswith("Error"):
        home = "diagnostics"
    elif name.startswith("opset"):
        home = "onnx_opset"
    else:
        home = "onnx_types" if name.isupper() else _HOMES.get(name, "")
    if not home or not hasattr(module := import_module(f"onnxsmith.{home}"), name):
        raise AttributeError(f"module 'onnxsmith' has no attribute {name!r}")
    globals()[name] = found = getattr(module, name)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
