"""The eager back end: operators compute at once, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType
from onnxsmith.ir.backend import Comparable, active_backend
from onnxsmith.ir.tensors import Array
from onnxsmith.ops.backend import Backend
from onnxsmith.ops.literals import literal_tensor, literal_type
from onnxsmith.ops.opsets import Op
from onnxsmith.ops.runtime import evaluators
from onnxsmith.ops.runtime.evaluators import ArrayList


class EagerTensor(Comparable):
    """An array inside an eagerly run script. Its operators are ONNX's, as they are in a graph."""

    __slots__ = ("value",)

    def __init__(self, value: Array) -> None:
        self.value = value

    @property
    def dtype(self) -> DataType:
        return DataType.from_numpy(self.value.dtype)

    onnx_dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def rank(self) -> int:
        return self.value.ndim

    ndim = rank

    def _backend(self) -> Backend:
        return active_backend.get() or Eager()

    def _stand_in(self) -> Array:
        return self.value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.array(self.value, dtype, copy=copy)

    def __setitem__(self, key: object, update: object) -> None:
        self.value = Eager().operator("setitem", self, key, update).value

    def __iter__(self) -> Iterator[EagerTensor]:  # type: ignore[override]
        return (EagerTensor(np.asarray(row, self.value.dtype)) for row in self.value)

    def __len__(self) -> int:
        return len(self.value)

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return self.value.item().__index__()

    def __int__(self) -> int:
        return int(self.value.item())

    def __float__(self) -> float:
        return float(self.value.item())

    def __repr__(self) -> str:
        return f"Tensor({self.value!r})"


class Result(np.ndarray):
    """What an operator returns outside a script: an array that also has a tensor's `value`."""

    @property
    def value(self) -> Array:
        return self.view(np.ndarray)

    def __array_wrap__(
        self, array: Array, context: object = None, return_scalar: bool = False
    ) -> Any:
        return array[()] if return_scalar else array

    def __repr__(self) -> str:
        return repr(self.value)


class Eager(Backend):
    """Computes each call with the current evaluator. Results are `EagerTensor`s."""

    def call(
        self,
        operator: Op,
        inputs: list[object],
        attributes: dict[str, object],
        outputs: int | None,
    ) -> Sequence[object]:
        return [from_arrays(x) for x in _computed(operator, inputs, attributes, outputs)]

    def operator(self, name: str, *operands: object) -> Any:
        if name not in ("getitem", "setitem"):
            return super().operator(name, *operands)
        array, key, *update = map(to_arrays, operands)
        try:
            if not update:
                return EagerTensor(np.asarray(array[key], array.dtype))
            array = array.copy()
            array[key] = update[0]
        except IndexError as error:
            raise BuildError("bad-index", str(error)) from None
        return EagerTensor(array)


def call_directly(
    operator: Op, inputs: Sequence[object], attributes: dict[str, object], outputs: int | None
) -> Sequence[object]:
    """Handle a call that is made outside every back end."""
    results = _computed(operator, inputs, attributes, outputs)
    return [x.view(Result) if type(x) is np.ndarray else x for x in results]


def from_arrays(data: object) -> Any:
    if isinstance(data, np.ndarray | np.generic):
        return EagerTensor(np.asarray(data))
    return ArrayList(map(from_arrays, data), data.type) if isinstance(data, ArrayList) else data


def to_arrays(data: object) -> Any:
    if isinstance(data, EagerTensor):
        return data.value
    if isinstance(data, ArrayList):
        return ArrayList(map(to_arrays, data), data.type)
    if type(data) is list or type(data) is tuple:
        return type(data)(map(to_arrays, data))
    return data


def _computed(
    operator: Op, inputs: Sequence[object], attributes: dict[str, object], outputs: int | None
) -> Sequence[object]:
    arrays = [
        x if type(x) is np.ndarray else _array(operator, inputs, i) for i, x in enumerate(inputs)
    ]
    keywords = attributes if outputs is None else {**attributes, "_outputs": outputs}
    results = evaluators.default().eval_op(operator, arrays, keywords)
    return results if isinstance(results, tuple) else (results,)


def _array(operator: Op, inputs: Sequence[object], position: int) -> object:
    data = to_arrays(inputs[position])
    known = operator.op_signature
    if data is None or isinstance(data, ArrayList | dict):
        return data
    if isinstance(data, ir.Value):
        if data.const_value is None:
            message = f"{operator.name} got a graph value outside every builder"
            raise BuildError("no-builder", message)
        data = data.const_value
    if isinstance(data, onnx.TensorProto):
        data = ir.from_proto(data)
    if isinstance(data, np.ndarray | np.generic | ir.Tensor):
        return np.asarray(data)
    if isinstance(data, list | tuple):
        if known and known.inputs and not known.input(position).dtypes:
            return ArrayList([ir.tensor(item).numpy() for item in data])
        if arrays := [item for item in data if isinstance(item, np.ndarray)]:
            dtype = DataType.from_numpy(arrays[0].dtype)
            return np.concatenate([literal_tensor(x, dtype).numpy().reshape(-1) for x in data])
    return literal_tensor(data, literal_type(known, inputs, position)).numpy()
