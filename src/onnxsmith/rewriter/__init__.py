"""Patterns, the worklist driver that applies rules, and helpers for rule writers."""

from onnxsmith.rewriter.constants import (
    constant_array,
    constant_tensor,
    int_list,
    is_int_list,
    is_near,
    is_scalar,
    single_element,
)
from onnxsmith.rewriter.display import backward_slice, format_nodes, forward_slice
from onnxsmith.rewriter.driver import Rewriter, rewrite
from onnxsmith.rewriter.explain import Miss, why_not
from onnxsmith.rewriter.functions import as_function, call_function
from onnxsmith.rewriter.match import Match
from onnxsmith.rewriter.patterns import Pattern, either, near
from onnxsmith.rewriter.rules import Rule, rule
from onnxsmith.rewriter.shapes import get_dim, has_rank, same_dim, same_shape

__all__ = [
    "Match",
    "Miss",
    "Pattern",
    "Rewriter",
    "Rule",
    "as_function",
    "backward_slice",
    "call_function",
    "constant_array",
    "constant_tensor",
    "either",
    "format_nodes",
    "forward_slice",
    "get_dim",
    "has_rank",
    "int_list",
    "is_int_list",
    "is_near",
    "is_scalar",
    "near",
    "rewrite",
    "rule",
    "same_dim",
    "same_shape",
    "single_element",
    "why_not",
]
