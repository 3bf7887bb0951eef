"""Models with the inputs to time them on."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import Model
from onnxsmith.ops.runtime.isolation import isolated
from onnxsmith.verifier.archives import read_arrays
from onnxsmith.verifier.comparison import given_inputs
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.trials import Feeds

_FATAL = 4  # the runtime logs each error that it also raises


@dataclass
class Workload:
    path: Path
    model: Model
    calls: list[Feeds]

    @property
    def items(self) -> int:
        """The length of the first input's first axis, over all calls."""
        names = _required(self.model)[:1]
        shapes = [np.shape(call[name]) for call in self.calls for name in names]
        return sum(shape[0] if shape else 1 for shape in shapes) or len(self.calls)

    def runner(self, threads: int, provider: str | None) -> Callable[[], None]:
        """A function that makes each call, in a session that has made them once already."""
        if provider is None:
            return partial(self.run, self.open(threads))
        session = ops.Session(self.path, optimize=True, threads=threads, provider=provider)

        def run() -> None:
            for call in self.calls:
                session.run(call)

        run()
        return run

    def open(self, threads: int, profile_to: Path | None = None) -> onnxruntime.InferenceSession:
        """A default session that has run each call once."""
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, _FATAL
        # Its idle threads would take the processor from the model whose turn it is.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if profile_to:
            options.enable_profiling, options.profile_file_prefix = True, str(profile_to)
        try:
            session = onnxruntime.InferenceSession(self.path, options, ["CPUExecutionProvider"])
            self.run(session)
        except Exception as error:  # the runtime's errors share no other base
            raise OnnxsmithError("cannot-bench", f"{self.path} does not run: {error}") from None
        return session

    def run(self, session: onnxruntime.InferenceSession) -> None:
        for call in self.calls:
            session.run(None, call)


def prepare(
    paths: Sequence[Path],
    inputs: Sequence[Path] = (),
    sizes: Mapping[str, int] | None = None,
    seed: int = 0,
) -> tuple[list[Workload], str]:
    """The models with the same inputs, of which each takes those that it has, and their label.

    Each is tried in another process first, so that one that hangs or crashes gives an error.
    """
    if inputs and sizes:
        raise OnnxsmithError("cannot-bench", "sizes are for generated inputs, and inputs are given")
    models = [ir.load(path) for path in paths]
    for model in models:
        ops.infer_shapes(model)
    failure = None
    with isolated():
        sessions = [ops.Session(path, optimize=True) for path in paths]
        for label, calls in _choices(models, inputs, sizes, seed):
            workloads = [_workload(path, model, calls) for path, model in zip(paths, models)]
            try:
                for workload, session in zip(workloads, sessions):
                    _try(workload, session)
            except OnnxsmithError as error:
                failure = failure or error
            else:
                return workloads, label
    raise failure or OnnxsmithError("cannot-bench", "there are no inputs to run on")


def _choices(
    models: Sequence[Model], inputs: Sequence[Path], sizes: Mapping[str, int] | None, seed: int
) -> Iterator[tuple[str, list[Feeds]]]:
    if inputs:
        label = str(inputs[0]) if len(inputs) == 1 else f"{len(inputs)} files"
        yield label, [read_arrays(path) for path in inputs]
        return
    widest = max(models, key=lambda model: len(_required(model)))
    for label, feeds in generate_inputs(widest, sizes, seed):
        yield f"generated, {label}", [feeds]


def _required(model: Model) -> list[str]:
    return [value.name or "" for value in model.graph.inputs if value.default is None]


def _workload(path: Path, model: Model, calls: Sequence[Feeds]) -> Workload:
    if missing := [name for name in _required(model) for call in calls if name not in call]:
        message = f"{path} needs the input {missing[0]!r}, which is not among the inputs"
        fix = "give an .npz file with the inputs of all the models (--inputs)"
        raise OnnxsmithError("cannot-bench", message, fix=fix)
    names = {value.name for value in model.graph.inputs}
    own = [{name: array for name, array in call.items() if name in names} for call in calls]
    return Workload(path, model, [feeds for _, feeds in given_inputs(model, own)])


def _try(workload: Workload, session: ops.Session) -> None:
    try:
        for call in workload.calls:
            session.run(call)
    except OnnxsmithError as error:
        message = f"{workload.path}: {error.diagnostics[0].message}"
        fix = "give inputs that it accepts (--inputs), or other sizes (--size)"
        raise OnnxsmithError("cannot-bench", message, fix=fix) from None
