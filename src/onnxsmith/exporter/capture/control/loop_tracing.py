"""Tracing the body of one loop to a fixed point of what it carries, and recording the loop."""

from __future__ import annotations

import itertools
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnxsmith.exporter.capture.control import carrying, lifting
from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.carrying import (
    UNSET,
    Assumption,
    Fixed,
    ListSlot,
    Nested,
    NumberSlot,
    Slot,
    Slots,
    Varying,
    Widening,
)
from onnxsmith.exporter.capture.control.overflow import stays_in_range
from onnxsmith.exporter.capture.control.path_state import PathState
from onnxsmith.exporter.capture.control.python_state import Attributes
from onnxsmith.exporter.capture.control.sides import GOING, Live
from onnxsmith.exporter.capture.control.snapshot import Mutable, refill
from onnxsmith.exporter.capture.control.structures import Mismatch, children_of, leaves_of
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.python.handlers import possible_errors
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.signals import Abort, Reason, Restart
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.proxies.lists import Stored, TracedList, parts_of
from onnxsmith.exporter.proxies.numbers import Size, from_torch, to_torch
from onnxsmith.exporter.proxies.tensors import Traced, owner
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import (
    Entry,
    OnnxNode,
    OpCall,
    Parameters,
    Ref,
    Region,
    SequenceOp,
    While,
)
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Truth


@dataclass
class _Trip:
    """A trace of the body that left the assumptions as they were."""

    parameters: Parameters
    given: dict[Slot, Sequence[Ref]]
    results: Mapping[Slot, Sequence[Ref]]
    written: list[tuple[Ref, Ref]]  # the parameter and the result for each outer tensor
    going: Truth
    members: frozenset[Entry]


@dataclass
class _Stack:
    """A list that only grows by one item a trip, so that the loop can stack those."""

    items: list[Ref]
    is_reversed: bool


class LoopTracer:
    """`trip` takes the index and the variables. `roots` lead to all else that it can change.

    `marker` names the loop to the watch on aliases.
    """

    def __init__(
        self,
        recorder: Recorder,
        memory: Memory,
        guards: DataGuards,
        branches: Branches,
        trip: Callable[[Size, Live], Live],
        variables: Live,
        roots: Sequence[object],
        marker: Hashable,
    ) -> None:
        self._recorder, self._record, self._shape_env = (
            recorder,
            recorder.record,
            recorder.shape_env,
        )
        self._memory, self._guards, self._branches = memory, guards, branches
        self._trip, self._roots, self._marker = trip, roots, marker
        self._origin, self._tested = recorder.origins.here(), variables.tested
        self._slots = Slots(recorder, memory, branches.sequences)
        self._variables: dict[str, Assumption] = {n: Fixed(x) for n, x in variables.items()}
        self._containers: dict[int, tuple[Mutable, Assumption]] = {}
        self._written: dict[int, Traced] = {}
        # What a slot may share memory with when a trip starts: another slot, or an outer tensor.
        self._aliases: dict[tuple[Slot, int], Slot | Tensor] = {}
        self._stale_before = memory.possible_aliases.stale
        self._stale: set[int] = set()  # outer tensors that an earlier trip may have changed so
        self._born = memory.now()
        self._is_kept = False  # the trace of the body that is under way
        self._snapshot = branches.snapshot_of([*roots, *variables.values()])

    def trace(self, first: int, trip_count: Dim | None, condition: Truth) -> Live:
        """Raises `Mismatch`, with all as it was before, if something cannot be carried."""
        if not self._snapshot.is_whole:
            raise Mismatch("the body can reach an iterator, whose position cannot be carried")
        if self._marker in self._memory.possible_aliases.exact:
            raise Mismatch("a tensor is written to that shares its memory on some trips only")
        has_trips = True if trip_count is None else scalars.is_nonnegative(trip_count - 1)
        enters = scalars.conjunction(condition, has_trips)
        with self._apart(enters) as state:
            self._widen(state, self._run(first, {}))
        if self._fills_a_list() and self._marker in self._branches.lists.filled_once:
            raise Mismatch("a tensor is written to while a list of varying length holds it")
        try:
            while (trip := self._general_trip(first, trip_count, enters)) is None:
                pass  # ends, as the assumptions only widen
        except Mismatch as mismatch:
            mismatch.is_after_the_first_trip |= first > 0
            raise
        except Abort as abort:
            # The list may grow on the first trip only, as one of buffers that are made lazily.
            if abort.error.code != "unsupported-write" or not self._fills_a_list() or first:
                raise
            self._branches.lists.filled_once.add(self._marker)
            raise Restart(Reason.PEELED_TRIP) from None
        is_entered = self._shape_env.is_impossible(scalars.negation(enters))
        return self._finish(trip, trip_count, condition, is_entered)

    def _fills_a_list(self) -> bool:
        return any(isinstance(each, ListSlot) for _, each in self._containers.values())

    @contextmanager
    def _apart(self, enters: Truth) -> Iterator[PathState]:
        """Take back all that a trace of the body does."""
        shape_env, log, aliases = self._shape_env, self._recorder.log, self._memory.possible_aliases
        outer, stale, entries = shape_env.path, aliases.stale, len(log)
        checks, branches = dict(self._guards.checks), dict(shape_env.branches)
        state = PathState(self._recorder, self._memory, self._snapshot, self._born)
        state.fork()
        if not isinstance(enters, bool):
            shape_env.follow(enters)
        self._is_kept = False
        try:
            yield state
        finally:
            state.restore_python()
            state.restore_tensors()
            if self._is_kept:
                outer.draws = shape_env.path.draws
            else:
                self._guards.checks = checks
                del log[entries:]
            outer.hints.update({s: n for s, n in shape_env.hints.items() if s not in outer.hints})
            shape_env.path, shape_env.branches, aliases.stale = outer, branches, stale

    def _run(self, index: Size, values: dict[Slot, object]) -> Live:
        for container, assumption in self._containers.values():
            refill(container, _as_contents(container, carrying.built(assumption, values)))
        given = self._built_variables(values)
        roots = [*self._roots, *given.values()]
        copies = {
            id(x) for x in _copies_in(self._variables.values(), map(given.get, self._variables))
        }
        watch = self._branches.snapshot_of(given.values()) if copies else None
        results = self._branches.explore_body(
            lambda: self._trip(index, Live(given, self._tested)), roots, self._marker
        )
        for container, _ in watch.changes() if watch else ():
            name = next((n for n, x in given.items() if x is container), "a container")
            if id(container) in copies:
                raise Mismatch(f"{name} is both changed in place and bound to another object")
        return results

    def _built_variables(self, values: dict[Slot, object]) -> Live:
        built = {name: carrying.built(each, values) for name, each in self._variables.items()}
        return Live({n: x for n, x in built.items() if x is not UNSET}, self._tested)

    def _widen(self, state: PathState, results: Live) -> bool:
        """Make the assumptions cover how a trip has ended. Returns whether they had to change."""
        members = set(state.entries())

        def is_outer(size: Dim) -> bool:
            return all(ref.producer not in members for ref in self._record.refs_in(size))

        widening = Widening(self._recorder, self._memory, self._branches.sequences, is_outer)
        for name in dict.fromkeys([*self._variables, *results]):
            if name == GOING:
                continue
            try:
                old = self._variables.get(name, Fixed(UNSET))
                self._variables[name] = widening.widened(old, results.get(name, UNSET), name)
            except Mismatch as mismatch:
                mismatch.variable = name
                raise
        for container, _ in self._snapshot.changes():
            if id(container) not in self._containers:
                start = _as_value(container, self._snapshot.saved(container))
                self._containers[id(container)] = container, Fixed(start)
        for key, (container, old) in self._containers.items():
            name = self._name_of(container)
            if isinstance(container, set):
                raise Mismatch(f"the set {name} changes")
            new = widening.widened(old, _as_value(container), name)
            if isinstance(new, ListSlot):
                self._branches.lists.require_traced(container, name)
            self._containers[key] = container, new
        replaced = _copies_in(self._variables.values(), (x.start for x in self._variables.values()))
        if both := [each for each in replaced if id(each) in self._containers]:
            name = self._name_of(both[0])
            raise Mismatch(f"{name} is both changed in place and bound to another object")
        known = len(self._written)
        self._written |= {id(tensor): tensor for tensor in state.older_tensors_written()}
        if widening.changed:  # a write to where a slot starts now goes to the slot
            for tensor in _tensors_in([slot.start for slot, _ in self._pairs()]):
                self._written.pop(id(owner(self._memory.stand_in(tensor))), None)
        return widening.changed or len(self._written) > known

    def _name_of(self, container: object) -> str:
        names = (name for name, each in self._variables.items() if each.start is container)
        return next(names, None) or self._snapshot.name_of(container)

    def _pairs(self, results: Live | None = None) -> list[tuple[Slot, object]]:
        """Each slot, with what it holds after a trip."""
        pairs = [(x, (results or Live({})).get(name, UNSET)) for name, x in self._variables.items()]
        pairs += [(x, _as_value(container)) for container, x in self._containers.values()]
        return [each for pair in pairs for each in carrying.slots_in(*pair)]

    def _general_trip(self, first: int, trip_count: Dim | None, enters: Truth) -> _Trip | None:
        memory, slots = self._memory, [slot for slot, _ in self._pairs()]
        with self._apart(enters) as state:
            parameters = self._parameters(slots)
            index, *refs = parameters.results
            given, rest = self._by_slot(slots, refs)
            position = lifting.number_of(self._recorder, index, natural=True)
            assert isinstance(position, SymbolicDim)
            # This side also keeps what the body requires from becoming a check on sizes.
            limit = dims.INT64_MAX // 2 if trip_count is None else trip_count
            inside = scalars.is_nonnegative(limit - position - 1)
            assert not isinstance(inside, bool)
            self._shape_env.follow(inside)
            values = {slot: self._slots.value(slot, given[slot]) for slot in slots}
            for tensor, ref in zip(self._written.values(), rest):
                memory.write(tensor, ref)
            self._link(values, with_starts=True)
            memory.possible_aliases.stale |= self._stale
            writes = len(memory.journal)
            results = self._run(to_torch(position + first), values)
            if self._widen(state, results):
                return None
            ends = {slot: values[slot] if x is UNSET else x for slot, x in self._pairs(results)}
            token = self._guards.token
            if self._guard_overflow(values, ends) and id(token) not in self._written:
                self._written[id(token)] = token
                return None
            tensors = {slot: self._slots.tensors(slot, value) for slot, value in ends.items()}
            is_writing = any(t is not self._guards.token for t, _ in memory.journal[writes:])
            has_aliases, has_stale = self._learn_aliases(tensors), self._learn_stale(values)
            if is_writing and (has_aliases or has_stale):
                return None
            made = {slot: [*map(memory.read, each)] for slot, each in tensors.items()}
            written = [(ref, memory.read(t)) for t, ref in zip(self._written.values(), rest)]
            going, self._is_kept = from_torch(results[GOING]), True
            return _Trip(parameters, given, made, written, going, frozenset(state.entries()))

    def _guard_overflow(self, starts: dict[Slot, object], ends: dict[Slot, object]) -> bool:
        """Returns whether a guard was needed, to keep the carried ints within 64 bits."""
        following = {
            old: new
            for slot, start in starts.items()
            if isinstance(start, torch.SymInt)
            and isinstance(old := from_torch(start), SymbolicDim)
            and isinstance(end := ends[slot], torch.SymInt)
            and isinstance(new := from_torch(end), SymbolicDim)
        }
        if (fits := stays_in_range(following)) is not True:
            self._guards.add(fits, "a Python int would outgrow the graph's 64 bits")
        return fits is not True

    def _parameters(self, slots: Sequence[Slot]) -> Parameters:
        record, symbols = self._record, dict[Varying, Symbol]()
        metas = [record.meta(torch.int64, ())]
        metas += [meta for slot in slots for meta in self._slots.metas(slot, symbols)]
        metas += [record.meta(t.dtype, t.ref.meta.dims) for t in self._written.values()]
        numbers: dict[Dim, tuple[int]] = {x.dim: (at,) for at, x in enumerate(symbols.values())}
        types = [(m.dtype, m.items, *(numbers.get(d, d) for d in m.dims)) for m in metas]
        naturals = [slot.is_natural for slot in slots if isinstance(slot, NumberSlot)]
        self._shape_env.path.draws += 1  # so that no two loops on a path share their parameters
        key = Parameters, self._shape_env.path.draws, *types, *naturals
        kept = record.add(key, Parameters(origin=self._origin), metas, new_symbols=symbols.values())
        self._recorder.log.append(kept)
        assert isinstance(kept, Parameters)
        return kept

    def _by_slot(
        self, slots: Iterable[Slot], refs: Iterable[Ref]
    ) -> tuple[dict[Slot, Sequence[Ref]], list[Ref]]:
        """The refs of each slot, and those that are left."""
        left = iter(refs)
        counts = {x: len(x.item_type.columns) if isinstance(x, ListSlot) else 1 for x in slots}
        return {x: [*itertools.islice(left, count)] for x, count in counts.items()}, [*left]

    def _link(self, values: dict[Slot, object], with_starts: bool) -> None:
        """The slots' tensors are new objects, and stand for ones that may share memory."""
        pairs = [(slot, other) for (slot, _), other in self._aliases.items() if slot in values]
        sources = [(s, x if isinstance(x, Tensor) else values.get(x)) for s, x in pairs]
        sources += [(slot, slot.start) for slot in values if with_starts]
        for slot, source in sources:
            for first, second in itertools.product(_tensors_in(source), _tensors_in(values[slot])):
                self._memory.lost_gradient |= first.requires_grad
                root = owner(self._memory.stand_in(first))
                self._memory.possible_aliases.link(root, second, self._marker)

    def _learn_stale(self, given: dict[Slot, object]) -> bool:
        """Returns whether a write to a slot may have changed more outer tensors than was known."""
        aliases, known = self._memory.possible_aliases, len(self._stale)
        for tensor in _tensors_in(list(given.values())):
            for member in map(self._memory.stand_in, aliases.group_of(tensor)):
                if member.born < self._born and id(member) in aliases.stale - self._stale_before:
                    self._stale.add(id(member))
        return len(self._stale) > known

    def _learn_aliases(self, results: dict[Slot, list[Tensor]]) -> bool:
        """Returns whether the results may share memory in a way that was not assumed."""
        known, holders = len(self._aliases), dict[int, Slot]()
        for slot, tensors in results.items():
            for tensor in tensors:
                root = owner(self._memory.stand_in(tensor))
                for member in self._memory.possible_aliases.group_of(root):
                    is_outer = self._memory.stand_in(member).born < self._born
                    other = member if is_outer else holders.setdefault(id(member), slot)
                    if other is not slot:
                        self._aliases[slot, id(other)] = other
        return len(self._aliases) > known

    def _finish(self, trip: _Trip, trip_count: Dim | None, condition: Truth, entered: bool) -> Live:
        record, memory = self._record, self._memory
        stacks = self._stacks(trip)
        carried = [slot for slot in trip.given if slot not in stacks]
        starts = [tensor for slot in carried for tensor in self._slots.tensors(slot, slot.start)]
        initial = [*map(memory.read, (*starts, *self._written.values()))]
        given = [
            *(ref for slot in carried for ref in trip.given[slot]),
            *(a for a, _ in trip.written),
        ]
        results = [ref for slot in carried for ref in trip.results[slot]]
        results += [result for _, result in trip.written]
        rows = [ref for stack in stacks.values() for ref in stack.items]

        symbols: dict[Varying, Symbol] = {}
        metas = [meta for slot in carried for meta in self._slots.metas(slot, symbols)]
        metas += [ref.meta for ref, _ in trip.written]
        if trip_count is not None and trip.going is True and condition is True:
            length = dims.maximum(trip_count, 0)
        else:
            length = symbols.setdefault(Varying(), Symbol()).dim if rows else 0
        metas += [record.meta(ref.meta.dtype, (length, *ref.meta.dims)) for ref in rows]
        loop = While(
            tuple(initial),
            Region((*results, *rows), trip.parameters),
            condition,
            trip.going,
            trip_count,
            origin=self._origin,
            carried=tuple(given),
            members=trip.members,
            pinned=pinned_among(trip.members, entered),
        )
        key = While, trip.parameters, loop.carried, loop.pinned, loop.operands
        kept = record.add(key, loop, metas, new_symbols=symbols.values())
        self._recorder.log.append(kept)

        finals, rest = self._by_slot(carried, kept.results)
        values = {slot: self._slots.value(slot, refs) for slot, refs in finals.items()}
        for tensor, ref in zip(self._written.values(), rest):
            memory.write(tensor, ref)
        for slot, refs in self._by_slot(stacks, rest[len(self._written) :])[0].items():
            assert isinstance(slot, ListSlot)
            values[slot] = self._stacked(slot, refs, stacks[slot].is_reversed)
        self._link(values, with_starts=not entered)
        memory.possible_aliases.stale |= self._stale
        memory.lost_gradient = True
        for container, assumption in self._containers.values():
            refill(container, _as_contents(container, carrying.built(assumption, values)))
        return self._built_variables(values)

    def _stacks(self, trip: _Trip) -> dict[Slot, _Stack]:
        """The lists whose items all have one shape, and that the body adds to and never reads."""
        lists = [slot for slot in trip.given if isinstance(slot, ListSlot)]
        if not lists:
            return {}
        readers = Counter(ref for entry in trip.members for ref in self._record.reads(entry))
        readers.update(ref for refs in trip.results.values() for ref in refs)
        stacks: dict[Slot, _Stack] = {}
        for slot in lists:
            items, names = [], set()
            for given, result in zip(trip.given[slot], trip.results[slot]):
                match result.producer:
                    case SequenceOp("append" | "prepend" as name, (source, Ref() as item)):
                        is_unread = source is given and readers[given] == readers[result] == 1
                        if is_unread and item.meta.dims == given.meta.items:
                            items.append(item)
                            names.add(name)
            if len(items) == len(trip.given[slot]) and len(names) == 1:
                stacks[slot] = _Stack(items, "prepend" in names)
        return stacks

    def _stacked(self, slot: ListSlot, stacks: Sequence[Ref], is_reversed: bool) -> TracedList:
        if is_reversed:
            stacks = [
                self._recorder.apply(aten.flip.default, (x, (0,)), {}).results[0] for x in stacks
            ]
        added = Stored(slot.item_type.template, tuple(map(self._memory.wrap, stacks)))
        earlier = carrying.list_parts(slot.start)
        return TracedList([added, *earlier] if is_reversed else [*earlier, added])


def pinned_among(members: Iterable[Entry], is_entered: bool) -> frozenset[Entry]:
    """Those that must not move before a loop: they draw, or may fail where it makes no trip."""

    def is_pinned(entry: Entry) -> bool:
        if entry.is_random or isinstance(entry, OnnxNode):
            return True
        return not is_entered and (not isinstance(entry, OpCall) or bool(possible_errors(entry)))

    return frozenset(filter(is_pinned, members))


def _as_value(container: Mutable, contents: list[object] | None = None) -> object:
    """A copy of a container, or of what it once held, of a type whose parts can be carried."""
    if isinstance(container, list):
        return TracedList(parts_of(container) if contents is None else contents)
    if isinstance(container, Attributes):
        return dict(zip(container.names, container.contents() if contents is None else contents))
    if isinstance(container, set | deque):
        return dict(enumerate(container if contents is None else contents))
    if contents is None:
        return dict(container.items())
    return dict(zip(contents[: len(contents) // 2], contents[len(contents) // 2 :]))


def _as_contents(container: Mutable, value: object) -> list[object]:
    if isinstance(value, list):
        return parts_of(value)
    assert isinstance(value, dict)
    return [*value, *value.values()] if isinstance(container, dict) else [*value.values()]


def _copies_in(assumptions: Iterable[Assumption], values: Iterable[object]) -> Iterator[object]:
    """The changeable containers among the values that are carried by what they hold."""
    for assumption, value in zip(assumptions, values):
        if isinstance(assumption, Nested | ListSlot) and not isinstance(value, tuple | slice):
            yield value if isinstance(value, list | dict) else getattr(value, "__dict__", value)
        if isinstance(assumption, Nested):
            children = children_of(value) or {}
            yield from _copies_in(assumption.children.values(), children.values())


def _tensors_in(value: object) -> Iterator[Tensor]:
    for leaf in leaves_of(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, Stored):
            yield from leaf.columns
        elif isinstance(leaf, TracedList):
            yield from _tensors_in(parts_of(leaf))
