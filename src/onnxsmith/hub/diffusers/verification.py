"""A few denoising steps with the graphs in place of the models, against the pipeline itself."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch

from onnxsmith import diagnostics, ops
from onnxsmith.diagnostics import Verification
from onnxsmith.exporter.frontend import DispatchMode, OpOverload, leaves, to_numpy
from onnxsmith.hub.diffusers.methods import Arguments, Call, Method
from onnxsmith.hub.diffusers.running import CHECKED, pictures
from onnxsmith.hub.parts import warn_of_limit
from onnxsmith.hub.pretrained import concluded
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.mapping import mapped_session
from onnxsmith.verifier.running import DEFAULT_SESSION_BYTES, NO_DEFAULT_SESSION
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Expected, Feeds

# Each graph has met the usual tolerance. Guidance multiplies their rounding at every step, so
# the picture is held to a share that is under half a level of its eight bits.
_PICTURE_TOLERANCE = 1 / 1024


def verify_denoising(
    pipeline: diffusers.DiffusionPipeline,
    calls: Mapping[Method, Sequence[Call]],
    graphs: Mapping[Method, Path],
    tolerance: Tolerance,
) -> Verification:
    large = {x for x in graphs if _weight_bytes(x.model) > DEFAULT_SESSION_BYTES}

    @functools.lru_cache(maxsize=1)  # the pipeline is done with one model when it calls the next
    def session_of(method: Method) -> ops.Session:
        return mapped_session(graphs[method], optimize=method not in large)

    def run_graph(method: Method, real: Callable[..., Any], arguments: Arguments) -> object:
        session, inputs = session_of(method), method.inputs(arguments)
        feeds = {
            name: to_numpy(inputs[name]).astype(session.tensor_input(name)[0].numpy())
            for name in session.input_names
        }
        outputs = zip(session.output_names, map(torch.from_numpy, session.run(feeds)))
        return method.result_like(calls[method][0].result, dict(outputs))

    def with_graphs(feeds: Feeds) -> list[Array]:
        with ExitStack() as stack:
            for method in graphs:
                stack.enter_context(method.replaced(functools.partial(run_graph, method)))
            with watcher:
                return [pictures(pipeline, CHECKED)]

    watcher = _WeightWatcher(graphs)
    expected = Expected(
        f"{CHECKED.steps} denoising steps",
        {},
        [pictures(pipeline, CHECKED)],
        ["the picture"],
        tolerance=replace(tolerance, least=_PICTURE_TOLERANCE),
    )
    verification = Verification([trial := expected.check(with_graphs)])
    if any(output.is_vacuous for output in trial.outputs):
        verification.gaps.append("the picture had no finite value to compare")
    if watcher.read:
        names = diagnostics.format_value(sorted(watcher.read))
        warn_of_limit(f"the pipeline itself reads weights, which the folder lacks: {names}")
    if large:
        verification.notes.append(NO_DEFAULT_SESSION)
    return concluded(verification, "denoising-differs", "compare a picture with the pipeline's own")


class _WeightWatcher(DispatchMode):
    """Notes the weights of exported models that are still read when the graphs stand in."""

    def __init__(self, methods: Iterable[Method]) -> None:
        super().__init__()
        self.read: set[str] = set()
        self._names = {
            id(weight): f"{method.component}.{name}"
            for method in methods
            for name, weight in method.model.state_dict(keep_vars=True).items()
        }

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: Any = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self.read.update(self._names[id(x)] for _, x in leaves(args) if id(x) in self._names)
        return operator(*args, **kwargs or {})


def _weight_bytes(model: torch.nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())
