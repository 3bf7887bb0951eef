"""RotaryEmbedding."""

from __future__ import annotations

import numpy as np

from onnxsmith.ir import Dim, Node, Shape, Value
from onnxsmith.ops import op
from onnxsmith.ops.fused_types import FUSED_TYPES
from onnxsmith.optimizer.fusions.operands import (
    factor,
    fits,
    is_last_axis,
    once,
    size_of,
)
from onnxsmith.optimizer.rules.graph_queries import made_by, operand
from onnxsmith.rewriter import Match, constant_array, get_dim, int_list, rule, same_dim

_ELEMENTWISE = ("Cos", "Sin", "Cast", "Identity", "Neg")
_KEEP_ROWS = ("Unsqueeze", "Squeeze", "Reshape", "Expand")  # if the last size stays


@rule(
    lambda x, cos, sin, first, second, axis: x * cos + op.Concat(-second, first, axis=axis) * sin,
    since=23,
    exclusive=True,
)
def fuse_rotary(
    x: Value, cos: Value, sin: Value, first: Value, second: Value, axis: int, match: Match
) -> Value | None:
    """The `rotate_half` form. Its tables are as wide as a head, and the operator's half as wide."""
    if not (is_last_axis(axis, x) and _whole(first, second) is x):
        return None
    if not all(
        same_dim(get_dim(t, -1), get_dim(x, -1)) and _has_equal_halves(t) for t in (cos, sin)
    ):
        return match.decline("the tables are not known to repeat their first half")
    return _rotate(match, x, cos, sin)


@rule(
    lambda cos, sin, first, second, axis: op.Concat(
        first * cos - second * sin, second * cos + first * sin, axis=axis
    ),
    since=23,
    exclusive=True,
)
def fuse_rotary_halves(
    cos: Value, sin: Value, first: Value, second: Value, axis: int, match: Match
) -> Value | None:
    if (x := _whole(first, second)) is None or not is_last_axis(axis, x):
        return None
    if not all(same_dim(get_dim(table, -1), get_dim(first, -1)) for table in (cos, sin)):
        return None
    return _rotate(match, x, cos, sin)


def _rotate(match: Match, x: Value, cos: Value, sin: Value) -> Value | None:
    if x.shape is None or x.rank != 4 or x.dtype not in FUSED_TYPES:
        return None
    if _varies_along(cos, x, 2) and _varies_along(sin, x, 2):
        return op.RotaryEmbedding(x, _table(match, cos, x, 2), _table(match, sin, x, 2))
    heads, width = x.shape[2:]
    if not (_varies_along(cos, x, 1) and _varies_along(sin, x, 1)):
        return None
    if not (isinstance(heads, int) and isinstance(width, int) and heads > 0):
        return None
    tables = _table(match, cos, x, 1), _table(match, sin, x, 1)
    rotated = op.RotaryEmbedding(op.Reshape(x, [0, 0, heads * width]), *tables, num_heads=heads)
    return op.Reshape(rotated, [0, 0, heads, width])


def _padded(table: Value) -> Shape:
    return (1,) * (4 - (table.rank or 0)) + (table.shape or ())


def _varies_along(table: Value, x: Value, sequence_axis: int) -> bool:
    """Whether the table is the same for all heads, and broadcasts to the shape of `x`."""
    sizes = _padded(table)
    return (
        len(sizes) == 4
        and sizes[3 - sequence_axis] == 1
        and all(map(fits, sizes[:3], x.shape or ()))
    )


def _table(match: Match, table: Value, x: Value, sequence_axis: int) -> Value:
    """The table as [batch, sequence, half a head]. The operator does not broadcast it."""
    wanted = get_dim(x, 0), get_dim(x, sequence_axis), (get_dim(x, 3) or 0) // 2

    def build() -> Value:
        made = table
        if get_dim(made, -1) != wanted[2]:
            made = _first_half(made, wanted[2])
        if made.rank == 4:
            made = op.Squeeze(made, [3 - sequence_axis])
        elif made.rank == 3 and sequence_axis == 1:
            made = op.Squeeze(made, [1])
        if made.shape == wanted:
            return made
        return op.Expand(made, [size_of(match, x, 0), size_of(match, x, sequence_axis), 1])

    return once(match, (table, sequence_axis, wanted), build)


def _first_half(table: Value, half: Dim) -> Value:
    """Where the table is computed from one half laid twice, the other half is never computed."""
    node = made_by(table, "Concat", "Unsqueeze", "Mul", *_ELEMENTWISE)
    if node is not None and node.op_type == "Concat":
        return operand(node, 0)
    if node is None or (source := _same_columns(table)) is None:
        return op.Slice(table, [0], [half], [-1])
    inputs = [_first_half(x, half) if x is source else x for x in node.inputs]
    return getattr(op, node.op_type)(*inputs, **node.attributes)


def _whole(first: Value, second: Value) -> Value | None:
    """The value whose last axis these are the two halves of."""
    a, b = made_by(first, "Slice", "Split"), made_by(second, "Slice", "Split")
    if a is None or b is None or (x := a.inputs[0]) is None or x is not b.inputs[0]:
        return None
    width = get_dim(x, -1)
    if not isinstance(width, int) or width % 2 or not width:
        return None
    if a.op_type == "Split":
        even = get_dim(first, -1) == get_dim(second, -1) == width // 2
        return x if even and a.outputs == (first, second) else None
    halves = range(width // 2), range(width // 2, width)
    return x if (_columns(a, x, width), _columns(b, x, width)) == halves else None


def _columns(node: Node, x: Value, width: int) -> range | None:
    """What a Slice along the last axis alone selects."""
    starts, ends, axes, steps = (int_list(node.input(position)) for position in range(1, 5))
    if node.op_type != "Slice" or not (starts and ends and axes) or len(axes) != 1:
        return None
    if not is_last_axis(axes[0], x) or (node.input(4) is not None and steps != [1]):
        return None
    return range(width)[starts[0] : ends[0]]


def _has_equal_halves(table: Value | None) -> bool:
    while table is not None:
        if node := made_by(table, "Concat"):
            twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
            return twice and is_last_axis(node.attributes["axis"], table)
        if (source := _same_columns(table)) is None:
            array = constant_array(table)
            return array is not None and bool(np.equal(*np.split(array, 2, axis=-1)).all())
        table = source
    return False


def _same_columns(table: Value) -> Value | None:
    """The value that `table` is made from by treating all of its columns alike."""
    node = made_by(table, "Mul", "Gather", "Slice", *_ELEMENTWISE, *_KEEP_ROWS)
    if node is None:
        return None
    source = node.inputs[0]
    if node.op_type == "Mul":
        scaled = [a for a, b in (node.inputs, node.inputs[::-1]) if factor(b, table) is not None]
        source = scaled[0] if scaled else None
    if source is None or not same_dim(get_dim(source, -1), get_dim(table, -1)):
        return None
    axes = {"Gather": [node.attributes.get("axis", 0)], "Slice": int_list(node.input(3))}
    touched = axes.get(node.op_type, [])
    return None if touched is None or any(is_last_axis(a, source) for a in touched) else source


RULES = [fuse_rotary, fuse_rotary_halves]
