"""Questions about constants, producers and shapes that several rules ask."""

from __future__ import annotations

from typing import Any

from onnxsmith.ir import DataType, LazyTensor, Node, Shape, SparseTensor, Tensor, Value
from onnxsmith.rewriter import same_dim

FLOATS = frozenset({DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT, DataType.DOUBLE})
VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
# Operators that compute each element from that element of their first input alone.
UNARY = frozenset(
    """Abs Cast Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg
    Not Reciprocal Relu Round Selu Sigmoid Sign Sin Softplus Softsign Sqrt Tanh""".split()  # noqa: SIM905
)
# A shared matrix of more elements is a tied weight, which must stay one tensor.
_TIED_ABOVE = 16


def held(value: Value | None) -> Tensor | None:
    """The dense tensor of a value that is a constant already, if its data is at hand."""
    tensor = None if value is None or value.dtype is None else value.const_value
    return tensor if tensor and tensor.available and type(tensor) is not SparseTensor else None


def is_tied(value: Value) -> bool:
    """Whether a changed copy of this constant would store a weight a second time."""
    tensor = value.const_value
    if tensor is None or value.use_count() < 2 or not tensor.dtype.is_floating_point():
        return False
    return tensor.size > _TIED_ABOVE and tensor.size != max(tensor.shape)


def operand(node: Node, position: int) -> Value:
    """An input that the node's operator requires."""
    if (value := node.inputs[position]) is None:
        raise ValueError(f"the input {position} of {node.op_type} is missing")
    return value


def is_private(node: Node) -> bool:
    """Whether the node has one reader, so that it goes away with it.

    That reader must be in the same graph, so that no work moves into a loop.
    """
    if sum(value.use_count() for value in node.outputs) > 1:
        return False
    return all(reader.graph is node.graph for reader in node.successors())


def made_by(value: Value | None, *op_types: str, private: bool = False) -> Any:
    """The standard node of one of these types that makes `value`, or None.

    If `private`, the node must pass `is_private`.
    """
    node = None if value is None else value.producer()
    if node is None or node.op_type not in op_types or node.domain:
        return None
    if (private and not is_private(node)) or node.has_references():
        return None
    return node


def uniform(value: Value | None) -> float | None:
    """The element that fills a constant, or None. Zeros of both signs are two elements."""
    tensor = held(value)
    if tensor is None or not tensor.size or isinstance(tensor, LazyTensor):
        return None
    if tensor.dtype == DataType.STRING:
        return None
    array = tensor.numpy()
    first = array.flat[0]
    if tensor.size == 1:
        return first.item()
    pattern = first.tobytes()
    same = array.flat[-1].tobytes() == pattern and all(
        block.tobytes() == pattern * block.size for block in tensor.blocks()
    )
    return first.item() if same else None


def fits_in(small: Shape | None, large: Shape | None) -> bool:
    """Whether broadcasting the two shapes is sure to give `large`."""
    if small is None or len(small) > len(large or ()):
        return False
    return all(a == 1 or same_dim(a, b) for a, b in zip(small[::-1], (large or ())[::-1]))


def derived_name(source: Value, change: str) -> str | None:
    name = source.name
    return name if not name or name.endswith(change) or len(name) > 200 else f"{name}_{change}"
