"""The large tensors that a script leaves in a file."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from os import PathLike

from onnx import TensorProto

from onnxsmith import ir
from onnxsmith.ir.names import Numbering

MAX_INLINE_ELEMENTS = 64


def load_weights(path: str | PathLike[str]) -> dict[str, ir.Value]:
    """The large tensors of a model file as constants, by name. None is read until it is needed."""
    return {
        name: ir.constant(held, name=name) for held, name in large_tensors(ir.load(path)).items()
    }


def external_tensor(
    name: str,
    data_type: int,
    dims: Sequence[int],
    location: str,
    offset: int | None = None,
    length: int | None = None,
    checksum: str | None = None,
) -> TensorProto:
    """A tensor that only names the file with its elements, for a model that `onnx.save` writes."""
    made = TensorProto(name=name, data_type=data_type, dims=dims)
    made.data_location = TensorProto.EXTERNAL
    entries = {"location": location, "offset": offset, "length": length, "checksum": checksum}
    for key, value in entries.items():
        if value is not None:
            made.external_data.add(key=key, value=str(value))
    return made


def large_tensors(model: ir.Model) -> dict[ir.Tensor, str]:
    """Each with a name that no other has, and that depends on the model alone."""
    found: dict[ir.Tensor, str] = {}
    numbering = Numbering()
    for name, held in _tensors(model):
        if isinstance(held, ir.Tensor) and held.size > MAX_INLINE_ELEMENTS and held not in found:
            found[held] = numbering.fresh(name or "weight")
    return found


def _tensors(model: ir.Model) -> Iterator[tuple[str | None, object]]:
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in root.all_graphs():
            read = (x for node in graph for x in node.inputs if x is not None)
            for value in (*graph.inputs, *graph.initializers, *read, *graph.outputs):
                yield value.name, value.default or value.const_value
            for node in graph:
                name = node.outputs[0].name if node.outputs else None
                yield from ((name, attribute) for attribute in node.attributes.values())
