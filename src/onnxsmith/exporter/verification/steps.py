"""Comparing the values inside an export with those of its trace, replayed by PyTorch."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.diagnostics import OnnxsmithError, Trial
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.tensors import DATA_TYPES, from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import DispatchMode, Tensor, schema_of, torch
from onnxsmith.exporter.trace.entries import Entry, Guard, If, OnnxNode, OpCall, Ref, SequenceOp
from onnxsmith.exporter.trace.interpreter import Interpreter
from onnxsmith.exporter.trace.record import Record
from onnxsmith.exporter.trace.result import Trace
from onnxsmith.exporter.verification.cases import Case, inputs_of, replay_of
from onnxsmith.exporter.verification.eager import Eager
from onnxsmith.exporter.verification.sensitivity import ANY_POSITION, Variant, variants
from onnxsmith.ir import DataType, Model
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.running import Runtime
from onnxsmith.verifier.steps import rounding_of
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Cut, Expected, Probed

_MOST_BYTES = 2**28  # of the values that one run shows
# These jump although their results are floats. Any operator that makes integers of floats does.
_JUMPING = {
    "floor",
    "ceil",
    "round",
    "trunc",
    "fix",
    "frac",
    "sign",
    "sgn",
    "heaviside",
    "threshold",
    "remainder",
    "fmod",
    "floor_divide",
    "hardshrink",
    "histc",
    "bernoulli",
    "angle",
    "atan2",
}
_ADDING = {"add", "sub", "rsub"}


class Steps:
    """Runs the export with inner values as further outputs. See `verifier.trials.Cut`."""

    def __init__(
        self, assembly: Assembly, calls: Sequence[Entry], eager: Eager, tolerance: Tolerance
    ) -> None:
        self._assembly, self._trace, self._eager = assembly, assembly.trace, eager
        self._calls, self._tolerance = calls, tolerance
        self._runtime = functools.lru_cache(2)(self._showing)
        self.labelled: dict[str, Ref] = {}

    @functools.cached_property
    def _coarsest(self) -> dict[Ref, float]:
        """How coarse the types are that each value is computed in."""
        least: dict[Ref, float] = {}
        if any(ref.weight is not None and not ref.weight.is_cpu for ref in self._trace.weights):
            everywhere = rounding_of(DataType.FLOAT16)  # accelerators multiply with as few bits
        else:
            everywhere = 0.0
        for call in self._calls:
            made = [ref for ref in call.outputs if ref]
            own = [rounding_of(DATA_TYPES.get(ref.meta.dtype)) for ref in made]
            read = self._trace.record.reads(call)
            inherited = [least.get(ref, 0.0) for ref in read]
            least.update(dict.fromkeys(made, max([everywhere, *own, *inherited])))
        return least

    def tolerances(self, refs: Sequence[Ref]) -> dict[int, Tolerance]:
        least = (self._coarsest.get(ref, 0.0) for ref in refs)
        return {n: replace(self._tolerance, least=each) for n, each in enumerate(least)}

    @functools.cached_property
    def choices(self) -> list[Ref]:
        """The computed floats that a sort, a comparison or a rounding reads, and the positions
        that PyTorch leaves open."""
        read = (
            ref
            for call in self._calls
            for ref in self._trace.record.refs_in(_deciding(call))
            if ref.producer and ref.meta.dtype.is_floating_point and not ref.meta.is_sequence
        )
        tied = (
            ref for c in self._calls if _name(c) in ANY_POSITION for ref in c.outputs[1:] if ref
        )
        return list(dict.fromkeys([*read, *tied]))

    def probe(self, case: Case, expected: Expected, cut: Cut) -> Probed | None:
        if cut is Cut.CHOICES and not self.choices:
            return None
        results = self._trace.results
        try:
            with self._eager.running():
                replay = replay_of(self._trace, case)
                replay.keep_only(results)
                outputs = [*map(to_numpy, replay.values(results))]
        except Exception:  # blame finds out why
            return None
        if not expected.compare(outputs).agrees:  # the trace then cannot speak for the model
            return None
        cuts = [ref for ref in self.choices if ref.producer in replay.results]
        if cut is Cut.EVERYWHERE:
            cuts = list(dict.fromkeys([*cuts, *_floats(self._trace.record, replay)]))
        cuts.sort(key=lambda ref: ref.producer.serial if ref.producer else 0)
        del replay
        refs = [*results, *cuts]
        try:
            shown = self._run(refs, expected.feeds) if cuts else None
        except OnnxsmithError:
            return None
        if shown is None:
            return None
        steering = dict(zip(cuts, shown[len(results) :]))
        try:
            steered = self._expect(case, expected.feeds, refs, steering)
        except Exception:  # the export's values are too wrong to go on from
            steered = self._expect(case, expected.feeds, refs, {})
        tolerances = self.tolerances(refs)
        for position, ref in enumerate(refs):
            # Given the same operands, only an addition is sure to round as PyTorch's does.
            is_last = cut is Cut.CHOICES and position < len(results)
            is_exact = cut is Cut.EVERYWHERE and self._adds(ref, steering)
            tolerances[position] = replace(tolerances[position], doubts_offsets=is_last or is_exact)
        return replace(steered, tolerances=tolerances), shown

    def check_side(
        self, case: Case, feeds: Mapping[str, Array], sides: Sequence[Sequence[Ref]]
    ) -> Trial | None:
        """Compute sides of branches on inputs that do not take them, if PyTorch can."""
        side = list(dict.fromkeys(ref for each in sides for ref in each))
        try:
            expected = self._expect(case, feeds, side, {})
            trial = expected.compare(self._run(side, feeds))
        except Exception:  # the branch may be there to keep these very inputs out
            return None
        # For the same reason, only finite values mean anything.
        is_defined = all(np.isfinite(x).all() for x in expected.outputs)
        vacuous = {ref for ref, found in zip(side, trial.outputs) if found.is_vacuous}
        is_vacuous = not trial.outputs or any(map(vacuous.issuperset, sides))
        return trial if is_defined and not is_vacuous and not trial.doubt else None

    def _expect(
        self,
        case: Case,
        feeds: Mapping[str, Array],
        refs: Sequence[Ref],
        steering: Mapping[Ref, Array],
    ) -> Expected:
        def run(tensors: list[torch.Tensor], mode: DispatchMode) -> list[Array]:
            with self._eager.running(mode):
                replay = _Steered(self._trace, case._replace(tensors=tensors), steering)
                replay.keep_only(refs)
                values = replay.values(refs)
            return [to_numpy(replay.own.get(ref, value)) for ref, value in zip(refs, values)]

        names = [f"value {n}, of {label_of_value(ref)}," for n, ref in enumerate(refs)]
        self.labelled = dict(zip(names, refs))
        return Expected(
            case.label,
            feeds,
            run(case.tensors, Variant(None)),
            names,
            variants=functools.partial(variants, run, case.tensors),
            tolerances=self.tolerances(refs),
        )

    def _adds(self, ref: Ref, steering: Mapping[Ref, Array]) -> bool:
        if (
            not isinstance(call := ref.producer, OpCall)
            or _name(call) not in _ADDING
            or call.kwargs
        ):
            return False
        return all(not x.producer or x in steering for x in self._trace.record.reads(call))

    def _run(self, refs: Sequence[Ref], feeds: Mapping[str, Array]) -> list[Array]:
        runtime = self._runtime(tuple(refs))
        return runtime.run_fixed(feeds_for(runtime.model, feeds))

    def _showing(self, refs: tuple[Ref, ...]) -> Runtime:
        with diagnostics.muted():
            return Runtime(showing(self._assembly, refs).build(), optimize=True)


class _Steered(Interpreter):
    """Goes on from the values in `steering`, and keeps what it had computed for them in `own`."""

    def __init__(self, trace: Trace, case: Case, steering: Mapping[Ref, Array]) -> None:
        super().__init__(trace.record, inputs_of(trace, case), case.sizes)
        self.steering = steering
        self.own: dict[Ref, torch.Tensor] = {}

    def _run(self, call: Entry) -> Sequence[Tensor]:
        results = list(super()._run(call))
        for ref in call.outputs:
            if ref is not None and ref in self.steering:
                self.own[ref] = results[ref.index]
                if (given := from_numpy(self.steering[ref].copy())).shape == self.own[ref].shape:
                    results[ref.index] = given
                    if isinstance(call, OpCall) and _name(call) in ANY_POSITION and ref.index:
                        self.own[ref] = self._accepted_positions(call, self.own[ref], given)
        return results

    def _accepted_positions(
        self, call: OpCall, own: torch.Tensor, given: torch.Tensor
    ) -> torch.Tensor:
        """`given`, wherever it points at an element that is equal to the one at `own`."""
        formals = {formal.name: formal.default for formal in schema_of(call.operator).arguments}
        arguments = formals | dict(zip(formals, call.args)) | call.kwargs
        source, dim = self._known(arguments["self"]), arguments["dim"]
        if not source.ndim:
            return own
        shape = list(source.shape)
        shape[dim] = 1
        theirs, ours = (source.gather(dim, at.reshape(shape)) for at in (own, given))
        return torch.where((theirs == ours).reshape(own.shape), given, own)


def _floats(record: Record, replay: Interpreter) -> list[Ref]:
    """The floats that the inputs reach in this run, or as many as fit, evenly spread."""
    made = (ref for call in replay.results for ref in call.outputs if ref and not ref.constant)
    floats = [ref for ref in made if ref.meta.dtype.is_floating_point and not ref.meta.is_sequence]
    read = {ref for call in replay.results for ref in record.reads(call)}
    floats = [ref for ref in floats if ref in read]  # an unused result may have no ONNX form
    size = sum(replay.value(ref).nbytes for ref in floats)
    return floats[:: -max(math.ceil(size / _MOST_BYTES), 1)]


def _name(call: Entry) -> str:
    return schema_of(call.operator).name if isinstance(call, OpCall) else ""


def _deciding(call: Entry) -> object:
    """The arguments at which the call's result may jump."""
    if isinstance(call, If):
        return call.condition
    if not isinstance(call, OpCall | OnnxNode):
        return ()
    types = [ref.meta.dtype for ref in call.outputs if ref]
    is_discrete = not all(dtype.is_floating_point or dtype.is_complex for dtype in types)
    if is_discrete:
        return call.operands
    if not isinstance(call, OpCall):
        return ()
    jumps = _name(call) in _JUMPING or "quantize" in _name(call) or call.kwargs.get("rounding_mode")
    return call.args if jumps else ()


def showing(assembly: Assembly, refs: Sequence[Ref], trace: Trace | None = None) -> Assembly:
    """The export with these values as its outputs."""
    names = [f"value_{position}" for position in range(len(refs))]
    trace = replace(trace or assembly.trace, outputs=list(refs), output_names=names, updates={})
    options = replace(assembly.options, outputs=None, skip_padding=False)
    return replace(
        assembly, trace=trace, options=options, output_names=(), output_labels={}, functions={}
    )


def feeds_for(model: Model, feeds: Mapping[str, Array]) -> dict[str, Array]:
    names = (value.name or "" for value in model.graph.inputs)
    return {name: feeds[name] for name in names if name in feeds}


def name_of_operator(ref: Ref) -> str:
    if not isinstance(call := ref.producer, OpCall):
        names = {If: "branch", OnnxNode: "ONNX node", Guard: "guard", SequenceOp: "use of a list"}
        return names.get(type(call), "loop")
    operator, written = call.operator, call.origin.op
    return f"{operator} (a step of {written})" if written not in (None, operator) else str(operator)


def label_of_value(ref: Ref) -> str:
    if ref.producer is None:
        return ref.name or "constant"
    location, module_path = ref.producer.origin[:2]
    inside = f" in {module_path}" if module_path else ""
    return f"{name_of_operator(ref)}{inside}" + (f" at {location}" if location else "")
