"""Sizes that shape inference can tell only if no axis of an input is empty."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from onnxsmith import ops
from onnxsmith.ir import Dim, Graph, Model, Shape, SymbolicDim, Value, dims
from onnxsmith.optimizer.rules.graph_queries import made_by


@contextmanager
def sizes_of_full_inputs(model: Model) -> Iterator[None]:
    """Infer the shapes anew for inputs without an empty axis, and put the old ones back after.

    A Reshape to [-1, length, 64] has no known shape otherwise, since a 0 there means "as before".
    The nodes that are built meanwhile have nothing to compute on empty inputs.
    """
    graph = model.graph
    if not any(map(_is_vague_reshape, _values(graph))):
        yield
        return
    saved = {value: (value.type, value.symbolic) for value in _values(graph)}
    symbols = {s for x in graph.inputs for size in x.shape or () for s in dims.symbols_of(size)}
    positive = {
        symbol: dims.Symbol(symbol.name, 1, symbol.high)
        for symbol in symbols
        if not symbol.anonymous and symbol.low == 0
    }
    for value in graph.inputs:
        _substitute(value, {old: new.dim for old, new in positive.items()})
    ops.infer_shapes(model)
    try:
        yield
    finally:
        original = {new: old.dim for old, new in positive.items()}
        for value in _values(graph):
            if value in saved:
                value.type, value.symbolic = saved[value]
            else:
                _substitute(value, original)


def _is_vague_reshape(value: Value) -> bool:
    node = made_by(value, "Reshape")
    if node is None or (asked := node.inputs[1].symbolic) is None:
        return False
    return _has_unknown(value.shape or ()) and not _has_unknown(asked)


def _has_unknown(sizes: Shape) -> bool:
    return any(isinstance(size, SymbolicDim) and size.anonymous for size in sizes)


def _values(graph: Graph) -> list[Value]:
    return [*graph.inputs, *(value for node in graph.all_nodes() for value in node.outputs)]


def _substitute(value: Value, symbols: Mapping[dims.Symbol, Dim]) -> None:
    if value.shape is not None:
        value.shape = tuple(x if x is None else dims.substitute(x, symbols) for x in value.shape)
    if value.symbolic is not None:
        value.symbolic = tuple(dims.substitute(x, symbols) for x in value.symbolic)
