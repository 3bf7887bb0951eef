"""What the readers of a value make of it, and so which of its errors would show."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from onnxsmith.ir import Node, Value
from onnxsmith.ops.inference.rules import constant_of

Inputs: TypeAlias = Callable[[Node], Iterable[Value | None]]  # picks some of a node's inputs


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their results are elements of their inputs.
MOVERS = names("""
    Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Resize
    Slice SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where
""")
_COMPARISONS = names("Equal Greater GreaterOrEqual Less LessOrEqual")
# Small inputs give small results.
_SCALING = MOVERS | names("""
    Abs Cast CumSum Div Max Min Mul Neg ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
""")
_MAGNIFYING = _COMPARISONS | names("ArgMax ArgMin Log Reciprocal ReduceL2 Sign Sqrt TopK")
_ARITHMETIC = MOVERS | names("Abs Add Cast Div Mul Neg Pow Sub")
_PARTIAL = names("Acos Asin Atanh Log Sqrt")
_POSITION_MAKERS = _ARITHMETIC | names("Clip CumSum Einsum Exp Log Max Min Reciprocal Sqrt")
_POSITION_READERS = _COMPARISONS | names("Ceil Cos Floor Mod Round Sin Tan")
_EPSILON = 1e-4  # adding less than this leaves a small number small
_LARGE_FACTOR = 1e3


def is_float(value: Value | None) -> bool:
    return value is not None and value.dtype is not None and value.dtype.is_floating_point()


def number_in(value: Value | None) -> float | None:
    """The element of a constant that has just one."""
    held = constant_of(value)
    return float(held.numpy().item()) if held is not None and held.size == 1 else None


def _sources(
    nodes: Sequence[Node], read: Inputs, passed: Inputs, ends: Iterable[Value] = ()
) -> set[Value | None]:
    """The inputs that some node has `read`, and those that are `passed` on to one or to `ends`."""
    found: set[Value | None] = set(ends)
    for node in reversed(nodes):
        if not node.domain:
            found.update(filter(is_float, read(node)))
            if not found.isdisjoint(node.outputs):
                found.update(filter(is_float, passed(node)))
    return found


def _inputs_of(op_types: frozenset[str]) -> Inputs:
    return lambda node: node.inputs if node.op_type in op_types else ()


def magnified_values(nodes: Sequence[Node], ends: Iterable[Value] = ()) -> set[Value | None]:
    """The values whose relative error matters, however small they are, as under a logarithm."""
    return _sources(nodes, _magnified_by, _kept_small_by, ends)


def _magnified_by(node: Node) -> Sequence[Value | None]:
    if node.op_type == "Mul":
        is_large = any(abs(number_in(x) or 0) >= _LARGE_FACTOR for x in node.inputs)
        return node.inputs if is_large else ()
    if node.op_type == "Div":
        is_small = abs(number_in(node.inputs[1]) or 1) <= 1 / _LARGE_FACTOR
        return node.inputs if is_small else node.inputs[1:]
    if node.op_type == "Pow":
        return node.inputs[:1] if (number_in(node.inputs[1]) or 0) < 1 else ()
    return node.inputs if node.op_type in _MAGNIFYING else ()


def _kept_small_by(node: Node) -> Sequence[Value | None]:
    if node.op_type == "Add":
        is_nudge = any(abs(number_in(x) or 1) < _EPSILON for x in node.inputs)
        return node.inputs if is_nudge else ()
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return node.inputs if node.op_type in _SCALING and not is_square else ()


def domain_bound_values(nodes: Sequence[Node]) -> set[Value | None]:
    """The values on which it depends whether a function such as a square root is defined."""
    return _sources(nodes, _inputs_of(_PARTIAL), _inputs_of(_ARITHMETIC))


def divisors(nodes: Sequence[Node]) -> set[Value | None]:
    """The values in which the sign of a zero matters."""

    def divided_by(node: Node) -> Sequence[Value | None]:
        return node.inputs[-1:] if node.op_type in ("Div", "Reciprocal") else ()

    return _sources(nodes, divided_by, _inputs_of(MOVERS | {"Cast", "Mul", "Neg"}))


def position_nodes(nodes: Sequence[Node]) -> list[Node]:
    """The nodes that make or read a position: a number in which one rounding step matters."""

    def read(node: Node) -> Sequence[Value | None]:
        if node.op_type == "GridSample":
            return node.inputs[1:]
        truncates = node.op_type == "Cast" and not is_float(node.outputs[0])
        return node.inputs if truncates or node.op_type in _POSITION_READERS else ()

    def passed(node: Node) -> Sequence[Value | None]:
        is_outer_product = node.op_type == "MatMul" and _last_size(node.inputs[0]) == 1
        return node.inputs if is_outer_product or node.op_type in _POSITION_MAKERS else ()

    positions = _sources(nodes, read, passed)
    return [node for node in nodes if read(node) or not positions.isdisjoint(node.outputs)]


def _last_size(value: Value | None) -> object:
    return value.shape[-1] if value is not None and value.shape else None


def is_gate(fraction: Value) -> bool:
    """Whether a number between 0 and 1 only ever says how much of a signal to let through."""
    pending, seen = [fraction], {fraction}
    while pending:
        value = pending.pop()
        if value.is_graph_output():
            return False
        for reader in value.consumers():
            others = [x for x in reader.inputs if x is not value]
            if reader.op_type in ("QuantizeLinear", "Shape"):
                continue
            if reader.op_type == "Mul" and any(map(_is_signal, others)):
                continue
            is_shifted = reader.op_type in ("Add", "Sub") and all(map(constant_of, others))
            if not (is_shifted or reader.op_type in MOVERS or reader.op_type in ("Cast", "Mul")):
                return False
            pending += [result for result in reader.outputs if result not in seen]
            seen.update(reader.outputs)
    return True


def _is_signal(value: Value | None) -> bool:
    """Whether a factor is more than a constant, a mask or another probability."""
    while value is not None and is_float(value) and (node := value.producer()):
        if node.op_type not in MOVERS and node.op_type != "Cast":
            return node.op_type not in ("Constant", "Sigmoid", "Softmax")
        value = node.inputs[0]
    return value is not None and is_float(value) and value.const_value is None
