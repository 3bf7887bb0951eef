"""Passing the hub client's count of bytes on to the running stage."""

from __future__ import annotations

import io
from typing import Any

from rich.filesize import decimal
from tqdm import tqdm

from onnxsmith import diagnostics


def byte_counter() -> type[tqdm]:
    """A class for the client's progress bars, which it updates from threads of its own."""
    tell = diagnostics.progress()

    class ByteCounter(tqdm):
        most = 0  # one bar counts what has arrived, and another what is on disk

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"file": io.StringIO()})

        def update(self, n: float = 1) -> None:
            super().update(n)
            if self.unit == "B" and self.total:
                ByteCounter.most = max(ByteCounter.most, int(self.n))
                tell(f"{decimal(self.most)} of {decimal(max(self.total, self.most))}")

    return ByteCounter
