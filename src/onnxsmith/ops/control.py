"""If and Loop from Python functions that build their bodies."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxsmith.ir import DataType, Graph, Value, dims
from onnxsmith.ops.builder import current_builder
from onnxsmith.ops.opsets import op


def subgraph(build: Callable[..., Sequence[object]], inputs: Sequence[Value], name: str) -> Graph:
    """A graph attribute whose outputs are `build(*inputs)`."""
    with current_builder().subgraph(inputs, name) as builder:
        for result in build(*inputs):
            builder.graph.add_output(builder.literal(result))
    return builder.graph


def branch(
    condition: Value,
    then: Callable[[], Sequence[object]],
    otherwise: Callable[[], Sequence[object]],
) -> Sequence[Value]:
    sides: dict[str, object] = {
        "then_branch": subgraph(then, (), "then"),
        "else_branch": subgraph(otherwise, (), "else"),
    }
    return current_builder().call(op.If, [condition], sides, None)


def loop(
    count: object,
    body: Callable[..., Sequence[object]],
    carried: Sequence[object] = (),
    *,
    condition: object = None,
    same_shapes: bool = True,
) -> Sequence[Value]:
    """Run `body(index, *carried)` up to `count` times, or without end if that is None.

    The body returns the next carried values, then any values to stack along a new first axis;
    so does the loop. With a `condition` to start on, the body first returns whether to go on.
    Pass `same_shapes=False` if a carried value can change size.
    """
    builder = current_builder()
    starts = [builder.literal(value) for value in carried]
    inputs = [Value("index", DataType.INT64, ()), Value("go_on", DataType.BOOL, ())]
    for start in starts:
        parameter = Value()
        inputs.append(parameter)
        parameter.type = start.type
        if start.shape is not None and not same_shapes:
            parameter.shape = tuple(dims.symbol() for _ in start.shape)

    def step(index: Value, go_on: Value, *values: Value) -> Sequence[object]:
        results = body(index, *values)
        return [go_on, *results] if condition is None else results

    attributes: dict[str, object] = {"body": subgraph(step, inputs, "body")}
    given = [count, True if condition is None else condition, *starts]
    outputs = builder.call(op.Loop, given, attributes, None)
    if same_shapes:
        for output, start in zip(outputs, starts):
            output.type = start.type
    return outputs
