"""Writing reports of a piece of work, whether it succeeds or fails."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from onnxsmith.diagnostics.context import Context


@contextmanager
def reporting(
    report: bool | str | os.PathLike[str] | None,
    *,
    artifacts_dir: str | os.PathLike[str] | None = None,
    title: str = "onnxsmith",
    verbose: bool | None = False,
) -> Iterator[Context]:
    with Context(verbose=bool(verbose)) as context:
        yield context
