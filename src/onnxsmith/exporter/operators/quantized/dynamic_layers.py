"""Dynamically quantized layers, whose weights are packed in script objects, and fused observers."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.operators.tracing import current_tracer
from onnxsmith.exporter.torch_internals import torch, untraced

Layer = Callable[[Any], Any]
_SMALLEST_SCALE = 6.1e-5  # as in torch's kernels


@decomposes(aten.fused_moving_avg_obs_fake_quant)
def fused_fake_quantize(
    x: Any,
    observing: Any,
    quantizing: Any,
    least: Any,
    most: Any,
    scale: Any,
    zero: Any,
    averaging: float,
    low: int,
    high: int,
    axis: int,
    per_channel: bool = False,
    symmetric: bool = False,
) -> Any:
    tracer = current_tracer()
    if observing.item():
        fix = "call model.apply(torch.ao.quantization.disable_observer) first"
        raise tracer.error("unsupported-write", "a quantization observer is still learning", fix)
    if not quantizing.item():
        return x.clone()
    # Torch takes the grid from the observed range anew on each call, so let it.
    state = [
        tracer.memory.value_of(tensor)
        for tensor in (observing, quantizing, least, most, scale, zero)
    ]
    with untraced():
        state = [tensor.clone() for tensor in state if tensor is not None]
        options = averaging, low, high, 0, per_channel, symmetric
        aten.fused_moving_avg_obs_fake_quant(torch.zeros(state[2].numel(), 1), *state, *options)
    scale, zero = map(tracer.memory.literal, state[4:])
    if per_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero, axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero, low, high)


def _unpacked(packed: Any) -> list[Any]:
    """The transposed weight, the bias, and if the weight is integers their scales and zeros."""
    with untraced(), warnings.catch_warnings(action="ignore"):
        weight, bias = packed.unpack()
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


def _quantized(x: Any, reduce_range: bool) -> tuple[Any, Any, Any]:
    """Bytes, their scale and their zero point, chosen as torch's dynamic kernels choose them."""
    steps = 127 if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
    ends = torch.cat([x.flatten(), x.new_zeros(1)]).aminmax()
    least, most = (end.double() for end in ends)
    scale = torch.where(most > least, (most - least) / steps, 0.1)
    zero = (-least / scale).round().float()
    scale = scale.clamp(min=_SMALLEST_SCALE).float()
    return (x * scale.reciprocal() + zero).round().clamp(0, 255).byte(), scale, zero.int()


def _layer(packed: Any, reduce_range: bool) -> Layer:
    weight, bias, *grid = _unpacked(packed)

    def integer_product(x: Any) -> Any:
        scales, zeros = grid
        q, scale, zero = _quantized(x, reduce_range)
        sums = aten._int_mm(q.reshape(-1, q.shape[-1]), weight).view(*q.shape[:-1], weight.shape[1])
        sums = sums - zero * column_sums
        if zeros.any():
            sums = sums - (q.int() - zero).sum(-1, keepdim=True, dtype=torch.int32) * zeros.int()
        return sums.float() * (scale * scales)

    def layer(x: Any) -> Any:
        product = integer_product(x) if grid else x @ weight
        return product if bias is None else product + bias

    if grid:
        tracer = current_tracer()
        column_sums = tracer.memory.literal(
            tracer.memory.value_of(weight.sum(0, dtype=torch.int32))
        )
    return layer


@decomposes("quantized::linear_dynamic", "quantized::linear_dynamic_fp16")
def linear(x: Any, packed: Any, reduce_range: bool = False) -> Any:
    return _layer(packed, reduce_range)(x)


@decomposes("quantized::linear_relu_dynamic", "quantized::linear_relu_dynamic_fp16")
def linear_relu(*args: Any, **options: Any) -> Any:
    return linear(*args, **options).relu()


def _lstm_step(projected: Any, recurrent: Layer, hidden: Any, cell: Any) -> list[Any]:
    admit, forget, candidate, emit = (projected + recurrent(hidden)).chunk(4, -1)
    cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return [emit.sigmoid() * cell.tanh(), cell]


def _gru_step(projected: Any, recurrent: Layer, hidden: Any) -> list[Any]:
    new, old = projected.chunk(3, -1), recurrent(hidden).chunk(3, -1)
    reset, keep = (new[0] + old[0]).sigmoid(), (new[1] + old[1]).sigmoid()
    candidate = (new[2] + reset * old[2]).tanh()
    return [(hidden - candidate) * keep + candidate]


@decomposes("quantized::quantized_lstm_cell_dynamic")
def lstm_cell(x: Any, state: Any, first: Any, second: Any, *biases: Any) -> Any:
    return tuple(_lstm_step(linear(x, first, True), _layer(second, True), *state))


@decomposes("quantized::quantized_gru_cell_dynamic")
def gru_cell(x: Any, hidden: Any, first: Any, second: Any, *biases: Any) -> Any:
    return _gru_step(linear(x, first, True), _layer(second, True), hidden)[0]


@decomposes("quantized::quantized_rnn_tanh_cell_dynamic")
def tanh_cell(x: Any, hidden: Any, first: Any, second: Any, *biases: Any) -> Any:
    return (linear(x, first, True) + linear(hidden, second, True)).tanh()


@decomposes("quantized::quantized_rnn_relu_cell_dynamic")
def relu_cell(x: Any, hidden: Any, first: Any, second: Any, *biases: Any) -> Any:
    return (linear(x, first, True) + linear(hidden, second, True)).relu()


def _direction(step: Any, x: Any, state: Sequence[Any], parameters: Any, backward: bool) -> Any:
    """The last state of one direction of one layer, then its output at every step."""
    with untraced():
        *_, flags, packed = parameters.__getstate__()[0]
    project, recurrent = (_layer(weights, any(flags)) for weights in packed)

    def advance(*values: Any) -> list[Any]:
        following = step(values[-1], recurrent, *values[:-1])
        return [*following, following[0]]

    projected = project(x).flip(0) if backward else project(x)
    *last, y = current_tracer().scan(advance, state, [projected])
    return last, y.flip(0) if backward else y


def _recurrent(
    step: Any, x: Any, state: Any, parameters: Any, *settings: Any, **options: Any
) -> Any:
    """Each step quantizes its hidden state anew, which ONNX's own recurrent operators cannot."""
    *_, bidirectional, batch_first = settings
    x, states = x.transpose(0, 1) if batch_first else x, state if step is _lstm_step else [state]
    finals, sides = [], 1 + bidirectional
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
