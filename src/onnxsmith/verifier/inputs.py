"""Valid inputs for a model, made from nothing but its graph."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxsmith.diagnostics import VerificationError
from onnxsmith.ir import DataType, Model, OptionalType, SequenceType, TensorType, Value
from onnxsmith.ir.tensors import Array

MAX_ELEMENTS = 2**28
GENERATED_SETS = 3  # how many a comparison wants the model to accept

# Each plan is the size of leading axes, the first size of the others, and the step between those.
# Later plans are for models that reject small or unequal sizes.
_PLANS = [(2, 5, 2), (1, 1, 0), (3, 16, 8), (2, 4, 0), (1, 64, 32), (2, 128, 0), (1, 224, 0)]
_MOST_ELEMENTS_PLANNED = 2**24

# Operators whose first output holds elements of their first input.
_CARRIERS = {
    *("Cast", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"),
    *("Tile", "Transpose", "Unsqueeze"),
}
_SUM = re.compile(r"([+-]?) *(?:(\d+) *\* *)?(\w+) *")


def generate_inputs(
    model: Model, sizes: Mapping[str, int] | None = None, seed: int = 0
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Labelled input sets, at several sizes of each dynamic axis that `sizes` does not fix.

    Ids stay inside the tables that they index, and masks hold 0 and 1, padded at the end. The
    model may still reject a set, if it needs sizes that its file does not state.
    """
    inputs = [value for value in model.graph.inputs if value.default is None]
    axes = {value: axes_of(value) for value in inputs}
    names = [axis for shape in axes.values() for axis in shape if isinstance(axis, str)]
    fixed = dict(sizes or {})
    if unknown := [name for name, size in fixed.items() if name not in names or size < 0]:
        message = (
            f"cannot set {unknown[0]}={fixed[unknown[0]]}; the dynamic axes are {sorted({*names})}"
        )
        raise VerificationError("cannot-compare", message)
    leading = {shape[0] for shape in axes.values() if len(shape) > 1}
    leading |= _unnamed_batches(axes) if any(isinstance(axis, str) for axis in leading) else set()
    random = np.random.default_rng(seed)
    for number, (first, start, step) in enumerate(_PLANS):
        chosen = _choose(names, leading, first, start, step, fixed)
        shapes = {v: [chosen[a] if isinstance(a, str) else a for a in axes[v]] for v in inputs}
        elements = sum(map(math.prod, shapes.values()))
        if elements > MAX_ELEMENTS and not number:
            message = f"the inputs would have {elements} elements, and the limit is {MAX_ELEMENTS}"
            raise VerificationError("cannot-compare", message, fix="give inputs of your own")
        if number and elements > (_MOST_ELEMENTS_PLANNED if len(chosen) > len(fixed) else math.inf):
            continue
        label = ", ".join(f"{name}={size}" for name, size in chosen.items()) or f"draw {number + 1}"
        # Every third set is positive, so that logarithms and roots have something to compare.
        draw = _Draw(random, positive=number % 3 == 2, plain=number >= 3)
        yield label, {value.name or "": draw.value(value, shapes[value]) for value in inputs}


def _tensor_type(value: Value) -> TensorType:
    found = value.type
    while isinstance(found, SequenceType | OptionalType):
        found = found.elem_type
    if not isinstance(found, TensorType) or not found.dtype:
        message = f"cannot make up the input {value.name!r}, of type {value.type}"
        raise VerificationError("cannot-compare", message, fix="give inputs of your own")
    return found


def axes_of(value: Value) -> list[int | str]:
    """Each axis as a size or a name. An input of unknown rank gets two axes."""
    shape = _tensor_type(value).shape
    return [
        size
        if isinstance(size, int)
        else f"{value.name}[{i}]"
        if size is None or size.anonymous
        else str(size)
        for i, size in enumerate((None, None) if shape is None else shape)
    ]


def _unnamed_batches(axes: Mapping[Value, list[int | str]]) -> set[int | str]:
    """A recurrent state is [layers, batch, width], and its file may not name that axis."""
    return {
        shape[1]
        for value, shape in axes.items()
        if [isinstance(axis, int) for axis in shape] == [True, False, True]
        and shape[1] == f"{value.name}[1]"
    }


def _choose(
    names: list[str], leading: set[Any], first: int, start: int, step: int, fixed: dict[str, int]
) -> dict[str, int]:
    """A size for each name. One that spells a sum, such as "past + new", gets that sum."""
    chosen = dict(fixed)

    def size(name: str) -> int:
        if name.isdecimal():
            return int(name)
        if name not in chosen:
            chosen[name] = (
                first if name in leading else start + step * (len(chosen.keys() - leading) % 4)
            )
        return chosen[name]

    for name in names:
        if name not in chosen and re.search("[+*]| - ", name) and not _SUM.sub("", name):
            terms = _SUM.findall(name)
            chosen[name] = max(sum(int(f"{s}{k or 1}") * size(term) for s, k, term in terms), 0)
        size(name)
    return chosen


class _Draw:
    """Elements for one input set. With `plain`, integers of unknown meaning are all 1."""

    def __init__(self, random: np.random.Generator, positive: bool, plain: bool) -> None:
        self.random, self.positive, self.plain = random, positive, plain

    def value(self, value: Value, shape: list[int]) -> Any:
        dtype = _tensor_type(value).dtype or DataType.FLOAT
        held = value.type.elem_type if isinstance(value.type, OptionalType) else value.type
        count = 2 if isinstance(held, SequenceType) else 1
        made = [
            np.asarray(self.elements(value, dtype, shape)).astype(dtype.numpy())
            for _ in range(count)
        ]
        return made if isinstance(held, SequenceType) else made[0]

    def elements(self, value: Value, dtype: DataType, shape: list[int]) -> Array:
        random = self.random
        if dtype == DataType.STRING:
            return random.choice(["a", "the", "Cat", "1"], shape)
        rows, converted = roles(value)
        if "mask" in (value.name or "").lower() and not rows:
            return padded_mask(shape)
        if dtype == DataType.BOOL:
            return random.integers(0, 2, shape)
        if not dtype.is_integer():
            return random.uniform(0.1, 1, shape) if self.positive else random.standard_normal(shape)
        most = 2 ** (dtype.bitwidth - dtype.is_signed())
        if rows or dtype.bitwidth <= 8:
            return random.integers(0, min(rows or most, most), shape)
        if converted and len(shape) > 1:
            return padded_mask(shape)
        return random.integers(1, 2 if self.plain else 4, shape)


def padded_mask(shape: list[int] | tuple[int, ...]) -> Array:
    """True, but for a tail of the last axis in every other row. Each row keeps its first place."""
    mask = np.ones(shape, bool)
    if mask.ndim and mask.size:
        rows = mask.reshape(-1, shape[-1])
        rows[::-2, max(2 * shape[-1] // 3, 1) :] = False
    return mask


def roles(value: Value) -> tuple[int | None, bool]:
    """The size of the smallest table that `value` indexes, and whether it is cast like a mask."""
    limits, converted, seen, stack = [], False, {value}, [value]
    while stack:
        for node, position in stack.pop().uses():
            if position == 1 and node.op_type in ("Gather", "GatherElements", "ScatterElements"):
                shape = node.inputs[0].shape if node.inputs[0] is not None else None
                size = shape[node.attributes.get("axis", 0) % len(shape)] if shape else None
                limits.append(size if isinstance(size, int) else 1)
            elif node.op_type == "Cast" and not DataType(node.attributes["to"]).is_integer():
                converted = True
            elif node.op_type in ("Concat", "Where") or (
                not position and node.op_type in _CARRIERS
            ):
                stack += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return min(limits, default=None), converted
