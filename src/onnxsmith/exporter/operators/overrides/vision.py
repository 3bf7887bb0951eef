"""The one function of torchvision that loops over data in Python."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from onnxsmith.exporter.torch_internals import patched


def loopless_batched_nms() -> AbstractContextManager[None]:
    """Past 1000 boxes, `batched_nms` takes each class in turn. Move the classes apart instead."""
    if (boxes := sys.modules.get("torchvision.ops.boxes")) is None:
        return nullcontext()

    def moved_apart(corners: Any, scores: Any, classes: Any, threshold: float) -> Any:
        span = corners.max() - corners.min() + 1
        return boxes.nms(corners + classes.to(corners)[:, None] * span, scores, threshold)

    return patched(boxes, "_batched_nms_vanilla", moved_apart)
