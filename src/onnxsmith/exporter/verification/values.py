"""Tensors of other sizes that are as valid as the example's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from onnxsmith.exporter.inputs.signature import Input
from onnxsmith.exporter.tensors import from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import Value
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.inputs import padded_mask, roles


class Source:
    """What one example input says about the values that its place can take."""

    def __init__(self, item: Input, value: Value) -> None:
        self.example, self._name = item.example, " ".join(map(str, (item.name, *item.path))).lower()
        self._is_float = self.example.is_floating_point() or self.example.is_complex()
        array = to_numpy(self.example)
        self._dtype = array.dtype
        self._array = array = array.astype(np.float32) if array.dtype.kind == "V" else array
        self._rows, converted = roles(value)
        self._is_uniform = bool((array == array.flat[0]).all()) if array.size else True
        binary = bool(((array == 0) | (array == 1)).all())
        self._is_discrete = not self._is_float or (
            not self._is_uniform and bool((array == np.floor(array)).all())
        )
        looks_like_mask = (
            "mask" in self._name or array.dtype == bool or (converted and not self._is_float)
        )
        self.is_mask = binary and looks_like_mask and array.ndim > 0 and not self._rows
        steps = np.diff(array.astype(np.float64)) if array.ndim and array.shape[-1] > 2 else None
        self._is_sorted = steps is not None and not self._is_uniform and bool((steps >= 0).all())
        self._counts = (
            not self._is_float
            and array.ndim > 0
            and (
                "position" in self._name
                or (self._is_sorted and bool(np.all(steps == 1)) and not self._rows)
            )
        )

    @property
    def is_dull(self) -> bool:
        """Whether the example, being all zeros or all ones, would hide most faults."""
        varies = self._is_float or self.is_mask or bool(self._rows)
        return self._is_uniform and self._array.size > 1 and varies

    def at(
        self,
        shape: Sequence[int],
        shrunk: Iterable[tuple[int, int]],
        random: np.random.Generator | None,
    ) -> torch.Tensor:
        """A tensor of this shape. Without `random`, the example's values are merely repeated.

        `shrunk` has the old and the new size of each axis that has become shorter.
        """
        array = self._repeated([*shape, *[2] * self.example.is_complex()])
        if random and array.size:
            array = self._varied(array, random)
        # Integers may be positions along such an axis, or lengths. PyTorch does not always check.
        is_free = self.is_mask or self._is_float or array.dtype == bool or (self._rows or 0) > 1
        for old, new in () if is_free or not self._array.size else shrunk:
            if (largest := self._array.max()) <= old:
                most = max(new - (largest < old), 0)
                array = np.clip(array.astype(np.int64), -new, most)
        if self._is_sorted and not self.is_mask:
            array = np.sort(array)
        tensor = from_numpy(np.array(array, self._dtype, order="C")).to(self.example.device)
        return torch.view_as_complex(tensor) if self.example.is_complex() else tensor

    def _repeated(self, shape: list[int]) -> Array:
        array = self._array
        if not array.size:
            return np.full(shape, self.is_mask, array.dtype)
        for axis, size in enumerate(shape):
            if size != array.shape[axis]:
                array = array.take(np.arange(size), axis, mode="wrap")
        return array

    def _varied(self, array: Array, random: np.random.Generator) -> Array:
        example, shape = self._array, array.shape
        if self.is_mask:
            return self._padded(shape) if self._is_uniform or array.ndim == 2 else array
        if self._counts:
            return array[..., :1] + np.arange(shape[-1])
        if self._is_uniform and self._rows:
            return np.asarray(random.integers(0, self._rows, shape))
        if self._is_uniform and not self._is_discrete and example.size != 1:
            return array if "mask" in self._name else array + random.random(shape, np.float32)
        if array.size <= example.size and all(map(int.__le__, shape, example.shape)):
            return array
        # Repeated rows would hide a model that mixes them up, so the new places get new values.
        others = random.choice(example.ravel(), shape) if example.size else array
        if not self._is_discrete:
            with np.errstate(invalid="ignore"):
                mixed = array + (others - array) * random.random(shape, np.float32) / 2
            others = np.where(np.isfinite(mixed), mixed, array)
        shared = tuple(slice(size) for size in example.shape)
        others[shared] = array[shared]
        return others

    def _padded(self, shape: tuple[int, ...]) -> Array:
        """Padding on the example's side, in the value that it has less of."""
        example = self._array
        kept = 2 * int(np.count_nonzero(example)) >= example.size
        if not self._is_uniform and (example[..., 0] == example[..., 0].flat[0]).all():
            kept = kept if (example[..., -1] == kept).all() else bool(example.flat[0])
        mask = padded_mask(shape)
        on_the_left = (example[..., :1] != kept).any()
        return (mask[..., ::-1] if on_the_left else mask) == kept
