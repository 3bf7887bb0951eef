"""What a script's rewritten code calls."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType
from onnxsmith.ir.backend import Comparable, active_backend
from onnxsmith.ir.tensors import Array
from onnxsmith.language import trees
from onnxsmith.language.branches import both, branch, chain, choose, either, negate
from onnxsmith.language.errors import is_library
from onnxsmith.language.foreign import call_function
from onnxsmith.language.loops import Range, for_each, repeat
from onnxsmith.language.source import with_rewritten_code
from onnxsmith.language.tracer import NUMBERS, Tensor, Tracer, current_tracer, sample_of
from onnxsmith.ops import Op, op
from onnxsmith.ops.runtime.eager import EagerTensor

__all__ = ["both", "branch", "chain", "choose", "either", "for_each", "negate", "repeat"]

key = np.s_


def rewritten(function: Callable[..., object], *, eager: bool = False) -> Callable[..., object]:
    """A script or a plain function, rewritten to build a graph or to run eagerly."""
    if hasattr(function, "rewritten"):
        return function.rewritten(eager)
    if isinstance(function, FunctionType):
        return with_rewritten_code(function, sys.modules[__name__], eager=eager)
    return function


def callee(function: Callable[..., object]) -> Callable[..., object]:
    """What to call in place of `function`: helpers are rewritten too, and builtins take tensors."""
    if type(function) is Op:
        return function
    if type(function) is MethodType and type(function.__func__) is FunctionType:
        return MethodType(callee(function.__func__), function.__self__)
    if type(function) is FunctionType:
        if is_library(function.__globals__):
            return function
        return rewritten(function, eager=not isinstance(active_backend.get(), Tracer))
    if hasattr(function, "to_function_proto") and not hasattr(function, "rewritten"):
        return functools.partial(call_function, function)
    for builtin, on_tensors in _BUILTINS:
        if function is builtin:
            return functools.partial(_builtin, builtin, on_tensors)
    return function


def result(unreturned: object, value: Callable[[], object]) -> object:
    if type(unreturned) is Tensor:
        raise ScriptError("missing-return", "some paths through this function return nothing")
    return None if unreturned else value()


def named(value: object, name: str) -> object:
    if type(value) is Tensor and value._value.producer() is not None:
        value._value.name = value._value.name or name.strip("_") or None
    return value


def identical(value: object, constant: object) -> object:
    """`value is constant`, which for an optional or a weak boolean is known only at run time."""
    if type(value) is Tensor:
        if constant is None and isinstance(value.value.type, ir.OptionalType):
            return negate(op.OptionalHasElement(value))
        if type(constant) is bool and value.weak and value.dtype == DataType.BOOL:
            return value if constant else negate(value)
    return value is constant


def update(name: str, old: object, operand: object) -> object:
    """`old += operand` and its kin."""
    in_place = not isinstance(old, np.ndarray) or not isinstance(operand, Comparable)
    method = f"__i{name}__" if in_place else f"__{name}__"
    return getattr(operator, method)(old, operand)


def assign(value: object, whole: Any, keys: list[object], name: str | None) -> object:
    """`whole` after `whole[keys[0]][keys[1]]... = value`. A tensor is copied, not changed."""
    first, *rest = keys
    if rest or name:
        part = indexable(whole)[first]
        value = assign(value, part, rest, name) if rest else update(name or "", part, value)
        if rest and value is part:
            return whole
    if isinstance(whole, np.ndarray) and _has_tensors([first, value]):
        whole = _tensor(whole)
    if isinstance(whole, Comparable):
        return whole._backend().operator("setitem", whole, first, value)
    whole[first] = value
    return whole


def indexable(whole: object) -> Any:
    return _Indexable(whole) if isinstance(whole, np.ndarray | list | tuple) else whole


class _Indexable:
    """Lets a tensor index an array or a Python list."""

    def __init__(self, whole: Array | Sequence[object]) -> None:
        self.whole = whole

    def __getitem__(self, index: Any) -> object:
        whole = self.whole
        if isinstance(whole, np.ndarray):
            return _tensor(whole)[index] if _has_tensors(index) else whole[index]
        if type(index) is not Tensor:
            return whole[index]
        if not all(type(item) in NUMBERS for item in whole):
            return op.SequenceAt(list(whole), index)
        numbers = current_tracer().tensor(np.array(whole))
        numbers.weak = True
        return numbers[index]


def _has_tensors(tree: object) -> bool:
    return any(isinstance(leaf, Comparable) for leaf in trees.leaves(tree))


def _tensor(array: Array) -> Tensor | EagerTensor:
    backend = active_backend.get()
    return backend.tensor(array) if isinstance(backend, Tracer) else EagerTensor(array)


def _builtin(
    plain: Callable[..., object],
    on_tensors: Callable[..., object],
    *args: object,
    **keywords: object,
) -> object:
    traced = not keywords and any(type(leaf) is Tensor for leaf in trees.leaves(args))
    return on_tensors(*args) if traced else plain(*args, **keywords)


def _number(dtype: DataType, tensor: Tensor) -> Tensor:
    """`int`, `float` or `bool` of a tensor with one element."""
    made = tensor if tensor.value.dtype == dtype else op.Cast(tensor, to=dtype)
    made = made if made.value.rank == 0 else op.Reshape(made, [])
    return Tensor(active_backend.get(), made.value, weak=True)


def _range(*args: Tensor | int) -> Range:
    for each in args:
        dtype = each.value.dtype if type(each) is Tensor else ir.tensor(each).dtype
        if dtype is not None and not dtype.is_integer():
            raise ScriptError("type-mismatch", f"range takes integers, and got {dtype}")
    bounds = [_number(DataType.INT64, x) if type(x) is Tensor else int(x) for x in args]
    if len(bounds) == 1:
        return Range(0, bounds[0], 1)
    return Range(*bounds)


def _isinstance(value: object, classes: type | tuple[type, ...]) -> bool:
    if type(value) is not Tensor or not value.weak:
        return isinstance(value, classes)
    return isinstance([] if value.value.rank else sample_of(value.value), classes)


def _extreme(beats: Callable[..., object], *args: Any) -> object:
    def better(a: object, b: object) -> object:
        return choose(beats(b, a), lambda: b, lambda: a)

    return functools.reduce(better, args[0] if len(args) == 1 else args)


_BUILTINS: list[tuple[Callable[..., object], Callable[..., object]]] = [
    (range, _range),
    (isinstance, _isinstance),
    (len, lambda whole: whole.length() if type(whole) is Tensor else len(whole)),
    (int, functools.partial(_number, DataType.INT64)),
    (float, functools.partial(_number, DataType.DOUBLE)),
    (bool, lambda x: _number(DataType.BOOL, x) if type(x) is Tensor else bool(x)),
    (min, functools.partial(_extreme, operator.lt)),
    (max, functools.partial(_extreme, operator.gt)),
]
