"""The nodes for a Python list whose length depends on the inputs."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith import ops
from onnxsmith.exporter.trace.entries import SequenceOperator
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import op


def sequence_nodes(
    name: SequenceOperator, args: Sequence[Value | Dim], dtype: DataType | None
) -> Value:
    match name, *args:
        case ["empty"]:
            return op.SequenceEmpty(dtype=dtype)
        case ["unbind", Value() as rows]:
            trips = op.Gather(op.Shape(rows), 0)
            return _appended(op.SequenceEmpty(dtype=dtype), trips, op.Gather, rows)
        case ["extend", Value() as items, Value() as more]:
            return _appended(items, op.SequenceLength(more), op.SequenceAt, more)
        case ["append", items, item]:
            return op.SequenceInsert(items, item)
        case ["prepend", items, item]:
            return op.SequenceInsert(items, item, 0)
        case ["erase", items, index]:
            return op.SequenceErase(items, index)
        case ["length", items]:
            return op.SequenceLength(items)
        case ["at", items, index]:
            return op.SequenceAt(items, index)
    items, axis = args
    return op.ConcatFromSequence(items, axis=axis, new_axis=int(name == "stack"))


def _appended(items: Value, count: Value, take: ops.Op, source: Value) -> Value:
    def append(index: Value, grown: Value) -> list[Value]:
        return [op.SequenceInsert(grown, take(source, index))]

    return ops.loop(count, append, [items])[0]
