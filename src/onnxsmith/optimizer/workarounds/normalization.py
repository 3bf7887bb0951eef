"""Formulas that the runtime mistakes for a normalization over the last axis."""

from __future__ import annotations

from onnxsmith.ir import Node, Value
from onnxsmith.optimizer.workarounds.adjacency import fence_input, sources
from onnxsmith.rewriter import get_dim, int_list, rule, single_element


@rule.on("Div", since=7)
def keep_near_normalization(node: Node) -> bool | None:
    """The LayerNorm fusions look at the operators, but not at all their operands and attributes."""
    dividend, divisor = node.inputs
    if dividend is None or divisor is None:
        return None
    if _mean_powers(dividend):
        return fence_input(node, 0)
    for mean, power in _mean_powers(divisor):
        is_square = power.op_type == "Mul" or single_element(power.inputs[1]) == 2
        differences = [*sources(power.inputs[0], "Sub"), *sources(dividend, "Sub")]
        is_plain = is_square and _keeps_one_axis(mean) and all(map(_is_fit_to_fuse, differences))
        if not is_plain or _is_broadcast(dividend, node.outputs[0]):
            return fence_input(node, 1)
    return None


@rule.on("LayerNormalization")
def keep_sum_before_normalization(node: Node) -> bool | None:
    """SkipLayerNormFusion takes the axis to be the last, and the scale and bias to span it."""
    x, *parameters = node.inputs
    if x is None or x.rank is None or not sources(x, "Add"):
        return None
    is_last = node.attributes.get("axis", -1) in (-1, x.rank - 1)
    is_plain = not any(_last_axes_differ(parameter, x) for parameter in parameters)
    return None if is_last and is_plain else fence_input(node, 0)


def _mean_powers(value: Value | None) -> list[tuple[Node, Node]]:
    """The mean and the power of each Sqrt(mean(power) + epsilon) that `value` may be."""
    return [
        (mean, power)
        for root in sources(value, "Sqrt")
        for total in sources(root.inputs[0], "Add")
        for term in total.inputs
        for mean in sources(term, "ReduceMean")
        for power in sources(mean.inputs[0], "Pow", "Mul")
    ]


def _keeps_one_axis(mean: Node) -> bool:
    axes = mean.attributes.get("axes") or int_list(mean.input(1)) or []
    return len(axes) == 1 and mean.attributes.get("keepdims", 1) == 1


def _is_fit_to_fuse(difference: Node) -> bool:
    """Whether a Sub either has no mean in it, or takes one away as LayerNormalization does."""
    minuend, subtrahend = (sources(operand, "ReduceMean") for operand in difference.inputs)
    if subtrahend and any(map(_casts_to_float, sources(difference.inputs[0], "Cast"))):
        return False  # the Cast would go, and leave integers to normalize
    return not minuend and all(map(_keeps_one_axis, subtrahend))


def _casts_to_float(cast: Node) -> bool:
    return any(x is not None and x.dtype and not x.dtype.is_floating_point() for x in cast.inputs)


def _is_broadcast(dividend: Value, quotient: Value) -> bool:
    """Whether the epsilon adds axes, or the scale and the data differ along the last one."""
    products = [reader for reader in quotient.consumers() if reader.op_type == "Mul"]
    scales = [factor for product in products for factor in product.inputs]
    return dividend.rank != quotient.rank or any(_last_axes_differ(s, quotient) for s in scales)


def _last_axes_differ(parameter: Value | None, x: Value) -> bool:
    sizes = get_dim(parameter, -1), get_dim(x, -1)
    return None not in sizes and sizes.count(1) == 1


RULES = [keep_near_normalization, keep_sum_before_normalization]
