"""Finding equal constants, while reading as little of them as it can."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import TypeAlias

import numpy as np

from onnxsmith.ir import DataType, LazyTensor, SparseTensor, Tensor, Value

_SAMPLE = 16
_SMALL = 64

_Tree: TypeAlias = dict[Hashable, "Value | _Tree"]


class Duplicates:
    """A tree of constants that branches by type and shape, then by a sample, then by a digest.

    A step is taken only for tensors that the step before could not tell apart. Bytes are
    compared, so 0.0 differs from -0.0 and a NaN equals itself.
    """

    def __init__(self) -> None:
        self._tree: _Tree = {}
        self._exact: dict[Hashable, Value] = {}  # for the tensors that need no steps
        self._answers: dict[Value, Value] = {}

    def first_like(self, value: Value, tensor: Tensor) -> Value:
        """The first constant seen that equals `value`, which holds `tensor`."""
        if value not in self._answers:
            self._answers[value] = self._place(value, tensor)
        return self._answers[value]

    def _place(self, value: Value, tensor: Tensor) -> Value:
        if not tensor.available or tensor.dtype == DataType.STRING:
            return value
        if isinstance(tensor, LazyTensor | SparseTensor):  # even a sample would compute the whole
            return self._exact.setdefault(tensor, value)
        if tensor.size <= _SMALL:
            key = tensor.dtype, tensor.shape, tensor.numpy().tobytes()
            return self._exact.setdefault(key, value)
        branch = self._tree
        label: Hashable = tensor.dtype, tensor.shape
        for describe in (_sample, _digest):
            found = branch.setdefault(label, value)
            if isinstance(found, Value):
                if found.const_value is tensor:
                    return found
                assert found.const_value is not None
                found = branch[label] = {describe(found.const_value): found}
            branch = found
            label = describe(tensor)
        leaf = branch.setdefault(label, value)
        assert isinstance(leaf, Value)
        return leaf


def _sample(tensor: Tensor) -> bytes:
    places = np.arange(_SAMPLE) * (tensor.size - 1) // (_SAMPLE - 1)
    return tensor.numpy().flat[places].tobytes()


def _digest(tensor: Tensor) -> bytes:
    digest = hashlib.sha256()
    for block in tensor.blocks():
        digest.update(block.view(np.uint8).data)
    return digest.digest()
