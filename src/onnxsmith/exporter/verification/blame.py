"""Finding the cause of a mismatch: a rule, a lowering, or a trace that is not the model."""

from __future__ import annotations

import bisect
import functools
import os
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxsmith import ir, ops, verifier
from onnxsmith.diagnostics import Difference, Trial, Verification
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.operators import registry
from onnxsmith.exporter.operators.linalg.svd_eigh import FREE_SIGNS
from onnxsmith.exporter.tensors import to_numpy
from onnxsmith.exporter.torch_internals import DispatchMode, Tensor
from onnxsmith.exporter.trace.entries import Entry, If, Loop, OpCall, Ref
from onnxsmith.exporter.trace.interpreter import Interpreter
from onnxsmith.exporter.trace.result import Given, Trace
from onnxsmith.exporter.verification.cases import Case, inputs_of, replay_of
from onnxsmith.exporter.verification.divergence import Witness
from onnxsmith.exporter.verification.eager import Eager
from onnxsmith.exporter.verification.sensitivity import variants
from onnxsmith.exporter.verification.steps import (
    Steps,
    feeds_for,
    label_of_value,
    name_of_operator,
    showing,
)
from onnxsmith.ir import Model, Origin
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.locate import locate, sources_of, upstream
from onnxsmith.verifier.randomness import with_fixed_noise
from onnxsmith.verifier.reproducer import write_reproducer
from onnxsmith.verifier.trials import Expected, Runner

_REPORT_IT = "please report this with the reproducer; until then"
_FIRST_TRIPS = 8


@dataclass
class Finding:
    code: str
    cause: str
    fix: str | None = None
    origin: Origin = field(default_factory=Origin)
    node: Entry | None = None


class Blame:
    """The search on one failed case. It adds its numbers and its reproducer to `verification`."""

    def __init__(
        self,
        assembly: Assembly,
        eager: Eager,
        steps: Steps,
        case: Case,
        expected: Expected,
        verification: Verification,
        artifacts_dir: str | os.PathLike[str] | None,
    ) -> None:
        self._assembly, self._trace, self._eager = assembly, assembly.trace, eager
        self._case, self._expected, self._verification = case, expected, verification
        self._steps = steps
        self._folder = artifacts_dir or tempfile.gettempdir()
        self._replay = replay_of(self._trace, case)

    def find(self, model: Model, suspect: Ref | None) -> Finding:
        """`suspect` is an inner value that is wrong, if the outputs did not show the fault."""
        if suspect is None and self._expected.check(_runner(model)).agrees:
            cause = "the graph is right as written, and ONNX Runtime's own rewrites change it"
            fix = "please report this; until then write the line in another way"
            return Finding("runtime-differs", cause, fix)
        if suspect is None and self._assembly.options.optimize:
            plain = self._assembly.translate()
            if padding := self._assembly.dead_work.padding:
                padding.zero_outputs(plain)
            if self._is_right(plain):
                return self._blame_optimizer(plain)
        ends = [suspect] if suspect else self._trace.results
        try:
            with self._eager.running():
                self._replay.values(ends)
        except Exception as error:
            failed = next(
                ref
                for ref in self._refs(ends)
                if ref.producer not in self._replay.results and self._is_ready(ref)
            )
            return self._blame_trace(failed, f"fails here: {verifier.reason(error)}")
        if suspect is None:
            replayed = self._eager.zero_padding(self._case.tensors, [*map(self._value, ends)])
            if not self._expected.compare(replayed).ok:
                return self._blame_trace(None, "")
        return self._blame_lowering(ends)

    def _is_right(self, model: Model) -> bool:
        self._assembly.finish(model := ir.clone(model))
        return self._expected.check(_runner(model)).ok

    def _blame_optimizer(self, plain: Model) -> Finding:
        for number, node in enumerate(plain.graph):  # names pair the values before and after
            for value in node.outputs:
                value.name = (
                    f"{node.op_type}_{number}_{node.outputs.index(value)}"
                    if value.name is None
                    else value.name
                )
        culprit = verifier.bisect_optimizer(
            plain,
            self._is_right,
            self._assembly.pipeline(),
        )
        if culprit is None:
            cause = "no rule is to blame: a second run of the optimizer gave a correct graph"
            return Finding("export-mismatch", cause)
        for model in (culprit.before, culprit.after):
            self._assembly.finish(model)
        feeds = feeds_for(culprit.before, self._expected.feeds)
        found = verifier.compare(culprit.before, culprit.after, feeds, artifacts_dir=self._folder)
        self._keep(found.layers, found.first_difference, found.reproducer)
        defined = f" ({culprit.definition})" if culprit.definition else ""
        cause = f"the rule {culprit.rule}{defined}" if culprit.rule else "the optimizer"
        way_out = f", then call onnxsmith.optimize(program.model, skip=[{culprit.rule!r}])"
        fix = f"{_REPORT_IT} export with optimize=False{way_out if culprit.rule else ''}"
        return Finding("wrong-rule", f"{cause} changes the result", fix, culprit.origin or Origin())

    def _blame_trace(self, failed: Ref | None, failure: str) -> Finding:
        self._eager(self._case.tensors, witness := Witness())
        refs = self._computed(self._trace.results)
        least = max(each.least for each in self._expected.tolerances.values())
        unseen = witness.first_unseen(
            refs, self._value, replace(self._expected.tolerance, least=least)
        )
        fix = "look for Python values that change, and for code that acts differently under export"
        if (ref := unseen or failed) is None or ref.producer is None:
            return Finding("trace-differs", "the traced operators are not what the model runs", fix)
        what = "gives a value here that the model does not" if unseen else failure
        cause = f"the trace is not what the model runs: its {name_of_operator(ref)} {what}"
        return Finding("trace-differs", cause, fix, ref.producer.origin, ref.producer)

    def _blame_lowering(self, ends: Sequence[Ref]) -> Finding:
        refs, failure = self._computed(ends), None
        wrong = self._wrong(ends)
        if wrong is None:  # it fails to run, which an earlier wrong size may be the cause of
            ref = refs[
                bisect.bisect_left(
                    range(len(refs) - 1), True, key=lambda n: self._fails(refs[: n + 1])
                )
            ]
            failure = self._trial([ref]).failure
            wrong = self._wrong([source for source in self._sources(ref) if source in refs])
        if wrong:
            order = {ref: position for position, ref in enumerate(refs)}
            ref, layers = locate(
                wrong, order, self._sources, lambda some: self._trial(some).outputs
            )
            self._keep(list(layers.values()), layers[ref], None)
            failure = f"its result {layers[ref].problem}"
        if failure is None or ref.producer is None:
            return Finding("export-mismatch", "no single operator is beyond the tolerance")
        for source in upstream([ref], self._sequences_read):
            if isinstance(loop := source.producer, Loop) and (inside := self._blame_body(loop)):
                return inside
        self._verification.reproducer = self._reproduce(ref)
        if not isinstance(ref.producer, OpCall):
            cause, fix = f"the first to go wrong is this {name_of_operator(ref)}", None
        elif registry.find(self._assembly.custom, operator := ref.producer.operator):
            cause, fix = (
                f"the custom translation of {operator} is wrong",
                "correct its entry in custom_translation_table",
            )
        elif ref.index in FREE_SIGNS.get(operator.overloadpacket, ()):
            cause = (
                f"the vectors of {operator} are defined only up to sign, and differ from LAPACK's"
            )
            fix = "fix their signs in the model, or pass verify=False if either sign will do"
            return Finding(
                "export-mismatch", f"{cause}: {failure}", fix, ref.producer.origin, ref.producer
            )
        else:
            cause = f"the lowering of {name_of_operator(ref)} is wrong"
            fix = f"{_REPORT_IT} give torch.ops.{operator} an entry in custom_translation_table"
        return Finding(
            "wrong-lowering", f"{cause}: {failure}", fix, ref.producer.origin, ref.producer
        )

    def _blame_body(self, loop: Loop) -> Finding | None:
        """Search the first trips and the last, each with the parameters that PyTorch gives it."""
        outer, outer_replay = self._trace, self._replay
        recording = _Trips(outer, self._case, loop)
        with self._eager.running():
            recording.values(loop.results)
        ends = self._tensors_behind(self._trace.record.refs_in(loop.inner_operands))
        for trip, given in recording.kept:
            self._trace = replace(outer, trips=outer.trips | {loop: given})
            self._replay = replay_of(self._trace, self._case)
            with self._eager.running():
                self._replay.values(ends)
            if self._wrong(ends) != {}:
                found = self._blame_lowering(ends)
                return replace(found, cause=f"on trip {trip} of a loop, {found.cause}")
        self._trace, self._replay = outer, outer_replay
        return None

    def _sequences_read(self, ref: Ref) -> list[Ref]:
        if ref.producer is None or isinstance(ref.producer, Loop):
            return []
        return [x for x in self._trace.record.reads(ref.producer) if x.meta.is_sequence]

    def _tensors_behind(self, refs: Iterable[Ref]) -> list[Ref]:
        """The refs, with what a sequence is made of in its place."""
        found: list[Ref] = []
        for ref in refs:
            found += self._sources(ref) if ref.meta.is_sequence else [ref]
        return list(dict.fromkeys(found))

    def _keep(
        self, layers: list[Difference], first: Difference | None, folder: Path | None
    ) -> None:
        found = self._verification
        found.layers, found.first_difference, found.reproducer = layers, first, folder

    def _sources(self, ref: Ref) -> list[Ref]:
        """What a value is computed from in this run, which takes one side of each If."""
        if (call := ref.producer) is None:
            return []
        read = call.operands
        if isinstance(call, If):
            with suppress(Exception):  # inside a loop, or after a failure, there is no one side
                side = call.side(self._replay.values(call.condition))
                read = call.condition, side.results[ref.index]
        return self._tensors_behind(self._trace.record.refs_in(read))

    def _refs(self, ends: Sequence[Ref]) -> list[Ref]:
        found = [ref for ref in upstream(ends, self._sources) if ref.producer]
        return sorted(found, key=lambda ref: ref.producer.serial if ref.producer else 0)

    def _is_ready(self, ref: Ref) -> bool:
        return all(not s.producer or s.producer in self._replay.results for s in self._sources(ref))

    def _computed(self, ends: Sequence[Ref]) -> list[Ref]:
        """The values that this run makes, in order."""
        return [ref for ref in self._refs(ends) if ref.producer in self._replay.results]

    def _value(self, ref: Ref) -> Array:
        return to_numpy(self._replay.value(ref))

    def _probe(self, refs: Sequence[Ref]) -> Model:
        """The unoptimized model, with these values as its outputs."""
        assembly = showing(self._assembly, refs, self._trace)
        assembly.finish(model := assembly.translate())
        return model

    def _trial(self, refs: Sequence[Ref]) -> Trial:
        def rerun(tensors: list[Tensor], mode: DispatchMode) -> list[Array]:
            with self._eager.running(mode):
                values = replay_of(self._trace, self._case._replace(tensors=tensors)).values(refs)
            return [*map(to_numpy, values)]

        expected = replace(
            self._expected,
            outputs=[*map(self._value, refs)],
            names=[*map(label_of_value, refs)],
            variants=functools.partial(variants, rerun, self._case.tensors),
            tolerances=self._steps.tolerances(refs),
            random=self._expected.random if list(refs) == self._trace.results else {},
        )
        return expected.check(_runner(self._probe(refs)))

    def _wrong(self, refs: Sequence[Ref]) -> dict[Ref, Difference] | None:
        """Those of the values that differ, or None if they cannot be computed."""
        if refs and (trial := self._trial(refs)).failure:
            return None
        return {
            ref: found for ref, found in zip(refs, trial.outputs if refs else ()) if not found.ok
        }

    def _fails(self, refs: Sequence[Ref]) -> bool:
        read = {source for ref in refs for source in self._sources(ref)}
        try:
            _runner(self._probe([ref for ref in refs if ref not in read]))(
                dict(self._expected.feeds)
            )
        except Exception:
            return True
        return False

    def _reproduce(self, ref: Ref) -> Path:
        """The nodes of one call, with its real arguments and the result that PyTorch gives."""
        sources = [
            s for s in dict.fromkeys(self._sources(ref)) if s.producer in self._replay.results
        ]
        model = self._probe([ref, *sources])
        result, *arguments = model.graph.outputs
        known = {value: self._value(source) for value, source in zip(arguments, sources)}
        feeds = self._expected.feeds
        known |= {v: feeds[v.name or ""] for v in model.graph.inputs if v.name in feeds}
        inputs = [value for value in upstream([result], sources_of, known) if value in known]
        arrays = {
            "inputs": {value.name or "": known[value] for value in inputs},
            "expected": {result.name or "": self._value(ref)},
        }
        return write_reproducer(
            self._folder, {"model": ir.extract(model, inputs, [result])}, arrays
        )


class _Trips(Interpreter):
    """Keeps the parameters of one loop's first trips, and of its last."""

    def __init__(self, trace: Trace, case: Case, loop: Loop) -> None:
        super().__init__(trace.record, inputs_of(trace, case), case.sizes)
        for outer, given in trace.trips.items():
            super().enter(outer, given)
        self._loop = loop
        self.kept: list[tuple[int, Sequence[Given]]] = []

    def enter(self, loop: Loop, given: Sequence[Given]) -> None:
        if loop is self._loop:
            self.kept[_FIRST_TRIPS:] = [(self.kept[-1][0] + 1 if self.kept else 0, given)]
        super().enter(loop, given)


def _runner(model: Model) -> Runner:
    """Loading the model is part of running it, so that an invalid one counts as wrong."""
    return lambda feeds: ops.Session(with_fixed_noise(model)).run(feeds_for(model, feeds))
