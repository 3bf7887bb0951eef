"""Files that hold weights, mapped into memory, and the rules for finding external data."""

from __future__ import annotations

import mmap
import os
import stat
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from onnxsmith.diagnostics import ModelFileError

# A mapping holds a file descriptor, and some exporters write a file for each tensor.
_MAPPINGS_HELD = 64


class MappedFile:
    """A file as it was when it was found. A held mapping outlives a save over the same name."""

    def __init__(self, path: Path, *, hold: bool = True) -> None:
        self.path = path.absolute()
        self._status = self.path.stat()
        if not stat.S_ISREG(self._status.st_mode):
            kind = "a folder" if stat.S_ISDIR(self._status.st_mode) else "not a regular file"
            raise ModelFileError("file-access", f"cannot read {path}: it is {kind}")
        self.size = self._status.st_size
        self._held = self._map() if hold else None

    def view(self) -> memoryview:
        if self._held is None:
            return self._map()
        try:
            status = os.stat(self.path)
        except OSError:
            return self._held
        if os.path.samestat(status, self._status):
            # Reading a file that was rewritten in place would crash, or give other weights.
            self._require_unchanged(status)
        return self._held

    def is_replaced(self) -> bool:
        """Whether the path has come to name another file."""
        try:
            return not os.path.samestat(os.stat(self.path), self._status)
        except OSError:
            return False

    def _map(self) -> memoryview:
        try:
            with self.path.open("rb") as file:
                self._require_unchanged(os.fstat(file.fileno()))
                if not self.size:
                    return memoryview(b"")
                return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise unreadable(self.path, error) from None

    def _require_unchanged(self, status: os.stat_result) -> None:
        if (status.st_size, status.st_mtime_ns) != (self.size, self._status.st_mtime_ns):
            message = f"{self.path} has changed since the model was loaded from it"
            raise ModelFileError("missing-weights", message, fix="load the model again")


class Region(NamedTuple):
    file: MappedFile
    offset: int
    length: int

    def view(self) -> memoryview:
        return self.file.view()[self.offset : self.offset + self.length]


class DataFolder:
    """Finds the external data of a model in `folder`, and nowhere else.

    A Hugging Face cache links each file of a snapshot to a folder of blobs. So a link may also
    lead to the folder that the model's own file really lies in, or to those blobs.
    """

    def __init__(self, folder: Path, model_file: Path | None = None) -> None:
        self.folder = folder
        self._files: dict[str, MappedFile | None] = {}
        self._real = folder.resolve()
        repositories = [up.parent for up in self._real.parents if up.name == "snapshots"]
        caches = [repository.parent for repository in repositories if "--" in repository.name]
        self._allowed = [self._real, *(up / "blobs" for up in repositories + caches)]
        self._beside_target = model_file.resolve().parent if model_file else self._real

    def find(self, location: str) -> MappedFile | None:
        """The file that a tensor names, or None if it is missing."""
        if location not in self._files:
            path = self._checked(location)
            hold = len(self._files) < _MAPPINGS_HELD
            self._files[location] = MappedFile(path, hold=hold) if os.path.isfile(path) else None
        return self._files[location]

    def is_needed(self) -> bool:
        """Whether any file was asked for."""
        return bool(self._files)

    def found(self) -> set[Path]:
        """The real paths of the files found so far."""
        return {file.path for file in self._files.values() if file is not None}

    def _checked(self, location: str) -> Path:
        spelled = PureWindowsPath(location)  # takes both kinds of slash, on any system
        if spelled.parts and not spelled.anchor and "\0" not in location:
            path = Path(os.path.normpath(Path(*spelled.parts)))
            if ".." not in path.parts:
                real = Path(os.path.realpath(self._real / path))
                if real.parent == self._beside_target or any(
                    map(real.is_relative_to, self._allowed)
                ):
                    return real
        raise ModelFileError(
            "bad-external-data",
            f"the external data {location!r} is not a file inside the model's folder",
            fix=f"copy the data into {self.folder}, and name it by a relative path",
        )


def unreadable(path: Path, error: OSError) -> ModelFileError:
    return ModelFileError("file-access", f"cannot read {path}: {error.strerror or error}")
