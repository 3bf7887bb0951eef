"""Transposes, indices and padding that the runtime moves or fuses wrongly."""

from __future__ import annotations

from onnxsmith.ir import Dim, Node, Value, dims
from onnxsmith.ops import op
from onnxsmith.optimizer.workarounds.adjacency import fence_input, follows_transpose, sources
from onnxsmith.rewriter import Match, get_dim, has_rank, int_list, rule, single_element


@rule.on("MatMul", since=7)
def multiply_by_column(node: Node, match: Match) -> Value | None:
    """MatmulTransposeFusion builds a FusedMatMul, which ignores transA beside a vector."""
    matrix, vector = node.inputs
    if matrix is None or not has_rank(vector, 1) or has_rank(matrix, 1):
        return None
    if not follows_transpose(matrix, match):
        return None
    last = -1 if matrix.rank is None else matrix.rank - 1  # old opsets take no negative axis
    return op.Squeeze(op.MatMul(matrix, op.Unsqueeze(vector, [1])), [last])


@rule.on("Gather", since=11)
def keep_gathered_range(node: Node) -> bool | None:
    """GatherToSliceFusion slices by a Range's bounds, but a Slice wraps and clamps them."""
    size = get_dim(node.inputs[0], node.attributes.get("axis", 0))
    for made in sources(node.inputs[1], "Range"):
        start, stop, step = map(_as_size, made.inputs)
        pairs = (0, start), (0, stop), (stop, size), (1, step)
        if not all(a is not None and b is not None and dims.less_equal(a, b) for a, b in pairs):
            return fence_input(node, 1)
    return None


@rule.on("Expand", since=10)
def empty_before_expanding(node: Node) -> bool | None:
    """ExpandElimination takes an Expand from size 1 to size 0 for one that changes nothing."""
    x, target = node.inputs
    sizes = int_list(target) or []
    if x is None or x.rank is None or len(sizes) > x.rank:
        return None
    first = x.rank - len(sizes)
    axes = [axis for axis, size in enumerate(sizes, first) if size == 0 and get_dim(x, axis) != 0]
    if not axes:
        return None
    node.replace_input_with(0, op.Slice(x, [0] * len(axes), [0] * len(axes), axes))
    return True


@rule.on("Pad", since=18)
def pad_every_axis(node: Node, match: Match) -> bool | None:
    """TransposeOptimizer reorders a Pad's amounts as if it had no `axes`."""
    x, amounts, axes = node.inputs[0], node.inputs[1], int_list(node.input(3))
    if x is None or not x.rank or axes is None or not follows_transpose(x, match):
        return None
    places = [2 * len(axes)] * (2 * x.rank)  # of a zero after the amounts
    for place, axis in enumerate(axes):
        places[axis % x.rank] = place
        places[axis % x.rank + x.rank] = place + len(axes)
    if (known := int_list(amounts)) is not None:
        full = match.builder.literal([[*known, 0][place] for place in places], None)
    else:
        full = op.Gather(op.Concat(amounts, [0], axis=0), places)
    node.set_inputs([x, full] if node.inputs[2] is None else [x, full, node.inputs[2]])
    return True


@rule.on("Resize", since=18)
def resize_every_axis(node: Node, match: Match) -> bool | None:
    """TransposeOptimizer reorders a Resize's sizes as if it had no `axes`."""
    x, sizes, axes = node.inputs[0], node.input(3), node.attributes.get("axes")
    is_plain = node.attributes.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if x is None or not x.rank or sizes is None or axes is None or node.input(1) is not None:
        return None
    if not is_plain or not follows_transpose(x, match):
        return None
    places = list(range(x.rank))
    for place, axis in enumerate(axes, x.rank):
        places[axis] = place
    node.replace_input_with(3, op.Gather(op.Concat(op.Shape(x), sizes, axis=0), places))
    del node.attributes["axes"]
    return True


@rule.on("Conv", since=7)
def keep_padded_kernel(node: Node) -> bool | None:
    """PadFusion takes a padded weight for a padded input."""
    return fence_input(node, 1) if sources(node.inputs[1], "Pad") else None


def _as_size(scalar: Value | None) -> Dim | None:
    return scalar.symbolic[0] if scalar is not None and scalar.symbolic else single_element(scalar)


RULES = [
    multiply_by_column,
    keep_gathered_range,
    empty_before_expanding,
    pad_every_axis,
    resize_every_axis,
    keep_padded_kernel,
]
