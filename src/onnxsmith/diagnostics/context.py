"""Collecting diagnostics."""

from __future__ import annotations

from contextvars import ContextVar

from onnxsmith.diagnostics.diagnostic import Diagnostic, Level, Location

_open: ContextVar[tuple[Context, ...]] = ContextVar("diagnostics", default=())


class Context:
    """Collects what is reported inside a `with` block, in nested contexts too."""

    def __init__(self) -> None:
        self.diagnostics: list[Diagnostic] = []

    def __enter__(self) -> Context:
        self._token = _open.set((*_open.get(), self))
        return self

    def __exit__(self, *exception: object) -> None:
        _open.reset(self._token)


def report(
    code: str,
    message: str,
    *,
    level: Level = Level.NOTE,
    location: Location | None = None,
    module_path: str | None = None,
    fix: str | None = None,
) -> None:
    """Tell the user something that does not stop the work."""
    diagnostic = Diagnostic(code, level, message, location, module_path, fix)
    for context in _open.get():
        context.diagnostics.append(diagnostic)
