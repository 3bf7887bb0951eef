"""The sizes of the inputs, as dims over named symbols."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from onnxsmith.diagnostics import Level, report
from onnxsmith.exporter.inputs.dynamic_shapes import (
    Declared,
    axis_name,
    bad_axes,
    hint_kind,
    is_dynamic,
)
from onnxsmith.exporter.inputs.models import NamedAxis
from onnxsmith.exporter.inputs.signature import Input
from onnxsmith.ir import Dim, Origin, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation, scalars
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.sizes.scalars import Condition

_TERM = r"\s*(?:(\d+)\s*\*\s*([^\W\d]\w*)|(\d+)|([^\W\d]\w*))\s*"
# A name such as "batch-size" is no difference, so only numbers may be subtracted.
_SUM = re.compile(rf"{_TERM}(?:\+{_TERM}|-\s*\d+\s*)*")


class Axes:
    """`dims` has the sizes of each input, and `example` the example's value for each symbol."""

    def __init__(self, inputs: Sequence[Input], declared: Declared) -> None:
        self.unnamed: set[Symbol] = set()
        self.automatic: set[Symbol] = set()  # these may turn static without an error
        self.bounds: list[Condition] = []
        self.built_in_bounds: list[Condition] = []  # those that an ExportedProgram relies on
        self._symbols: dict[str, Symbol] = {}
        specs = [(item, declared.get(item.name, {})) for item in inputs]
        for dim in (dim for _, spec in specs for dim in spec.values()):  # bounds come first
            root = getattr(dim, "root", dim)
            if isinstance(name := getattr(root, "__name__", None), str) and is_dynamic(dim):
                self._bounded(name, root)
        self.dims = [
            tuple(self._dim(item, axis, spec.get(axis)) for axis in range(item.example.ndim))
            for item, spec in specs
        ]
        self._split_conflicts(inputs)
        self.example = self._example(inputs)

    def sizes_of(self, shapes: Sequence[Sequence[int]]) -> dict[Symbol, int]:
        """The value of each symbol that these input shapes settle; the first to speak counts."""
        values: dict[Symbol, int] = {}
        pairs = [pair for own, shape in zip(self.dims, shapes) for pair in zip(own, shape)]
        for plain_only in (True, False, False):
            for dim, size in pairs:
                gap = dims.substitute(dim, values) - size
                unknown = dims.symbols_of(gap)
                usable = len(unknown) == 1 and (not plain_only or dim == unknown[0].dim)
                if usable and isinstance(solved := dims.solve(gap, unknown[0]), int):
                    values[unknown[0]] = solved
        return values

    def learn(self, equalities: Mapping[Symbol, tuple[Dim, Origin]], why: str) -> None:
        """Replace symbols by what the model shows them to be, and say so."""
        values: dict[Symbol, Dim] = {}
        for symbol, (dim, origin) in equalities.items():
            if symbol in dims.symbols_of(dim := dims.substitute(dim, values)):
                continue
            values = {s: dims.substitute(d, {symbol: dim}) for s, d in values.items()} | {
                symbol: dim
            }
            is_static = isinstance(dim, int)
            relation = "static, of size" if is_static else "the same as"
            quiet = symbol in (self.automatic if is_static else self.unnamed)
            report(
                "axis-static" if is_static else "axes-equal",
                f"the axis {symbol} is {relation} {dim}: {why}",
                level=Level.NOTE if quiet else Level.WARNING,
                location=origin.location,
                module_path=origin.module_path,
            )
        self.dims = [tuple(dims.substitute(dim, values) for dim in own) for own in self.dims]
        self.example = {s: size for s, size in self.example.items() if s not in values}
        self.bounds = _substituted(self.bounds, values)
        self.built_in_bounds = _substituted(self.built_in_bounds, values)

    def _dim(self, item: Input, axis: int, spec: object) -> Dim:
        size = item.example.shape[axis]
        if not is_dynamic(spec):
            if not hint_kind(spec) and getattr(spec, "value", spec) not in (None, size):
                raise bad_axes(f"axis {axis} of {item.name} is {size}, and is declared as {spec}")
            return size
        name = axis_name(item.name, axis, spec)
        if hint_kind(spec):
            self.unnamed.add(symbol := self._bounded(name, spec))
            if hint_kind(spec) == "AUTO":
                self.automatic.add(symbol)
            return symbol.dim
        if not _SUM.fullmatch(name):
            return self._symbol(name)
        return sum(
            int(sign + (factor or number or "1"))
            * (self._symbol(scaled or alone) if not number else 1)
            for sign, factor, scaled, number, alone in re.findall(f"([+-]?){_TERM}", name)
        )

    def _bounded(self, name: str, dim: object) -> Symbol:
        if name not in self._symbols:
            size = self._symbol(name)
            low, high = getattr(dim, "min", None), getattr(dim, "max", None)
            gaps = [size - (low or 0), high - size if isinstance(high, int) else 0]
            truths = map(scalars.is_nonnegative, gaps)
            bounds = [truth for truth in truths if not isinstance(truth, bool)]
            self.bounds += bounds
            if isinstance(dim, NamedAxis):
                self.built_in_bounds += bounds
        return self._symbols[name]

    def _symbol(self, name: str) -> Dim:
        return self._symbols.setdefault(name, Symbol(name)).dim

    def _split_conflicts(self, inputs: Sequence[Input]) -> None:
        """One name means one size, so a name that covers two gives way on the later axis."""
        values = self.sizes_of([item.example.shape for item in inputs])
        renamed: dict[tuple[Dim, int], Dim] = {}
        for position, item in enumerate(inputs):
            own = list(self.dims[position])
            for axis, (dim, size) in enumerate(zip(own, item.example.shape)):
                symbols = dims.symbols_of(dim)
                if symbols and dim == symbols[0].dim and values[symbols[0]] != size:
                    new = renamed.setdefault((dim, size), self._symbol(f"{dim}_{item.name}_{axis}"))
                    message = f"{dim} is {values[symbols[0]]} on one axis but {size} on axis {axis}"
                    message += f" of {item.name}, which is therefore named {new}"
                    report("axis-renamed", message, fix="use two names")
                    own[axis] = new
            self.dims[position] = tuple(own)

    def _example(self, inputs: Sequence[Input]) -> dict[Symbol, int]:
        shapes = [item.example.shape for item in inputs]
        values = self.sizes_of(shapes)
        for position, item in enumerate(inputs):
            for axis, (dim, size) in enumerate(zip(self.dims[position], item.example.shape)):
                found = dims.substitute(dim, values)
                if len(dims.symbols_of(found)) > 1:  # no axis tells the parts of this sum apart
                    whole = self._symbol(str(dim))
                    self.dims = [tuple(whole if d == dim else d for d in own) for own in self.dims]
                    return self._example(inputs)
                if found != size:
                    raise bad_axes(
                        f"axis {axis} of {item.name} is {size}, which does not fit {dim}"
                    )
        order = dict.fromkeys(s for own in self.dims for dim in own for s in dims.symbols_of(dim))
        self.bounds = [b for b in self.bounds if order.keys() >= set(scalars.free_symbols(b))]
        for bound in self.bounds:
            if not evaluation.holds(bound, evaluation.at(values)):
                (symbol,) = scalars.free_symbols(bound)
                limit = format_scalar(bound)
                raise bad_axes(f"{symbol} is {values[symbol]} in the example, outside {limit}")
        return {symbol: values[symbol] for symbol in order}


def _substituted(bounds: list[Condition], values: dict[Symbol, Dim]) -> list[Condition]:
    truths = (scalars.substitute(bound, values) for bound in bounds)
    return [truth for truth in truths if not isinstance(truth, bool)]
