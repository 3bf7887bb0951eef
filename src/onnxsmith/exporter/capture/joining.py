"""Joining the two sides of a branch: one of them if it serves both, else an If."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from onnxsmith.exporter.capture import scalars
from onnxsmith.exporter.capture.equivalence import Forms
from onnxsmith.exporter.capture.record import Call, Control, Meta, Ref, flatten, key_of, walk
from onnxsmith.exporter.capture.scalars import Condition
from onnxsmith.exporter.capture.traced import Traced, owner
from onnxsmith.ir import Dim, Origin
from onnxsmith.ir.dims import Symbol

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.tracer import Tracer

Pair = tuple[Ref, Ref]


class Unjoinable(Exception):
    """The sides differ in more than the values of tensors."""


@dataclass
class Side:
    """How one way through a scope ended."""

    result: Any
    changes: list[tuple[Any, list[Any]]]  # to the containers that the scope can reach
    structure: list[Any]  # of the result and the changes, whose leaves follow
    tensors: list[Traced]
    refs: list[Ref]
    numbers: list[Any]
    written: dict[int, tuple[Traced, Ref]]  # older tensors, with their new values
    calls: list[Call]
    ambiguous: list[Traced] = field(default_factory=list)  # whose aliases depend on the side


def join(
    tracer: Tracer,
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
    opposite: Any = scalars.negation(condition)
    for general, where in ((then, opposite), (other, condition)):
        form = Forms(tracer.knowledge.solutions(where), calls).of
        if all(form(a) == form(b) for a, b in zip(lefts + then.numbers, rights + other.numbers)):
            return replace(general, ambiguous=ambiguous)

    if then.numbers != other.numbers:
        raise Unjoinable("different Python numbers")
    for left, right in zip(lefts, rights):
        if left.meta.dtype != right.meta.dtype or (
            len(left.meta.dims) != len(right.meta.dims) and not last
        ):
            raise Unjoinable(f"{left.meta} and {right.meta}")
    start = len(tracer.log)
    refs = _select(tracer, condition, origin, list(zip(lefts, rights)), set(calls))
    kept = next((side for side in (then, other) if _can_take(side, then, other, refs, born)), None)
    if kept is None:
        raise Unjoinable("different tensors that existed before")
    shared = [owner(t) for t in kept.tensors]
    for tensor, root, old, new in zip(kept.tensors, shared, kept.refs, refs):
        if old is not new and (root.born < born or sum(root is each for each in shared) > 1):
            ambiguous += [tensor, root]
    written = {id(t): (t, ref) for t, ref in zip(targets, refs[len(kept.refs) :])}
    calls += tracer.log[start:]
    return replace(
        kept, refs=refs[: len(kept.refs)], written=written, calls=calls, ambiguous=ambiguous
    )


def _aliasing(side: Side, born: int) -> list[Any]:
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


def _select(
    tracer: Tracer, condition: Condition, origin: Origin, pairs: list[Pair], calls: set[Call]
) -> list[Ref]:
    """For each pair, the first where the condition holds. What the sides share stays outside."""
    alike, differing = _shared_end(tracer, pairs, calls)
    symbols: dict[tuple[Dim, Dim], Symbol] = {}
    key = Control.IF, condition, tuple(differing)
    if (choice := tracer.record.calls.get(key)) is None:
        metas = [_joined_meta(tracer, condition, a.meta, b.meta, symbols) for a, b in differing]
        args = condition, *map(tuple, zip(*differing))
        choice = tracer.record.add(
            key, Control.IF, args, {}, metas, origin, new_symbols=symbols.values()
        )
    tracer.log.append(choice)
    joined: dict[Pair, Any] = dict(zip(differing, choice.outputs))
    for a, b in sorted(alike, key=lambda calls: (calls[0].serial, calls[1].serial)):
        partners = iter(flatten([b.args, b.kwargs]))
        args, kwargs = walk(
            lambda x, ys=partners: joined.get((x, y), x) if type(y := next(ys)) is Ref else x,
            (a.args, a.kwargs),
        )  # type: ignore[misc]
        key = a.operator, key_of((args, *kwargs.items())), False
        metas = [ref and ref.meta for ref in a.outputs]
        call = tracer.record.calls.get(key) or tracer.record.add(
            key, a.operator, args, kwargs, metas, a.origin
        )
        call.refusal = a.refusal
        tracer.log.append(call)
        joined.update(zip(zip(a.outputs, b.outputs), call.outputs))  # type: ignore[arg-type]
    return [joined.get(pair, pair[0]) for pair in pairs]


def _shared_end(
    tracer: Tracer, pairs: list[Pair], calls: set[Call]
) -> tuple[list[tuple[Call, Call]], list[Pair]]:
    """Walk back from the results while both sides make the same calls: those, and where it ends."""
    alike: dict[tuple[Call, Call], None] = {}
    differing: dict[Pair, None] = {}
    pending = pairs[::-1]
    while pending:
        a, b = pending.pop()
        if a is b:
            continue
        if not (
            a.call
            and b.call
            and a.index == b.index
            and {a.call, b.call} <= calls
            and _match(a.call, b.call)
        ):
            differing[a, b] = None
        elif (a.call, b.call) not in alike:
            alike[a.call, b.call] = None
            both = zip(*(flatten([call.args, call.kwargs]) for call in (a.call, b.call)))
            pending += [(x, y) for x, y in both if type(x) is Ref]
    # One If serves only if none of its sides needs a call that is to come after it.
    after = {call for pair in alike for call in pair}
    before, unvisited = set(), [ref for pair in differing for ref in pair]
    while unvisited:
        if (call := unvisited.pop().call) in calls and call not in before and call is not None:
            before.add(call)
            unvisited += tracer.record.refs_in([call.args, call.kwargs])
    if before & after:
        return [], list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]))
    return list(alike), list(differing)


def _match(a: Call, b: Call) -> bool:
    def outline(call: Call) -> Any:
        everything = call.args, *call.kwargs.items(), call.outputs
        return key_of(
            walk(lambda x: (x.meta.dtype, x.meta.dims) if type(x) is Ref else x, everything)
        )

    plain = a.operator is Control.IF or not (isinstance(a.operator, Control) or a.is_random)
    return a.operator is b.operator and plain and outline(a) == outline(b)


def _joined_meta(
    tracer: Tracer, condition: Condition, a: Meta, b: Meta, symbols: dict[tuple[Dim, Dim], Symbol]
) -> Meta:
    knowledge = tracer.knowledge

    def size(left: Dim, right: Dim) -> Dim:
        if left == right:
            return left
        if any(map(knowledge.from_data, (condition, left, right))):
            return symbols.setdefault((left, right), Symbol()).dim
        opposite: Any = scalars.negation(condition)
        for general, where in ((left, opposite), (right, condition)):
            if knowledge.solutions(where).fingerprint(left - right) == 0:
                return general
        return right + scalars.as_dim(condition) * (left - right)

    if len(a.dims) != len(b.dims):
        sizes: Sequence[Dim] = [symbols.setdefault((d, id(a)), Symbol()).dim for d in a.dims]
    else:
        sizes = list(map(size, a.dims, b.dims))
    return a if a is b else tracer.record.meta(a.dtype, tuple(sizes))
