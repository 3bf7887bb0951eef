"""A place on disk for what calibration must keep, so that memory stays bounded."""

from __future__ import annotations

import os
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import TypeVar, cast

Item = TypeVar("Item")
_IN_MEMORY_BYTES = 16 << 20


class Shelf:
    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def put(self, item: Item) -> Callable[[], Item]:
        """Store `item`, and return the function that reads it back."""
        start = self._file.seek(0, os.SEEK_END)
        pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)

        def read() -> Item:
            self._file.seek(start)
            return cast(Item, pickle.load(self._file))

        return read
