"""`for` and `while`: on Python values now, on tensors as `Loop`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType, Value
from onnxsmith.language import trees
from onnxsmith.language.branches import both, branch_on, condition
from onnxsmith.language.statements import RESULT, Scope, ScopeFields
from onnxsmith.language.tracer import TENSOR_LIKE, Tensor, Tracer, can_be_int, current_tracer
from onnxsmith.language.variables import (
    Mismatch,
    Variables,
    common_type,
    converted,
    describe,
    outer_of_same_type,
    placeholder,
    same,
)
from onnxsmith.ops import op
from onnxsmith.ops.inference.control import assign, either

# After a `break` on tensors, the rest of a longer range becomes a Loop instead of being unrolled.
MAX_UNROLLED_RANGE = 64
MAX_GUARDED_ITERATIONS = 10_000


@dataclass(eq=False)
class Range:
    """A `range` with a tensor among its arguments."""

    start: Tensor | int
    stop: Tensor | int
    step: Tensor | int = 1

    def length(self) -> Tensor | int:
        if type(self.step) is int and self.step == 1:
            return self.stop if same(self.start, 0) else self.stop - self.start
        return -((self.start - self.stop) // self.step)

    def item(self, index: Tensor) -> Tensor:
        scaled = index if same(self.step, 1) else index * self.step
        return scaled if same(self.start, 0) else scaled + self.start

    def __iter__(self) -> Iterator[Tensor]:
        message = "a range over tensors can be walked only by a `for` statement of a script"
        raise ScriptError("not-a-constant", message)


def for_each(
    items: Range | Iterable[object], body: Callable[[object], None], fields: ScopeFields
) -> None:
    scope = Scope(*fields)
    variables = Variables(scope.assigned, body)

    def looping() -> object:
        return variables.read()[scope.looping]

    if type(items) is Range or type(items) is Tensor:
        item: Callable[[Tensor], object] = (
            items.item if type(items) is Range else functools.partial(operator.getitem, items)
        )
        _loop(scope, variables, items.length(), True, lambda i: body(item(i)), looping)
        return
    guarded = 0
    for iteration, each in enumerate(items):
        if type(goes_on := looping()) is not Tensor:
            body(each)
        elif type(items) is range and len(rest := items[iteration:]) > MAX_UNROLLED_RANGE:
            item = Range(rest.start, rest.stop, rest.step).item
            _loop(scope, variables, len(rest), goes_on, lambda i: body(item(i)), looping)  # noqa: B023
            return
        elif (guarded := guarded + 1) > MAX_GUARDED_ITERATIONS:
            message = (
                f"a Python loop that tensors can end passes {MAX_GUARDED_ITERATIONS} iterations"
            )
            raise ScriptError("limit-exceeded", message, fix="use range or while")
        else:
            iteration_scope = scope._replace(
                live_after=(*scope.live_after, scope.looping), running=""
            )
            branch_on(goes_on, (functools.partial(body, each), lambda: None), iteration_scope, body)
        if looping() is False:
            return


def repeat(test: Callable[[], object], body: Callable[[], None], fields: ScopeFields) -> None:
    """`while`. It runs in Python until its condition first is a tensor."""
    scope = Scope(*fields)
    variables = Variables(scope.assigned, body, test)

    def goes_on() -> object:
        return both(variables.read()[scope.looping], lambda: _scalar(test()))

    while type(now := goes_on()) is not Tensor:
        if not now:
            return
        body()
    _loop(scope, variables, None, now, lambda index: body(), goes_on)


def _scalar(test: object) -> Tensor | bool:
    if type(test) is not Tensor:
        return bool(test)
    made = Tensor(current_tracer(), condition(test))
    return made if made.value.rank == 0 else op.Reshape(made, [])


@dataclass(eq=False)
class _Slot:
    """One tensor that a loop carries. `type` covers what it holds on every iteration."""

    start: Tensor
    type: ir.Type | None
    mixed: bool
    parameter: Tensor = field(init=False)


class _Carried:
    """The loop-carried variables. Building the body shows what their types must be."""

    def __init__(self, tracer: Tracer, starts: dict[str, object]) -> None:
        self.tracer = tracer
        self.trees = {name: trees.map_leaves(self._slot, x) for name, x in starts.items()}

    def slots(self) -> list[_Slot]:
        return [leaf for leaf in trees.leaves(self.trees) if type(leaf) is _Slot]

    def filled(self, tracer: Tracer, values: list[Value]) -> dict[str, object]:
        for slot, value in zip(self.slots(), values):
            slot.parameter = Tensor(tracer, value, slot.start.weak, slot.mixed)
        return trees.map_leaves(lambda x: x.parameter if type(x) is _Slot else x, self.trees)

    def results(self, inner: Tracer, ends: dict[str, object]) -> list[Value] | None:
        """The body's carried outputs, or None if it must be built again with wider types."""
        starts = {x.parameter._value: x.start._value for x in self.slots()}
        inside = functools.partial(outer_of_same_type, tracer=inner, starts=starts)
        results: list[Value | None] = []
        if RESULT in ends and RESULT not in self.trees:
            self.trees[RESULT] = trees.map_leaves(
                lambda x: self._slot(
                    placeholder(self.tracer, x, inside) if type(x) is Tensor else x
                ),
                ends[RESULT],
            )
            return None
        for name, tree in list(self.trees.items()):
            try:
                if name not in ends:
                    raise Mismatch(
                        self.tracer.build.unset_reasons.get(name, "is unset inside the loop")
                    )
                if trees.structure(tree) != trees.structure(ends[name]):
                    raise Mismatch
                for slot, end in zip(trees.leaves(tree), trees.leaves(ends[name])):
                    if type(slot) is _Slot and isinstance(end, TENSOR_LIKE):
                        results.append(self._widen(slot, inner, inner.tensor(end), inside))
                    elif not same(slot, end):
                        raise Mismatch
            except Mismatch as reason:
                start = describe(tree.start if type(tree) is _Slot else tree)
                why = str(reason) or f"is {start} before the loop and {describe(ends[name])} in it"
                if name == RESULT:
                    raise ScriptError("type-mismatch", f"the result {why}") from None
                self.tracer.build.unset_reasons[name] = why
                del self.trees[name]
                return None
        unchanged = [value for value in results if value is not None]
        return unchanged if len(unchanged) == len(results) else None

    def _slot(self, leaf: object) -> object:
        if not isinstance(leaf, TENSOR_LIKE):
            return leaf
        start = self.tracer.tensor(leaf)
        return _Slot(start, start._value.type, can_be_int(start))

    def _widen(
        self, slot: _Slot, inner: Tracer, end: Tensor, inside: Callable[[Value], Value]
    ) -> Value | None:
        """The body's output for a slot, or None if the slot's type had to be widened for it."""
        start = slot.start
        like = common_type(slot.start, end)
        if start.weak and (not end.weak or like != start._value.dtype):
            like = inside(like) if isinstance(like, Value) else like
            slot.start = Tensor(self.tracer, converted(self.tracer, start, like), end.weak)
            slot.type = slot.start._value.type
            return None
        result = converted(inner, end, like)
        old = slot.type, slot.mixed
        slot.type = slot.type and either(slot.type, result.type)
        slot.mixed |= not start.weak and can_be_int(end)
        return result if (slot.type, slot.mixed) == old else None


def _loop(
    scope: Scope,
    variables: Variables,
    count: Tensor | int | None,
    first: object,
    iteration: Callable[[Tensor], None],
    goes_on: Callable[[], object],
) -> None:
    """Add a Loop. Its body is built again until the carried types reach a fixed point."""
    tracer, before = current_tracer(), variables.read()
    carried = _Carried(tracer, {name: before[name] for name in scope.live_after if name in before})
    for name in set(scope.live_after) - set(before):
        tracer.build.unset_reasons[name] = (
            "is set only inside a loop on tensors, which may not run at all"
        )
    unread = {name: value for name, value in before.items() if name not in scope.live_after}
    results = None
    while results is None:
        slots = carried.slots()
        inputs = [Value("index", DataType.INT64, ()), Value("go_on", DataType.BOOL, ())]
        for slot in slots:
            inputs.append(parameter := Value())
            assign(parameter, slot.type)
        with tracer.nested("body", inputs) as inner:
            inputs[0].symbolic = (index := ir.dims.symbol(),)
            inner.builder.sizes.define(index, inputs[0])
            variables.write(unread | carried.filled(inner, inputs[2:]) | {scope.looping: True})
            with variables.guarding_objects():
                iteration(Tensor(inner, inputs[0], weak=True))
                again = _scalar(goes_on())
            go_on = inputs[1] if again is True else inner.as_result(again)
            if (results := carried.results(inner, variables.read())) is None:
                inner.builder.graph.discard()
    graph = inner.builder.graph
    if not slots:
        graph.discard()
        variables.write(unread | carried.trees)
        return
    for value in (go_on, *results):
        graph.add_output(value)
    given = [count, _scalar(first), *(slot.start._value for slot in slots)]
    outputs = [x.value for x in tracer.call(op.Loop, given, {"body": graph}, None)]
    for output, slot in zip(outputs, slots):
        assign(output, slot.type)
        tracer.builder.sizes.learn(output)
    variables.write(unread | carried.filled(tracer, outputs))
