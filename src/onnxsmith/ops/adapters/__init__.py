"""Respelling an operator for another opset version."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from onnxsmith.ir import Value
from onnxsmith.ops.opsets import Op

if TYPE_CHECKING:
    from onnxsmith.ops.builder import GraphBuilder


def adapt(
    builder: GraphBuilder,
    operator: Op,
    inputs: list[Value | None],
    attributes: dict[str, Any],
    outputs: int,
) -> Sequence[Value]:
    """Build what `operator` means in its own opset, with the operators of the builder's."""
    return builder.add_node(
        operator.opset.domain, operator.name, inputs, attributes, outputs
    ).outputs
