"""The fused kernels that torch.nn's attention and encoder layers call in TorchScript.

Eager code can be told to avoid them, but a script has the choice compiled in.
"""

from __future__ import annotations

from torch.utils.weak import WeakTensorKeyDictionary

from onnxsmith.exporter.capture.torchscript.numbers import Operation, Truth, truth_of
from onnxsmith.exporter.operators.tracing import current_tracer
from onnxsmith.exporter.torch_internals import Tensor, torch

functional = torch.nn.functional
_KEY_PADDING = 1  # a `mask_type`; the other masks broadcast to the scores as they are

# A nested tensor stays padded. This has its padding mask.
_PADDING = WeakTensorKeyDictionary()


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None,
    need_weights: bool,
    average_weights: bool,
    mask_type: int | None,
) -> tuple[Tensor, Tensor | None]:
    q, k, v = (
        functional.linear(*parts).unflatten(-1, (heads, -1)).transpose(1, 2)
        for parts in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    scores = (q * (width // heads) ** -0.5) @ k.transpose(2, 3)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(mask.bool(), float("-inf"))
    weights = scores.softmax(-1)
    result = functional.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return result, None
    return result, weights.mean(1) if average_weights else weights


def _encoder_layer(
    source: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    first_scale: Tensor,
    first_shift: Tensor,
    second_scale: Tensor,
    second_shift: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None,
    mask_type: int | None,
) -> Tensor:
    if source in _PADDING:
        mask, mask_type = _PADDING[source], _KEY_PADDING

    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _attention(x, x, x, width, heads, *weights, mask, False, False, mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        activation = functional.gelu if use_gelu else functional.relu
        hidden = activation(functional.linear(x, up_weight, up_bias))
        return functional.linear(hidden, down_weight, down_bias)

    x = source
    blocks = (attend, first_scale, first_shift), (feed_forward, second_scale, second_shift)
    for block, scale, shift in blocks:
        if norm_first:
            x = x + block(functional.layer_norm(x, [width], scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), [width], scale, shift, epsilon)
    if source in _PADDING:
        _PADDING[x] = mask
    return x


def _is_left_aligned(x: Tensor, kept: Tensor) -> Truth:
    return truth_of(~(kept[:, 1:] & ~kept[:, :-1]).any())


def _nested(x: Tensor, kept: Tensor, check: bool) -> Tensor:
    """Each sequence keeps as many of its first rows as the mask's first run has."""
    nested = x.clone()
    _PADDING[nested] = (~kept).cumsum(1) > 0
    return nested


def _padded(x: Tensor, fill: float, sizes: list[int] | None) -> Tensor:
    if x not in _PADDING or sizes is None:
        message = "a nested tensor cannot be exported, outside the fused TransformerEncoder"
        raise current_tracer().error("torchscript-unsupported", message)
    return x.masked_fill(_PADDING[x][..., None], fill)


OPERATIONS: dict[str, Operation] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_nested_tensor_from_mask_left_aligned": _is_left_aligned,
    "_nested_tensor_from_mask": _nested,
    "to_padded_tensor": _padded,
}
