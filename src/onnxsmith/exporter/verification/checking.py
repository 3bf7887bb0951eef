"""One verification, from loading the model to the verdict."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Level, OnnxsmithError, Trial, Verification, VerificationError
from onnxsmith.exporter.inputs.signature import ExampleCall, TorchModel, bad_call, call_of
from onnxsmith.exporter.operators import registry
from onnxsmith.exporter.program import CheckAdded, Program
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.checks import Cause, Check
from onnxsmith.exporter.trace.entries import OpCall, Ref
from onnxsmith.exporter.verification.cases import Case, label_of
from onnxsmith.exporter.verification.derivation import BUDGET, Derivation
from onnxsmith.exporter.verification.eager import Eager
from onnxsmith.exporter.verification.sensitivity import Undefined, variants
from onnxsmith.exporter.verification.sizes import Sizer
from onnxsmith.exporter.verification.steps import Steps
from onnxsmith.ir import dims
from onnxsmith.ir.tensors import Array
from onnxsmith.ops.kernels import NEWEST_RUNNABLE
from onnxsmith.sizes import scalars
from onnxsmith.verifier import reason
from onnxsmith.verifier.randomness import random_outputs
from onnxsmith.verifier.running import Runtime, fits_default_session
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Cut, Expected, fault_inside, warn_if_inconclusive


class _Unverifiable(Exception):
    """Nothing can be checked, through no fault of the export."""


def verify_program(
    program: Program,
    model: TorchModel,
    inputs: Iterable[ExampleCall],
    artifacts_dir: str | os.PathLike[str] | None,
    tolerance: Tolerance,
    file: Path | None,
) -> None:
    """Raise unless the program, or the `file` that holds it, gives what the model gives.

    Each of `inputs` is a further call to check: a tuple of arguments, or a dict of keywords.
    """
    own = [_own_case(program, call, number) for number, call in enumerate(inputs)]
    verification = program.verification = Verification()
    is_final = True
    with diagnostics.stage("verify"):
        try:
            _check_feasible(program)
            _Verifier(program, model, file, tolerance, verification, artifacts_dir).run(own)
        except CheckAdded:
            is_final = False
            raise
        except _Unverifiable as obstacle:
            if verification.compared:
                verification.gaps.append(f"verification ended early: {obstacle}")
            else:
                verification.unverified = str(obstacle)
                message = f"the export was not verified: {obstacle}"
                diagnostics.report("unverified", message, level=Level.WARNING)
        finally:
            if is_final:
                diagnostics.record_verification(verification)
    warn_if_inconclusive(verification, "pass inputs that settle it in verify_inputs")


def _own_case(program: Program, call: ExampleCall, number: int) -> Case:
    found = program.assembly.signature.tensors_of(*call_of(call))
    tensors, label = [torch.as_tensor(tensor) for tensor in found], f"verify_inputs[{number}]"
    for item, tensor in zip(program.assembly.signature.inputs, tensors):
        if tensor.dtype != item.example.dtype:
            raise bad_call(f"{label} has {tensor.dtype} for {item.name}, not {item.example.dtype}")
    program.check_inputs(shapes := [tensor.shape for tensor in tensors])
    sizes = program.assembly.axes.sizes_of(shapes)
    return Case(label_of(sizes, label), tensors, sizes)


def _check_feasible(program: Program) -> None:
    assembly = program.assembly
    if any(ref.weight is not None and ref.weight.is_meta for ref in assembly.weights):
        raise _Unverifiable("the weights are on the meta device")
    if any(item.example.is_meta for item in assembly.signature.inputs):
        raise _Unverifiable("the example is on the meta device")
    # Torch and the runtime each hold the weights. Past this, the system would kill the process,
    # or, if they are streamed, read them from the disk again for each run.
    size = sum(ref.weight.nbytes for ref in assembly.weights if ref.weight is not None)
    if 2 * size > (memory := _memory_bytes()):
        raise _Unverifiable(
            f"its weights take {size / 1e9:.1f} GB, over half of {memory / 1e9:.1f} GB of memory"
        )


def _memory_bytes() -> float:
    if not hasattr(os, "sysconf"):  # Windows refuses an allocation instead, which is caught
        return float("inf")
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    container = Path("/sys/fs/cgroup/memory.max")
    limit = container.read_text().strip() if os.access(container, os.R_OK) else ""
    return min(memory, int(limit)) if limit.isdecimal() else memory


class _Verifier:
    def __init__(
        self,
        program: Program,
        model: TorchModel,
        file: Path | None,
        tolerance: Tolerance,
        verification: Verification,
        artifacts_dir: str | os.PathLike[str] | None,
    ) -> None:
        self._program, self._assembly, self._file = program, program.assembly, file
        self._verification, self._artifacts_dir = verification, artifacts_dir
        trace = self._assembly.trace
        self._calls = trace.calls
        drawing = [call for call in self._calls if isinstance(call, OpCall) and call.is_random]
        self._eager, self._tolerance = Eager(model, self._assembly, bool(drawing)), tolerance
        self._steps = Steps(self._assembly, self._calls, self._eager, tolerance)
        self._tolerances = self._steps.tolerances(trace.results)
        is_streamed = any(hasattr(ref.weight, "onnx_weight") for ref in trace.weights)
        optimize = not is_streamed and fits_default_session(program.model)
        self._runtime = Runtime(program.model, optimize, file)
        verification.notes += self._runtime.notes
        # A translation of the user's draws in a way of its own, which PyTorch cannot follow.
        is_own = any(registry.find(self._assembly.custom, call.operator) for call in drawing)
        unshared = program.model if is_own else self._runtime.model
        self._random = random_outputs(unshared) if drawing else {}
        self._names = [value.name or "" for value in program.model.graph.outputs]
        self._example_is_finite: bool | None = None
        self._had_elements: set[int] = set()
        self._had_values: set[int] = set()

    def run(self, own: list[Case]) -> None:
        sizes, inputs = self._assembly.axes.example, self._assembly.signature.inputs
        example = Case(label_of(sizes, "the example"), [item.example for item in inputs], sizes)
        if not self._attempt(example, derived=False):
            raise _Unverifiable(f"on the example, {self._verification.trials[-1].skipped}")
        for case in own:
            if not self._attempt(case, derived=False):
                raise bad_call(f"on {case.label}, {self._verification.trials[-1].skipped}")
        derivation = Derivation(
            self._program, self._calls, [example, *own], self._attempt, self._check_side
        )
        derivation.run()
        self._verification.gaps += [*derivation.gaps, *self._vacuous_outputs()]

    def _vacuous_outputs(self) -> list[str]:
        """The outputs that could have had values, and had none in any run."""
        trace, gaps = self._assembly.trace, []
        for position, ref in enumerate(trace.results):
            is_sized_by_data = any(trace.record.refs_in(ref.meta.dims))
            could = not ref.constant and (is_sized_by_data or position in self._had_elements)
            if could and position not in self._had_values:
                gaps.append(f"output {self._names[position]!r} had no finite value to compare")
        return gaps

    def _check_side(self, case: Case, sides: Sequence[Sequence[Ref]]) -> bool:
        feeds = self._program.feeds(case.tensors)
        if not self._runtime.optimize or not (trial := self._steps.check_side(case, feeds, sides)):
            return False
        if wrong := next((found for found in trial.outputs if not found.ok), None):
            failure = f"on a side of a branch that it does not take, {wrong.name} {wrong.problem}"
            self._verification.trials.append(trial := Trial(case.label, (wrong,), failure=failure))
            raise self._mismatch(case, Expected(case.label, feeds, (), ()), trial)
        return True

    def _attempt(self, case: Case, derived: bool = True) -> bool:
        """Check one case. Returns whether it could be compared, and raises if it differs."""
        trials = self._verification.trials
        try:
            outputs = self._eager(case.tensors)
        except Undefined as undefined:
            trials.append(Trial(case.label, skipped=str(undefined)))
            return False
        except Exception as error:
            if not trials:
                message = f"the model fails in PyTorch on the example: {reason(error)}"
                fix = (
                    "correct the example, or pass verify=False if the model runs only under export"
                )
                raise VerificationError("example-fails", message, fix=fix) from error
            trials.append(Trial(case.label, skipped=f"PyTorch raises {reason(error)}"))
            return False
        if self._example_is_finite is None:
            self._example_is_finite = _is_finite(outputs)
        expected = Expected(
            case.label,
            self._program.feeds(case.tensors),
            outputs,
            self._names,
            variants=functools.partial(variants, self._eager, case.tensors),
            tolerance=self._tolerance,
            tolerances=self._tolerances,
            random=self._random,
        )
        try:
            trial = self._compare(case, expected)
            if trial.failure and not trial.outputs and derived:
                expected.variants()  # which tell whether the inputs are to blame
                self._exclude_if_empty(case)
        except Undefined as undefined:
            trial = Trial(case.label, skipped=str(undefined))
        if (
            trial.outputs
            and not trial.agrees
            and derived
            and self._example_is_finite
            and not _is_finite(outputs)
        ):
            trial = Trial(case.label, skipped="PyTorch gives NaN or infinity")
        trials.append(trial)
        if not trial.ok:
            raise self._mismatch(case, expected, trial)
        for position, found in enumerate(trial.outputs):
            if outputs[position].size:
                self._had_elements.add(position)
            if not found.is_vacuous:
                self._had_values.add(position)
        return trial.skipped is None

    def _compare(self, case: Case, expected: Expected) -> Trial:
        # Comparing inside takes further sessions, for which a model this large leaves no room.
        inside = functools.partial(self._steps.probe, case) if self._runtime.optimize else None
        trial = expected.check(self._run, (_Unverifiable,), inside)
        # A class or a flag is often right by chance, so what decides it is compared too.
        types = (ref.meta.dtype for ref in self._assembly.trace.results)
        is_discrete = not all(dtype.is_floating_point or dtype.is_complex for dtype in types)
        is_first = not self._verification.trials
        if not (inside and is_discrete and is_first and trial.agrees and self._steps.choices):
            return trial
        if Sizer(self._assembly, self._calls).work(case.sizes) > BUDGET:
            return trial
        return fault_inside(inside(expected, Cut.CHOICES)) or trial

    def _exclude_if_empty(self, case: Case) -> None:
        """Where the graph fails to run on a tensor without elements, make that an input check."""
        axes, checks = self._assembly.axes, self._assembly.trace.checks
        inner = (ref.meta.dims for call in self._calls for ref in call.outputs if ref)
        for dim in dict.fromkeys(dim for shape in (*axes.dims, *inner) for dim in shape):
            here, example = (dims.substitute(dim, sizes) for sizes in (case.sizes, axes.example))
            if here == 0 and isinstance(example, int) and example > 0:
                condition = scalars.is_nonnegative(dim - 1)
                known = (check.condition for check in checks)
                if isinstance(condition, scalars.Condition) and condition not in known:
                    why = "ONNX Runtime cannot run the graph on an empty tensor"
                    checks.append(Check(condition, why, None, Cause.EXPORT))
                    raise CheckAdded

    def _run(self, feeds: dict[str, Array]) -> list[Array]:
        try:
            return self._runtime.run(feeds)
        except OnnxsmithError as error:
            if error.code == "no-kernel" or self._assembly.opset_version > NEWEST_RUNNABLE:
                raise _Unverifiable(reason(error)) from None
            raise

    def _mismatch(self, case: Case, expected: Expected, trial: Trial) -> VerificationError:
        from onnxsmith.exporter.verification.blame import Blame, Finding

        self._runtime.release()
        verification = self._verification
        is_inner = trial.failure and trial.outputs
        suspect = self._steps.labelled.get(trial.outputs[0].name) if is_inner else None
        blame = Blame(
            self._assembly,
            self._eager,
            self._steps,
            case,
            expected,
            verification,
            self._artifacts_dir,
        )
        try:
            with diagnostics.stage("blame"), diagnostics.muted():
                found = blame.find(self._program.model, suspect)
        except (Exception, Undefined) as failure:  # the mismatch must be told in any case
            found = Finding(
                "export-mismatch", f"the search for the cause failed: {reason(failure)}"
            )
        lines = [f"the export differs from PyTorch on {case.label}", trial.problem, found.cause]
        if verification.reproducer:
            lines.append(f"reproducer: {verification.reproducer}")
        error = VerificationError(
            found.code,
            "\n".join(filter(None, lines)),
            location=found.origin.location,
            module_path=found.origin.module_path,
            fix=found.fix,
            node=found.node,
        )
        error.program, error.verification = self._program, verification
        return error


def _is_finite(arrays: list[Array]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
