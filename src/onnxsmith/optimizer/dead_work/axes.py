"""The axes along which an operator works on each index by itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeAlias

from onnxsmith.ir import Dim, Node, Value, dims
from onnxsmith.optimizer.rules.graph_queries import UNARY, VIEWS
from onnxsmith.rewriter import int_list, same_dim, single_element

# For each such axis of the outputs: the axis that lines up with it, by the position of an input.
# Inputs that are not listed are read whole. A listed axis may have the size 1, and be broadcast.
ParallelAxes: TypeAlias = dict[int, dict[int, int]]

ELEMENTWISE = UNARY | {
    *("Add", "And", "Clip", "Div", "Equal", "Greater", "GreaterOrEqual", "Identity", "IsInf"),
    *("IsNaN", "Less", "LessOrEqual", "Max", "Mean", "Min", "Mul", "Or", "Pow", "PRelu", "Sub"),
    *("Sum", "Swish", "Where", "Xor"),
}
REDUCTIONS = frozenset(
    {"ReduceL1", "ReduceL2", "ReduceMax", "ReduceMean", "ReduceMin", "ReduceSum", "ReduceSumSquare"}
)
NORMALIZATIONS = frozenset({"LayerNormalization", "RMSNormalization"})
# These work along their attribute `axis`, which has this default.
DEFAULT_AXES = {
    **dict.fromkeys(("LogSoftmax", "LpNormalization", "Softmax", *NORMALIZATIONS), -1),
    **dict.fromkeys(("Concat", "Gather", "GatherElements", "Split"), 0),
}
_PLAIN_ATTENTION = {"kv_num_heads", "q_num_heads", "scale", "softcap", "softmax_precision"}


class Counter(NamedTuple):
    """Where an index such as the token's lies in a tensor, which may have merged it with others.

    It counts to `size` along `axis`, and does so `outer` times there.
    """

    axis: int
    size: Dim
    outer: Dim = 1


def shape_of(value: Value | None) -> tuple[Dim, ...]:
    """The shape of a value that `has_shapes` has vouched for."""
    assert value is not None and value.shape is not None
    return tuple(dims.symbol() if size is None else size for size in value.shape)


def operand(node: Node, position: int) -> Value:
    value = node.inputs[position]
    assert value is not None
    return value


def has_shapes(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    return all(value is None or value.shape is not None for value in values)


def axis_of(node: Node) -> int:
    """The attribute `axis`, counted from the front."""
    axis: int = node.attributes.get("axis", DEFAULT_AXES[node.op_type])
    return axis % len(shape_of(node.inputs[0]))


def listed_axes(node: Node) -> list[int] | None:
    """The axes that a Slice or a reduction works on, if they are constants."""
    rank = len(shape_of(node.inputs[0]))
    if node.op_type == "Slice" and node.input(3) is None:
        (count,) = shape_of(node.inputs[1])
        return list(range(count)) if isinstance(count, int) else None
    position = 3 if node.op_type == "Slice" else 1
    listed = node.attributes.get("axes") or int_list(node.input(position))
    return [axis % rank for axis in listed] if listed else None


def is_plain_attention(node: Node) -> bool:
    """Whether it has no cache, and nothing but its mask hides a key."""
    if node.op_type != "Attention" or node.domain or len(node.inputs) > 4 or len(node.outputs) > 1:
        return False
    others = {name: x for name, x in node.attributes.items() if name not in _PLAIN_ATTENTION}
    return all(x == (-1 if name.endswith("window_size") else 0) for name, x in others.items())


def parallel_axes(node: Node) -> ParallelAxes:
    if node.domain or node.has_references() or not has_shapes(node):
        return {}
    if len(node.outputs) > 1 and node.op_type != "Split":
        return {}
    find = _FINDERS.get(node.op_type)
    return find(node) if find and node.outputs[0].shape else {}


def follow(node: Node, position: int, counter: Counter) -> Counter | None:
    """Where a counter of an input lies in the outputs, unless the node mixes its indices."""
    if node.domain or not has_shapes(node):
        return None
    before, after = shape_of(node.inputs[position]), shape_of(node.outputs[0])
    if node.op_type in VIEWS:
        return None if position else _reshaped(counter, before, after)
    for axis, sources in parallel_axes(node).items():
        if sources.get(position) == counter.axis and same_dim(before[counter.axis], after[axis]):
            return counter._replace(axis=axis)
    return None


def _reshaped(counter: Counter, before: tuple[Dim, ...], after: tuple[Dim, ...]) -> Counter | None:
    """A view keeps the order of the elements, and so how often a counter starts over."""
    rounds = dims.product(before[: counter.axis]) * counter.outer
    for axis, size in enumerate(after):
        outer = dims.divide_exactly(rounds, dims.product(after[:axis]))
        if outer is not None and dims.divide_exactly(size, outer * counter.size) is not None:
            return Counter(axis, counter.size, outer)
    return None


def _broadcast(node: Node, axes: Iterable[int], positions: Iterable[int]) -> ParallelAxes:
    rank = len(shape_of(node.outputs[0]))
    added = {
        i: rank - len(shape_of(node.inputs[i])) for i in positions if node.input(i) is not None
    }
    return {axis: {i: axis - lead for i, lead in added.items() if axis >= lead} for axis in axes}


def _all_axes(node: Node) -> range:
    return range(len(shape_of(node.outputs[0])))


def _elementwise(node: Node) -> ParallelAxes:
    return _broadcast(node, _all_axes(node), range(len(node.inputs)))


def _expand(node: Node) -> ParallelAxes:
    return _broadcast(node, _all_axes(node), [0])


def _normalization(node: Node) -> ParallelAxes:
    return _broadcast(node, range(axis_of(node)), range(len(node.inputs)))


def _along_axis(node: Node) -> ParallelAxes:
    positions = range(len(node.inputs)) if node.op_type == "Concat" else [0]
    return _broadcast(node, (a for a in _all_axes(node) if a != axis_of(node)), positions)


def _slice(node: Node) -> ParallelAxes:
    cut = listed_axes(node)
    return {} if cut is None else {a: {0: a} for a in _all_axes(node) if a not in cut}


def _reduction(node: Node) -> ParallelAxes:
    if (reduced := listed_axes(node)) is None:
        return {}
    kept = [axis for axis in range(len(shape_of(node.inputs[0]))) if axis not in reduced]
    keeps_rank = node.attributes.get("keepdims", 1)
    return {axis if keeps_rank else place: {0: axis} for place, axis in enumerate(kept)}


def _cumulative_sum(node: Node) -> ParallelAxes:
    summed, axes = single_element(node.inputs[1]), _all_axes(node)
    return {} if summed is None else {a: {0: a} for a in axes if a != summed % len(axes)}


def permutation(node: Node) -> list[int]:
    return list(node.attributes.get("perm") or reversed(_all_axes(node)))


def _transpose(node: Node) -> ParallelAxes:
    return {axis: {0: source} for axis, source in enumerate(permutation(node))}


def _view(node: Node) -> ParallelAxes:
    before, after = shape_of(node.inputs[0]), shape_of(node.outputs[0])
    moved = {a: _reshaped(Counter(a, size), before, after) for a, size in enumerate(before)}
    return {
        counter.axis: {0: axis}
        for axis, counter in moved.items()
        if counter and counter.size != 1 and counter.size == after[counter.axis]
    }


def _gather(node: Node) -> ParallelAxes:
    axis, added = axis_of(node), len(shape_of(node.inputs[1]))
    found = {a: {0: a if a < axis else a - added + 1} for a in _all_axes(node)}
    return found | {axis + place: {1: place} for place in range(added)}


def _gather_elements(node: Node) -> ParallelAxes:
    return {a: {1: a} if a == axis_of(node) else {0: a, 1: a} for a in _all_axes(node)}


def _matmul(node: Node) -> ParallelAxes:
    left, right = (len(shape_of(value)) for value in node.inputs)
    if right == 1:
        return {axis: {0: axis} for axis in _all_axes(node)}
    if left == 1:
        return {}
    *stacked, rows, columns = _all_axes(node)
    return _broadcast(node, stacked, [0, 1]) | {rows: {0: left - 2}, columns: {1: right - 1}}


def _gemm(node: Node) -> ParallelAxes:
    return {} if node.attributes.get("transA") else _broadcast(node, [0], [0, 2])


def _rotary_embedding(node: Node) -> ParallelAxes:
    by_token = [1, 2] if node.input(3) is None else [3]
    tokens = len(_all_axes(node)) - 2
    return {0: dict.fromkeys([0, *by_token], 0), tokens: {0: tokens} | dict.fromkeys(by_token, 1)}


def _attention(node: Node) -> ParallelAxes:
    if not is_plain_attention(node):
        return {}
    queries = len(_all_axes(node)) - 2
    found = {0: {0: 0, 1: 0, 2: 0}, queries: {0: queries}}
    mask_rank = 0 if node.input(3) is None else len(shape_of(node.inputs[3]))
    if mask_rank == 4:
        found[0][3] = 0
    if mask_rank >= 2:
        found[queries][3] = mask_rank - 2
    return found


_FINDERS: dict[str, Callable[[Node], ParallelAxes]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(NORMALIZATIONS, _normalization),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys(VIEWS, _view),
    **dict.fromkeys(("Concat", "LogSoftmax", "LpNormalization", "Softmax", "Split"), _along_axis),
    "Attention": _attention,
    "CumSum": _cumulative_sum,
    "Expand": _expand,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "RotaryEmbedding": _rotary_embedding,
    "Slice": _slice,
    "Transpose": _transpose,
}
