"""Generated inputs that take each side of each `If`, found by trying what its condition reads."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeGuard

import numpy as np

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType, Graph, Model, Node, Value, dims
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op
from onnxsmith.verifier.inputs import GENERATED_SETS, axes_of, generate_inputs
from onnxsmith.verifier.locate import data_sources, sources_of, upstream
from onnxsmith.verifier.trials import Feeds

MOST_RUNS = 200
_LARGEST_SIZE = 4096
_LARGEST_INTEGER = 2**20  # an integer input may be a count of steps, or a size
_MOST_CONSTANTS = 8
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_SCALES = (-1.0, 100.0, 0.01)


class Move(NamedTuple):
    """An axis gets the size `number`, or an input is filled with it, or multiplied by it."""

    kind: str
    name: str
    number: float

    def __str__(self) -> str:
        return f"{self.name}{'*' if self.kind == 'scale' else '='}{self.number:g}"


@dataclass
class Steered:
    """The input sets to try beside the usual ones, and the sides that none of them takes."""

    sets: list[tuple[str, Feeds]] = field(default_factory=list)
    sides: int = 0
    missed: int = 0

    @property
    def notes(self) -> list[str]:
        return [f"no input took {self.missed} of {self.sides} If sides"] if self.missed else []


def steer(model: Model, sizes: Mapping[str, int] | None = None, seed: int = 0) -> Steered:
    """Search for inputs that reach the sides which `generate_inputs` does not.

    The model's types must have been inferred. An `If` inside a loop is not looked at.
    """
    roots = (model.graph, *(function.graph for function in model.functions.values()))
    if not any(map(_is_if, itertools.chain(*roots))):
        return Steered()
    model = ir.clone(model)
    if model.functions:
        with suppress(OnnxsmithError):
            ops.infer_shapes(ir.inline(model))
    return _Search(model, dict(sizes or {}), seed).run()


class _Search:
    """Side `2 * i` is the `then` of `branches[i]`, and `2 * i + 1` its `else`."""

    def __init__(self, model: Model, sizes: dict[str, int], seed: int) -> None:
        self.model, self.sizes, self.seed = model, sizes, seed
        self.branches: list[Node] = []
        self.outermost = [node for node in model.graph if _is_if(node)]
        model.graph.add_output(self._traced(model.graph, []), "onnxsmith.sides")
        self.reached: set[int] = set()
        self.runs = 0

    def _traced(self, graph: Graph, own: list[int]) -> Value:
        """A new value of `graph`: the sides that a run takes inside it, and its `own`."""
        parts = [ir.constant(own, DataType.INT64)]
        for node in filter(_is_if, graph.nodes()):
            first = 2 * len(self.branches)
            self.branches.append(node)
            for side, name in enumerate(("then_branch", "else_branch"), first):
                node.attributes[name].add_output(self._traced(node.attributes[name], [side]))
            parts.append(taken := Value(None, DataType.INT64, (None,)))
            node.add_output(taken)
        with ops.GraphBuilder(graph, self.model.opset_imports):
            return op.Concat(*parts, axis=0)

    def run(self) -> Steered:
        found = Steered(sides=2 * len(self.branches))
        try:
            session = ops.Session(self.model)
        except OnnxsmithError:
            return Steered(sides=found.sides, missed=found.sides)
        met = set(self.outermost)
        for _, _, sides in itertools.islice(self._accepted(session, ()), GENERATED_SETS):
            self.reached |= sides
            met.update(self.branches[side // 2] for side in sides)
        waiting = deque(self._plans((), met, 1))
        tried: set[frozenset[Move]] = set()
        while waiting and self.runs < MOST_RUNS:
            branch, moves, more = waiting.popleft()
            if self._is_done(branch) or frozenset(moves) in tried:
                continue
            tried.add(frozenset(moves))
            for label, feeds, sides in itertools.islice(self._accepted(session, moves), 1):
                if new := sides - self.reached:
                    self.reached |= new
                    found.sets.append((label, feeds))
                    entered = {self.branches[side // 2] for side in new}
                    waiting.extendleft(reversed([*self._plans(moves, entered, 1)]))
                elif more:  # a condition may need two things at once
                    waiting.extend(self._plans(moves, {branch}, more - 1))
        found.missed = found.sides - len(self.reached)
        return found

    def _is_done(self, branch: Node) -> bool:
        first = 2 * self.branches.index(branch)
        return {first, first + 1} <= self.reached

    def _plans(
        self, moves: tuple[Move, ...], branches: set[Node], more: int
    ) -> Iterator[tuple[Node, tuple[Move, ...], int]]:
        """Each way to add a move for one of the branches, after which `more` may follow."""
        moved = {*self.sizes, *(move.name for move in moves)}
        for branch in self.branches:
            if branch in branches and not self._is_done(branch):
                for move in dict.fromkeys(_moves(branch, self.model.graph)):
                    if move.name not in moved:
                        yield branch, (*moves, move), more

    def _accepted(
        self, session: ops.Session, moves: tuple[Move, ...]
    ) -> Iterator[tuple[str, Feeds, set[int]]]:
        sizes = self.sizes | {m.name: int(m.number) for m in moves if m.kind == "size"}
        changes = [move for move in moves if move.kind != "size"]
        with suppress(OnnxsmithError):  # the sizes are too large
            for label, feeds in generate_inputs(self.model, sizes, self.seed):
                for move in changes:
                    feeds[move.name] = _changed(feeds[move.name], move)
                self.runs += 1
                try:
                    sides = session.run(feeds)[-1]
                except OnnxsmithError:
                    continue
                yield ", ".join([label, *map(str, changes)]), feeds, set(sides.tolist())


def _is_if(node: Node) -> bool:
    return node.op_type == "If" and not node.domain


def _changed(array: Array, move: Move) -> Array:
    with np.errstate(all="ignore"):
        new = array * move.number if move.kind == "scale" else np.full(array.shape, move.number)
        return np.asarray(new).astype(array.dtype)


def _moves(branch: Node, graph: Graph) -> Iterator[Move]:
    """Changes that may turn a condition: first to the numbers that it compares with."""
    inputs = {value for value in graph.inputs if value.default is None and value.dtype}
    axes = {
        dim: name
        for value in inputs
        for dim, name in zip(value.shape or (), axes_of(value))
        if isinstance(name, str)
    }
    condition = upstream(filter(_is_given, branch.inputs), data_sources)
    for value in condition:
        node = value.producer()
        if node is None or node.op_type not in _COMPARISONS:
            continue
        for own, other in itertools.permutations(filter(_is_given, node.inputs), 2):
            read = [x for x in upstream([own], data_sources) if x in inputs]
            for number in _numbers(other):
                for target in (number, number + 1, number - 1):
                    yield from _sizes_for(own, target, axes)
                    yield from (
                        Move("fill", x.name or "", target) for x in read if _fits(x, target)
                    )
    for value in condition:
        if value in inputs and value.dtype != DataType.STRING:
            name = value.name or ""
            yield from (Move("fill", name, number) for number in (0, 1, -1) if _fits(value, number))
            if value.dtype and value.dtype.is_floating_point():
                yield from (Move("scale", name, scale) for scale in _SCALES)


def _is_given(value: Value | None) -> TypeGuard[Value]:
    return value is not None


def _numbers(value: Value) -> list[float]:
    """The numbers of a small constant, which may have been cast or reshaped."""
    while (node := value.producer()) is not None and value.const_value is None:
        if node.op_type not in ("Cast", "CastLike", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            return []
        value = sources_of(value)[0]
    held = value.const_value
    if held is None or held.size > _MOST_CONSTANTS or held.dtype == DataType.STRING:
        return []
    return [x for x in held.numpy().astype(float).ravel().tolist() if np.isfinite(x)]


def _fits(value: Value, number: float) -> bool:
    dtype = value.dtype
    if dtype is None or dtype.is_floating_point():
        return dtype is not None
    least = -_LARGEST_INTEGER if dtype.is_signed() else 0
    return least <= number <= (1 if dtype == DataType.BOOL else _LARGEST_INTEGER)


def _sizes_for(value: Value, target: float, axes: Mapping[ir.Dim | None, str]) -> Iterator[Move]:
    """For each axis that a computed size depends on, a size that makes it `target`."""
    for dim in value.symbolic or ():
        for symbol in dims.symbols_of(dim):
            if symbol.dim not in axes:
                continue
            size = dims.solve(dim - int(target), symbol)
            if not isinstance(size, int):
                sizes = range(1, _LARGEST_SIZE + 1) if len(dims.symbols_of(dim)) == 1 else ()
                hits = (n for n in sizes if dims.substitute(dim, {symbol: n}) == target)
                size = next(hits, int(target))
            if 0 < size <= _LARGEST_SIZE:
                yield Move("size", axes[symbol.dim], size)
