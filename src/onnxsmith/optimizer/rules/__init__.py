"""The optimizer's rules, in the order in which they are tried at a node."""

from onnxsmith.optimizer.rules import (
    arithmetic,
    casts,
    folding,
    linear,
    no_ops,
    reshapes,
    sequences,
    slices,
    transposes,
    weights,
)
from onnxsmith.optimizer.rules.common_subexpressions import merge_duplicate_nodes
from onnxsmith.optimizer.rules.folding import GROWTH_LIMIT
from onnxsmith.rewriter import Rule

__all__ = ["FINISHING", "GROWTH_LIMIT", "simplifying_rules"]

# These run after the fusions, whose patterns they would hide.
FINISHING = [*linear.FINISHING, *weights.FINISHING, *arithmetic.FINISHING, *slices.FINISHING]


def simplifying_rules(growth_limit: int = GROWTH_LIMIT) -> list[Rule]:
    """The rules that bring a graph to the plain form that fusions look for."""
    return [
        merge_duplicate_nodes,
        folding.folding_rule(growth_limit),
        folding.decide_comparisons,
        folding.inline_constant_if,
        *no_ops.RULES,
        *casts.RULES,
        *transposes.RULES,
        *linear.RULES,
        *reshapes.RULES,
        *slices.RULES,
        *arithmetic.RULES,
        *sequences.RULES,
    ]
