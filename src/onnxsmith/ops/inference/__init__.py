"""Symbolic type and shape inference."""

from __future__ import annotations

from collections.abc import Mapping

from onnxsmith.ir import Node


def infer_node(node: Node, opset_imports: Mapping[str, int]) -> None:
    """Give the node's outputs their types, shapes and symbolic values.

    A size that cannot be told becomes a new anonymous symbol, never None.
    """
