"""Joining the two sides of a branch: one of them if it serves both, else a choice between them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field, replace
from typing import Any

from onnxsmith.exporter.capture.control.selection import chosen, is_unwieldy, select
from onnxsmith.exporter.capture.control.snapshot import Change
from onnxsmith.exporter.capture.control.value_numbering import ValueNumbers
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.proxies.tensors import Traced, owner
from onnxsmith.exporter.trace.entries import Entry, Ref
from onnxsmith.ir import Origin, SymbolicDim
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Scalar


class Unjoinable(Exception):
    """The sides differ in more than the values of tensors."""


@dataclass
class Side:
    """How one way through a scope ended."""

    result: Any
    changes: list[Change]  # to the containers that the scope can reach
    structure: list[object]  # of the result and the changes, whose leaves follow
    tensors: list[Traced]
    refs: list[Ref]
    numbers: list[Scalar]
    written: dict[int, tuple[Traced, Ref]]  # older tensors, with their new values
    calls: list[Entry]
    ambiguous: list[Traced] = field(default_factory=list)  # whose aliases depend on the side
    renumbered: bool = False  # `numbers` are no longer those that the result and changes hold


def join(
    recorder: Recorder,
    condition: Condition,
    origin: Origin,
    then: Side,
    other: Side,
    born: int,
    last: bool,
) -> Side:
    """One side that acts as `then` where the condition holds, and as `other` elsewhere.

    Tensors made after `born` are the sides' own. After the `last` join, no Python code looks on.
    """
    if then.structure != other.structure:
        raise Unjoinable("results of different structure")
    targets = [tensor for tensor, _ in (then.written | other.written).values()]
    lefts, rights = (
        side.refs + [side.written.get(id(t), (t, t.ref))[1] for t in targets]
        for side in (then, other)
    )
    ambiguous = then.ambiguous + other.ambiguous
    if _aliasing(then, born) != _aliasing(other, born):
        ambiguous += then.tensors + other.tensors
    if lefts == rights and then.numbers == other.numbers:
        return replace(then, ambiguous=ambiguous)

    calls = then.calls + other.calls
    opposite = scalars.opposite(condition)
    for general, special, where in ((then, other, opposite), (other, then, condition)):
        numbering = ValueNumbers(recorder.record, recorder.shape_env.numbering(where), calls)
        pairs = zip(lefts + then.numbers, rights + other.numbers)
        if all(numbering.of(a) == numbering.of(b) for a, b in pairs):
            runs = functools.partial(numbering.runs_on_empty, recorder.shape_env)
            if runs(general.calls) or not runs(special.calls):
                return replace(general, ambiguous=ambiguous)

    choices = list(zip(then.numbers, other.numbers))
    if not all(_can_choose(recorder.shape_env, condition, *pair) for pair in choices):
        raise Unjoinable("different Python numbers")
    for left, right in zip(lefts, rights):
        if left.meta.dtype != right.meta.dtype or (
            len(left.meta.dims) != len(right.meta.dims) and not last
        ):
            raise Unjoinable(f"{left.meta} and {right.meta}")
    start = len(recorder.log)
    joined = select(recorder, condition, origin, list(zip(lefts, rights)), set(calls))
    refs = [joined.get(pair, pair[0]) for pair in zip(lefts, rights)]
    # A number that is a size of a tensor on both sides must have the form of the joined tensor's.
    sizes = {
        (left, right): size
        for (a, b), ref in joined.items()
        for left, right, size in zip(a.meta.dims, b.meta.dims, ref.meta.dims)
        if left != right
    }
    numbers: list[Scalar] = []
    for mine, theirs in choices:
        if isinstance(mine, int | SymbolicDim) and isinstance(theirs, int | SymbolicDim):
            known = sizes.get((mine, theirs))
            mine = chosen(recorder.shape_env, condition, mine, theirs) if known is None else known
        numbers.append(mine)
    if any(is_unwieldy(n) for n, pair in zip(numbers, choices) if n not in pair):
        raise Unjoinable("different Python numbers")
    kept = next((side for side in (then, other) if _can_take(side, then, other, refs, born)), None)
    if kept is None:
        raise Unjoinable("different tensors that existed before")
    shared = [owner(t) for t in kept.tensors]
    for tensor, root, old, new in zip(kept.tensors, shared, kept.refs, refs):
        if old is not new and (root.born < born or sum(root is each for each in shared) > 1):
            ambiguous += [tensor, root]
    written = {id(t): (t, ref) for t, ref in zip(targets, refs[len(kept.refs) :])}
    calls += recorder.log[start:]
    if numbers != kept.numbers:
        kept = replace(kept, numbers=numbers, renumbered=True)
    return replace(
        kept, refs=refs[: len(kept.refs)], written=written, calls=calls, ambiguous=ambiguous
    )


def _can_choose(shape_env: ShapeEnv, condition: Condition, left: Scalar, right: Scalar) -> bool:
    whole = {type(left), type(right)} <= {int, SymbolicDim}
    return left == right or (whole and not any(map(shape_env.from_data, (condition, left, right))))


def _aliasing(side: Side, born: int) -> list[object]:
    first: dict[int, int] = {}
    roots = map(owner, side.tensors)
    return [(id(r),) if r.born < born else first.setdefault(id(r), i) for i, r in enumerate(roots)]


def _can_take(side: Side, then: Side, other: Side, refs: list[Ref], born: int) -> bool:
    """Whether the side's tensor objects can be given the joined values."""
    given: dict[int, Ref] = {}
    return all(
        given.setdefault(id(tensor), new) is new and (tensor.born > born or old is new or a is b)
        for tensor, old, new, a, b in zip(
            side.tensors, side.refs, refs, then.tensors, other.tensors
        )
    )
