"""What models of several graphs share: the options for each graph, and the check of them all."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple, cast

import torch

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Verification
from onnxsmith.exporter.frontend import DispatchMode, isolated, to_numpy, trace_outputs, variants
from onnxsmith.hub.parts import FlatModule, Function, Part, Tensors
from onnxsmith.hub.pretrained import concluded
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.ir.tensors import Array
from onnxsmith.options import Options
from onnxsmith.targets.precisions import is_word
from onnxsmith.verifier.archives import read_arrays
from onnxsmith.verifier.mapping import mapped_session
from onnxsmith.verifier.running import DEFAULT_SESSION_BYTES
from onnxsmith.verifier.trials import Expected, Feeds

Arrays = dict[str, Array]
Run = Callable[[str, Arrays], Arrays]  # a part's outputs, for those of the arrays that it takes


class Route(NamedTuple):
    """Two ways to the same results: by the `whole` model in PyTorch, and by its `graphs`."""

    label: str
    inputs: Tensors
    whole: Function
    graphs: Callable[[Run, Arrays], Arrays]


class Split(NamedTuple):
    """The first of the `parts` takes the model's own data. The `final` ones give its outputs."""

    parts: list[Part]
    final: Collection[str]
    routes: Sequence[Route]


def options_for(split: Split, part: Part, options: Options) -> Options:
    """Without what names the outputs or the layers of another part."""
    if part.file not in split.final:
        options = replace(options, outputs=None, skip_padding=False)
    if not options.keep:
        return options
    weights = {each.file: _weights_read(each) for each in split.parts}

    def belongs(pattern: str) -> bool:
        owners = [file for file, names in weights.items() if _names_any(pattern, names)]
        return part.file in (owners or [split.parts[0].file])  # which refuses a wrong name

    return replace(options, keep=list(filter(belongs, options.keep)))


def calibrated(part: Part, options: Options) -> Options:
    """With those of the calibration's calls that hold all the inputs of the part."""
    source, names = options.calibration, part.example.inputs.keys()
    if source is None or is_word(source):
        return options
    items = [source] if isinstance(source, Mapping | str | os.PathLike) else source
    calls = [x if isinstance(x, Mapping) else read_arrays(x) for x in cast("list[Feeds]", items)]
    if own := [{name: call[name] for name in names} for call in calls if names <= call.keys()]:
        return replace(options, calibration=own)
    activations = None if options.activations == "static" else options.activations
    return replace(options, calibration=None, activations=activations)


def verify_routes(
    checkpoint: Checkpoint, routes: Sequence[Route], graphs: Mapping[str, Path], options: Options
) -> Verification:
    size = sum(weight.nbytes for weight in checkpoint.model.parameters())
    optimize = not checkpoint.is_streamed and size <= DEFAULT_SESSION_BYTES

    def run(file: str, arrays: Arrays) -> Arrays:
        session = mapped_session(graphs[file], optimize)
        outputs = session.run({name: arrays[name] for name in session.input_names})
        return dict(zip(session.output_names, outputs))

    verification = Verification([_try(route, run, options) for route in routes])
    return concluded(
        verification, "parts-differ", "compare the results with the model's own, on real data"
    )


def _try(route: Route, run: Run, options: Options) -> diagnostics.Trial:
    feeds = {name: to_numpy(tensor) for name, tensor in route.inputs.items()}
    got = route.graphs(run, feeds)

    def whole(tensors: list[torch.Tensor], mode: DispatchMode | None = None) -> list[Array]:
        with isolated(), mode or torch.no_grad():
            results = route.whole(dict(zip(route.inputs, tensors)))
        return [to_numpy(results[name]) for name in got]

    tensors = list(route.inputs.values())
    expected = Expected(
        route.label,
        feeds,
        whole(tensors),
        list(got),
        lambda: variants(whole, tensors),
        replace(options.tolerance, doubts_offsets=False),  # each graph's own check settled those
    )
    return expected.compare(list(got.values()))


def _weights_read(part: Part) -> set[str]:
    names = {name for name, _ in part.model.named_parameters()}
    outputs = trace_outputs(FlatModule(part.model, part.function), part.example.inputs, names)
    return {name for output in outputs.values() for name in output.weights}


def _names_any(pattern: str, weights: Iterable[str]) -> bool:
    return any(fnmatchcase(name, x) for name in weights for x in (pattern, f"{pattern}.*"))
