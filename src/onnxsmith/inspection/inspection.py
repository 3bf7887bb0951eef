"""One file's facts, as tables for people and as plain data for programs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from rich.filesize import decimal

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError, shorten
from onnxsmith.diagnostics.outline import Outline, Table
from onnxsmith.inspection.costs import costs_of
from onnxsmith.inspection.modules import module_tree
from onnxsmith.inspection.runtimes import oldest_runtime
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ir.names import module_of
from onnxsmith.optimizer.inlining import inline
from onnxsmith.verifier.inputs import axes_of

_LONGEST_FORMULA, _LONGEST_TEXT = 60, 200


class Inspection:
    """`sizes` gives numbers to dynamic axes, for the types of values and for the work."""

    def __init__(self, path: Path, sizes: Mapping[str, int] | None = None) -> None:
        self.path = path
        self.model = ir.load(path)
        self.summary = ir.summarize(self.model)
        self.runtime = oldest_runtime(self.model)
        self.axes: set[str] = set()
        self._name_and_size_axes(sizes or {})
        self._infer()
        self.costs = costs_of(self._inlined().graph)

    def _name_and_size_axes(self, sizes: Mapping[str, int]) -> None:
        for value in self.model.graph.inputs:
            if value.shape and value.dtype:
                axes = axes_of(value)
                self.axes.update(axis for axis in axes if isinstance(axis, str))
                value.shape = tuple(
                    axis if isinstance(axis, int) else sizes.get(axis, dims.symbol(axis))
                    for axis in axes
                )

    def _infer(self) -> None:
        """What the file declares stands where inference has no rule, as for a custom operator."""
        declared = {v: v.shape for node in self.model.graph.all_nodes() for v in node.outputs}
        with suppress(OnnxsmithError):  # a broken model is worth inspecting too
            ops.infer_shapes(self.model)
        for value, shape in declared.items():
            if value.shape is None and value.dtype:
                value.shape = shape

    def _inlined(self) -> ir.Model:
        if self.model.functions:
            with suppress(OnnxsmithError):
                return ops.infer_shapes(inline(ir.clone(self.model)))
        return self.model

    def as_json(self, with_values: bool) -> dict[str, object]:
        work = self.costs.multiply_adds
        data = {
            **self.summary,
            "file_bytes": self.path.stat().st_size,
            "oldest_onnxruntime": self.runtime._asdict(),
            "multiply_adds": {k: n if isinstance(n, int) else str(n) for k, n in work.items()},
            "uncounted_nodes": dict(self.costs.uncounted),
        }
        if with_values:
            table = self.values()
            data["values"] = [dict(zip(("name", *table.headers[1:]), row)) for row in table.rows]
        return data

    def tables(self, title: str) -> list[Table]:
        summary, work = self.summary, self.costs.multiply_adds
        inputs = [
            (row["name"], f"{row['type']} (optional)" if row["optional"] else row["type"])
            for row in summary["inputs"]
        ]
        operators = [
            (name, f"{n:,}", _amount(work.get(name.rpartition(".")[2], 0)))
            for name, n in summary["operators"].items()
        ]
        weights = [
            (name, f"{row['tensors']:,}", f"{row['elements']:,}", decimal(row["bytes"]))
            for name, row in summary["weights"].items()
        ]
        metadata = [(k, shorten(text, _LONGEST_TEXT)) for k, text in summary["metadata"].items()]
        tables = [
            Table(("model", title), self._facts()),
            Table(("input", "type"), inputs),
            Table(("output", "type"), [(row["name"], row["type"]) for row in summary["outputs"]]),
            Table(("metadata", "value"), metadata),
            Table(("operator", "nodes", "multiply-adds"), operators),
            Table(("weights", "tensors", "elements", "size"), weights),
        ]
        return [table for table in tables if table.rows]

    def _facts(self) -> list[tuple[str, str]]:
        summary = self.summary
        missing = sum(row["missing"] for row in summary["weights"].values())
        uncounted = ", ".join(f"{n:,} {name}" for name, n in self.costs.uncounted.items())
        facts = {
            "file size": decimal(self.path.stat().st_size),
            "weights": decimal(summary["weight_bytes"]),
            "missing": missing and f"the external data of {missing:,} tensors",
            "nodes": f"{summary['nodes']:,}",
            "functions": summary["functions"],
            "multiply-adds": _amount(sum(self.costs.multiply_adds.values())),
            "not counted": uncounted,
            "opsets": ", ".join(f"{name} {version}" for name, version in summary["opsets"].items()),
            "IR version": summary["ir_version"],
            "ONNX Runtime": self.runtime,
            "producer": summary["producer"],
            "description": shorten(self.model.doc_string, _LONGEST_TEXT),
        }
        return [(name, str(fact)) for name, fact in facts.items() if fact]

    def values(self) -> Table:
        """The values of the main graph, which are those that an edit or a comparison can name."""
        graph = self.model.graph

        def row(value: Value, source: str, module: tuple[str, ...] = ()) -> tuple[str, ...]:
            return value.name or "", str(value.type or "?"), source, ".".join(module)

        rows = [row(value, "input") for value in graph.inputs]
        rows += [row(value, "weight") for value in graph.initializers]
        for node in graph:
            rows += [row(x, node.op_type, module_of(node)) for x in node.outputs if x.name]
        return Table(("value", "type", "source", "module"), rows)

    def outline(self, title: str) -> Outline:
        return Outline(title, self.tables(title), module_tree(self.model.graph))


def _amount(count: Dim) -> str:
    if isinstance(count, int):
        return f"{count:,}" if count else ""
    if len(text := str(count)) <= _LONGEST_FORMULA:
        return text
    return f"depends on {', '.join(map(str, count.symbols))}: give --size"
