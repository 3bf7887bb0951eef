"""The exceptions that onnxsmith raises. Each carries its diagnostics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from onnxsmith.diagnostics.diagnostic import Diagnostic, Level, Location
from onnxsmith.diagnostics.outcome import Verification


class OnnxsmithError(Exception):
    """The base of every error. `diagnostics[0]` is the main finding, and `node` its subject."""

    def __init__(
        self,
        code: str,
        message: str,
        *,
        location: Location | None = None,
        module_path: str | None = None,
        fix: str | None = None,
        node: object = None,
        more: Sequence[Diagnostic] = (),
    ) -> None:
        super().__init__(code, message)
        self.code = code
        self.node: Any = node  # an `ir.Node`, from a package above this one
        self.diagnostics = [
            Diagnostic(code, Level.ERROR, message, location, module_path, fix),
            *more,
        ]

    def __str__(self) -> str:
        return "\n".join(map(str, self.diagnostics))

    def __reduce__(self) -> tuple[object, ...]:
        """A node or a program holds a whole model, so it stays in the process that made it."""
        return type(self), self.args, {**vars(self), "node": None, "program": None}


class OnnxsmithWarning(UserWarning):
    """The category under which a diagnostic of warning level reaches Python's `warnings`."""

    def __init__(self, diagnostic: Diagnostic) -> None:
        super().__init__(diagnostic)
        self.code = diagnostic.code
        self.diagnostic = diagnostic

    def __str__(self) -> str:
        return str(self.diagnostic).removeprefix("warning")  # Python names the category itself


class ModelFileError(OnnxsmithError):
    """A file cannot be read or written as an ONNX model."""


class GraphError(OnnxsmithError, ValueError):
    """A graph is invalid, or an edit would make it so."""


class BuildError(OnnxsmithError, ValueError):
    """An operator was called with inputs or attributes that it does not take."""


class ScriptError(OnnxsmithError):
    """A script cannot become a graph."""


class RewriteError(OnnxsmithError):
    """A rule or an optimizer option is at fault."""


class ExportError(OnnxsmithError):
    """A model cannot be exported as asked."""


class UnsupportedOperatorError(ExportError):
    """The model uses operators, or arguments of them, that have no ONNX form."""


class VerificationError(OnnxsmithError):
    """A model gives other results than its reference, or cannot be compared with it.

    After an export, `program` is the faulty model and `verification` has the numbers.
    """

    program: Any = None
    verification: Verification | None = None


class HubError(OnnxsmithError):
    """A Hugging Face model cannot be found, loaded or understood."""
