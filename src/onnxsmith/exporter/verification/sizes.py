"""Other sizes for the dynamic axes, and what a run at those would cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture.shape_env import Hints, ShapeEnv
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.torch_internals import schema_of
from onnxsmith.exporter.trace.entries import Entry, OpCall, Ref
from onnxsmith.ir import Dim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import solver
from onnxsmith.sizes.scalars import Condition

Sizes: TypeAlias = dict[Symbol, int]

# Work is counted in multiply-adds, not timed, so that every machine checks the same inputs.
_PER_CALL, _PER_ELEMENT = 300_000, 16
_PRODUCTS = {"linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum", "lstm", "gru"}


class Sizer:
    def __init__(self, assembly: Assembly, calls: Sequence[Entry]) -> None:
        self._axes, self._trace = assembly.axes, assembly.trace
        self.example = self._axes.example
        self.shape_env = ShapeEnv(self._trace.record, self.example)
        self._checks = [check.condition for check in self._trace.checks] + self._axes.bounds
        self._calls = calls
        self._costs: Counter[Dim] | None = None

    def shapes(self, sizes: Sizes) -> list[list[int]]:
        return [
            [dims.static(dims.substitute(dim, sizes)) for dim in own] for own in self._axes.dims
        ]

    def holds(self, conditions: Sequence[Condition], sizes: Sizes) -> bool:
        return all(self.shape_env.hint(condition, Hints(sizes)) for condition in conditions)

    def nearest(self, wish: Sizes, conditions: Sequence[Condition] = ()) -> Sizes | None:
        """The sizes most like `wish` that keep to the bounds, the input checks and `conditions`."""
        sizes = {symbol: wish.get(symbol, size) for symbol, size in self.example.items()}
        witness = solver.solve([*self._checks, *conditions], Hints(sizes))
        if not isinstance(witness, dict):
            return None
        sizes |= {symbol: size for symbol, size in witness.items() if symbol in sizes}
        return sizes if min(flatten(self.shapes(sizes)), default=0) >= 0 else None

    def unequal(self, change: Callable[[int], int]) -> Sizes:
        """Each size changed, and then moved until it is like no other size of the inputs."""
        taken = {1, *(dim for own in self._axes.dims for dim in own if isinstance(dim, int))}
        sizes = {}
        for symbol, old in self.example.items():
            size = change(old)
            if not self.holds(self._axes.bounds, self.example | {symbol: size}):
                size = max(old // 2, 2)
            while size in taken or size == old:
                size += 1
            taken.add(size)
            sizes[symbol] = size
        return sizes

    def leading(self) -> list[Symbol]:
        return [s for s in self.example if any(own[:1] == (s.dim,) for own in self._axes.dims)]

    def work(self, sizes: Sizes) -> int:
        if self._costs is None:
            outlines = Counter(map(_outline, self._calls))
            self._costs = Counter()
            for (shape, summed, weights), times in outlines.items():
                cost = dims.product(shape) * (dims.product(summed) + _PER_ELEMENT)
                self._costs[cost + dims.product(weights) * _PER_ELEMENT + _PER_CALL] += times
        hints = Hints(sizes)
        return sum(
            self.shape_env.size_hint(cost, hints) * times for cost, times in self._costs.items()
        )


def _outline(call: Entry) -> tuple[tuple[Dim, ...], ...]:
    """The sizes of a call's result, of what is summed for each element, and of its weight."""
    shape = next((ref.meta.dims for ref in call.outputs if ref), ())
    matrices = [
        x.meta.dims for x in flatten(call.operands) if type(x) is Ref and len(x.meta.dims) > 1
    ]
    name = schema_of(call.operator).name if isinstance(call, OpCall) else ""
    if len(matrices) < 2:
        return shape, (), ()
    if "conv" in name:
        return shape, matrices[1][1:], matrices[1]
    if "attention" in name:
        return shape, (2, matrices[1][-2]), ()
    return (shape, matrices[0][-1:], matrices[1]) if name in _PRODUCTS else (shape, (), ())
