"""Codes, messages and source locations, and their terminal, SARIF and HTML forms."""

from onnxsmith.diagnostics.context import Context, report
from onnxsmith.diagnostics.diagnostic import Diagnostic, Level, Location
from onnxsmith.diagnostics.errors import (
    BuildError,
    ExportError,
    GraphError,
    HubError,
    ModelFileError,
    OnnxsmithError,
    RewriteError,
    ScriptError,
    UnsupportedOperatorError,
    VerificationError,
)

__all__ = [
    "BuildError",
    "Context",
    "Diagnostic",
    "ExportError",
    "GraphError",
    "HubError",
    "Level",
    "Location",
    "ModelFileError",
    "OnnxsmithError",
    "RewriteError",
    "ScriptError",
    "UnsupportedOperatorError",
    "VerificationError",
    "report",
]
