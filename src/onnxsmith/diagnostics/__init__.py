"""Codes, messages and source locations, and their terminal, SARIF and HTML forms."""

from onnxsmith.diagnostics.catalog import explain
from onnxsmith.diagnostics.context import (
    Context,
    count,
    enabled,
    listening,
    muted,
    record_verification,
    recorded,
    report,
    stage,
)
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
from onnxsmith.diagnostics.formatting import format_tensor_type, format_value, formats, shorten
from onnxsmith.diagnostics.outcome import Difference, Trial, Verification
from onnxsmith.diagnostics.reports import reporting

__all__ = [
    "BuildError",
    "Context",
    "Diagnostic",
    "Difference",
    "ExportError",
    "GraphError",
    "HubError",
    "Level",
    "Location",
    "ModelFileError",
    "OnnxsmithError",
    "RewriteError",
    "ScriptError",
    "Trial",
    "UnsupportedOperatorError",
    "Verification",
    "VerificationError",
    "count",
    "enabled",
    "explain",
    "format_tensor_type",
    "format_value",
    "formats",
    "listening",
    "muted",
    "record_verification",
    "recorded",
    "report",
    "reporting",
    "shorten",
    "stage",
]
