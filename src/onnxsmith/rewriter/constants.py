"""What a value holds, if that is known before the model runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType, Node, Tensor, Value
from onnxsmith.ir.attributes import constant_attribute
from onnxsmith.ir.backend import active_backend
from onnxsmith.ir.tensors import Array

_MOST_FOLDED = 1 << 24  # elements that a node may make from fewer
_MOST_COMPARED = 1024
# Folding one of these would hide a quantized weight from rules.
_NEVER_FOLDED = {"DequantizeLinear", "QuantizeLinear"}
# These mean the same in every opset since 7, so they fold where the opset is not known.
_STABLE = frozenset(
    """Add Sub Mul Div Neg Abs Pow Sqrt Reciprocal Cast CastLike
    Concat ConstantOfShape Expand Gather Reshape Transpose Range Where""".split()  # noqa: SIM905
)


def constant_tensor(
    value: Value | None, opset_imports: Mapping[str, int] | None = None
) -> Tensor | None:
    """The tensor that `value` always holds, computed if need be, or None.

    It is None for an initializer that callers may override, for data that is missing, and past
    anything random or quantized. The graph is not changed. Outside a rule, pass the model's
    `opset_imports` to fold more than plain arithmetic.
    """
    if value is None:
        return None
    found = value.const_value
    if found is None and value.producer() is not None:
        builder = active_backend.get()
        imports = opset_imports or getattr(builder, "opset_imports", None)
        found = _fold(value, imports, getattr(builder, "folded", {}))
    return found if found is not None and found.available else None


def constant_array(
    value: Value | None, opset_imports: Mapping[str, int] | None = None
) -> Array | None:
    """`constant_tensor` as an array. Never write to it."""
    found = constant_tensor(value, opset_imports)
    return None if found is None else found.numpy()


def single_element(value: Value | None, rank: int | Collection[int] | None = None) -> Any:
    """The only element of a constant as a Python value, or None. `rank` limits its rank."""
    if value is None or any(isinstance(dim, int) and dim != 1 for dim in value.shape or ()):
        return None
    found = constant_tensor(value)
    if found is None or found.size != 1:
        return None
    if rank is not None and len(found.shape) not in ((rank,) if isinstance(rank, int) else rank):
        return None
    return found.numpy().item()


def is_scalar(
    value: Value | None,
    expected: float | Callable[[float], bool],
    *,
    rtol: float | None = None,
    rank: int | Collection[int] | None = None,
) -> bool:
    """Whether the only element of a constant passes the test `expected`, or equals that number.

    Equality is exact, once the number is rounded to the constant's type, unless `rtol` is given.
    """
    if value is None or (element := single_element(value, rank)) is None:
        return False
    if callable(expected):
        return bool(expected(element))
    if rtol is None:
        return equals_literal(value, expected)
    return isinstance(element, int | float) and math.isclose(element, expected, rel_tol=rtol)


def int_list(value: Value | None) -> list[int] | None:
    """The elements of a 1-D int64 constant, or None."""
    if value is None or value.dtype not in (None, DataType.INT64) or value.rank not in (None, 1):
        return None
    found = constant_tensor(value)
    if found is None or found.dtype != DataType.INT64 or len(found.shape) != 1:
        return None
    return list(found.numpy().tolist())


def is_int_list(value: Value | None, expected: Sequence[int]) -> bool:
    return int_list(value) == list(expected)


def is_near(value: Value | None, number: float) -> bool:
    """Whether a constant's only element differs from `number` by float rounding only."""
    if single_element(value) is None or (found := constant_tensor(value)) is None:
        return False
    if not found.dtype.is_floating_point():
        return is_scalar(value, number)
    return is_scalar(value, number, rtol=float(ml_dtypes.finfo(found.dtype.numpy()).eps))


def equals_literal(value: Value, data: ArrayLike) -> bool:
    """Whether `value` is the constant that the builder would make of `data` in its place."""
    wanted = np.asarray(data)
    if any(isinstance(dim, int) and dim > max(wanted.size, 1) for dim in value.shape or ()):
        return False
    found = constant_array(value)
    if found is None or found.size != wanted.size or (wanted.ndim and found.shape != wanted.shape):
        return False
    if DataType.from_numpy(found.dtype).is_floating_point() and wanted.dtype.kind in "biuf":
        with np.errstate(over="ignore"):
            rounded = wanted.astype(found.dtype)
        if found.tobytes() != rounded.tobytes():
            return False
        out_of_range = (rounded == 0) | np.isinf(rounded)  # 1e-9 is not 0, even in float16
        return bool((rounded.astype(float) == wanted)[out_of_range].all())
    return bool(found.ravel().tolist() == wanted.ravel().tolist())


def same_constant(a: Value | Tensor, b: Value | Tensor) -> bool:
    """Whether both are small constants of one type and shape, with equal elements."""
    if a.shape is not None and b.shape is not None and a.shape != b.shape:
        return False
    x = a if isinstance(a, Tensor) else constant_tensor(a)
    y = b if isinstance(b, Tensor) or x is None else constant_tensor(b)
    if x is None or not isinstance(y, Tensor) or (x.dtype, x.shape) != (y.dtype, y.shape):
        return False
    # The text tells 0.0 from -0.0, and makes NaN equal to itself.
    return x is y or (
        x.size <= _MOST_COMPARED and repr(x.numpy().tolist()) == repr(y.numpy().tolist())
    )


def _fold(
    wanted: Value, imports: Mapping[str, int] | None, folded: dict[Value, Tensor | None]
) -> Tensor | None:
    stack, entered = [wanted], set()
    while stack:
        value = stack[-1]
        node = value.producer()
        if value in folded:
            stack.pop()
        elif node is None:
            folded[value] = value.const_value
        elif value.symbolic is not None and value.shape is not None and value.dtype is not None:
            static = all(isinstance(dim, int) for dim in value.symbolic)
            held = value.symbolic if value.shape else value.symbolic[0]
            folded[value] = ir.tensor(held, value.dtype) if static else None
        elif not _may_fold(node, imports):
            folded[value] = None
        else:
            sources = [x for x in node.inputs if x is not None]
            missing = next((x for x in sources if folded.get(x) is None), None)
            if missing is None:
                given = [None if x is None else folded[x] for x in node.inputs]
                results = _evaluate(node, given, imports)
                folded.update(dict.fromkeys(node.outputs) | dict(zip(node.outputs, results)))
            elif missing in folded or missing in entered:
                folded[value] = None
            else:
                entered.add(missing)
                stack.append(missing)
    return folded[wanted]


def _may_fold(node: Node, imports: Mapping[str, int] | None) -> bool:
    if node.domain or node.subgraphs or node.has_references():
        return False
    if node.op_type in ("Constant", "Identity"):
        return True
    if any(isinstance(d, ir.SymbolicDim) and not d.anonymous for d in node.outputs[0].shape or ()):
        return False
    if imports is None:
        return node.op_type in _STABLE
    return node.op_type not in _NEVER_FOLDED and not ops.is_random(node)


def _evaluate(
    node: Node, inputs: list[Tensor | None], imports: Mapping[str, int] | None
) -> Sequence[Tensor | None]:
    if node.op_type == "Identity":
        return inputs
    if node.op_type == "Constant":
        return [constant_attribute(node.attributes)]
    given = [tensor for tensor in inputs if tensor is not None]
    size = math.prod(dim for dim in node.outputs[0].shape or () if isinstance(dim, int))
    if node.op_type in ("ConstantOfShape", "Expand") and given[-1].available:
        size = math.prod(given[-1].numpy().tolist())
    if not all(t.available for t in given) or size > max(_MOST_FOLDED, sum(t.size for t in given)):
        return []
    arrays = [None if tensor is None else tensor.numpy() for tensor in inputs]
    try:
        results = ops.evaluate(node, arrays, imports or {"": ops.NEWEST_OPSET})
    except OnnxsmithError:
        return []
    return [ir.tensor(x) if isinstance(x, np.ndarray | np.generic) else None for x in results]
