"""Comparing two graphs in steps, where a tie, a threshold or chaos keeps their outputs apart."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType, Model, Node, Value
from onnxsmith.verifier.locate import sources_of
from onnxsmith.verifier.tolerance import Tolerance, precision
from onnxsmith.verifier.trials import Cut, Expected, Feeds, Probed, expect

MOST_CUTS = 256  # each is held in memory three times
_CHOOSING = {
    "ArgMax",
    "ArgMin",
    "Ceil",
    "DynamicQuantizeLinear",
    "Equal",
    "Floor",
    "Greater",
    "GreaterOrEqual",
    "Hardmax",
    "Less",
    "LessOrEqual",
    "Mod",
    "NonMaxSuppression",
    "NonZero",
    "QuantizeLinear",
    "Round",
    "Sign",
    "ThresholdedRelu",
    "TopK",
    "Unique",
}


class Steps:
    """Probes two models at the values that they name alike.

    If they do not both take a trial's inputs as they are, the two functions make each one's own.
    With `as_written`, the reference runs with the runtime's rewrites off.
    """

    def __init__(
        self,
        reference: Model,
        candidate: Model,
        optimize: bool,
        reference_feeds: Callable[[Feeds], Feeds] = dict,
        candidate_feeds: Callable[[Feeds], Feeds] = dict,
        as_written: bool = False,
    ) -> None:
        self._as_written = as_written
        self._reference_feeds, self._candidate_feeds = reference_feeds, candidate_feeds
        self._reference, self._candidate, self._optimize = reference, candidate, optimize
        self._prepare = functools.cache(self._sessions)

    def probe(self, expected: Expected, cut: Cut) -> Probed | None:
        try:
            if (prepared := self._prepare(cut)) is None:
                return None
            cuts, reference, candidate = prepared
            shown = candidate.run(self._candidate_feeds(expected.feeds))
            given = dict(zip(map(_steered_name, cuts), shown[len(expected.outputs) :]))
            values = [*self._reference.graph.outputs, *cuts]
            tolerances = tolerances_of(expected.tolerance, values) | dict(expected.tolerances)
            for position, value in enumerate(values):
                # Given the same operands, only an addition is sure to round as its reference does.
                adds = (node := value.producer()) is not None and node.op_type in ("Add", "Sub")
                if not (adds and set(node.inputs if node else ()) & set(cuts)):
                    is_last = cut is Cut.CHOICES and position < len(expected.outputs)
                    tolerances[position] = replace(tolerances[position], doubts_offsets=is_last)
            names = [f"the value {value.name!r}" for value in values]
            feeds = {**self._reference_feeds(expected.feeds), **given}
            return expect(expected.label, feeds, reference.run, names, tolerances=tolerances), shown
        except OnnxsmithError:  # the values are not what their names suggest
            return None

    def _sessions(self, cut: Cut) -> tuple[list[Value], ops.Session, ops.Session] | None:
        twins = twins_of(self._reference, self._candidate) | self._chosen_twins()
        floats = [value for value in twins if value.producer() and _is_float(value)]
        chosen = [value for value in floats if any(map(_chooses, value.consumers()))]
        if cut is Cut.EVERYWHERE:
            chosen += floats[:: -math.ceil(len(floats) / MOST_CUTS) or 1][::-1]
        cuts = [value for value in dict.fromkeys(chosen) if value.name]
        if not cuts:
            return None
        showing = _showing(self._candidate, [twins[value] for value in cuts])
        steered = _showing(self._reference, cuts)
        for value, end in zip(cuts, steered.graph.outputs[-len(cuts) :]):
            copy = end.producer()
            own = copy.inputs[0] if copy else None
            assert own is not None
            steered.graph.inputs.append(given := Value(_steered_name(value), value.dtype))
            for node, position in own.uses():
                if node is not copy:
                    node.replace_input_with(position, given)
        theirs = ops.Session(steered, optimize=self._optimize and not self._as_written)
        return cuts, theirs, ops.Session(showing, optimize=self._optimize)

    def _chosen_twins(self) -> dict[Value, Value]:
        """What a choice reads is often fused and so renamed, while its result keeps its name."""
        twins = {}
        for value, twin in twins_of(self._reference, self._candidate).items():
            ours, theirs = value.producer(), twin.producer()
            if ours and theirs and ours.op_type == theirs.op_type and _chooses(ours):
                for a, b in zip(ours.inputs, theirs.inputs):
                    if a is not None and b is not None and _alike(a, b):
                        twins[a] = b
        return twins


def _showing(model: Model, values: Sequence[Value]) -> Model:
    """A copy of the model that also returns these values."""
    places = {value: n for n, value in enumerate(v for node in model.graph for v in node.outputs)}
    graph = (model := ir.clone(model)).graph
    copies = [value for node in graph for value in node.outputs]
    with ops.GraphBuilder(graph, model.opset_imports):
        for number, value in enumerate(values):
            source = copies[places[value]] if value in places else value
            graph.add_output(ops.op.Identity(source), f"onnxsmith.shown.{number}")
    return model


def _steered_name(value: Value) -> str:
    return f"onnxsmith.steered.{value.name}"


def _is_float(value: Value) -> bool:
    is_tensor = isinstance(value.type, ir.TensorType)
    return is_tensor and value.dtype is not None and value.dtype.is_floating_point()


def _chooses(node: Node) -> bool:
    if node.op_type == "Cast":
        return not DataType(node.attributes["to"]).is_floating_point()
    return node.op_type in _CHOOSING


def by_name(model: Model) -> dict[str, Value]:
    made = (value for node in model.graph for value in node.outputs)
    return {value.name: value for value in (*made, *model.graph.inputs) if value.name}


def twins_of(model: Model, other: Model) -> dict[Value, Value]:
    """For values of `model`, the one of the same name in `other`."""
    theirs = by_name(other)
    return {
        value: twin
        for name, value in by_name(model).items()
        if (twin := theirs.get(name)) is not None and _alike(value, twin)
    }


def _alike(a: Value, b: Value) -> bool:
    """Whether two values of one name can mean the same. Unrelated files share names by chance."""
    same_kind = (a.producer() is None) == (b.producer() is None)
    return same_kind and a.dtype is not None and (a.dtype, a.rank) == (b.dtype, b.rank)


def tolerances_of(tolerance: Tolerance, *sides: Sequence[Value]) -> dict[int, Tolerance]:
    """By position: a value is no more exact than the coarsest type that it is computed in."""
    coarsest = np.max([_coarsest(values) for values in sides], axis=0)
    return {n: replace(tolerance, least=float(least)) for n, least in enumerate(coarsest)}


def _coarsest(values: Sequence[Value]) -> list[float]:
    node = next(filter(None, (value.producer() for value in values)), None)
    least: dict[Value, float] = {}
    for step in node.graph if node and node.graph else ():
        if step.op_type in ("Shape", "Size") or not step.outputs:
            continue
        inner = (each for graph in step.subgraphs for each in graph.all_nodes())
        types = {value.dtype for each in (step, *inner) for value in each.outputs}
        own = [rounding_of(dtype) for dtype in types]
        inherited = [least.get(source, 0.0) for source in sources_of(step.outputs[0])]
        least.update(dict.fromkeys(step.outputs, max(own + inherited)))
    return [least.get(value, 0.0) for value in values]


def rounding_of(dtype: DataType | None) -> float:
    """What computing in a type adds to the tolerance. Smaller floats only store values."""
    computes = dtype in (DataType.FLOAT, DataType.FLOAT16, DataType.BFLOAT16)
    return precision(dtype) if dtype and computes else 0.0
