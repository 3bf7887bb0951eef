"""Reshape, Flatten, Squeeze, Unsqueeze and Expand."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.ir import Dim, Node, Shape, Value, dims
from onnxsmith.ops import op
from onnxsmith.ops.inference import elements
from onnxsmith.optimizer.rules.graph_queries import VIEWS, fits_in, held, made_by, operand
from onnxsmith.rewriter import Match, int_list, rule, same_dim, same_shape

_ALLOWZERO_SINCE = 14
_BROADCASTING = """
    Add Sub Mul Div And Or Xor Where Equal Less LessOrEqual Greater GreaterOrEqual
""".split()  # noqa: SIM905


@rule.on("Reshape", since=5)
def make_reshape_constant(node: Node) -> Value | None:
    """A computed target shape becomes a constant with 0 and -1, where that is exact."""
    x, target = node.inputs
    if x is None or target is None or target.symbolic is None or node.outputs[0].shape is None:
        return None
    source = x.shape or ()
    wanted: list[Dim | None] = list(target.symbolic)
    for axis, (asked, found) in enumerate(zip(target.symbolic, node.outputs[0].shape)):
        settled = isinstance(found, int) or (axis < len(source) and same_dim(found, source[axis]))
        if (asked == -1 and settled) or (asked == 0 and not node.attributes.get("allowzero")):
            wanted[axis] = found
    constant = _constant_target(source, wanted)
    return None if constant is None else op.Reshape(x, constant)


@rule(lambda x, first, second: op.Unsqueeze(op.Unsqueeze(x, first), second))
def merge_unsqueezes(x: Value, first: Value, second: Value) -> Value | None:
    """Two Unsqueezes in a row become one."""
    inner, outer = int_list(first), int_list(second)
    if inner is None or outer is None or (x.rank is None and min(inner + outer, default=0) < 0):
        return None
    rank = max([*inner, *outer, 0]) + 1 + len(inner) if x.rank is None else x.rank + len(inner)
    added = {axis % (rank + len(outer)) for axis in outer}
    others = [axis for axis in range(rank + len(outer)) if axis not in added]
    return op.Unsqueeze(x, sorted(added | {others[axis] for axis in inner}))


@rule.on(*VIEWS, "Transpose", since=5)
def merge_reshapes(node: Node, match: Match) -> Value | None:
    """A chain of Reshape, Flatten, Squeeze, Unsqueeze and order-keeping Transpose is one step."""
    inner = made_by(node.inputs[0], *VIEWS, "Transpose")
    if inner is None or not (_keeps_order(inner) and _keeps_order(node)):
        return None
    x = operand(inner, 0)
    shape = node.outputs[0].shape
    if same_shape(x, shape):
        return x
    target = node.inputs[1] if node.op_type == "Reshape" else None
    asked = elements(target)
    if target is not None and node.attributes.get("allowzero"):
        return op.Reshape(x, target, allowzero=1)
    if asked is not None and all(dims.equal(size, 0) is False for size in asked):
        return op.Reshape(x, target)
    if shape is None:
        return None
    if (constant := _constant_target(x.shape or (), shape)) is not None:
        return op.Reshape(x, constant)
    if match.opset_version < _ALLOWZERO_SINCE:
        return None
    if asked == shape:
        return op.Reshape(x, target, allowzero=1)
    # A new target pays only where it takes the place of a computed one.
    computed = any(n.op_type == "Reshape" and not held(n.input(1)) for n in (inner, node))
    if computed and inner.outputs[0].use_count() == 1 and match.can_compute(*shape):
        return op.Reshape(x, list(shape), allowzero=1)
    return None


@rule(lambda x, target: op.Expand(x, target))
def make_expand_constant(x: Value, target: Value) -> Value | None:
    """A computed target becomes a constant if x has each of its dynamic sizes already."""
    if target.symbolic is None or x.shape is None:
        return None
    aligned = [*[1] * len(target.symbolic), *x.shape][-len(target.symbolic) :]
    sizes = [1 if same_dim(size, own) else size for size, own in zip(target.symbolic, aligned)]
    return op.Expand(x, sizes) if sizes and all(type(size) is int for size in sizes) else None


@rule.on(*_BROADCASTING, since=7)
def remove_expand_before_broadcast(node: Node, match: Match) -> Value | None:
    """An Expand is not needed where the operator's other operands broadcast x as far."""
    for position, value in enumerate(node.inputs):
        if (expand := made_by(value, "Expand")) is None:
            continue
        others = [operand(node, other) for other in range(len(node.inputs)) if other != position]
        x = operand(expand, 0)
        target = elements(expand.inputs[1])
        if target is None or x.shape is None:
            continue
        shapes = [x.shape, *(other.shape for other in others)]
        if all(
            any(fits_in((size, *[1] * back), shape) for shape in shapes)
            for back, size in enumerate(reversed(target))
        ):
            others.insert(position, x)
            return match.builder.add_node("", node.op_type, others, {}).outputs[0]
    return None


def _keeps_order(node: Node) -> bool:
    """Whether the elements stay in their order, as in a Transpose that moves only axes of 1."""
    if node.op_type != "Transpose":
        return True
    shape = operand(node, 0).shape
    if shape is None:
        return False
    moved = [a for a in node.attributes.get("perm") or range(len(shape))[::-1] if shape[a] != 1]
    return moved == sorted(moved)


def _constant_target(source: Shape, wanted: Sequence[Dim | None]) -> list[int] | None:
    """The numbers that reshape `source` to `wanted` on every run, empty tensors included."""
    target: list[int] = []
    for axis, size in enumerate(wanted):
        if isinstance(size, int) and size:
            target.append(size)
        elif axis < len(source) and same_dim(size, source[axis]):
            target.append(0)
        else:
            target.append(-1)
    if target.count(-1) > 1:
        return None
    # Beside a size of 0, a -1 could stand for anything.
    may_be_empty = any(t == 0 and dims.equal(s, 0) is not False for t, s in zip(target, wanted))
    return None if -1 in target and may_be_empty and -1 not in wanted else target


RULES = [
    merge_unsqueezes,
    merge_reshapes,
    make_reshape_constant,
    make_expand_constant,
    remove_expand_before_broadcast,
]
