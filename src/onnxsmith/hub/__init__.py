"""A Hugging Face model id or folder becomes a folder of ONNX graphs, ready to deploy."""

from importlib.util import find_spec

from onnxsmith.diagnostics import HubError

if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
    raise HubError(
        "hub-needs-package",
        f"Hugging Face models need {' and '.join(missing)}",
        fix="pip install torch transformers safetensors pillow, which are the extra 'hub'",
    )

from onnxsmith.hub.api import Exported, export_pretrained, generate

__all__ = ["Exported", "export_pretrained", "generate"]
