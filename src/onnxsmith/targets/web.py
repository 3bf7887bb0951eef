"""What transformers.js can run: ONNX Runtime 1.30 under Node, and its builds for browsers."""

from __future__ import annotations

from onnxsmith.ir import DataType, Value
from onnxsmith.ops import op
from onnxsmith.optimizer import runtime_fusions
from onnxsmith.optimizer.fusions.operands import once
from onnxsmith.optimizer.pipeline import TargetFusions
from onnxsmith.optimizer.runtime_fusions import attention, layers
from onnxsmith.rewriter import Match, get_dim, rule, same_dim
from onnxsmith.targets.target import IntegerWeights, Target


@rule(lambda q, k, v, mask, **attributes: op.Attention(q, k, v, mask, **attributes), since=23)
def fold_query_groups(
    q: Value, k: Value, v: Value, mask: Value | None, attributes: dict[str, object], match: Match
) -> Value | None:
    """The query heads that share a key head are one head with that many times the queries.

    MultiHeadAttention can then serve, and no key is repeated. GroupQueryAttention before version
    1.32 takes several new tokens after a past only for a batch of one.
    """
    heads, groups = get_dim(q, 1), get_dim(k, 1)
    if q.shape is None or q.rank != 4 or attributes.get("is_causal"):
        return None
    batch, _, length, width = q.shape
    result_width = get_dim(v, 3)
    if not (isinstance(heads, int) and isinstance(groups, int) and heads > groups):
        return None
    if length is None or not match.can_compute(batch, length, width, result_width):
        return None
    copies = heads // groups
    if mask is not None:
        if mask.rank != 4 or get_dim(mask, 1) != 1 or not same_dim(get_dim(mask, 2), length):
            return None
        mask = once(match, (mask, copies), lambda: op.Concat(*[mask] * copies, axis=2))
    folded = op.Reshape(q, [0, groups, copies * length, width])
    kept = {name: x for name, x in attributes.items() if not name.endswith("_num_heads")}
    return op.Reshape(op.Attention(folded, k, v, mask, **kept), [0, heads, length, result_width])


WEB = Target(
    "web",
    fusions=TargetFusions(
        opset=runtime_fusions.OPSET,
        before_inference=[runtime_fusions.read_sums],
        preparing=runtime_fusions.PREPARING,
        rules=[fold_query_groups, attention.fuse_multi_head_attention, *layers.RULES],
    ),
    integer_weights=IntegerWeights.MATMUL_NBITS,
    rounds_activations=False,
    serves_transformers_js=True,
    missing_types=(DataType.DOUBLE, DataType.BFLOAT16, DataType.INT16, DataType.UINT16),
)
