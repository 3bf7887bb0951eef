"""One finding: what happened, where in the user's code, and what to do about it."""

from __future__ import annotations

import enum
import linecache
import os
from dataclasses import dataclass
from typing import NamedTuple

MAX_SOURCE_WIDTH = 160

_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(9), *range(11, 32), *range(127, 160))}


def printable(text: str) -> str:
    """Names from a model file must not be able to drive the terminal."""
    return text.translate(_CONTROLS)


class Level(enum.IntEnum):
    """The numbers are those of `logging`, where a note is INFO."""

    DEBUG = 10
    NOTE = 20
    WARNING = 30
    ERROR = 40


class Location(NamedTuple):
    """A place in a source file. Lines count from 1 and columns from 0, as in `ast`."""

    file: str
    line: int
    column: int | None = None
    end_column: int | None = None

    def __str__(self) -> str:
        return f"{self.short_path()}:{self.line}"

    def short_path(self) -> str:
        """The file, relative to the working folder if it is inside it."""
        return self.file.removeprefix(os.path.join(os.getcwd(), ""))

    def source(self) -> str:
        return linecache.getline(self.file, self.line).rstrip()

    def span(self) -> tuple[int, int] | None:
        """The columns as character positions in `source()`: `ast` counts bytes."""
        if self.column is None:
            return None
        line = self.source().encode()
        start, end = (len(line[:n].decode(errors="ignore")) for n in (self.column, self.end_column))
        return start, max(end, start + 1)

    def excerpt(self) -> list[str]:
        """The source line without its indent, underlined if the columns are known."""
        line = self.source()
        shown = line.lstrip()
        if not shown or len(shown) > MAX_SOURCE_WIDTH:
            return [shown[:MAX_SOURCE_WIDTH] + "..."] if shown else []
        if (span := self.span()) is None:
            return [shown]
        start, end = span
        return [shown, " " * (start - len(line) + len(shown)) + "^" * (end - start)]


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
        inside = [f"in {self.module_path}"] if self.module_path else []
        if self.location:
            lines.append(" ".join(["  at", str(self.location), *inside]))
            lines += [f"    {line}" for line in self.location.excerpt()]
        else:
            lines += [f"  {module}" for module in inside]
        if self.fix:
            lines.append(f"  fix: {self.fix}")
        return printable("\n".join(line.replace("\n", "\n    ") for line in lines))
