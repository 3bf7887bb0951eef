"""Collecting diagnostics, stage times and tallies. With no listener, each call returns at once."""

from __future__ import annotations

import functools
import logging
import os
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import TYPE_CHECKING, ParamSpec, Self, TypeVar

from onnxsmith.diagnostics.diagnostic import Diagnostic, Level, Location, printable
from onnxsmith.diagnostics.errors import OnnxsmithError, OnnxsmithWarning
from onnxsmith.diagnostics.formatting import format_value
from onnxsmith.diagnostics.outcome import DriftRecord, Verification

if TYPE_CHECKING:
    from onnxsmith.diagnostics.outline import Outline

P = ParamSpec("P")
R = TypeVar("R")

_open: ContextVar[tuple[Context, ...]] = ContextVar("diagnostics", default=())
_muted: ContextVar[bool] = ContextVar("muted", default=False)
# The packages whose frames can lie between the user's line and a report.
_NOT_THE_USERS = frozenset({"onnxsmith", "torch", "contextlib", "functools"})

logger = logging.getLogger("onnxsmith")
logger.addHandler(logging.NullHandler())  # or `logging` would print each warning again
if _log_setting := os.environ.get("ONNXSMITH_LOG"):
    logger.setLevel(Level.__members__.get(_log_setting.upper(), Level.NOTE))
    logger.addHandler(logging.StreamHandler())
    logger.propagate = False


@dataclass
class Stage:
    name: str
    depth: int
    seconds: float = 0.0
    progress: str = ""


class Context:
    """Collects what is reported inside a `with` block, in nested contexts too.

    Diagnostics below `verbosity` are dropped unformatted; `verbose` also prints the others to
    stderr. All state is local to the thread or task, and `logging` is left as it was found.
    """

    def __init__(
        self,
        verbosity: int = Level.NOTE,
        *,
        warnings_as_errors: bool = False,
        verbose: bool = False,
        on_stage: Callable[[str], object] | None = None,
    ) -> None:
        self.verbosity = verbosity
        self.warnings_as_errors = warnings_as_errors
        self.verbose = verbose
        self.on_stage = on_stage
        self.diagnostics: list[Diagnostic] = []
        self.stages: list[Stage] = []
        self.counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self.verifications: list[Verification] = []
        # The files that the work was given, where a finding without a line of source is placed.
        self.subjects: list[Location] = []
        self.outlines: list[Outline] = []
        self.drifts: list[DriftRecord] = []
        self.writes_page = False
        self._running: tuple[Stage, ...] = ()

    @property
    def activity(self) -> str:
        """The stages that are running, and how far they are. Any thread may ask."""
        parts = (part for stage in self._running for part in (stage.name, stage.progress) if part)
        return printable(": ".join(parts)) or "working"

    def __enter__(self) -> Self:
        self._token = _open.set((*_open.get(), self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        _open.reset(self._token)
        if isinstance(error, OnnxsmithError):
            self.diagnostics += error.diagnostics


def listening() -> bool:
    """Whether a context is open, so that tallies are worth the work of making them."""
    return bool(_open.get())


def wants_page() -> bool:
    """Whether an HTML report will be written, so that its charts are worth measuring."""
    return any(context.writes_page for context in _open.get())


def enabled(level: int) -> bool:
    """Whether a diagnostic of this level would reach anyone."""
    for context in _open.get():
        if level >= context.verbosity:
            return True
    return (level == Level.WARNING or logger.isEnabledFor(level)) and not _muted.get()


@contextmanager
def muted() -> Iterator[None]:
    """Hide work that is only a repetition or a trial from every listener."""
    contexts, mute = _open.set(()), _muted.set(True)
    try:
        yield
    finally:
        _muted.reset(mute)
        _open.reset(contexts)


def report(
    code: str,
    message: str | Callable[[], str],
    *,
    level: Level = Level.NOTE,
    location: Location | None = None,
    module_path: str | None = None,
    fix: str | None = None,
) -> None:
    """Tell the user something that does not stop the work. A callable message is made on demand."""
    fatal = level == Level.WARNING and any(context.warnings_as_errors for context in _open.get())
    if not fatal and not enabled(level):
        return
    text = message if isinstance(message, str) else message()
    if fatal:
        raise OnnxsmithError(code, text, location=location, module_path=module_path, fix=fix)
    diagnostic = Diagnostic(code, level, text, location, module_path, fix)
    listeners = [context for context in _open.get() if level >= context.verbosity]
    for context in listeners:
        context.diagnostics.append(diagnostic)
    is_printed = any(context.verbose for context in listeners)
    if is_printed:
        print(diagnostic, file=sys.stderr)
    if _muted.get():
        return
    logger.log(level, "%s", diagnostic)
    if _log_setting and logger.isEnabledFor(level):
        is_printed = True
    if level == Level.WARNING and not is_printed:
        _warn_at_users_line(diagnostic)


def _warn_at_users_line(diagnostic: Diagnostic) -> None:
    warnings.warn(OnnxsmithWarning(diagnostic), stacklevel=_users_frame()[1])


def _users_frame() -> tuple[FrameType, int]:
    """The frame that called the library, and its level as seen from this function's caller."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and _package_of(frame) in _NOT_THE_USERS:
        frame = frame.f_back
        level += 1
    return frame, level


def _package_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__", "").partition(".")[0]


def users_line() -> Location | None:
    """The line that called the library. The command has none."""
    frame, _ = _users_frame()
    if _package_of(frame) in ("click", "typer"):
        return None
    return Location(frame.f_code.co_filename, frame.f_lineno)


def record_subject(path: str | os.PathLike[str]) -> None:
    """Note a file that the work is about."""
    for context in _open.get():
        context.subjects.append(Location(os.path.abspath(path), 1))


def count(group: str, name: str, times: int = 1) -> None:
    """Add to a tally. Reports show every group, such as "rules fired"; they set "operators before"
    beside "operators after"."""
    for context in _open.get():
        context.counts[group][name] += times


def record_outline(outline: Outline) -> None:
    for context in _open.get():
        context.outlines.append(outline)


def record_verification(verification: Verification) -> None:
    for context in _open.get():
        context.verifications.append(verification)


def record_drift(drift: DriftRecord) -> None:
    for context in _open.get():
        context.drifts.append(drift)


@contextmanager
def stage(name: str) -> Iterator[None]:
    """Time a part of the work, for progress displays and reports. Stages nest."""
    entries = [(context, Stage(name, len(context._running))) for context in _open.get()]
    for context, entry in entries:
        context.stages.append(entry)
        context._running += (entry,)
        if context.on_stage:
            context.on_stage(name)
    start = time.perf_counter()
    try:
        yield
    finally:
        seconds = time.perf_counter() - start
        for context, entry in entries:
            entry.seconds = seconds
            context._running = context._running[:-1]
        report("stage", lambda: f"{name} took {seconds:.3f} s", level=Level.DEBUG)


def progress() -> Callable[[str], None]:
    """A function that says how far the running stage is. Any thread may call it."""
    stages = [stage for context in _open.get() for stage in context._running[-1:]]

    def tell(text: str) -> None:
        for stage in stages:
            stage.progress = text

    return tell


def recorded(function: Callable[P, R]) -> Callable[P, R]:
    """Report each call at debug level, with its arguments and its result or exception."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not enabled(Level.DEBUG):
            return function(*args, **kwargs)
        # Formatted before the call, which may change its arguments.
        shown = [*map(format_value, args), *(f"{k}={format_value(v)}" for k, v in kwargs.items())]
        call = f"{function.__qualname__}({', '.join(shown)})"
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            report("call", f"{call} raised {format_value(error)}", level=Level.DEBUG)
            raise
        report("call", f"{call} -> {format_value(result)}", level=Level.DEBUG)
        return result

    return wrapper
