"""A script's variables, as control flow on tensors saves, restores and joins them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import ModuleType

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType, Graph, Value
from onnxsmith.language.errors import refusing_raise
from onnxsmith.language.source import Cells, contents
from onnxsmith.language.tracer import NUMBERS, TENSOR_LIKE, Tensor, Tracer, cast, widest
from onnxsmith.language.types import conflict
from onnxsmith.ops import Opset, op, signature
from onnxsmith.ops.inference.control import map_sizes

_MAX_PLACEHOLDER_SIZE = 64


class Mismatch(Exception):
    """Why two values cannot be one variable. The message goes after the variable's name."""


class Variables(Cells):
    """Those of a script, whose blocks must leave Python's objects alone."""

    @contextmanager
    def guarding_objects(self) -> Iterator[None]:
        """Refuse a block that changes a Python object: it runs once now, not as the model does."""
        watched = contents(self._reachable)
        for block in self._blocks:
            known = block.__globals__
            watched |= {name: known[name] for name in block.__code__.co_names if name in known}
        before = {name: _state(value) for name, value in watched.items()}
        with refusing_raise():
            yield
        for name, value in watched.items():
            now = _state(value)
            if len(now) != len(before[name]) or not all(map(same, now, before[name])):
                message = f"{name} is a Python object, and is changed under a condition on tensors"
                fix = "assign to a variable, or collect tensors with op.SequenceInsert"
                raise ScriptError("side-effect", message, fix=fix)


def _state(value: object, depth: int = 3) -> list[object]:
    """The objects that `value` holds, a few levels deep."""
    if isinstance(value, np.ndarray):
        return [value.tobytes()] if value.nbytes <= 1 << 16 else []
    if not depth or callable(value) or isinstance(value, ModuleType | Opset | Tracer):
        return []
    held = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    items = list(value) if isinstance(value, list | tuple | set) else list(held.values())
    return [*items, *(each for item in items for each in _state(item, depth - 1))]


def same(a: object, b: object) -> bool:
    plain = type(a) is type(b) and type(a) in (*NUMBERS, str, bytes)
    return a is b or (plain and repr(a) == repr(b))


def describe(data: object) -> str:
    if type(data) is Tensor:
        return str(data._value.type or "a tensor")
    if isinstance(data, list | tuple | dict):
        return f"a {type(data).__name__} of {len(data)}"
    return f"{data!r:.40}"


def common_type(a: Tensor, b: Tensor) -> DataType | Value | None:
    """What to cast the weak one of two tensors to, or like; None if neither needs a cast."""
    if a.weak and b.weak:
        return widest(a._value.dtype, b._value.dtype)
    strong, other = (b._value, a) if a.weak else (a._value, b)
    if other.weak and isinstance(strong.type, ir.TensorType | None):
        return strong.dtype or strong
    types = [map_sizes(x._value.type, None) for x in (a, b)]
    if conflict(*types) or conflict(*types[::-1]):
        raise Mismatch
    return None


def converted(tracer: Tracer, tensor: Tensor, like: DataType | Value | None) -> Value:
    if like is None or not tensor.weak:
        return tensor._value
    with tracer.builder:
        return cast(tensor._value, like)


def require_tensors(*leaves: object) -> None:
    if not all(isinstance(leaf, TENSOR_LIKE) for leaf in leaves):
        raise Mismatch


def placeholder(tracer: Tracer, like: Tensor, inside: Callable[[Value], Value]) -> Tensor:
    """object value of the right type, for a path on which a variable is never read.

    `inside` finds a visible value with the type of one whose type is unknown.
    """
    kind = like._value.type
    if isinstance(kind, ir.SequenceType):
        with tracer.builder:
            value = op.SequenceEmpty(dtype=getattr(kind.elem_type, "dtype", None))
    elif isinstance(kind, ir.TensorType) and kind.dtype:
        sizes = [x if type(x) is int else 0 for x in kind.shape or ()]
        small = sizes if np.prod(sizes) <= _MAX_PLACEHOLDER_SIZE else [0] * len(sizes)
        value = ir.constant(np.full(small, "" if kind.dtype == DataType.STRING else 0), kind.dtype)
    else:
        value = inside(like._value)
    return Tensor(tracer, value, like.weak, like.mixed)


def outer_of_same_type(value: Value, tracer: Tracer, starts: Mapping[Value, Value] = {}) -> Value:
    """A value from outside the tracer's graph that, by the schemas, has the type of `value`."""
    graphs: list[Graph] = list(tracer.builder.graph.all_graphs())
    inner = {x for graph in graphs for x in graph.inputs}
    inner.update(x for graph in graphs for node in graph for x in node.outputs)
    pending, seen = [value], set()
    while pending:
        value = pending.pop()
        if value in starts or value not in inner:
            return starts.get(value, value)
        if value in seen or (node := value.producer()) is None:
            continue
        seen.add(value)
        position = node.outputs.index(value)
        known = signature(node.domain, node.op_type, tracer.builder.opset_imports[node.domain])
        if node.op_type == "If":
            pending += [graph.outputs[position] for graph in node.subgraphs]
        elif node.op_type == "Loop":
            pending += [x for x in node.inputs[position + 2 : position + 3] if x is not None]
        elif known and (variable := known.output(position).type_variable):
            inputs = [
                x for i, x in enumerate(node.inputs) if known.input(i).type_variable == variable
            ]
            pending += [x for x in inputs if x is not None]
    message = "a variable that this statement sets has an unknown type, which is needed here"
    raise ScriptError("type-needed", message, fix="annotate the function's inputs")
