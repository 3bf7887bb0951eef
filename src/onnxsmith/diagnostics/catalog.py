"""The table of codes, behind `onnxsmith explain`, the reports and the docs page."""

from __future__ import annotations

import functools
from importlib.resources import files
from typing import NamedTuple

from onnxsmith.diagnostics.errors import OnnxsmithError


class Entry(NamedTuple):
    title: str
    explanation: str


@functools.cache
def entries() -> dict[str, Entry]:
    """Every code, in alphabetical order."""
    import tomllib

    found = {
        code: Entry(entry["title"], entry["explanation"].strip())
        for table in files("onnxsmith.diagnostics").joinpath("codes").iterdir()
        if table.name.endswith(".toml")
        for code, entry in tomllib.loads(table.read_text(encoding="utf-8")).items()
    }
    return dict(sorted(found.items()))


def explain(code: str) -> str:
    """The long form of a code."""
    if entry := entries().get(code):
        return f"{code}: {entry.title}\n\n{entry.explanation}"
    import difflib

    near = difflib.get_close_matches(code.lower(), entries())
    fix = f"did you mean {' or '.join(near)}?" if near else "`onnxsmith explain` lists the codes"
    raise OnnxsmithError("unknown-code", f"there is no diagnostic code {code!r}", fix=fix)


def markdown() -> str:
    """The page docs/codes.md."""
    header = (
        "# Diagnostic codes\n\n"
        "<!-- Made from src/onnxsmith/diagnostics/codes/ by: "
        "onnxsmith explain --markdown > docs/codes.md -->\n\n"
        "Every error, warning and note has one of these codes. `onnxsmith explain CODE` prints "
        "the same text."
    )
    parts = (f"## {code}\n\n**{title}.**\n{text}" for code, (title, text) in entries().items())
    return "\n\n".join([header, *parts])
