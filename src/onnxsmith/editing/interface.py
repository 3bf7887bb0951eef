"""Edits of a model's inputs and outputs that leave its nodes alone."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from onnxsmith import ir, ops
from onnxsmith.editing.sources import refusal, unknown
from onnxsmith.ir import DataType, Dim, Graph, Model, Shape, SymbolicDim, TensorType, Value, dims
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.optimizer.dead_code import remove_dead_code, remove_unused_functions
from onnxsmith.optimizer.interface import forget_clashing_sizes

AnyDType: TypeAlias = DataType | DTypeLike
Renames: TypeAlias = dict[dims.Symbol, Dim]


class Pin(NamedTuple):
    """What an input is fixed to: `array`, broadcast to `shape`."""

    array: Array
    shape: Shape


def building_first(model: Model) -> ops.GraphBuilder:
    """A builder whose nodes go before all others."""
    first = next(iter(model.graph), None)
    return ops.GraphBuilder(model.graph, model.opset_imports, before=first)


def tensor_input(graph: Graph, name: str) -> Value:
    tensors = {value.name: value for value in graph.inputs if value.dtype}
    if name not in tensors:
        raise unknown(name, "tensor input", tensors)
    return tensors[name]


def symbol_of(dim: Dim | None) -> dims.Symbol | None:
    atom = dim.atom if isinstance(dim, SymbolicDim) else None
    return atom if isinstance(atom, dims.Symbol) else None


def renamed(shape: Shape | None, renames: Renames) -> Shape | None:
    return shape and tuple(None if dim is None else dims.substitute(dim, renames) for dim in shape)


def rename_axes(graph: Graph, renames: Renames) -> None:
    for value in graph.inputs:
        if value.shape:
            value.shape = renamed(value.shape, renames)


def pin_inputs(model: Model, pins: Mapping[str, ArrayLike]) -> dict[str, Pin]:
    """Make inputs constants. Along a dynamic axis, one element repeats as other inputs say."""
    graph = model.graph
    arrays = {
        (value := tensor_input(graph, name)): _as_array(data, value) for name, data in pins.items()
    }
    for value, array in arrays.items():
        for dim, size in zip((value.shape or ())[::-1], array.shape[::-1]):
            if size != 1 and (symbol := symbol_of(dim)):
                rename_axes(graph, {symbol: size})
    graph.inputs = [value for value in graph.inputs if value not in arrays]
    given = {dim for value in graph.inputs if value.default is None for dim in value.shape or ()}
    made: dict[str, Pin] = {}
    for value, array in arrays.items():
        name = value.name or ""
        shape = _pinned_shape(value, array, given)
        made[name] = Pin(array, shape)
        if shape == array.shape:
            value.replace_all_uses_with(ir.constant(array, name=name))
            continue
        with building_first(model):
            value.replace_all_uses_with(op.Expand(ir.constant(array, name=name), list(shape)))
    return made


def _as_array(data: ArrayLike, value: Value) -> Array:
    assert value.dtype is not None
    try:
        given = np.asarray(data)
        with np.errstate(all="ignore"):
            array = given.astype(value.dtype.numpy())
    except (ValueError, TypeError, OverflowError) as error:
        raise refusal(f"cannot pin {value.name!r}, which is {value.type}: {error}") from None
    is_rounded = value.dtype.is_floating_point() and given.dtype != object
    if not is_rounded and not np.array_equal(array, given):
        raise refusal(f"cannot pin {value.name!r} to a value that {value.dtype} does not hold")
    return array


def _pinned_shape(value: Value, array: Array, given: set[Dim | None]) -> Shape:
    if value.shape is None:
        return array.shape
    sizes = [None] * (len(value.shape) - array.ndim) + list(array.shape)
    if len(sizes) > len(value.shape) or any(
        size not in (None, 1, dim) for dim, size in zip(value.shape, sizes)
    ):
        raise refusal(f"cannot pin {value.name!r}, which is {value.type}, to {list(array.shape)}")
    shape: list[Dim] = []
    for axis, (dim, size) in enumerate(zip(value.shape, sizes)):
        if dim is not None and (isinstance(dim, int) or dim in given):
            shape.append(dim)
        elif size is not None:
            shape.append(size)
        else:
            message = f"no other input gives the size of {value.name}[{axis}]"
            raise refusal(message, "pin it to an array of the whole shape, or fix that axis")
    return tuple(shape)


def data_type(given: AnyDType) -> DataType:
    """A type from its ONNX or NumPy name. "float" is float32, as in ONNX."""
    if isinstance(given, DataType):
        return given
    if isinstance(given, str) and given.upper() in DataType.__members__:
        return DataType[given.upper()]
    try:
        return DataType.from_numpy(given)
    except (TypeError, KeyError):
        raise refusal(f"{given!r} is not an element type, such as int32 or float16") from None


def cast_input(model: Model, name: str, dtype: DataType) -> None:
    old = tensor_input(model.graph, name)
    if old.dtype == dtype:
        return
    new = Value(name, dtype, old.shape)
    new.doc_string = old.doc_string
    if old.default is not None:
        raise refusal(f"the input {name!r} has a default, which another type may not hold")
    if old.is_graph_output():
        raise refusal(f"the input {name!r} is an output too, and one name cannot have two types")
    model.graph.inputs[model.graph.inputs.index(old)] = new
    with building_first(model):
        old.replace_all_uses_with(op.Cast(new, to=old.dtype))


def cast_output(model: Model, position: int, dtype: DataType) -> None:
    old = model.graph.outputs[position]
    if not isinstance(old.type, TensorType):
        raise refusal(f"the output {old.name!r} is {old.type}, and not a tensor")
    if old.dtype != dtype:
        with ops.GraphBuilder(model.graph, model.opset_imports):
            put_output(model.graph, position, op.Cast(old, to=dtype))


def put_output(graph: Graph, position: int, new: Value) -> None:
    """Return `new`, which is computed from the output at `position`, in that one's place."""
    outputs = list(graph.outputs)
    old = outputs[position]
    new.name, new.shape, new.doc_string = old.name, old.shape, old.doc_string
    if old.producer() is not None:
        old.name = None
    outputs[position] = new
    graph.outputs = outputs


def rename_values(graph: Graph, names: Mapping[str, str]) -> None:
    values = {value.name: value for value in (*graph.inputs, *graph.outputs)}
    for old, new in names.items():
        if old not in values:
            raise unknown(old, "input or output", values)
        if not new:
            raise refusal(f"the new name for {old!r} is empty")
    taken: set[str] = set()
    for old_name, value in values.items():
        value.name = names.get(old_name or "", old_name or "")
        if value.name in taken:
            raise refusal(f"two inputs or outputs would be named {value.name!r}")
        taken.add(value.name)


def declare_output(value: Value, declared: Shape | None) -> None:
    """Keep the names that an output's axes had, and take the sizes that inference now knows."""
    if not isinstance(value.type, TensorType) or declared is None:
        return
    if value.shape is None:
        value.shape = declared
    elif len(value.shape) == len(declared):
        value.shape = tuple(map(_better_size, value.shape, declared))


def _better_size(inferred: Dim | None, declared: Dim | None) -> Dim | None:
    is_unknown = inferred is None or (isinstance(inferred, SymbolicDim) and inferred.anonymous)
    is_named = isinstance(declared, SymbolicDim) and not declared.anonymous
    return declared if is_unknown or (is_named and not isinstance(inferred, int)) else inferred


def tidy(model: Model) -> None:
    graph = model.graph
    remove_dead_code(graph)
    remove_unused_functions(model)
    graph.initializers = [value for value in graph.initializers if value.use_count()]
    forget_clashing_sizes(graph)
