"""`onnxsmith inspect`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from onnxsmith import diagnostics
from onnxsmith.cli.shared import ReportOption, print_table, running


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model, of any size.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON instead of tables.")] = False,
    report: ReportOption = None,
) -> None:
    """Show a model's inputs, outputs, operators and sizes, without reading its weights."""
    from onnxsmith import ir

    with running(f"inspect {model.name}", report):
        summary = ir.summarize(ir.load(model))
        for name, times in summary["operators"].items():
            diagnostics.count("operators", name, times)
    summary["file_bytes"] = model.stat().st_size
    if as_json:
        print(json.dumps(summary, indent=2))
    else:
        _print_tables(model, summary)


def _print_tables(model: Path, summary: dict[str, Any]) -> None:
    from rich.filesize import decimal

    weights = summary["weights"]
    missing = sum(row["missing"] for row in weights.values())
    facts = {
        "file size": decimal(summary["file_bytes"]),
        "weights": decimal(summary["weight_bytes"]),
        "missing": missing and f"the external data of {missing:,} tensors",
        "nodes": f"{summary['nodes']:,}",
        "functions": summary["functions"],
        "opsets": ", ".join(f"{name} {version}" for name, version in summary["opsets"].items()),
        "IR version": summary["ir_version"],
        "producer": summary["producer"],
    }
    print_table(["model", str(model)], [fact for fact in facts.items() if fact[1]])
    tables: dict[tuple[str, ...], list[Any]] = {
        ("input", "type"): [
            (row["name"], row["type"] + " (optional)" * row["optional"])
            for row in summary["inputs"]
        ],
        ("output", "type"): [(row["name"], row["type"]) for row in summary["outputs"]],
        ("operator", "nodes"): [(name, f"{n:,}") for name, n in summary["operators"].items()],
        ("weights", "tensors", "elements", "size"): [
            (name, f"{row['tensors']:,}", f"{row['elements']:,}", decimal(row["bytes"]))
            for name, row in weights.items()
        ],
    }
    for headers, rows in tables.items():
        if rows:
            print()
            print_table(headers, rows)
