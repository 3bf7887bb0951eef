"""Where a model is to run, and what follows from that. Users name a target by a string."""

from __future__ import annotations

from onnxsmith.optimizer import runtime_fusions
from onnxsmith.optimizer.pipeline import TargetFusions
from onnxsmith.targets.precisions import bad_option
from onnxsmith.targets.target import IntegerWeights, Target
from onnxsmith.targets.web import WEB

__all__ = ["ONNX", "ONNXRUNTIME", "TARGETS", "WEB", "IntegerWeights", "Target", "target_named"]

ONNX = Target("onnx")
ONNXRUNTIME = Target(
    "onnxruntime",
    fusions=TargetFusions(
        opset=runtime_fusions.OPSET,
        before_inference=[runtime_fusions.read_sums],
        preparing=runtime_fusions.PREPARING,
        skips_dead_work=True,
        rules=runtime_fusions.RULES,
        passes={"share_cache": runtime_fusions.share_cache},
    ),
    integer_weights=IntegerWeights.MATMUL_NBITS,
    serves_genai=True,
)
TARGETS = {target.name: target for target in (ONNX, ONNXRUNTIME, WEB)}


def target_named(name: str) -> Target:
    if not isinstance(name, str) or name not in TARGETS:
        raise bad_option(f"target must be one of {', '.join(TARGETS)}, not {name!r}")
    return TARGETS[name]
