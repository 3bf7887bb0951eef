"""The record of a trace: pure calls of torch operators, each kept once however often it is made."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.tensors import DATA_TYPES
from onnxsmith.exporter.torch_internals import schema_of, torch
from onnxsmith.ir import Dim, Origin, TensorType
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.formulas import Formulas
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.sizes.scalars import Computed, Datum, Leaf, Scalar

_DEEPEST_SHOWN = 3


class Control(enum.Enum):
    """The operators of the record that are not torch's. Their arguments are given here."""

    IF = "condition, the results if it holds, the results if not"
    WHILE = "first values, whether to start, parameters, next values, whether to go on"
    SCAN = "first values, tensors to scan, parameters, next values, values to stack"
    NODE = "an ONNX operator, its inputs, and its attributes and metadata as pairs"
    GUARD = "a 1 that is passed on, the condition without which the run fails, and its text"
    PARAMETERS = "none; its results are the parameters of a loop's body"


@dataclass(frozen=True, eq=False)
class Meta:
    """All that is known of a tensor without its data. Equal ones are one object."""

    dtype: torch.dtype
    dims: tuple[Dim, ...]
    strides: tuple[Dim, ...]

    def __str__(self) -> str:
        return str(TensorType(DATA_TYPES.get(self.dtype), self.dims))


@dataclass(eq=False, slots=True)
class Ref:
    """One tensor that never changes: a result of `call`, a weight or an input."""

    meta: Meta
    call: Call | None = None
    index: int = 0
    weight: torch.Tensor | None = None
    name: str | None = None
    constant: bool = False  # no input and no randomness reaches it

    def __repr__(self) -> str:
        return f"{self.name or 'tensor'}: {self.meta}"


@dataclass(frozen=True)
class Item(Datum):
    """The one element of a tensor, as a Python number."""

    ref: Ref

    @staticmethod
    def of(ref: Ref) -> Item:
        return Item("item", (), ref)


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """Lists among the arguments are tuples, tensors are refs, and numbers may be symbolic."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    origin: Origin
    serial: int  # larger than that of each call that it depends on
    outputs: tuple[Ref | None, ...] = ()
    refusal: Exception | None = None  # why it has no ONNX form, which matters only if it is used

    @property
    def is_random(self) -> bool:
        return not isinstance(self.operator, Control) and draws(
            self.operator, self.args, self.kwargs
        )

    def __repr__(self) -> str:
        return f"{self.operator}{self.args}"


@dataclass
class Record:
    # For each size that only running can tell, a tensor that has it.
    definitions: dict[Symbol, Ref] = field(default_factory=dict)
    formulas: Formulas = field(default_factory=Formulas)
    calls: dict[Any, Call] = field(default_factory=dict)
    _metas: dict[Any, Meta] = field(default_factory=dict)
    _serials: Iterator[int] = field(default_factory=itertools.count)

    def meta(
        self, dtype: torch.dtype, dims: tuple[Dim, ...], strides: tuple[Dim, ...] | None = None
    ) -> Meta:
        key = dtype, dims, contiguous_strides(dims) if strides is None else strides
        if key not in self._metas:
            self._metas[key] = Meta(*key)
        return self._metas[key]

    def add(
        self,
        key: Any,
        operator: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        metas: Iterable[Meta | None],
        origin: Origin,
        *,
        constant: bool = False,
        new_symbols: Iterable[Symbol] = (),
    ) -> Call:
        """Add a call. Each of `new_symbols` is a whole size of one of its results."""
        call = self.calls[key] = Call(operator, args, kwargs, origin, next(self._serials))
        call.outputs = tuple(
            Ref(meta, call, index, constant=constant) if meta else None
            for index, meta in enumerate(metas)
        )
        for symbol in new_symbols:
            holders = (ref for ref in call.outputs if ref and symbol.dim in ref.meta.dims)
            self.definitions[symbol] = next(holders)
        return call

    def refs_in(self, nested: Any) -> Iterator[Ref]:
        """The tensors that arguments depend on, through their symbolic numbers too."""
        for item in flatten(nested):
            if type(item) is Ref:
                yield item
                continue
            for leaf in scalars.leaves(item):
                if isinstance(leaf, Item):
                    yield leaf.ref
                elif isinstance(leaf, Computed):
                    yield from self.refs_in(leaf.formula)
                elif isinstance(leaf, Symbol) and leaf in self.definitions:
                    yield self.definitions[leaf]

    def format(self, scalar: Scalar) -> str:
        """The scalar as Python, with the last few calls that lead to its data."""
        return format_scalar(scalar, self._leaf_text)

    def _leaf_text(self, leaf: Leaf) -> str:
        if isinstance(leaf, Item):
            return self._text(leaf.ref, _DEEPEST_SHOWN)
        if isinstance(leaf, Computed):
            return self.format(leaf.formula)
        if isinstance(leaf, Symbol) and (ref := self.definitions.get(leaf)):
            return f"{self._text(ref, _DEEPEST_SHOWN)}.shape[{ref.meta.dims.index(leaf.dim)}]"
        return str(leaf)

    def _text(self, ref: Ref, depth: int) -> str:
        call = ref.call
        if call is None or not depth or isinstance(call.operator, Control):
            return ref.name or "..."
        shown = [arg for arg in flatten(call.args) if isinstance(arg, Ref | int | float)]
        args = [self._text(arg, depth - 1) if type(arg) is Ref else repr(arg) for arg in shown]
        return f"{schema_of(call.operator).name}({', '.join(args[:3])})"


def draws(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call uses random numbers. Dropout and its kin do only when switched on."""
    schema = schema_of(operator)
    if not schema.random:
        return False
    given = {formal.name: formal.default for formal in schema.arguments}
    given |= dict(zip(given, args)) | kwargs
    return all(given.get(name, 1) != 0 for name in ("train", "training", "dropout", "dropout_p"))


def contiguous_strides(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    strides: list[Dim] = [1]
    for dim in dims[:0:-1]:
        strides.append(strides[-1] * (1 if dim == 0 else dim))
    return tuple(strides[: len(dims)][::-1])


def key_of(args: Iterable[Any]) -> tuple[Any, ...]:
    """A key for arguments that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    return tuple(
        [
            key_of(item)
            if (kind := type(item)) is tuple
            else (kind, repr(item))
            if kind in _LOOSE
            else item
            for item in args
        ]
    )


_LOOSE = frozenset({bool, float, complex})
