"""Rules that build ONNX Runtime's own operators, for `target="onnxruntime"`.

They start from the standard operators of `OPSET`, which the standard fusions have found.
"""

from onnxsmith.optimizer.runtime_fusions import attention, empty_rows, layers, projections, ramps
from onnxsmith.optimizer.runtime_fusions.common import fused_operators
from onnxsmith.optimizer.runtime_fusions.kernel_check import check_attention_kernel
from onnxsmith.optimizer.runtime_fusions.shared_cache import can_share_cache, read_sums, share_cache
from onnxsmith.rewriter import Rule

__all__ = [
    "OPSET",
    "PREPARING",
    "RULES",
    "can_share_cache",
    "check_attention_kernel",
    "fused_operators",
    "read_sums",
    "share_cache",
]

OPSET = 23
# These run with the standard fusions.
PREPARING: list[Rule] = [*empty_rows.RULES, *ramps.RULES]
RULES: list[Rule] = [*attention.RULES, *projections.RULES, *layers.RULES]
