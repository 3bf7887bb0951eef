"""Choosing between two sides' tensors at run time, with as little as possible inside an If."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.trace.record import Call, Control, Meta, Ref, key_of
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.ir import Dim, Origin, SymbolicDim
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.tracer import Tracer

Pair = tuple[Ref, Ref]
Twins = tuple[Call, Call]

# Operators with sizes among their arguments, from the given position on.
_SIZES_FROM = {
    **dict.fromkeys([aten.pad, aten.constant_pad_nd, aten.view, aten.reshape, aten.expand], 1),
    **dict.fromkeys([aten.new_ones, aten.new_zeros, aten.repeat, aten.broadcast_to], 1),
    **dict.fromkeys([aten.ones, aten.zeros], 0),
    **dict.fromkeys([aten.slice, aten.narrow], 2),
}
_PADS = (aten.pad.default, aten.constant_pad_nd.default)
_SIZES = (int, SymbolicDim)
_LONGEST_SIZE = 240  # in characters


def select(
    tracer: Tracer, condition: Condition, origin: Origin, pairs: list[Pair], calls: set[Call]
) -> dict[Pair, Ref]:
    """For each pair that differs, and some that lead to it, the first where the condition holds.

    `calls` are those of the two sides.
    """
    return _by_sizes(tracer, condition, pairs, calls) or _by_if(
        tracer, condition, origin, pairs, calls
    )


def _by_sizes(
    tracer: Tracer, condition: Condition, pairs: list[Pair], calls: set[Call]
) -> dict[Pair, Ref] | None:
    """Sides that differ only in sizes, such as how much they pad, need only those chosen."""
    shape_env = tracer.shape_env

    def outline(call: Call) -> Any:
        start = _SIZES_FROM.get(call.operator.overloadpacket, len(call.args))
        sized = walk(lambda x: int if type(x) in _SIZES and x != -1 else x, call.args[start:])
        return _outline((call.args[:start], sized), call, lambda ref: len(ref.meta.dims))

    def match(a: Call, b: Call) -> bool:
        numbers = (x for x in flatten([a.args, a.kwargs, b.args, b.kwargs]) if type(x) is not Ref)
        plain = not (
            isinstance(a.operator, Control) or a.is_random or any(map(shape_env.from_data, numbers))
        )
        return plain and outline(a) == outline(b)

    twins, differing = _shared_end(pairs, calls, match, _idle_twin)
    if differing or shape_env.from_data(condition):
        return None
    joined: dict[Pair, Ref] = {}
    for a, b in twins:
        args, kwargs = _joined_arguments(
            a, b, joined, functools.partial(chosen, shape_env, condition)
        )
        try:
            call = tracer.apply(a.operator, args, kwargs)
        except Exception:  # the joined sizes may be beyond what torch can be shown
            return None
        if call.refusal:
            return None
        call.origin = a.origin
        _note_results(joined, a, b, call)
        for left, right, ref in zip(a.outputs, b.outputs, call.outputs):
            if left and right and ref:
                joined[left, right] = _respelt(tracer, condition, left, right, ref)
        made = (joined[pair].meta.dims for pair in zip(a.outputs, b.outputs) if pair[0])  # type: ignore[index]
        if any(is_unwieldy(size) for sizes in made for size in sizes):
            return None
    return joined


def is_unwieldy(size: Any) -> bool:
    """Choices among choices grow exponentially as algebra, and are better left to the graph."""
    return len(str(size)) > _LONGEST_SIZE


def _respelt(tracer: Tracer, condition: Condition, left: Ref, right: Ref, ref: Ref) -> Ref:
    """Where one side's size holds on both, it replaces the longer form that the join gives."""

    def size(a: Dim, b: Dim, joined: Dim) -> Dim:
        if joined in (a, b) or any(map(tracer.shape_env.from_data, (a, b))):
            return joined
        return found if (found := chosen(tracer.shape_env, condition, a, b)) in (a, b) else joined

    sizes = tuple(map(size, left.meta.dims, right.meta.dims, ref.meta.dims))
    if sizes == ref.meta.dims:
        return ref
    return tracer.memory.with_meta(ref, tracer.record.meta(ref.meta.dtype, sizes))


def _by_if(
    tracer: Tracer, condition: Condition, origin: Origin, pairs: list[Pair], calls: set[Call]
) -> dict[Pair, Ref]:
    def match(a: Call, b: Call) -> bool:
        plain = a.operator is Control.IF or not (isinstance(a.operator, Control) or a.is_random)
        first, second = (_outline(c.args, c, lambda ref: ref.meta.dims) for c in (a, b))
        return plain and first == second

    record = tracer.record
    twins, differing = _shared_end(pairs, calls, match)
    if any(a.operator is Control.IF for a, _ in twins):
        # What only one side of a shared If needs may fail on its other side, and must stay in it.
        certain = [set(Schedule(record).block(results)) for results in zip(*pairs)]
        made = [(ref.call, own) for pair in differing for ref, own in zip(pair, certain)]
        if any(call in calls and call not in own for call, own in made):
            twins, differing = _shared_end(
                pairs, calls, lambda a, b: a.operator is not Control.IF and match(a, b)
            )
    # One If serves only if neither of its sides needs a call that is to come after it.
    before, pending = set(), flatten(differing)
    while pending:
        if (call := pending.pop().call) in calls and call not in before:
            before.add(call)
            pending += record.refs_in([call.args, call.kwargs])
    if not before.isdisjoint(flatten(twins)):
        twins, differing = [], list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1]))

    symbols: dict[Any, Symbol] = {}
    key: Any = Control.IF, condition, tuple(differing)
    if (choice := record.calls.get(key)) is None:
        metas = [
            _joined_meta(tracer.shape_env, condition, a.meta, b.meta, symbols) for a, b in differing
        ]
        args = condition, *map(tuple, zip(*differing))
        choice = record.add(key, Control.IF, args, {}, metas, origin, new_symbols=symbols.values())
    tracer.log.append(choice)
    joined: dict[Pair, Any] = dict(zip(differing, choice.outputs))
    for a, b in twins:
        args, kwargs = _joined_arguments(a, b, joined, lambda left, right: left)
        key = a.operator, key_of((args, *kwargs.items())), False
        results = [ref.meta if ref else None for ref in a.outputs]
        call = record.calls.get(key) or record.add(key, a.operator, args, kwargs, results, a.origin)
        call.refusal = a.refusal
        tracer.log.append(call)
        _note_results(joined, a, b, call)
    return joined


def _shared_end(
    pairs: list[Pair],
    calls: set[Call],
    match: Callable[[Call, Call], bool],
    complete: Callable[[Ref, Ref], Call | None] = lambda a, b: None,
) -> tuple[list[Twins], list[Pair]]:
    """Walk back from the results while the sides' calls match: those in order, and their start.

    Where only one side has a call, `complete` may give the other one that does nothing.
    """
    twins: dict[Twins, None] = {}
    differing: dict[Pair, None] = {}
    pending = pairs[::-1]
    while pending:
        a, b = pending.pop()
        if a is b or (a.index == b.index and (a.call, b.call) in twins):
            continue
        first, second = a.call, b.call
        alike = first and second and a.index == b.index and first.operator is second.operator
        if not (alike and first in calls and second in calls and match(first, second)):
            if first in calls and (idle := complete(a, b)):
                second = idle
            elif second in calls and (idle := complete(b, a)):
                first = idle
            else:
                differing[a, b] = None
                continue
        twins[first, second] = None
        both = zip(*(flatten([call.args, call.kwargs]) for call in (first, second)))
        pending += [(x, y) for x, y in both if type(x) is Ref]
    return sorted(twins, key=lambda pair: (pair[0].serial, pair[1].serial)), list(differing)


def _idle_twin(resized: Ref, plain: Ref) -> Call | None:
    """If `resized` is padded or sliced, that call on `plain`, with sizes that change nothing."""
    call: Any = resized.call
    if (resized.meta.dtype, len(resized.meta.dims)) != (plain.meta.dtype, len(plain.meta.dims)):
        return None
    if call.operator is aten.alias.default:
        args: Any = (plain,)
    elif call.operator is aten.slice.Tensor and [type(x) in _SIZES for x in call.args[2:]] == [
        1,
        1,
    ]:
        args = plain, call.args[1], 0, plain.meta.dims[call.args[1]]
    elif call.operator in _PADS and call.args[0] is plain:
        args = plain, (0,) * len(call.args[1]), *call.args[2:]
    else:
        return None
    return replace(
        call, args=args, outputs=(plain,), serial=plain.call.serial if plain.call else -1
    )


def _outline(args: Any, call: Call, shape: Callable[[Ref], Any]) -> Any:
    everything = args, *call.kwargs.items(), call.outputs
    return key_of(walk(lambda x: (x.meta.dtype, shape(x)) if type(x) is Ref else x, everything))


def _joined_arguments(
    a: Call, b: Call, joined: dict[Pair, Ref], choose: Callable[[Any, Any], Any]
) -> Any:
    partners = iter(flatten([b.args, b.kwargs]))

    def join(left: Any) -> Any:
        right = next(partners)
        if type(left) is Ref:
            return joined.get((left, right), left)
        return choose(left, right) if type(left) in _SIZES else left

    return walk(join, (a.args, a.kwargs))


def _note_results(joined: dict[Any, Any], a: Call, b: Call, call: Call) -> None:
    joined.update(zip(zip(a.outputs, b.outputs), call.outputs))


def chosen(shape_env: ShapeEnv, condition: Condition, left: Dim, right: Dim) -> Dim:
    """A dim that is `left` where the condition holds, and else `right`."""
    if left == right:
        return left
    opposite = scalars.opposite(condition)
    for general, special, where in ((left, right, opposite), (right, left, condition)):
        if isinstance(gap := shape_env.numbering(where).dim(special - general), int):
            own = shape_env.numbering(scalars.opposite(where))
            if special == 0 and gap < -1 and own.dim(general // -gap) == 0:
                return general % -gap  # padding up to a multiple
            return general + scalars.as_dim(where) * gap
    return right + scalars.as_dim(condition) * (left - right)


def _joined_meta(
    shape_env: ShapeEnv, condition: Condition, a: Meta, b: Meta, symbols: dict[Any, Symbol]
) -> Meta:
    def size(left: Dim, right: Dim | None) -> Dim:
        if right is None or (
            left != right and any(map(shape_env.from_data, (condition, left, right)))
        ):
            return symbols.setdefault((left, right), Symbol()).dim
        return chosen(shape_env, condition, left, right)

    others = b.dims if len(a.dims) == len(b.dims) else [None] * len(a.dims)
    return a if a is b else shape_env.record.meta(a.dtype, tuple(map(size, a.dims, others)))
