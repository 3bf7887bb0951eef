"""One verification, from loading the model to the verdict."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from onnxsmith import diagnostics, ops
from onnxsmith.diagnostics import Level, OnnxsmithError, Trial, Verification, VerificationError
from onnxsmith.exporter.inputs.signature import bad_call, call_of
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.tensors import DATA_TYPES
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.schedule import Schedule
from onnxsmith.exporter.verification.blame import Blame, Finding
from onnxsmith.exporter.verification.derivation import Case, Derivation, label_of
from onnxsmith.exporter.verification.eager import Eager
from onnxsmith.exporter.verification.sensitivity import Undefined, variants
from onnxsmith.ir import DataType
from onnxsmith.ops.legalization.kernels import NEWEST_RUNNABLE
from onnxsmith.verifier import reason
from onnxsmith.verifier.mapping import mapped_session
from onnxsmith.verifier.randomness import random_outputs
from onnxsmith.verifier.tolerance import Tolerance, least_precision
from onnxsmith.verifier.trials import Expected

_OUT_OF_MEMORY = ("bad_alloc", "bad allocation", "Failed to allocate")


class _Unverifiable(Exception):
    """Nothing can be checked, through no fault of the export."""


def verify_program(
    program: Program,
    model: Any,
    inputs: Iterable[Any],
    artifacts_dir: str | os.PathLike[str] | None,
    file: Path | None,
) -> None:
    """Raise unless the program, or the `file` that holds it, gives what the model gives.

    Each of `inputs` is a further call to check: a tuple of arguments, or a dict of keywords.
    """
    own = [_own_case(program, call, number) for number, call in enumerate(inputs)]
    verification = program.verification = Verification()
    diagnostics.record_verification(verification)
    with diagnostics.stage("verify"):
        try:
            _check_feasible(program)
            _Check(program, model, file, verification, artifacts_dir).run(own)
        except (_Unverifiable, MemoryError) as obstacle:
            why = str(obstacle) if isinstance(obstacle, _Unverifiable) else "memory ran out"
            if verification.compared:
                diagnostics.report("partly-verified", f"verification ended early: {why}")
                return
            verification.unverified = why
            diagnostics.report(
                "unverified", f"the export was not verified: {why}", level=Level.WARNING
            )


def _own_case(program: Program, call: Any, number: int) -> Case:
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


class _Check:
    def __init__(
        self,
        program: Program,
        model: Any,
        file: Path | None,
        verification: Verification,
        artifacts_dir: Any,
    ) -> None:
        self._program, self._assembly, self._file = program, program.assembly, file
        self._verification, self._artifacts_dir = verification, artifacts_dir
        trace = self._assembly.trace
        self._calls = Schedule(trace.record).everything(trace.results)
        self._eager = Eager(model, self._assembly)
        self._session: ops.Session | None = None
        types = {
            DATA_TYPES.get(ref.meta.dtype) for call in self._calls for ref in call.outputs if ref
        }
        if any(ref.weight is not None and not ref.weight.is_cpu for ref in trace.weights):
            types.add(DataType.FLOAT16)  # accelerators multiply float32 with as few bits
        self._tolerance = Tolerance(least=least_precision(types))
        # A graph that is random where the model is not gets no such excuse.
        is_random = any(call.is_random for call in self._calls)
        self._random = random_outputs(program.model) if is_random else {}
        self._names = [value.name or "" for value in program.model.graph.outputs]
        self._example_is_finite: bool | None = None

    def run(self, own: list[Case]) -> None:
        sizes, inputs = self._assembly.axes.example, self._assembly.signature.inputs
        example = Case(label_of(sizes, "the example"), [item.example for item in inputs], sizes)
        if not self._attempt(example, derived=False):
            raise _Unverifiable(f"on the example, {self._verification.trials[-1].skipped}")
        for case in own:
            if not self._attempt(case, derived=False):
                raise bad_call(f"on {case.label}, {self._verification.trials[-1].skipped}")
        Derivation(self._program, self._calls, [example, *own], self._attempt).run()
        if self._random:
            names = diagnostics.format_value([self._names[position] for position in self._random])
            diagnostics.report(
                "partly-verified",
                f"the outputs {names} are random, so only their types and shapes were checked",
            )

    def _attempt(self, case: Case, derived: bool = True) -> bool:
        """Check one case. Returns whether it could be compared, and raises if it differs."""
        trials = self._verification.trials
        try:
            outputs = self._eager(case.tensors)
        except Exception as error:
            trials.append(Trial(case.label, skipped=f"PyTorch raises {reason(error)}"))
            return False
        if self._example_is_finite is None:
            self._example_is_finite = _is_finite(outputs)
        expected = Expected(
            *(case.label, self._program.feeds(case.tensors), outputs, self._names),
            variants=functools.partial(variants, self._eager, case.tensors),
            tolerance=self._tolerance,
            random=self._random,
        )
        try:
            trial = expected.check(self._run, fatal=(_Unverifiable, MemoryError))
            if trial.failure and derived:
                expected.variants()  # which tell whether the inputs are to blame
        except Undefined as undefined:
            trial = Trial(case.label, skipped=str(undefined))
        if (
            trial.outputs
            and not trial.ok
            and derived
            and self._example_is_finite
            and not _is_finite(outputs)
        ):
            trial = Trial(case.label, skipped="PyTorch gives NaN or infinity")
        trials.append(trial)
        if not trial.ok:
            raise self._mismatch(case, expected, trial)
        return trial.skipped is None

    def _run(self, feeds: dict[str, Any]) -> list[Any]:
        try:
            if self._session is None:
                file = self._file
                self._session = mapped_session(file) if file else ops.Session(self._program.model)
            return self._session.run(feeds)
        except OnnxsmithError as error:
            if error.code == "no-kernel" or self._assembly.opset_version > NEWEST_RUNNABLE:
                raise _Unverifiable(reason(error)) from None
            if any(sign in str(error) for sign in _OUT_OF_MEMORY):
                raise MemoryError from None
            raise

    def _mismatch(self, case: Case, expected: Expected, trial: Trial) -> VerificationError:
        self._session, verification = None, self._verification
        blame = Blame(
            self._assembly, self._eager, case, expected, verification, self._artifacts_dir
        )
        try:
            with diagnostics.stage("blame"), diagnostics.muted():
                found = blame.find()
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


def _is_finite(arrays: list[Any]) -> bool:
    return all(np.isfinite(array).all() for array in arrays)
