"""The declared types of a model's inputs and outputs, which optimizing leaves as they are."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from onnxsmith.diagnostics import RewriteError
from onnxsmith.ir import Dim, Graph, Shape, SymbolicDim, TensorType, Type, Value, dims
from onnxsmith.ops.inference.model import trusted_size


def fix_input_shapes(graph: Graph, shapes: Mapping[str, Sequence[int | None]]) -> None:
    """Give dynamic axes a size. An axis name that gets one has it in every input."""
    inputs = {value.name: value for value in graph.inputs}
    fixed: dict[Value, Shape] = {}
    named: dict[dims.Symbol, Dim] = {}
    for name, sizes in shapes.items():
        if (value := inputs.get(name)) is None or value.dtype is None:
            tensors = ", ".join(repr(v.name) for v in graph.inputs if v.dtype) or "none"
            raise _refusal(f"{name!r} is not a tensor input of the model, which has: {tensors}")
        fixed[value] = _fixed_shape(value, sizes)
        for old, new in zip(value.shape or (), fixed[value]):
            symbol = old.atom if isinstance(old, SymbolicDim) and trusted_size(old) is old else None
            if not isinstance(symbol, dims.Symbol) or not isinstance(new, int):
                continue
            if named.setdefault(symbol, new) != new:
                raise _refusal(f"the axis {old} is given as both {named[symbol]} and {new}")
    for value in graph.inputs:
        if (shape := fixed.get(value, value.shape)) is not None:
            value.shape = tuple(None if d is None else dims.substitute(d, named) for d in shape)


@contextmanager
def keeping_interface(graph: Graph, refine: bool) -> Iterator[None]:
    """Put the declared types back afterwards. With `refine`, outputs take the sizes now known."""
    inputs = [value.type for value in graph.inputs]
    outputs = [value.type for value in graph.outputs]
    try:
        yield
    finally:
        for value, declared in zip(graph.outputs, outputs):
            if value.const_value is None:
                value.type = _reconciled(declared, value, refine)
        for value, declared in zip(graph.inputs, inputs):
            value.type = declared


def forget_clashing_sizes(graph: Graph) -> None:
    """Forget computed sizes that read like an axis name, such as "n + 1", which is only a label.

    ONNX Runtime shares buffers between tensors whose sizes have the same name.
    """
    symbols = (s for v in graph.inputs for dim in v.shape or () for s in dims.symbols_of(dim))
    names = {s.name for s in symbols if not (s.anonymous or s.name.isidentifier())}

    def clashes(dim: Dim | None) -> bool:
        return str(dim) in names and all(s.name != str(dim) for s in dims.symbols_of(dim))

    if not names:
        return
    for node in graph.all_nodes():
        for value in node.outputs:
            if value.shape and not value.is_graph_output():
                value.shape = tuple(None if clashes(dim) else dim for dim in value.shape)


def _fixed_shape(value: Value, sizes: Sequence[int | None]) -> Shape:
    if not isinstance(sizes, list | tuple) or not all(
        size is None or (isinstance(size, int | np.integer) and size >= 0) for size in sizes
    ):
        raise _refusal(f"the shape for {value.name!r} must be a list of sizes, not {sizes!r}")
    declared = (None,) * len(sizes) if value.shape is None else value.shape
    shape = tuple(old if new is None else int(new) for old, new in zip(declared, sizes))
    if len(sizes) != len(declared) or False in map(dims.equal, declared, shape):
        raise _refusal(f"the input {value.name!r} is {value.type}, and cannot be {list(sizes)}")
    return shape


def _reconciled(declared: Type | None, value: Value, refine: bool) -> Type | None:
    if not isinstance(declared, TensorType) or value.shape is None:
        return declared or value.type
    if declared.shape is None or len(declared.shape) != len(value.shape):
        return value.type
    # A stale number that contradicts what is now plain to see would make the file invalid.
    sizes = zip(declared.shape, value.shape)
    shape = (b if isinstance(b, int) and (refine or isinstance(a, int)) else a for a, b in sizes)
    return TensorType(declared.dtype or value.dtype, tuple(shape))


def _refusal(message: str) -> RewriteError:
    return RewriteError("bad-optimizer-option", message)
