"""Showing what a command is doing: as one live line on a terminal, and as lines in a log."""

from __future__ import annotations

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from onnxsmith.diagnostics import Context

# Seconds: before the first line of a log, between two looks, and before a line is repeated.
_QUIET, _LOOK, _REPEAT = 5.0, 2.0, 30.0


def showing_progress(context: Context) -> AbstractContextManager[object]:
    return _on_terminal(context) if sys.stderr.isatty() else _in_log(context)


def _on_terminal(context: Context) -> AbstractContextManager[object]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    activity = TextColumn("{task.fields[context].activity}", markup=False)
    columns = activity, BarColumn(), TimeElapsedColumn()
    display = Progress(*columns, console=Console(stderr=True), transient=True)
    display.add_task("", total=None, context=context)
    return display


@contextmanager
def _in_log(context: Context) -> Iterator[None]:
    ended = threading.Event()
    writer = threading.Thread(target=_write_lines, args=(context, ended))
    writer.start()
    try:
        yield
    finally:
        ended.set()
        writer.join()


def _write_lines(context: Context, ended: threading.Event) -> None:
    start, pause = time.monotonic(), _QUIET
    shown, shown_at = "", -math.inf
    while not ended.wait(pause):
        activity, seconds, pause = context.activity, time.monotonic() - start, _LOOK
        if activity != shown or seconds - shown_at >= _REPEAT:
            print(f"[{seconds:4.0f} s] {activity}", file=sys.stderr, flush=True)
            shown, shown_at = activity, seconds
