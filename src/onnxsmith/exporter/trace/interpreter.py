"""Running the record on real tensors."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.tensors import evaluate_node
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.exporter.trace.entries import (
    Entry,
    Guard,
    If,
    Item,
    Loop,
    OnnxNode,
    OpCall,
    Ref,
    Scan,
    SequenceOp,
    While,
)
from onnxsmith.exporter.trace.record import Record
from onnxsmith.exporter.trace.result import Given
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation
from onnxsmith.sizes.scalars import Computed, Leaf, Varying

aten = torch.ops.aten
_LARGE = 2**16  # elements

# A sequence is a list here. Only these operators ever look at one.
_SEQUENCE_OPERATORS: dict[str, Callable[..., Any]] = {
    "empty": list,
    "unbind": lambda rows: list(rows.unbind()),
    "append": lambda items, item: [*items, item],
    "prepend": lambda items, item: [item, *items],
    "extend": lambda items, more: items + more,
    "erase": lambda items, index: [*items[:index], *items[index:][1:]],
    "length": lambda items: torch.tensor(len(items)),
    "at": lambda items, index: items[index],
    "stack": torch.stack,
    "cat": torch.cat,
}


class EndlessLoop(Exception):
    """A loop has made more trips, or carries more, than was allowed."""


class Interpreter:
    """Computes refs on demand, from the values of the `inputs` and the `sizes` of their axes."""

    def __init__(
        self,
        record: Record,
        inputs: Mapping[Ref, torch.Tensor] | None = None,
        sizes: Mapping[Symbol, int] | None = None,
    ) -> None:
        self._record, self._schedule, self._sizes = record, Schedule(record), sizes or {}
        self._inputs = dict(inputs or {})
        self.results: dict[Entry, Sequence[Tensor]] = {}
        self.weights_read: set[Ref] = set()
        self._readers: Counter[Ref] | None = None  # of each value, that are still to run
        self.most_trips: float = math.inf  # of a loop that has no trip count
        self.most_elements: float = math.inf  # that such a loop may carry
        self.largest_load = 0  # the most elements that one has carried so far

    def enter(self, loop: Loop, given: Sequence[Given]) -> None:
        """Go on inside a loop's body, on the trip that has these parameters."""
        self.results = self.results | {loop.parameters: loop.by_parameter(given)}  # type: ignore[assignment]

    def value(self, ref: Ref) -> Tensor:
        return self.values([ref])[0]

    def values(self, refs: object) -> Any:
        for entry in self._schedule.block(refs, self.results):
            self.results[entry] = self._run(entry)
            if self._readers is not None:
                self._release(entry, self._readers)
        return walk(self._known, refs, list)

    def keep_only(self, refs: Sequence[Ref]) -> None:
        """Let other large values go after their last use, leaving their types and shapes.

        A loop's body reads its operands on each trip, so a trace with a loop keeps everything.
        """
        entries = self._schedule.everything(refs)
        if not any(isinstance(entry, Loop) for entry in entries):
            self._readers = Counter(refs)
            self._readers.update(ref for entry in entries for ref in self._record.reads(entry))

    def _release(self, entry: Entry, readers: Counter[Ref]) -> None:
        for ref in self._record.reads(entry):
            readers[ref] -= 1
            if readers[ref] or not ref.producer or ref.producer not in self.results:
                continue
            results = list(self.results[ref.producer])
            value = results[ref.index]
            if torch.is_tensor(value) and value.is_floating_point() and value.numel() >= _LARGE:
                results[ref.index] = torch.empty(value.shape, dtype=value.dtype, device="meta")
                self.results[ref.producer] = results

    def _known(self, item: object) -> Any:
        if isinstance(item, Varying):
            return evaluation.number(item, self._leaf)
        if type(item) is not Ref:
            return torch.device("cpu") if isinstance(item, torch.device) else item
        if item.producer:
            return self.results[item.producer][item.index]
        if item.weight is None:
            return self._inputs[item]
        self.weights_read.add(item)
        return item.weight.detach() if item.weight.is_meta else item.weight.detach().cpu()

    def _leaf(self, leaf: Leaf) -> float:
        if isinstance(leaf, Item):
            return self._known(leaf.ref).item()
        if isinstance(leaf, Computed):
            return self._known(leaf.formula)
        assert isinstance(leaf, Symbol)
        if source := self._record.definitions.get(leaf):
            return self._known(source).shape[source.meta.dims.index(leaf.dim)]
        return self._sizes[leaf]

    def _run(self, entry: Entry) -> Sequence[Tensor]:
        match entry:
            case OpCall(operator, args, kwargs):
                # Layouts may differ from those of the model's own run, so a view may need a copy.
                operator = aten.reshape.default if operator is aten.view.default else operator
                return flatten(operator(*self._resolved(args), **self._resolved(kwargs)))
            case If():
                return self.values(entry.side(self._known(entry.condition)).results)
            case Guard():
                if not self._known(entry.condition):
                    raise RuntimeError(f"the inputs must have {entry.text}")
                return [self._known(entry.token)]
            case OnnxNode():
                inputs, attributes = self._resolved(entry.operands)
                return evaluate_node(entry.operator, inputs, attributes, len(entry.outputs))
            case SequenceOp(name, args):
                return [_SEQUENCE_OPERATORS[name](*self._resolved(args))]
            case While():
                return self._while(entry)
            case Scan():
                return self._scan(entry)
        raise LookupError("the parameters of a loop have no value outside its body")

    def _resolved(self, operands: object) -> Any:
        return walk(self._known, operands, list)

    def _while(self, loop: While) -> list[Tensor]:
        carried, going, trip_count = self._resolved(loop.outer_operands)
        rows: list[list[Tensor]] = []
        while going and (trip_count is None or len(rows) < trip_count):
            if trip_count is None:
                self._check_progress(len(rows), carried)
            results, going = self._trip(loop, len(rows), carried)
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        return [*carried, *self._stacked(loop, rows)]

    def _check_progress(self, trips: int, carried: Sequence[Given]) -> None:
        """A tensor that doubles on each trip fills the memory long before the trips run out."""
        load = sum(tensor.numel() for tensor in flatten(carried))
        self.largest_load = max(self.largest_load, load)
        if trips >= self.most_trips or load > self.most_elements:
            raise EndlessLoop

    def _scan(self, loop: Scan) -> list[Tensor]:
        carried, scanned = self._resolved(loop.outer_operands)
        rows = []
        for index, row in enumerate(zip(*scanned)):
            results = self._trip(loop, index, [*carried, *row])
            carried = results[: len(carried)]
            rows.append(results[len(carried) :])
        return [*carried, *self._stacked(loop, rows)]

    def _stacked(self, loop: Loop, rows: list[list[Tensor]]) -> list[Tensor]:
        if rows:
            return [torch.stack(column) for column in zip(*rows)]
        metas = [ref.meta for ref in loop.body.results[len(loop.initial) :]]
        return [torch.empty([0, *self._resolved(m.dims)], dtype=m.dtype) for m in metas]

    def _trip(self, loop: Loop, index: int, given: list[Tensor]) -> Any:
        """The values of the loop's `inner_operands`."""
        outer = self.results
        self.enter(loop, [torch.tensor(index), *given])
        try:
            return self.values(loop.inner_operands)
        finally:
            self.results = outer
