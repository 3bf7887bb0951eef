"""ONNX Runtime, with its own fused and quantized operators."""

from __future__ import annotations

from onnxsmith.optimizer import runtime_fusions
from onnxsmith.optimizer.pipeline import TargetFusions
from onnxsmith.targets.target import IntegerWeights, Target

ONNXRUNTIME = Target(
    "onnxruntime",
    fusions=TargetFusions(
        opset=runtime_fusions.OPSET,
        before_inference=[runtime_fusions.read_sums],
        preparing=runtime_fusions.PREPARING,
        skips_dead_work=True,
        rules=runtime_fusions.RULES,
        passes={
            "share_cache": runtime_fusions.share_cache,
            "check_attention_kernel": runtime_fusions.check_attention_kernel,
        },
    ),
    integer_weights=IntegerWeights.MATMUL_NBITS,
    serves_genai=True,
)
