"""Choosing between two sides' tensors at run time, with as little as possible inside an If."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from onnxsmith.exporter.capture.control.sequences import either_sequence
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.trace.entries import Entry, If, Meta, OpCall, Ref, Region
from onnxsmith.exporter.trace.record import Record, key_of
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.ir import Dim, Origin, SymbolicDim
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition

Pair = tuple[Ref, Ref]
Match = tuple[Entry, Entry]  # an entry of each side, which do the same to what they read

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
    recorder: Recorder, condition: Condition, origin: Origin, pairs: list[Pair], calls: set[Entry]
) -> dict[Pair, Ref]:
    """For each pair that differs, and some that lead to it, the first where the condition holds.

    `calls` are those of the two sides.
    """
    return _by_sizes(recorder, condition, pairs, calls) or _by_if(
        recorder, condition, origin, pairs, calls
    )


def _by_sizes(
    recorder: Recorder, condition: Condition, pairs: list[Pair], calls: set[Entry]
) -> dict[Pair, Ref] | None:
    """Sides that differ only in sizes, such as how much they pad, need only those chosen."""
    shape_env = recorder.shape_env

    def outline(call: OpCall) -> Hashable:
        start = _SIZES_FROM.get(call.operator.overloadpacket, len(call.args))
        sized = walk(lambda x: int if type(x) in _SIZES and x != -1 else x, call.args[start:])
        return _outline(
            (call.args[:start], sized, *call.kwargs.items()), call, lambda ref: len(ref.meta.dims)
        )

    def match(a: Entry, b: Entry) -> bool:
        if not (isinstance(a, OpCall) and isinstance(b, OpCall)) or a.is_random:
            return False
        numbers = (x for x in flatten([a.operands, b.operands]) if type(x) is not Ref)
        return not any(map(shape_env.from_data, numbers)) and outline(a) == outline(b)

    matches, differing = _shared_end(pairs, calls, match, _as_no_op)
    if differing or shape_env.from_data(condition):
        return None
    joined: dict[Pair, Ref] = {}
    for a, b in matches:
        assert isinstance(a, OpCall)
        args, kwargs = _joined_arguments(
            a, b, joined, functools.partial(chosen, shape_env, condition)
        )
        try:
            call = recorder.apply(a.operator, args, kwargs)
        except Exception:  # the joined sizes may be beyond what torch can be shown
            return None
        if call.refusal:
            return None
        call.origin = a.origin
        _note_results(joined, a, b, call)
        for left, right, ref in zip(a.outputs, b.outputs, call.outputs):
            if left and right and ref:
                joined[left, right] = _with_shorter_sizes(recorder, condition, left, right, ref)
        made = (joined[pair].meta.dims for pair in zip(a.results, b.results))
        if any(is_unwieldy(size) for sizes in made for size in sizes):
            return None
    return joined


def is_unwieldy(size: object) -> bool:
    """Choices among choices grow exponentially as algebra, and are better left to the graph."""
    return len(str(size)) > _LONGEST_SIZE


def _with_shorter_sizes(
    recorder: Recorder, condition: Condition, left: Ref, right: Ref, ref: Ref
) -> Ref:
    """Where one side's size holds on both, it replaces the longer form that the join gives."""

    def size(a: Dim, b: Dim, joined: Dim) -> Dim:
        if joined in (a, b) or any(map(recorder.shape_env.from_data, (a, b))):
            return joined
        return found if (found := chosen(recorder.shape_env, condition, a, b)) in (a, b) else joined

    sizes = tuple(map(size, left.meta.dims, right.meta.dims, ref.meta.dims))
    if sizes == ref.meta.dims:
        return ref
    return recorder.with_meta(ref, recorder.record.meta(ref.meta.dtype, sizes))


def _by_if(
    recorder: Recorder, condition: Condition, origin: Origin, pairs: list[Pair], calls: set[Entry]
) -> dict[Pair, Ref]:
    def outline(entry: Entry) -> Hashable:
        given = (entry.args, *entry.kwargs.items()) if isinstance(entry, OpCall) else entry.operands
        return _outline(given, entry, lambda ref: ref.meta.dims)

    def match(a: Entry, b: Entry) -> bool:
        return isinstance(a, If | OpCall) and not a.is_random and outline(a) == outline(b)

    record = recorder.record
    matches, differing = _shared_end(pairs, calls, match)
    if any(isinstance(a, If) for a, _ in matches):
        # What only one side of a shared If needs may fail on its other side, and must stay in it.
        certain = [set(Schedule(record).block(results)) for results in zip(*pairs)]
        made = [(ref.producer, own) for pair in differing for ref, own in zip(pair, certain)]
        if any(call in calls and call not in own for call, own in made):
            matches, differing = _shared_end(
                pairs, calls, lambda a, b: not isinstance(a, If) and match(a, b)
            )
    # One If serves only if neither of its sides needs a call that is to come after it.
    before, earlier = _upstream(record, flatten(differing), calls)
    if not before.isdisjoint(flatten(matches)):
        matches, differing = (
            [],
            list(dict.fromkeys(pair for pair in pairs if pair[0] is not pair[1])),
        )
        _, earlier = _upstream(record, flatten(differing), calls)
    if not differing:
        return {}

    symbols: dict[Hashable, Symbol] = {}
    key: Hashable = If, condition, tuple(differing), earlier
    if (choice := record.entries.get(key)) is None:
        metas = [_joined_meta(recorder, condition, a.meta, b.meta, symbols) for a, b in differing]
        then = Region(tuple(a for a, _ in differing))
        otherwise = Region(tuple(b for _, b in differing))
        choice = If(condition, then, otherwise, earlier, origin=origin)
        record.add(key, choice, metas, new_symbols=symbols.values())
    recorder.log.append(choice)
    joined = dict(zip(differing, choice.results))
    for a, b in matches:
        operands = _joined_arguments(a, b, joined, lambda left, right: left)
        if isinstance(a, OpCall):
            args, kwargs = operands
            key = a.operator, key_of((args, *kwargs.items())), False
            shared: Entry = OpCall(a.operator, args, kwargs, origin=a.origin)
        else:
            test, if_true, if_false = operands
            key = If, operands
            shared = If(test, Region(if_true), Region(if_false), origin=a.origin)
        call = record.add(key, shared, [ref.meta if ref else None for ref in a.outputs])
        call.refusal = a.refusal
        recorder.log.append(call)
        _note_results(joined, a, b, call)
    return joined


def _upstream(
    record: Record, results: list[Ref], calls: set[Entry]
) -> tuple[set[Entry], tuple[Ref, ...]]:
    """Those of the calls that lead to the results, and what they read of earlier calls."""
    found, earlier = set[Entry](), dict[Ref, None]()
    while results:
        call = (ref := results.pop()).producer
        if call is not None and call not in calls:
            earlier[ref] = None
        elif call is not None and call not in found:
            found.add(call)
            results += record.reads(call)
    return found, tuple(earlier)


def _shared_end(
    pairs: list[Pair],
    calls: set[Entry],
    match: Callable[[Entry, Entry], bool],
    complete: Callable[[Ref, Ref], Entry | None] = lambda a, b: None,
) -> tuple[list[Match], list[Pair]]:
    """Walk back from the results while the sides' calls match: those in order, and their start.

    Where only one side has a call, `complete` may give the other one that does nothing.
    """

    def is_match(first: Entry | None, second: Entry | None) -> bool:
        if first is None or second is None or first not in calls or second not in calls:
            return False
        return _kind(first) is _kind(second) and match(first, second)

    matches: dict[Match, None] = {}
    differing: dict[Pair, None] = {}
    pending = pairs[::-1]
    while pending:
        a, b = pending.pop()
        if a is b or (a.index == b.index and (a.producer, b.producer) in matches):
            continue
        first, second = a.producer, b.producer
        if not (a.index == b.index and is_match(first, second)):
            if first in calls and (idle := complete(a, b)):
                second = idle
            elif second in calls and (idle := complete(b, a)):
                first = idle
            else:
                differing[a, b] = None
                continue
        assert first and second
        matches[first, second] = None
        both = zip(*(flatten(call.operands) for call in (first, second)))
        pending += [(x, y) for x, y in both if type(x) is Ref]
    return sorted(matches, key=lambda pair: (pair[0].serial, pair[1].serial)), list(differing)


def _kind(entry: Entry) -> object:
    return entry.operator if isinstance(entry, OpCall) else type(entry)


def _as_no_op(resized: Ref, plain: Ref) -> Entry | None:
    """If `resized` is padded or sliced, that call on `plain`, with sizes that change nothing."""
    if not isinstance(call := resized.producer, OpCall):
        return None
    if (resized.meta.dtype, len(resized.meta.dims)) != (plain.meta.dtype, len(plain.meta.dims)):
        return None
    if call.operator is aten.alias.default:
        args: tuple[object, ...] = (plain,)
    elif (
        call.operator is aten.slice.Tensor
        and len(call.args) == 4
        and all(type(end) in _SIZES for end in call.args[2:])
    ):
        args = plain, call.args[1], 0, plain.meta.dims[call.args[1]]
    elif call.operator in _PADS and call.args[0] is plain:
        args = plain, (0,) * len(call.args[1]), *call.args[2:]
    else:
        return None
    return replace(
        call, args=args, outputs=(plain,), serial=plain.producer.serial if plain.producer else -1
    )


def _outline(args: object, call: Entry, shape: Callable[[Ref], object]) -> Hashable:
    everything = args, call.outputs
    return key_of(walk(lambda x: (x.meta.dtype, shape(x)) if type(x) is Ref else x, everything))


def _joined_arguments(
    a: Entry, b: Entry, joined: dict[Pair, Ref], choose: Callable[[Dim, Dim], Dim]
) -> Any:
    partners = iter(flatten(b.operands))

    def join(left: object) -> object:
        right = next(partners)
        if type(left) is Ref:
            return joined.get((left, right), left)
        return choose(left, right) if isinstance(left, _SIZES) and type(left) is not bool else left

    return walk(join, a.operands)


def _note_results(joined: dict[Pair, Ref], a: Entry, b: Entry, call: Entry) -> None:
    joined.update(zip(zip(a.results, b.results), call.results))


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
    recorder: Recorder, condition: Condition, a: Meta, b: Meta, symbols: dict[Hashable, Symbol]
) -> Meta:
    if sequence := either_sequence(recorder, a, b):
        return sequence
    shape_env = recorder.shape_env

    def size(left: Dim, right: Dim | None) -> Dim:
        if right is None or (
            left != right and any(map(shape_env.from_data, (condition, left, right)))
        ):
            return symbols.setdefault((left, right), Symbol()).dim
        return chosen(shape_env, condition, left, right)

    others = b.dims if len(a.dims) == len(b.dims) else [None] * len(a.dims)
    return a if a is b else shape_env.record.meta(a.dtype, tuple(map(size, a.dims, others)))
