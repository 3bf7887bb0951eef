"""Saying what a file is, when it is not a model."""

from __future__ import annotations

import re
from pathlib import Path

from onnxsmith.diagnostics import ModelFileError

_EXPORT = "load it into its PyTorch module, and use onnxsmith.export"
_FETCH = "download or copy it again"

# A pattern for a file's first bytes, what the file is, and what to do.
_KINDS = [
    (rb"\Z", "empty", _FETCH),
    (rb"version https://git-lfs", "a Git LFS pointer, not the model", "run `git lfs pull`"),
    (rb"/annex/objects/", "a git-annex pointer, not the model", "run `git annex get`"),
    (rb"PK\x03\x04.*(\.pkl|/data/|/archive_format)", "a PyTorch checkpoint", _EXPORT),
    (rb"PK\x03\x04", "a zip archive, such as a checkpoint", "unpack it, if it holds a model"),
    (rb"\x80[\x02-\x05]", "a Python pickle, such as a PyTorch checkpoint", _EXPORT),
    (rb'....\0\0\0\0\{\s*"', "a safetensors checkpoint, which has weights but no graph", _EXPORT),
    (rb"GGUF", "a GGUF model", None),
    (rb"....ORTM", "a model in ONNX Runtime's own format", "use the .onnx file it was made from"),
    (rb"....TFL3", "a TensorFlow Lite model", None),
    (rb"\x89HDF", "an HDF5 file, such as a Keras checkpoint", None),
    (rb"\x93NUMPY", "a NumPy array", None),
    (rb"\x1f\x8b|\xfd7zXZ|\x28\xb5\x2f\xfd|BZh|.{257}ustar", "an archive", "unpack it first"),
    (rb"(?i)\s*<(!doctype|html)", "a web page", "download the raw file, not the page about it"),
    (rb"\s*\{", "JSON text", "if it is a model, give it the suffix .json"),
    (
        rb"[^\0-\x08\x0e-\x1f]+\Z",
        "text",
        "if it is a model, give it the suffix .onnxtxt or .textproto",
    ),
]


def not_a_model(path: Path, data: memoryview, reason: str, truncated: bool) -> ModelFileError:
    """The error for a file that did not parse as a binary model."""
    head = bytes(data[:1024])
    for pattern, kind, fix in _KINDS:
        if re.match(pattern, head, re.DOTALL):
            return ModelFileError("not-a-model", f"{path} is {kind}", fix=fix)
    if truncated and re.match(rb"\x08([\x01-\x20]|\Z)", head):  # a model starts with its IR version
        message = f"{path} is a truncated ONNX model: it ends after {len(data):,} bytes"
        return ModelFileError("not-a-model", message, fix=_FETCH)
    return ModelFileError("not-a-model", f"{path} is not an ONNX model, or is damaged: {reason}")
