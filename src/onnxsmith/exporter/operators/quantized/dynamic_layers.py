"""Dynamically quantized layers, whose weights are packed in script objects, and fused observers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.operators.tracing import current_tracer
from onnxsmith.exporter.torch_internals import Tensor, torch, untraced

Layer = Callable[[Tensor], Tensor]
Cell = Callable[
    ..., list[Tensor]
]  # from the projected input, a layer and the state, the next state
_SMALLEST_SCALE = 6.1e-5  # as in torch's kernels


@decomposes(aten.fused_moving_avg_obs_fake_quant)
def fused_fake_quantize(
    x: Tensor,
    observing: Tensor,
    quantizing: Tensor,
    least: Tensor,
    most: Tensor,
    scale: Tensor,
    zero: Tensor,
    averaging: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> Tensor:
    tracer = current_tracer()
    if observing.item():
        fix = "call model.apply(torch.ao.quantization.disable_observer) first"
        raise tracer.error("unsupported-write", "a quantization observer is still learning", fix)
    if not quantizing.item():
        return x.clone()
    # Torch takes the grid from the observed range anew on each call, so let it.
    values = [
        tracer.memory.value_of(tensor)
        for tensor in (observing, quantizing, least, most, scale, zero)
    ]
    with untraced():
        state = [tensor.clone() for tensor in values if tensor is not None]
        options = averaging, low, high, 0, per_channel, symmetric
        aten.fused_moving_avg_obs_fake_quant(torch.zeros(state[2].numel(), 1), *state, *options)
    scale, zero = map(tracer.memory.literal, state[4:])
    if per_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)


def _unpacked(packed: torch.ScriptObject) -> list[Any]:
    """The transposed weight, the bias, and if the weight is integers their scales and zeros."""
    with untraced(), warnings.catch_warnings(action="ignore"):
        weight, bias = packed.unpack()  # type: ignore[attr-defined]
        if not weight.is_quantized:
            parts = [weight.T, bias]
        elif weight.qscheme() in (torch.per_tensor_affine, torch.per_tensor_symmetric):
            grid = torch.tensor(weight.q_scale()), torch.tensor(weight.q_zero_point())
            parts = [weight.int_repr().T, bias, *grid]
        else:
            grid = weight.q_per_channel_scales().float(), weight.q_per_channel_zero_points()
            parts = [weight.int_repr().T, bias, *grid]
    literal = current_tracer().memory.literal
    return [part if part is None else literal(part) for part in parts]


def _quantized(x: Tensor, reduce_range: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Bytes, their scale and their zero point, chosen as torch's dynamic kernels choose them."""
    steps = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    ends = torch.cat([x.flatten(), x.new_zeros(1)]).aminmax()
    least, most = (end.double() for end in ends)
    scale = torch.where(most > least, (most - least) / steps, 0.1)
    zero = (-least / scale).round().float()
    scale = scale.clamp(min=_SMALLEST_SCALE).float()
    return (x * scale.reciprocal() + zero).round().clamp(0, 255).byte(), scale, zero.int()


def _layer(packed: torch.ScriptObject, reduce_range: bool) -> Layer:
    weight, bias, *grid = _unpacked(packed)

    def integer_product(x: Tensor) -> Tensor:
        scales, zeros = grid
        q, scale, zero = _quantized(x, reduce_range)
        sums = aten._int_mm(q.reshape(-1, q.shape[-1]), weight).view(*q.shape[:-1], weight.shape[1])
        sums = sums - zero * column_sums
        if zeros.any():
            sums = sums - (q.int() - zero).sum(-1, keepdim=True, dtype=torch.int32) * zeros.int()
        return sums.float() * (scale * scales)

    def layer(x: Tensor) -> Tensor:
        product = integer_product(x) if grid else x @ weight
        return product if bias is None else product + bias

    if grid:
        tracer = current_tracer()
        sums = tracer.memory.value_of(weight.sum(0, dtype=torch.int32))
        assert sums is not None  # no input reaches a weight
        column_sums = tracer.memory.literal(sums)
    return layer


@decomposes("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")
def linear(x: Tensor, packed: torch.ScriptObject, reduce_range: bool = False) -> Tensor:
    return _layer(packed, reduce_range)(x)


@decomposes("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")
def linear_relu(x: Tensor, packed: torch.ScriptObject, reduce_range: bool = False) -> Tensor:
    return linear(x, packed, reduce_range).relu()


def _lstm_step(projected: Tensor, recurrent: Layer, hidden: Tensor, cell: Tensor) -> list[Tensor]:
    admit, forget, candidate, emit = (projected + recurrent(hidden)).chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru_step(projected: Tensor, recurrent: Layer, hidden: Tensor) -> list[Tensor]:
    new, old = projected.chunk(3, -1), recurrent(hidden).chunk(3, -1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return [(hidden - candidate) * keep + candidate]


@decomposes("quantized::quantized_lstm_cell_dynamic")
def lstm_cell(
    x: Tensor,
    state: Sequence[Tensor],
    first: torch.ScriptObject,
    second: torch.ScriptObject,
    *biases: object,
) -> tuple[Tensor, ...]:
    return tuple(_lstm_step(linear(x, first, True), _layer(second, True), *state))


@decomposes("quantized::quantized_gru_cell_dynamic")
def gru_cell(
    x: Tensor,
    hidden: Tensor,
    first: torch.ScriptObject,
    second: torch.ScriptObject,
    *biases: object,
) -> Tensor:
    return _gru_step(linear(x, first, True), _layer(second, True), hidden)[0]


@decomposes("quantized::quantized_rnn_tanh_cell_dynamic")
def tanh_cell(
    x: Tensor,
    hidden: Tensor,
    first: torch.ScriptObject,
    second: torch.ScriptObject,
    *biases: object,
) -> Tensor:
    return (linear(x, first, True) + linear(hidden, second, True)).tanh()


@decomposes("quantized::quantized_rnn_relu_cell_dynamic")
def relu_cell(
    x: Tensor,
    hidden: Tensor,
    first: torch.ScriptObject,
    second: torch.ScriptObject,
    *biases: object,
) -> Tensor:
    return (linear(x, first, True) + linear(hidden, second, True)).relu()


def _direction(
    step: Cell, x: Tensor, state: Sequence[Tensor], parameters: Any, backward: bool
) -> tuple[list[Tensor], Tensor]:
    """The last state of one direction of one layer, then its output at every step."""
    with untraced():
        *_, flags, packed = parameters.__getstate__()[0]
    project, recurrent = (_layer(weights, any(flags)) for weights in packed)

    def advance(*values: Tensor) -> list[Tensor]:
        following = step(values[-1], recurrent, *values[:-1])
        return [*following, following[0]]

    projected = project(x).flip(0) if backward else project(x)
    *last, y = current_tracer().scan(advance, state, [projected])
    return last, y.flip(0) if backward else y


def _recurrent(
    step: Cell,
    x: Tensor,
    state: Tensor | Sequence[Tensor],
    parameters: Sequence[torch.ScriptObject],
    *settings: object,
    **options: object,
) -> tuple[Tensor, ...]:
    """Each step quantizes its hidden state anew, which ONNX's own recurrent operators cannot."""
    *_, bidirectional, batch_first = settings
    x = x.transpose(0, 1) if batch_first else x
    states = [state] if isinstance(state, Tensor) else state
    finals, sides = [], 2 if bidirectional else 1
    for first in range(0, len(parameters), sides):
        runs = [
            _direction(step, x, [part[i] for part in states], parameters[i], i > first)
            for i in range(first, first + sides)
        ]
        finals += [last for last, _ in runs]
        x = torch.cat([y for _, y in runs], -1)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


decomposes(aten.quantized_lstm.input)(functools.partial(_recurrent, _lstm_step))
decomposes(aten.quantized_gru.input)(functools.partial(_recurrent, _gru_step))
