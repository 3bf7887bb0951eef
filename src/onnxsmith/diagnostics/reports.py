"""Writing reports of a piece of work, whether it succeeds or fails."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from onnxsmith.diagnostics.context import Context, users_line
from onnxsmith.diagnostics.diagnostic import Diagnostic, Level, Location
from onnxsmith.diagnostics.errors import OnnxsmithError
from onnxsmith.diagnostics.formatting import format_value

# The module that renders each kind of file.
RENDERERS = {".html": "page", ".sarif": "sarif"}


@contextmanager
def reporting(
    report: bool | str | os.PathLike[str] | None,
    *,
    artifacts_dir: str | os.PathLike[str] | None = None,
    title: str = "onnxsmith",
    verbose: bool | None = False,
) -> Iterator[Context]:
    """Collect what happens in a `with` block, and write it to `report` however the block ends.

    `report` names a .html or .sarif file; True writes onnxsmith_report.html and .sarif into
    `artifacts_dir`. `verbose` prints stages and diagnostics as they come.
    """
    paths = _destinations(report, Path(artifacts_dir or ""))
    context = Context(verbose=bool(verbose), on_stage=_announce if verbose else None)
    if paths and (caller := users_line()):
        context.subjects.append(caller)
    context.writes_page = any(path.suffix.lower() == ".html" for path in paths)
    try:
        with context:
            yield context
    except BaseException as error:
        if paths and not isinstance(error, OnnxsmithError):
            context.diagnostics.append(_unexpected(error))
        try:
            _write(paths, context, title)
        except OnnxsmithError as second:  # the first error is the one that matters
            error.add_note(str(second))
        raise
    _write(paths, context, title)


def _announce(stage: str) -> None:
    print(f"onnxsmith: {stage}", file=sys.stderr)


def _destinations(report: bool | str | os.PathLike[str] | None, folder: Path) -> list[Path]:
    """The files to write. A bad choice is refused before the work, not after it."""
    if not report:
        return []
    both = [folder / f"onnxsmith_report{suffix}" for suffix in RENDERERS]
    paths = both if report is True else [Path(report)]
    for path in paths:
        if path.suffix.lower() not in RENDERERS or path.is_dir():
            message = f"a report is a .html or .sarif file, which {str(path)!r} is not"
            raise OnnxsmithError("bad-report", message)
        with _writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
    return [path.absolute() for path in paths]


def _write(paths: list[Path], context: Context, title: str) -> None:
    # Temporary files are gone by now. With no file at all, a finding is placed in the report.
    subjects = [subject for subject in context.subjects if os.path.isfile(subject.file)]
    for path in paths:
        context.subjects = subjects or [Location(str(path), 1)]
        renderer = import_module(f"onnxsmith.diagnostics.{RENDERERS[path.suffix.lower()]}")
        text = renderer.render(context, title)
        with _writing(path):
            path.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write the report {str(path)!r}: {error.strerror}"
        raise OnnxsmithError("bad-report", message) from None


def _unexpected(error: BaseException) -> Diagnostic:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = Location(frame.filename, frame.lineno or 1)
    return Diagnostic("unexpected-error", Level.ERROR, format_value(error), location)
