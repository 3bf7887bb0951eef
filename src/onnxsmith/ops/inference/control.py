"""Rules for control flow, sequences and optionals."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable

from onnxsmith.ir import (
    DataType,
    Dim,
    Graph,
    Node,
    OptionalType,
    SequenceType,
    Shape,
    TensorType,
    Type,
    Value,
    dims,
)
from onnxsmith.ops.inference.rules import (
    Unknown,
    axis_in,
    axis_of,
    constant_of,
    elements,
    given,
    shape,
    shape_rule,
)

_CONTAINERS = (SequenceType, OptionalType)


def either(a: Type | None, b: Type | None) -> Type | None:
    """A type that covers both. A size on which they differ is None."""
    if isinstance(a, _CONTAINERS) and isinstance(b, _CONTAINERS) and type(a) is type(b):
        return type(a)(either(a.elem_type, b.elem_type))
    if not isinstance(a, TensorType) or not isinstance(b, TensorType):
        return map_sizes(a or b, None)
    if a.shape is None or b.shape is None or len(a.shape) != len(b.shape):
        return TensorType(a.dtype or b.dtype, None)
    return TensorType(
        a.dtype or b.dtype, tuple(x if x == y else None for x, y in zip(a.shape, b.shape))
    )


def map_sizes(old: Type | None, change: Callable[[Dim | None], Dim | None] | None) -> Type | None:
    """The type with `change` applied to each size. If that is None, the shape is dropped."""
    if isinstance(old, _CONTAINERS):
        return type(old)(map_sizes(old.elem_type, change))
    if not isinstance(old, TensorType) or old.shape is None:
        return old
    return dataclasses.replace(old, shape=tuple(map(change, old.shape)) if change else None)


def assign(value: Value, new: Type | None) -> None:
    """Set a type. Sizes in a sequence stay None: a symbol would say that its items agree."""
    if isinstance(new, TensorType):
        new = map_sizes(new, lambda dim: dims.symbol() if dim is None else dim)
    value.type = new


def visible(inner: Type | None, outer: Callable[[], Iterable[Value | None]]) -> Type | None:
    """The type without the sizes that have a meaning only during one run of a body."""

    @functools.cache
    def symbols() -> set[dims.Symbol]:
        values = [value for value in outer() if value is not None]
        found = [dim for value in values for dim in (*(value.shape or ()), *(value.symbolic or ()))]
        return {symbol for dim in found for symbol in dims.symbols_of(dim)}

    def keep(dim: Dim | None) -> Dim | None:
        local = any(s.anonymous and s not in symbols() for s in dims.symbols_of(dim))
        return None if local else dim

    return map_sizes(inner, keep)


def _outside(node: Node, value: Value) -> Type | None:
    return visible(value.type, lambda: [*node.inputs, *node.subgraphs[0].captured()])


def item_type(value: Value) -> Type | None:
    return value.type.elem_type if isinstance(value.type, _CONTAINERS) else None


@shape_rule("If")
def _if(node: Node, version: int) -> None:
    sides = (node.attributes[name].outputs for name in ("then_branch", "else_branch"))
    for output, a, b in zip(node.outputs, *sides):
        assign(output, either(a.type, b.type))
        if elements(a) == elements(b) and a.shape == b.shape:
            output.symbolic = elements(a)


@shape_rule("Loop")
def _loop(node: Node, version: int) -> None:
    body: Graph = node.attributes["body"]
    carried = len(body.inputs) - 2
    for index, output in enumerate(node.outputs[:carried]):
        start, end = given(node, index + 2).type, body.outputs[index + 1].type
        if isinstance(start, OptionalType) and not isinstance(end, OptionalType | None):
            start = start.elem_type  # the loop's result has the type of the body's
        assign(output, either(start, end))
    count = elements(node.input(0))
    unbroken = _stays_true(node.input(1), None) and _stays_true(body.outputs[0], body.inputs[1])
    trips = dims.maximum(count[0], 0) if count and unbroken else dims.symbol()
    for output, item in zip(node.outputs[carried:], body.outputs[carried + 1 :]):
        _stack(output, _outside(node, item), 0, trips)


def _stays_true(value: Value | None, before: Value | None) -> bool:
    while value is not None and (source := value.producer()) and source.op_type == "Identity":
        value = source.input(0)
    if value is None or value is before:
        return True
    held = constant_of(value)
    return held is not None and bool(held.numpy().all())


def _stack(output: Value, item: Type | None, axis: int, count: Dim | None) -> None:
    if isinstance(item, TensorType) and item.shape is not None:
        axis = axis_in(axis, len(item.shape) + 1)
        item = TensorType(item.dtype, (*item.shape[:axis], count, *item.shape[axis:]))
    assign(output, item)


@shape_rule("Scan")
def _scan(node: Node, version: int) -> None:
    body, get = node.attributes["body"], node.attributes.get
    if version < 9:  # everything had a batch axis then
        for output, item in zip(node.outputs, body.outputs):
            output.dtype = item.dtype
        return
    carried = len(node.inputs) - node.attributes["num_scan_inputs"]
    for index, output in enumerate(node.outputs[:carried]):
        assign(output, either(given(node, index).type, body.outputs[index].type))
    scanned = given(node, carried).shape
    steps = scanned[get("scan_input_axes", [0])[0]] if scanned else None
    axes = get("scan_output_axes") or [0] * len(node.outputs)
    for output, item, axis in zip(node.outputs[carried:], body.outputs[carried:], axes):
        _stack(output, _outside(node, item), axis, steps)


@shape_rule("SequenceMap")
def _sequence_map(node: Node, version: int) -> None:
    for output, item in zip(node.outputs, node.attributes["body"].outputs):
        output.type = SequenceType(_outside(node, item))


@shape_rule("SequenceEmpty")
def _sequence_empty(node: Node, version: int) -> None:
    node.outputs[0].type = SequenceType(TensorType(DataType(node.attributes.get("dtype", 1)), None))


@shape_rule("SequenceConstruct")
def _sequence_construct(node: Node, version: int) -> None:
    types = [given(node, position).type for position in range(len(node.inputs))]
    node.outputs[0].type = SequenceType(functools.reduce(either, types))


@shape_rule("SequenceInsert")
def _sequence_insert(node: Node, version: int) -> None:
    source, item = given(node, 0).producer(), given(node, 1).type
    if source is None or source.op_type != "SequenceEmpty":
        item = either(item_type(given(node, 0)), item)
    node.outputs[0].type = SequenceType(item)


@shape_rule("SequenceErase")
def _sequence_erase(node: Node, version: int) -> None:
    node.outputs[0].type = given(node, 0).type


@shape_rule("SequenceAt OptionalGetElement")
def _item(node: Node, version: int) -> None:
    source = given(node, 0)
    plain = node.op_type == "OptionalGetElement" and not isinstance(source.type, OptionalType)
    assign(node.outputs[0], source.type if plain else item_type(source))


@shape_rule("Optional")
def _optional(node: Node, version: int) -> None:
    source = node.input(0)
    node.outputs[0].type = OptionalType(node.attributes["type"] if source is None else source.type)


@shape_rule("SplitToSequence")
def _split_to_sequence(node: Node, version: int) -> None:
    dtype, output = given(node, 0).dtype, node.outputs[0]
    output.type = SequenceType(TensorType(dtype, None))
    source = shape(node)
    axis = axis_of(node, len(source))
    keeps = node.attributes.get("keepdims", 1)
    part: Shape = (1,) if keeps else ()
    if (split := node.input(1)) is not None:
        if not keeps and split.rank != 1:  # ONNX keeps the axis then, and its runtime drops it
            return
        sizes = list(set(elements(split) or ()))
        even = len(sizes) == 1 and (split.rank == 1 or source[axis] % sizes[0] == 0)
        part = (sizes[0] if even else None,)
    output.type = SequenceType(TensorType(dtype, (*source[:axis], *part, *source[axis + 1 :])))


@shape_rule("ConcatFromSequence")
def _concat_from_sequence(node: Node, version: int) -> None:
    item, output = item_type(given(node, 0)), node.outputs[0]
    if not isinstance(item, TensorType):
        raise Unknown
    if item.shape is None or node.attributes.get("new_axis"):
        _stack(output, item, node.attributes["axis"], None)
        return
    axis = axis_of(node, len(item.shape))
    assign(output, TensorType(item.dtype, (*item.shape[:axis], None, *item.shape[axis + 1 :])))
