"""Joining the two sides of a branch: one of them if it serves both, else a choice between them."""

from __future__ import annotations

import functools
from dataclasses import replace

from onnxsmith.exporter.capture.control.lifting import is_natural, is_safe_truth, lifted, number_of
from onnxsmith.exporter.capture.control.selection import chosen, is_unwieldy, select
from onnxsmith.exporter.capture.control.sequences import either_sequence
from onnxsmith.exporter.capture.control.sides import Side
from onnxsmith.exporter.capture.control.snapshot import Snapshot
from onnxsmith.exporter.capture.control.value_numbering import ValueNumbers
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.tensors import Traced, owner
from onnxsmith.exporter.trace.entries import Ref
from onnxsmith.ir import Origin, SymbolicDim
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Scalar


class Unjoinable(Exception):
    """The sides differ in more than the values of tensors and numbers."""


class Join:
    """Tensors made after `born` are the sides' own. After the `last` join, no Python looks on."""

    def __init__(
        self, recorder: Recorder, memory: Memory, snapshot: Snapshot, born: int, last: bool
    ) -> None:
        self._recorder, self._shape_env, self._memory = recorder, recorder.shape_env, memory
        self._snapshot, self._born, self._last = snapshot, born, last

    def of(self, condition: Condition, origin: Origin, then: Side, other: Side) -> Side:
        """One side that acts as `then` where the condition holds, and as `other` elsewhere."""
        if then.structure != other.structure:
            raise Unjoinable("results of different structure")
        targets = [tensor for tensor, _ in (then.written | other.written).values()]
        lefts, rights = (
            side.refs + [side.written.get(id(t), (t, t.ref))[1] for t in targets]
            for side in (then, other)
        )
        if general := self._serving_both(condition, then, other, lefts, rights):
            return self._with_leaves(general, then, other, general.refs, general.numbers)
        for left, right in zip(lefts, rights):
            if not self._can_be_one(left, right):
                raise Unjoinable(f"{left.meta} and {right.meta}")
        recorder, start = self._recorder, len(self._recorder.log)
        choices = list(zip(then.numbers, other.numbers))
        formulas = {pair: self._as_formula(condition, *pair) for pair in map(_typed, choices)}
        lifts = {
            pair: (lifted(recorder, pair[0]), lifted(recorder, pair[1]))
            for pair, formula in formulas.items()
            if formula is None
        }
        calls = then.calls + other.calls
        pairs = [*zip(lefts, rights), *lifts.values()]
        joined = select(recorder, condition, origin, pairs, {*calls, *recorder.log[start:]})
        refs = [joined.get(pair, pair[0]) for pair in zip(lefts, rights)]
        # A number that is a size of a tensor on both sides must have the form of the joined one's.
        sizes: dict[tuple[Scalar, Scalar, str], Scalar] = {
            _typed((left, right)): size
            for (a, b), ref in joined.items()
            for left, right, size in zip(a.meta.dims, b.meta.dims, ref.meta.dims)
            if left != right
        }

        def number(pair: tuple[Scalar, Scalar, str]) -> Scalar:
            if (known := sizes.get(pair, formulas[pair])) is not None:
                return known
            ref = joined.get(lifts[pair], lifts[pair][0])
            return number_of(recorder, ref, is_natural(pair[0]) and is_natural(pair[1]))

        count = len(then.refs)
        written = {id(t): (t, ref) for t, ref in zip(targets, refs[count:])}
        kept = replace(then, written=written, calls=calls + recorder.log[start:])
        numbers = [number(_typed(pair)) for pair in choices]
        return self._with_leaves(kept, then, other, refs[:count], numbers)

    def _serving_both(
        self, condition: Condition, then: Side, other: Side, lefts: list[Ref], rights: list[Ref]
    ) -> Side | None:
        if lefts == rights and then.numbers == other.numbers:
            return then
        shape_env, calls = self._shape_env, then.calls + other.calls
        opposite = scalars.opposite(condition)
        for general, special, where in ((then, other, opposite), (other, then, condition)):
            numbering = ValueNumbers(self._recorder.record, shape_env.numbering(where), calls)
            pairs = zip(lefts + then.numbers, rights + other.numbers)
            if all(numbering.of(a) == numbering.of(b) for a, b in pairs):
                runs = functools.partial(numbering.runs_on_empty, shape_env)
                if runs(general.calls) or not runs(special.calls):
                    return general
        return None

    def _can_be_one(self, left: Ref, right: Ref) -> bool:
        a, b = left.meta, right.meta
        if a.is_sequence or b.is_sequence:
            return either_sequence(self._recorder, a, b) is not None
        return a.dtype == b.dtype and (len(a.dims) == len(b.dims) or self._last)

    def _as_formula(
        self, condition: Condition, left: Scalar, right: Scalar, _: str
    ) -> Scalar | None:
        """The choice between two numbers, if it takes no If."""
        if left == right and repr(left) == repr(right):
            return left
        from_data = self._shape_env.from_data
        if isinstance(left, bool) and isinstance(right, bool):
            return condition if left else scalars.opposite(condition)
        if any(map(from_data, (condition, left, right))):
            return None
        if is_safe_truth(left) and is_safe_truth(right):  # as from `a or b`
            return scalars.disjunction(
                scalars.conjunction(condition, left),
                scalars.conjunction(scalars.opposite(condition), right),
            )
        if not (isinstance(left, int | SymbolicDim) and isinstance(right, int | SymbolicDim)):
            return None
        size = chosen(self._shape_env, condition, left, right)
        return None if is_unwieldy(size) and size not in (left, right) else size

    def _with_leaves(
        self, kept: Side, then: Side, other: Side, refs: list[Ref], numbers: list[Scalar]
    ) -> Side:
        """The side's own objects, holding the joined values."""
        is_alike = _aliasing(then, self._born) == _aliasing(other, self._born)
        made: dict[tuple[int, int, Ref], Traced] = {}
        tensors, aliases = [], then.aliases + other.aliases
        joined = {id(tensor) for pair in aliases for tensor in pair}

        def is_linked(tensor: Traced) -> bool:
            root = owner(tensor)
            return id(root) in joined or len(self._memory.possible_aliases.group_of(root)) > 1

        for at, (a, b, ref) in enumerate(zip(then.tensors, other.tensors, refs)):
            is_unchanged = ref is kept.refs[at] and is_alike
            if is_unchanged or (a is b and owner(a).born < self._born):
                tensors.append(kept.tensors[at])
                if owner(a) is not owner(b) and (is_linked(a) or is_linked(b)):
                    aliases.append((owner(a), owner(b)))
                continue
            if (key := (id(a), id(b), ref)) not in made:
                made[key] = self._memory.wrap(ref)
                aliases += [(owner(a), made[key]), (owner(b), made[key])]
                self._memory.lost_gradient |= a.requires_grad or b.requires_grad
            tensors.append(made[key])
        replacements = [new if new is not old else None for new, old in zip(tensors, kept.tensors)]
        result = self._snapshot.replace_leaves(kept.changes, kept.result, replacements, numbers)
        return replace(
            kept, result=result, tensors=tensors, refs=refs, numbers=numbers, aliases=aliases
        )


def _typed(pair: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar, str]:
    """A key that tells 1 from 1.0 and True."""
    return *pair, repr([x for x in pair if isinstance(x, bool | float)])


def _aliasing(side: Side, born: int) -> list[object]:
    first: dict[int, int] = {}
    roots = map(owner, side.tensors)
    return [(id(r),) if r.born < born else first.setdefault(id(r), i) for i, r in enumerate(roots)]
