"""RNN, GRU and LSTM layers and cells. Projections and float64 take a loop over the cell."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from onnxsmith.exporter.operators.aten.products import linear
from onnxsmith.exporter.operators.nn.dropout import dropout
from onnxsmith.exporter.operators.registry import Float, aten, lowers, require_at_least
from onnxsmith.exporter.operators.support.axes import (
    concatenated,
    narrowed,
    permuted,
    positions,
    with_shape,
)
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.operators.support.numerics import where
from onnxsmith.exporter.operators.support.shapes import reshape, shape
from onnxsmith.ir import DataType, Value, dims
from onnxsmith.ops import loop, op

State = Sequence[Value]  # the hidden state, and for an LSTM the cell state


def _lstm_step(given: Value, fed_back: Value, state: State) -> State:
    admit, forget, new, emit = op.Split(given + fed_back, axis=-1, num_outputs=4)
    cell = op.Sigmoid(forget) * state[1] + op.Sigmoid(admit) * op.Tanh(new)
    return op.Sigmoid(emit) * op.Tanh(cell), cell


def _gru_step(given: Value, fed_back: Value, state: State) -> State:
    reset, keep, new = op.Split(given, axis=-1, num_outputs=3)
    old = op.Split(fed_back, axis=-1, num_outputs=3)
    new = op.Tanh(new + op.Sigmoid(reset + old[0]) * old[2])
    return [new + op.Sigmoid(keep + old[1]) * (state[0] - new)]


class _Kind(NamedTuple):
    step: Callable[[Value, Value, State], State]
    operator: str
    gates: Sequence[int] = (0,)  # torch's gates in ONNX's order
    activation: str | None = None


KINDS = {
    "lstm": _Kind(_lstm_step, "LSTM", (0, 3, 1, 2)),
    "gru": _Kind(_gru_step, "GRU", (1, 0, 2)),
    "rnn_tanh": _Kind(lambda a, b, _: [op.Tanh(a + b)], "RNN"),
    "rnn_relu": _Kind(lambda a, b, _: [op.Relu(a + b)], "RNN", activation="Relu"),
}


class _Weights(NamedTuple):
    """Those of one direction of one layer."""

    input: Value
    hidden: Value
    input_bias: Value | None = None
    hidden_bias: Value | None = None
    projection: Value | None = None


def _weights_of(parameters: Sequence[Value], has_biases: bool) -> _Weights:
    if has_biases:
        return _Weights(*parameters)
    projection = parameters[2] if len(parameters) > 2 else None
    return _Weights(parameters[0], parameters[1], projection=projection)


def cell(kind: _Kind, x: Value, state: Value | State, *parameters: Value) -> State:
    weights = _Weights(*parameters)
    state = [state] if isinstance(state, Value) else state
    return _step(kind, linear(x, weights.input, weights.input_bias), state, weights)


def _step(kind: _Kind, given: Value, state: State, weights: _Weights) -> State:
    hidden, *rest = kind.step(given, linear(state[0], weights.hidden, weights.hidden_bias), state)
    return [hidden if weights.projection is None else linear(hidden, weights.projection), *rest]


def _by_operator(
    kind: _Kind, x: Value, lengths: Value | None, state: State, directions: Sequence[_Weights]
) -> State:
    size = dims.static(shape(state[0])[2])
    require_at_least(shape(x)[1], 1, "ONNX Runtime's recurrent operators take no empty batch")

    def stacked(*names: str) -> Value:
        parts = [getattr(weights, name) for weights in directions for name in names]
        gates = [narrowed(part, 0, gate * size, size) for part in parts for gate in kind.gates]
        rows = len(names) * len(kind.gates) * size
        return reshape(concatenated(gates, 0), [len(directions), rows, *shape(parts[0])[1:]])

    lengths = None if lengths is None else cast(lengths, DataType.INT32)
    bias = None if directions[0].input_bias is None else stacked("input_bias", "hidden_bias")
    gru_attributes = {"linear_before_reset": 1} if kind.operator == "GRU" else {}
    outputs, *state = getattr(op, kind.operator)(
        x,
        stacked("input"),
        stacked("hidden"),
        bias,
        lengths,
        *state,
        hidden_size=size,
        direction="bidirectional" if len(directions) == 2 else None,
        activations=kind.activation and [kind.activation] * len(directions),
        **gru_attributes,
        _outputs=1 + len(state),
    )
    if len(directions) == 1:
        return op.Squeeze(outputs, [1]), *state
    return reshape(permuted(outputs, [0, 2, 1, 3]), [*shape(x)[:2], 2 * size]), *state


def _one_direction(
    kind: _Kind, x: Value, lengths: Value | None, state: State, weights: _Weights, back: bool
) -> State:
    steps, given = shape(x)[0], linear(x, weights.input, weights.input_bias)

    def advance(turn: Value, *old: Value) -> State:
        time = op.Sub(steps - 1, turn) if back else turn
        new = _step(kind, op.Gather(given, time), old, weights)
        if lengths is None:
            return [*new, new[0]]
        running = time < op.Unsqueeze(lengths, [1])
        return [*(op.Where(running, *pair) for pair in zip(new, old)), where(running, new[0], 0)]

    *last, outputs = loop(steps, advance, [op.Gather(part, int(back)) for part in state])
    outputs = with_shape(outputs, [steps, *shape(last[0])])
    if back:
        outputs = op.Gather(outputs, op.Sub(steps - 1, positions(steps)))
    return outputs, *(op.Unsqueeze(part, [0]) for part in last)


def _by_loop(
    kind: _Kind, x: Value, lengths: Value | None, state: State, directions: Sequence[_Weights]
) -> State:
    outputs, *last = zip(
        *(_one_direction(kind, x, lengths, state, w, i == 1) for i, w in enumerate(directions))
    )
    return concatenated(outputs, 2), *(concatenated(parts, 0) for parts in last)


def layers(
    kind: _Kind,
    lengths: Value | None,
    x: Value,
    state: Value | State,
    parameters: Sequence[Value],
    has_biases: bool,
    depth: int,
    p: Float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
) -> State:
    state = [state] if isinstance(state, Value) else state
    ways = 2 if bidirectional else 1
    each = len(parameters) // (depth * ways)
    groups = [list(parameters[i : i + each]) for i in range(0, len(parameters), each)]
    weights = [_weights_of(group, has_biases) for group in groups]
    looped = weights[0].projection is not None or x.dtype == DataType.DOUBLE or 0 in shape(x)
    order = [1, 0, 2] if batch_first else [0, 1, 2]
    ends = []
    x = permuted(x, order)
    for first in range(0, depth * ways, ways):
        x = dropout(x, p, train and first > 0)
        start = [narrowed(part, 0, first, ways) for part in state]
        layer = _by_loop if looped else _by_operator
        x, *end = layer(kind, x, lengths, start, weights[first : first + ways])
        ends.append(end)
    return permuted(x, order), *(concatenated(parts, 0) for parts in zip(*ends))


@lowers("onnxsmith::padded_rnn", promote="result", keep=["lengths"])
def padded_layers(
    name: str,
    lengths: Value,
    x: Value,
    state: Value | State,
    parameters: Sequence[Value],
    has_biases: bool,
    depth: int,
    p: Float,
    train: bool,
    bidirectional: bool,
) -> State:
    return layers(
        KINDS[name], lengths, x, state, parameters, has_biases, depth, p, train, bidirectional
    )


for _name, _kind in KINDS.items():
    lowers(getattr(aten, _name).input, promote="result")(functools.partial(layers, _kind, None))
    lowers(f"aten::{_name}_cell", promote="result")(functools.partial(cell, _kind))
