"""What both passes need to rebuild a part of a graph for fewer rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from onnxsmith import ops
from onnxsmith.ir import Dim, Model, Node, Origin, Value, dims
from onnxsmith.ops import GraphBuilder
from onnxsmith.ops.size_tensors import SizeTensors
from onnxsmith.optimizer.dead_code import remove_dead_code
from onnxsmith.optimizer.dead_work.axes import has_shapes, shape_of

SELECTIONS = frozenset({"Gather", "GatherElements", "GatherND", "Slice"})
_TYPICAL_SIZE = 64


@contextmanager
def editing(model: Model, name: str) -> Iterator[GraphBuilder]:
    """Build at the end of the graph. Afterwards, it is sorted and rid of what nothing reads."""
    graph, size = model.graph, len(model.graph)
    with GraphBuilder(
        graph, model.opset_imports, origin=Origin(rule=name), strict=False
    ) as builder:
        try:
            yield builder
        finally:
            if len(graph) != size:
                graph.sort()
                remove_dead_code(graph)


def input_sizes(model: Model) -> SizeTensors:
    sizes = SizeTensors()
    for value in model.graph.inputs:
        sizes.learn(value)
    return sizes


def copy_node(
    node: Node, inputs: Sequence[Value | None], changes: Mapping[str, object] | None = None
) -> Sequence[Value]:
    """The node once more, on other inputs and with `changes` to its attributes."""
    attributes = {**node.attributes, **(changes or {})}
    copy = ops.current_builder().add_node("", node.op_type, inputs, attributes, len(node.outputs))
    copy.name, copy.origin = node.name, node.origin
    return copy.outputs


def take_place_of(output: Value, new: Value) -> Value:
    """Give `new` the name and the type of a graph's output."""
    new.name, new.type = output.name, output.type
    if output.producer() is not None:
        output.name = None
    return new


def reads_known_sizes(node: Node, sizes: SizeTensors) -> bool:
    """Whether it is a Shape node whose result follows from the shapes of the graph's inputs."""
    if node.op_type != "Shape" or node.domain:
        return False
    read = node.outputs[0].symbolic
    return read is not None and all(map(sizes.can_compute, read))


def release_shape_readers(value: Value, sizes: SizeTensors) -> None:
    """Compute from the inputs what is read from this value's shape, so that it can go."""
    for node in value.consumers():
        if reads_known_sizes(node, sizes):
            node.outputs[0].replace_all_uses_with(sizes.vector(node.outputs[0].symbolic or ()))


def selects_few(node: Node) -> bool:
    """Whether the node keeps half of its input at most, at typical sizes."""
    if node.op_type not in SELECTIONS or node.domain or not has_shapes(node):
        return False
    before, after = (dims.product(shape_of(x)) for x in (node.inputs[0], node.outputs[0]))
    return 2 * _typical(after) <= _typical(before)


def _typical(size: Dim) -> int:
    return dims.static(dims.substitute(size, dict.fromkeys(dims.symbols_of(size), _TYPICAL_SIZE)))
