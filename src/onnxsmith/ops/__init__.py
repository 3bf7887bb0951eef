"""What ONNX operators mean: schemas, the builder, adapters, shape inference and evaluation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from onnxsmith._lazy import lazy_names
from onnxsmith.ops import direct_calls

if TYPE_CHECKING:
    from onnxsmith.ops.opsets import Op

__getattr__, __dir__, __all__ = lazy_names(__name__)


def _call_eagerly(
    operator: Op, inputs: Sequence[object], attributes: dict[str, object], outputs: int | None
) -> Sequence[object]:
    from onnxsmith.ops.runtime.eager import call_directly

    return call_directly(operator, inputs, attributes, outputs)


direct_calls.handler = _call_eagerly
