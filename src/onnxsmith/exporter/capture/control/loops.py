"""A loop whose number of trips depends on the inputs, given as a Python function for one trip."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.sides import GOING, Live
from onnxsmith.exporter.capture.control.structures import Mismatch, outline
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.numbers import Size, from_torch, to_torch
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Truth

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.control.loop_tracing import LoopTracer

Flag: TypeAlias = bool | torch.SymBool
Body: TypeAlias = Callable[[Size, dict[str, object]], tuple[Flag, Mapping[str, object]]]

MOST_PEELED = 2  # trips that are traced apart, before the loop
MOST_VARIANTS = 4  # of one variable's type


class Loops:
    def __init__(
        self, recorder: Recorder, memory: Memory, guards: DataGuards, branches: Branches
    ) -> None:
        self._recorder, self._memory, self._guards = recorder, memory, guards
        self._branches, self._shape_env = branches, recorder.shape_env
        self._optional: set[Hashable] = set()  # where Python went on with the types of no trip
        self._required: set[Hashable] = set()  # where that has failed

    def run(
        self,
        body: Body,
        variables: Mapping[str, object],
        *,
        trip_count: Size | None = None,
        condition: Flag = True,
        roots: Sequence[object] = (),
        tested: Iterable[str] | None = None,
        key: Hashable = None,
    ) -> dict[str, object]:
        """The variables after `condition, variables = body(index, variables)` has been repeated.

        That goes on while the condition holds, and at most `trip_count` times. A variable holds
        tensors, numbers and containers of them, or is missing while it is unset. The body may also
        write to any tensor, and change what the variables and `roots` lead to; a list whose length
        it changes must be a `TracedList`. It is called several times, and may branch.

        `tested` names the variables that need not be plain bools, if not all are such. `key` names
        the loop from one run to the next, if its line does not.
        """
        key = key or self._recorder.origins.here().location
        flags = frozenset(variables if tested is None else tested) | {GOING}
        current, going = Live(variables, flags), from_torch(condition)
        for peeled in range(MOST_PEELED + 1):
            left = None if trip_count is None else from_torch(trip_count) - peeled
            enters = scalars.conjunction(going, left is None or scalars.is_nonnegative(left - 1))
            if self._shape_env.is_impossible(enters):
                return current
            variants = _Variants()
            while True:  # ends, as each turn splits another variable
                try:
                    tracer = self._tracer(body, current, variants, roots, (key, peeled))
                    ended = tracer.trace(peeled, left, going)
                except Mismatch as mismatch:
                    problem = mismatch
                    is_peelable = peeled < MOST_PEELED and not mismatch.is_after_the_first_trip
                    if is_peelable or not variants.split(mismatch.variable):
                        break
                else:
                    return self._after(ended, variants, key)
            if peeled == MOST_PEELED:
                break
            if not self._holds(
                enters, (key, peeled), "without a trip, a variable has another type"
            ):
                return current
            flag, following = body(peeled, current)
            current, going = Live(following, flags), from_torch(flag)
        raise self._recorder.origins.error(
            "loop-state",
            f"the loop cannot be exported: {problem}",
            "give it a tensor or a number of one type before the loop, and keep that type",
        )

    def require_trips(self) -> bool:
        """Guard against what the types of no trip were kept for. Returns whether they were."""
        keys, self._optional = self._optional, set()
        self._required |= keys
        return bool(keys)

    def _tracer(
        self,
        body: Body,
        variables: Live,
        variants: _Variants,
        roots: Sequence[object],
        marker: Hashable,
    ) -> LoopTracer:
        # Most models have no such loop.
        from onnxsmith.exporter.capture.control.loop_tracing import LoopTracer

        def trip(index: Size, given: Live) -> Live:
            plain = self._branches.with_plain_bools(variants.decoded(given, bool))
            going, following = body(index, plain)
            return variants.encoded(Live({**following, GOING: going}, variables.tested))

        start = variants.encoded(variables)
        parts = self._recorder, self._memory, self._guards, self._branches
        return LoopTracer(*parts, trip, start, roots, marker)

    def _after(self, ended: Live, variants: _Variants, key: Hashable) -> Live:
        def holds(flag: Flag) -> bool:
            reason = "a variable that no trip sets has another type"
            return self._holds(from_torch(flag), (key, _Variants), reason)

        return self._branches.with_plain_bools(variants.decoded(ended, holds))

    def _holds(self, truth: Truth, key: Hashable, reason: str) -> bool:
        """A branch, or a guard if the rest of the model has been found to allow no other side."""
        if isinstance(truth, bool):
            return truth
        if (settled := self._shape_env.settled(truth)) is not None:
            return settled
        if key in self._required:
            self._recorder.require(truth, reason, self._recorder.origins.here(), Cause.EXPORT)
            return True
        self._optional.add(key)
        return bool(to_torch(truth))


class _Variants:
    """A variable whose type depends on the data, as one for each type and a tag."""

    def __init__(self) -> None:
        self._types: dict[str, list[Hashable]] = {}

    def split(self, name: str | None) -> bool:
        """Returns whether that is news."""
        if name is None or name in self._types or not name.isidentifier():
            return False
        self._types[name] = []
        return True

    def encoded(self, variables: Live) -> Live:
        made = Live(variables, variables.tested)
        for name, types in self._types.items():
            if name not in made:
                continue
            value = made.pop(name)
            if (own := outline(value)) not in types:
                types.append(own)
            if len(types) > MOST_VARIANTS:
                raise Mismatch(f"{name} has another type on each trip")
            made[f"the type of {name}"] = number = types.index(own)
            made[f"{name} ({number})"] = value
        return made

    def decoded(self, variables: Live, holds: Callable[[Flag], bool]) -> Live:
        made = Live(variables, variables.tested)
        for name, types in self._types.items():
            tag = made.pop(f"the type of {name}", None)
            labels = {number: f"{name} ({number})" for number in range(len(types))}
            values = {number: made.pop(label) for number, label in labels.items() if label in made}
            if isinstance(tag, int | torch.SymInt) and values:
                first, *later = values
                made[name] = values[next((n for n in later[::-1] if holds(tag == n)), first)]
        return made
