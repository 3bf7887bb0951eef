"""The SARIF 2.1.0 form of a report, for editors and code scanning."""

from __future__ import annotations

import json
from dataclasses import asdict
from pathlib import Path
from urllib.parse import quote

from onnxsmith._version import __version__
from onnxsmith.diagnostics.catalog import entries
from onnxsmith.diagnostics.context import Context
from onnxsmith.diagnostics.diagnostic import Diagnostic, Level, Location

SCHEMA = (
    "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
)
ROOT = "%SRCROOT%"


def render(context: Context, title: str) -> str:
    found = context.diagnostics
    codes = sorted({diagnostic.code for diagnostic in found})
    run = {
        "tool": {
            "driver": {"name": "onnxsmith", "version": __version__, "rules": [*map(_rule, codes)]}
        },
        "automationDetails": {"description": _message(title)},
        "invocations": [{"executionSuccessful": all(d.level < Level.ERROR for d in found)}],
        "originalUriBaseIds": {ROOT: {"uri": Path.cwd().as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(d, codes.index(d.code), context.subjects[0]) for d in found],
        "properties": {
            "stages": [*map(asdict, context.stages)],
            "counts": context.counts,
            "verification": [*map(str, context.verifications)],
        },
    }
    return json.dumps({"$schema": SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _message(text: str) -> dict[str, str]:
    """SARIF reads braces as placeholders, and `[text](target)` as a link."""
    return {"text": text.replace("{", "{{").replace("}", "}}").replace("](", "] (")}


def _rule(code: str) -> dict[str, object]:
    if (entry := entries().get(code)) is None:
        return {"id": code}
    title, explanation = map(_message, entry)
    return {
        "id": code,
        "shortDescription": title,
        "fullDescription": explanation,
        "help": explanation,
    }


def _result(diagnostic: Diagnostic, rule_index: int, subject: Location) -> dict[str, object]:
    """GitHub refuses a whole report in which one result has no file."""
    location = diagnostic.location
    if location is None or location.file.startswith("<"):  # such as <stdin>
        physical = _physical(subject, is_source=subject.file.endswith(".py"))
    else:
        physical = _physical(location, is_source=True)
    place: dict[str, object] = {"physicalLocation": physical}
    if diagnostic.module_path:
        place["logicalLocations"] = [
            {"fullyQualifiedName": diagnostic.module_path, "kind": "module"}
        ]
    fix = f"\nFix: {diagnostic.fix}" if diagnostic.fix else ""
    return {
        "ruleId": diagnostic.code,
        "ruleIndex": rule_index,
        "level": max(diagnostic.level, Level.NOTE).name.lower(),
        "message": _message(diagnostic.message + fix),
        "locations": [place],
    }


def _physical(location: Location, is_source: bool) -> dict[str, object]:
    path = Path(location.short_path())
    relative = {"uri": quote(path.as_posix(), errors="surrogateescape"), "uriBaseId": ROOT}
    region: dict[str, object] = {"startLine": max(location.line, 1)}
    if is_source and (source := location.source()):
        start, end = location.span() or (0, len(source))
        region |= {"startColumn": start + 1, "endColumn": end + 1}
        region["snippet"] = {"text": source[start:end]}
    artifact = {"uri": path.as_uri()} if path.is_absolute() else relative
    return {"artifactLocation": artifact, "region": region}
