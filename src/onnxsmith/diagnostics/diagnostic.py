"""One finding: what happened, where in the user's code, and what to do about it."""

from __future__ import annotations

import enum
import linecache
import logging
from dataclasses import dataclass
from typing import NamedTuple


class Level(enum.IntEnum):
    DEBUG = logging.DEBUG
    NOTE = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Location(NamedTuple):
    """A place in a source file. Lines count from 1 and columns from 0, as in `ast`."""

    file: str
    line: int
    column: int | None = None
    end_column: int | None = None

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def source(self) -> str:
        return linecache.getline(self.file, self.line).rstrip()


@dataclass
class Diagnostic:
    code: str
    level: Level
    message: str
    location: Location | None = None
    module_path: str | None = None
    fix: str | None = None

    def __str__(self) -> str:
        lines = [f"{self.level.name.lower()}[{self.code}]: {self.message}"]
        if self.location:
            lines += [f"  at {self.location}", f"    {self.location.source().strip()}"]
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return "\n".join(lines)
