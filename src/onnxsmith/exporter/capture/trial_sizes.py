"""Sizes at which to try an operator, until torch accepts some."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxsmith.exporter.capture.shape_env import Hints, ShapeEnv
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars, solver
from onnxsmith.sizes.scalars import Truth


def trial_sizes(
    shape_env: ShapeEnv, numbers: Sequence[object], shapes: Sequence[Sequence[Dim]]
) -> Iterator[Hints]:
    """For a call whose tensors have these `shapes`. `numbers` has their sizes and its numbers."""
    hints, symbols = shape_env.hints, scalars.free_symbols(*numbers)
    # Away from sizes 0 and 1, torch shows its general behaviour.
    if small := {s: 2 for s in symbols if 0 <= hints[s] < 2 <= s.high}:
        yield hints.with_(small)
    yield hints
    sizes = [number for number in dict.fromkeys(numbers) if isinstance(number, int | SymbolicDim)]
    # A branch on data may have moved the hints to sizes that the model never meets.
    example = hints.with_(shape_env.example)
    is_moved = any(hints[symbol] != example[symbol] for symbol in symbols)
    sides = (side for side in shape_env.path.sides if not shape_env.from_data(side))
    starts = [hints]
    if is_moved and all(shape_env.hint(side, example) for side in sides):
        starts.append(example)
        yield example
    data = [symbol for symbol in symbols if symbol not in shape_env.example]
    for start in starts if data else ():
        for number in (1, 0):  # large sizes, beside small numbers from .item()
            yield start.with_({s: 60 if s.low == 0 and s.high > 1 else number for s in data})
        for size in (*sorted(set(map(shape_env.size_hint, sizes))), *range(17), 60, 840):
            yield start.with_(dict.fromkeys(data, size))
    if not symbols or (shape_env.on_example() and not data):
        return
    cases = shape_env.numbering(about=sum(symbol.dim for symbol in symbols)).cases()
    for step, case in zip(range(65), cases):
        if step.bit_count() <= 1:  # the cases 0, 1, 2, 4, 8 and so on
            yield hints.with_(case)
    symbolic = [size for size in sizes if isinstance(size, SymbolicDim)]
    not_empty = [scalars.is_nonnegative(size - 1) for size in symbolic]
    for fit in dict.fromkeys(_fits(sizes, shapes, symbols)):
        if fit is True:
            continue
        wanted = scalars.conjunction(fit, *not_empty)
        # Sizes from data are guesses, which need not take the path.
        found = solver.solve([wanted], hints) if data else shape_env.solve(wanted)
        if isinstance(found, dict):
            yield hints.with_(found)


def larger_sizes(shape_env: ShapeEnv, sizes: Sequence[SymbolicDim], hints: Hints) -> Hints | None:
    """If `hints` make some of the sizes 0 or 1, hints that make as many as they can larger.

    They need not take the present path, since what is learnt of a call is kept for all paths.
    """
    if all(shape_env.size_hint(size, hints) > 1 for size in sizes):
        return None
    wanted: list[Truth] = []
    for least, size in itertools.product((1, 2), dict.fromkeys(sizes)):
        is_larger = scalars.is_nonnegative(size - least)
        if isinstance(case := solver.solve([*wanted, is_larger], hints), dict):
            wanted.append(is_larger)
            hints = hints.with_(case)
    return hints


def _fits(
    sizes: Sequence[Dim], shapes: Sequence[Sequence[Dim]], symbols: Sequence[Symbol]
) -> Iterator[Truth]:
    """What operators ask of sizes: that they are equal, large enough, or multiples."""
    symbolic = [size for size in sizes if isinstance(size, SymbolicDim)]
    numbers = [size for size in sizes if type(size) is int and 1 < size < 2**31]
    aligned = [
        (axis, scalars.is_zero(a - b))
        for first, second in itertools.combinations(shapes, 2)
        for axis, (a, b) in enumerate(zip(first[::-1], second[::-1]))
        if a != 1 and b != 1
    ]
    for free_axis in range(-1, max(map(len, shapes), default=0)):  # as in broadcasting and cat
        yield scalars.conjunction(*(equal for axis, equal in aligned if axis != free_axis))
    yield scalars.conjunction(*(scalars.is_zero(s.dim - symbols[0].dim) for s in symbols))
    for size in [*symbolic, *map(dims.product, shapes)]:
        yield scalars.conjunction(*(scalars.is_zero(size % number) for number in numbers))
        yield scalars.is_zero(size - dims.product(numbers))
    every: list[Dim] = [*symbolic, *numbers]
    for a, b in itertools.combinations(every, 2):
        yield scalars.is_zero(a - b)
    largest = max(numbers, default=2)
    yield scalars.conjunction(*(scalars.is_nonnegative(size - 2 * largest) for size in symbolic))
