"""Gelu, Swish, HardSwish and Mish."""

from __future__ import annotations

import itertools
import math

from onnxsmith.ir import Value
from onnxsmith.ops import op
from onnxsmith.ops.fused_types import FUSED_TYPES
from onnxsmith.optimizer.fusions.operands import factor
from onnxsmith.rewriter import Match, Pattern, either, near, rule


def product(*factors: Pattern | float) -> Pattern | float:
    """In a pattern: the factors multiplied in any order and grouping."""
    if len(factors) == 1:
        return factors[0]
    groupings = {}
    for size in range(1, len(factors) // 2 + 1):
        for chosen in itertools.combinations(range(len(factors)), size):
            left = [factors[i] for i in chosen]
            right = [x for i, x in enumerate(factors) if i not in chosen]
            unordered = frozenset(tuple(sorted(map(id, side))) for side in (left, right))
            groupings[unordered] = left, right
    return either(*(product(*left) * product(*right) for left, right in groupings.values()))


def _gated(x: Pattern, curve: Pattern) -> Pattern:
    """x * (1 + curve) / 2"""
    gate = 1 + curve
    return either(product(x, 0.5, gate), x * gate / 2, x / 2 * gate, x * (gate / 2))


def _erf_gelu(x: Pattern) -> Pattern:
    return _gated(x, op.Erf(either(x / near(math.sqrt(2)), x * near(math.sqrt(0.5)))))


def _tanh_gelu(x: Pattern) -> Pattern:
    scale, c = near(math.sqrt(2 / math.pi)), near(0.044715)
    cubic = either(c * x**3, product(c, x, x, x))
    quadratic = either(c * x**2, product(c, x, x))
    return _gated(x, op.Tanh(either(scale * (x + cubic), product(scale, x, 1 + quadratic))))


@rule(_erf_gelu, since=20, exclusive=True)
def fuse_gelu(x: Value) -> Value | None:
    return op.Gelu(x) if x.dtype in FUSED_TYPES else None


@rule(_tanh_gelu, since=20, exclusive=True)
def fuse_tanh_gelu(x: Value) -> Value | None:
    return op.Gelu(x, approximate="tanh") if x.dtype in FUSED_TYPES else None


@rule(lambda x, alpha: x * op.Sigmoid(either(x, x * alpha)), since=24, exclusive=True)
def fuse_swish(x: Value, alpha: Value | None, match: Match) -> Value | None:
    slope = 1.0 if alpha is None else factor(alpha, x)
    # ONNX Runtime loads Swish in opset 24 only.
    if slope is None or x.dtype not in FUSED_TYPES or match.opset_version != 24:
        return None
    return op.Swish(x, alpha=None if slope == 1 else slope)


def _hard_swish(x: Pattern) -> Pattern:
    ramp = op.Clip(x + 3, 0, 6)
    gate = either(op.HardSigmoid(x, alpha=1 / 6), ramp / 6)
    return either(x * gate, x * ramp / 6, product(x, ramp, near(1 / 6)))


@rule(_hard_swish, since=14, exclusive=True)
def fuse_hard_swish(x: Value) -> Value | None:
    return op.HardSwish(x) if x.dtype in FUSED_TYPES else None


@rule(lambda x: x * op.Tanh(op.Softplus(x)), since=18, exclusive=True)
def fuse_mish(x: Value) -> Value | None:
    return op.Mish(x) if x.dtype in FUSED_TYPES else None


RULES = [fuse_gelu, fuse_tanh_gelu, fuse_swish, fuse_hard_swish, fuse_mish]
