"""Where a model is to run, and what follows from that. Users name a target by a string."""

from __future__ import annotations

from onnxsmith.targets.precisions import bad_option
from onnxsmith.targets.target import IntegerWeights, Target

__all__ = ["ONNX", "TARGET_NAMES", "IntegerWeights", "Target", "target_named"]

ONNX = Target("onnx")
TARGET_NAMES = ("onnx", "onnxruntime", "web")


def target_named(name: str) -> Target:
    """A target's fusions are imported only when it is asked for."""
    match name:
        case "onnx":
            return ONNX
        case "onnxruntime":
            from onnxsmith.targets.onnxruntime import ONNXRUNTIME

            return ONNXRUNTIME
        case "web":
            from onnxsmith.targets.web import WEB

            return WEB
    raise bad_option(f"target must be one of {', '.join(TARGET_NAMES)}, not {name!r}")
