"""NumPy's arrays of a list whose length depends on the inputs, as in a grid of positions."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from onnxsmith.exporter.proxies.listener import current_listener
from onnxsmith.exporter.proxies.lists import is_dynamic
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.torch_internals import Tensor, insist, torch


@dataclass(frozen=True, eq=False)
class TracedArray:
    """An array of ints that can be rearranged and read, but not computed with or written to."""

    tensor: Tensor

    @property
    def shape(self) -> tuple[Size, ...]:
        return tuple(self.tensor.shape)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def T(self) -> TracedArray:
        return TracedArray(self.tensor.permute(*reversed(range(self.ndim))))

    def flatten(self) -> TracedArray:
        return TracedArray(self.tensor.flatten())

    ravel = flatten

    def reshape(self, *sizes: Size) -> TracedArray:
        return TracedArray(self.tensor.reshape(*sizes))

    def tolist(self) -> object:
        return self.tensor.tolist()

    def row(self, index: Size) -> object:
        row = self.tensor.select(0, index)
        return TracedArray(row) if row.ndim else row.item()

    def __getitem__(self, index: object) -> object:
        if not isinstance(index, int | torch.SymInt) or isinstance(index, bool):
            _refuse("an index other than one int")
        return self.row(index)

    def __len__(self) -> int:
        return len(self.tensor)

    def __iter__(self) -> Iterator[object]:
        length = self.shape[0]
        lists = current_listener().lists
        return iter(lists.generated(length, self.row, lambda: [*map(self.row, range(length))]))

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        _refuse(name)


def _refuse(what: str) -> NoReturn:
    message = f"an array whose size depends on the inputs does not support {what}"
    current_listener().lists.refuse(message, "use a tensor in place of NumPy's array")


_BINARY = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "bool", "int", "float", "index")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS, "setitem", "array"):
    setattr(TracedArray, f"__{_name}__", lambda *_, name=_name, **__: _refuse(f"__{name}__"))


def _varies(value: object) -> bool:
    if isinstance(value, TracedArray) or is_dynamic(value):
        return True
    return isinstance(value, list | tuple) and any(map(_varies, value))


def _tensor(value: object) -> Tensor:
    if isinstance(value, TracedArray):
        return value.tensor
    if isinstance(value, list | tuple) and not is_dynamic(value) and _varies(value):
        return torch.stack([_tensor(item) for item in value])
    if (made := torch.tensor(value)).dtype != torch.int64:
        _refuse("elements other than ints")
    if made.ndim > 1:
        insist(made.shape[0] > 0, "a list of rows that becomes an array is not empty")
    return made


def _array(data: object) -> TracedArray:
    return TracedArray(_tensor(data))


def _stack(arrays: Sequence[object], axis: int = 0) -> TracedArray:
    return TracedArray(_tensor(arrays).movedim(0, axis))


def _meshgrid(*axes: object, indexing: str = "xy") -> tuple[TracedArray, ...]:
    grids = torch.meshgrid([_tensor(axis).flatten() for axis in axes], indexing=indexing)
    return tuple(map(TracedArray, grids))


_FUNCTIONS: Mapping[int, Callable[..., object]] = {
    id(np.array): _array,
    id(np.asarray): _array,
    id(np.stack): _stack,
    id(np.meshgrid): _meshgrid,
}


def array_function(function: Callable[..., object]) -> Callable[..., object]:
    """A function of NumPy's that also takes lists of varying length. Any other, as it is."""
    if (traced := _FUNCTIONS.get(id(function))) is None:
        return function

    def either(*args: object, **options: object) -> object:
        if not _varies(args):
            return function(*args, **options)
        try:
            inspect.signature(traced).bind(*args, **options)
        except TypeError:
            _refuse(f"these arguments of {function.__name__}")
        return traced(*args, **options)

    return either
