"""The one function of torchvision that loops over data in Python."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext

from onnxsmith.exporter.torch_internals import Tensor, patched


def loopless_batched_nms() -> AbstractContextManager[None]:
    """Past 1000 boxes, `batched_nms` takes each class in turn. Move the classes apart instead."""
    if (boxes := sys.modules.get("torchvision.ops.boxes")) is None:
        return nullcontext()

    def moved_apart(corners: Tensor, scores: Tensor, classes: Tensor, threshold: float) -> Tensor:
        span = corners.max() - corners.min() + 1
        return boxes.nms(corners + classes.to(corners)[:, None] * span, scores, threshold)

    return patched(boxes, "_batched_nms_vanilla", moved_apart)
