"""The record of a trace: its entries, each kept once however often it is made."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.torch_internals import schema_of, torch
from onnxsmith.exporter.trace.entries import Entry, Item, Meta, OpCall, Ref
from onnxsmith.ir import Dim
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.formulas import Formulas
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.sizes.scalars import Computed, Leaf, Scalar

_DEEPEST_SHOWN = 3


@dataclass
class Record:
    # For each size that only running can tell, a tensor that has it.
    definitions: dict[Symbol, Ref] = field(default_factory=dict)
    formulas: Formulas = field(default_factory=Formulas)
    entries: dict[object, Entry] = field(default_factory=dict)
    _metas: dict[Hashable, Meta] = field(default_factory=dict)
    _serials: Iterator[int] = field(default_factory=itertools.count)

    def meta(
        self, dtype: torch.dtype, dims: tuple[Dim, ...], strides: tuple[Dim, ...] | None = None
    ) -> Meta:
        key = dtype, dims, contiguous_strides(dims) if strides is None else strides
        if key not in self._metas:
            self._metas[key] = Meta(*key)
        return self._metas[key]

    def sequence_meta(self, dtype: torch.dtype, items: tuple[Dim | None, ...]) -> Meta:
        return self._metas.setdefault((dtype, items), Meta(dtype, (), (), items))

    def add(
        self,
        key: object,
        entry: Entry,
        metas: Iterable[Meta | None],
        *,
        constant: bool = False,
        new_symbols: Iterable[Symbol] = (),
    ) -> Entry:
        """Add an entry, unless one has this key already. Returns the one that is kept.

        Each of `new_symbols` is a whole size of one of its results.
        """
        if (kept := self.entries.setdefault(key, entry)) is not entry:
            return kept
        entry.serial = next(self._serials)
        entry.outputs = tuple(
            Ref(meta, entry, index, constant=constant) if meta else None
            for index, meta in enumerate(metas)
        )
        for symbol in new_symbols:
            sized = (ref for ref in entry.results if symbol.dim in ref.meta.dims)
            self.definitions[symbol] = next(sized)
        return entry

    def reads(self, entry: Entry) -> Iterator[Ref]:
        """The tensors that an entry depends on."""
        return self.refs_in(entry.operands)

    def refs_in(self, nested: object) -> Iterator[Ref]:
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
        call = ref.producer
        if not isinstance(call, OpCall) or not depth:
            return ref.name or "..."
        shown = [arg for arg in flatten(call.args) if isinstance(arg, Ref | int | float)]
        args = [self._text(arg, depth - 1) if type(arg) is Ref else repr(arg) for arg in shown]
        return f"{schema_of(call.operator).name}({', '.join(args[:3])})"


def contiguous_strides(dims: tuple[Dim, ...]) -> tuple[Dim, ...]:
    strides: list[Dim] = [1]
    for dim in dims[:0:-1]:
        strides.append(strides[-1] * (1 if dim == 0 else dim))
    return tuple(strides[: len(dims)][::-1])


def key_of(args: Iterable[object]) -> tuple[object, ...]:
    """A key for arguments that tells 1 from 1.0 and True, and 0.0 from -0.0."""
    key: list[object] = []
    for item in args:
        if type(item) is tuple:
            key.append(key_of(item))
        elif type(item) in _LOOSE:
            key.append((type(item), repr(item)))
        else:
            key.append(item)
    return tuple(key)


_LOOSE = frozenset({bool, float, complex})
