"""Running the record on real tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.tensors import evaluate_node
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.record import Call, Control, Item, Record, Ref
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import evaluation
from onnxsmith.sizes.scalars import Computed, Varying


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
        self.results: dict[Call, Sequence[Any]] = {}
        self.weights_read: set[Ref] = set()

    def value(self, ref: Ref) -> Any:
        return self.values([ref])[0]

    def values(self, refs: Any) -> Any:
        for call in self._schedule.block(refs, self.results):
            self.results[call] = self._run(call)
        return walk(self._known, refs, list)

    def _known(self, item: Any) -> Any:
        if isinstance(item, Varying):
            return evaluation.number(item, self._leaf)
        if type(item) is not Ref:
            return torch.device("cpu") if isinstance(item, torch.device) else item
        if item.call:
            return self.results[item.call][item.index]
        if item.weight is None:
            return self._inputs[item]
        self.weights_read.add(item)
        return item.weight.detach() if item.weight.is_meta else item.weight.detach().cpu()

    def _leaf(self, leaf: Any) -> Any:
        if isinstance(leaf, Item):
            return self._known(leaf.ref).item()
        if isinstance(leaf, Computed):
            return self._known(leaf.formula)
        if source := self._record.definitions.get(leaf):
            return self._known(source).shape[source.meta.dims.index(leaf.dim)]
        return self._sizes[leaf]

    def _run(self, call: Call) -> Sequence[Any]:
        if call.operator is Control.IF:
            return self.values(call.args[1 if self._known(call.args[0]) else 2])
        if call.operator is Control.GUARD:
            one, holds, text = map(self._known, call.args)
            if not holds:
                raise RuntimeError(f"the inputs must have {text}")
            return [one]
        if call.operator is Control.NODE:
            operator, inputs, attributes, _ = walk(self._known, call.args, list)
            return evaluate_node(operator, inputs, dict(attributes), len(call.outputs))
        if call.operator is Control.WHILE:
            carried, going = walk(self._known, call.args[:2], list)
            while going:
                carried, going = self._body(call, carried)
            return carried
        if call.operator is Control.SCAN:
            carried, scanned = walk(self._known, call.args[:2], list)
            rows = []
            for row in zip(*scanned):
                carried, made = self._body(call, [*carried, *row])
                rows.append(made)
            return [*carried, *map(torch.stack, zip(*rows))]
        # Layouts here may differ from those of the model's own run, so a view may need a copy.
        operator = aten.reshape.default if call.operator is aten.view.default else call.operator
        args, kwargs = walk(self._known, (call.args, call.kwargs), list)
        return flatten(operator(*args, **kwargs))

    def _body(self, loop: Call, parameters: list[Any]) -> Any:
        outer = self.results
        self.results = outer | {loop.args[2][0].call: parameters}
        try:
            return self.values(loop.args[3:])
        finally:
            self.results = outer
