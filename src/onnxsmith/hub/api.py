"""`export_pretrained` and `generate`. What can fail early precedes the slow imports."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Diagnostic, HubError, Verification
from onnxsmith.hub import diffusers, folders, sentence_transformers, transformers
from onnxsmith.hub.adapters.bases import with_base
from onnxsmith.hub.calibration import Calibration, read_raw, reusable
from onnxsmith.hub.fetching import Source, fetch
from onnxsmith.hub.front_end import FrontEnd, Request
from onnxsmith.hub.layout import FLOAT, find_graphs, graph_name
from onnxsmith.hub.tasks import tasks_named
from onnxsmith.options import Options
from onnxsmith.targets import target_named
from onnxsmith.targets.precisions import bad_option
from onnxsmith.verifier.tolerance import Tolerance

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from onnxsmith.deliver import Delivery
    from onnxsmith.exporter import Program
    from onnxsmith.hub.generation.media import Medium
    from onnxsmith.hub.pretrained import Pretrained
    from onnxsmith.ir.tensors import Array
    from onnxsmith.verifier import Drift

    Media = Medium | Sequence[Medium]

_FRONT_ENDS: list[FrontEnd] = [diffusers, sentence_transformers, transformers]


@dataclass
class Exported:
    """An exported folder. `programs` has each graph by its path in the folder, and `decoding`
    says how the graphs together compared with PyTorch, as over a few steps of generation. With
    a precision, `drift` says what that changed. `deliveries` has the `drift` and the
    `provider_check` of each precision."""

    folder: Path
    task: str
    programs: dict[str, Program]
    decoding: Verification | None
    diagnostics: list[Diagnostic]
    drift: Drift | None = None
    deliveries: dict[str, Delivery] = field(default_factory=dict)


def export_pretrained(
    model: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    task: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
    trust_remote_code: bool = False,
    dynamic_axes: Mapping[str, Mapping[int, str]] | None = None,
    last_logits: bool = False,
    stream: bool | None = None,
    target: str = "onnx",
    outputs: Sequence[str] | None = None,
    skip_padding: bool = False,
    precision: str | Sequence[str] | None = None,
    activations: str | None = None,
    calibration: Calibration | None = None,
    keep: Collection[str] = (),
    max_drift: float | None = None,
    verify: bool = True,
    provider: str | None = None,
    report: bool | str | os.PathLike[str] | None = False,
    **arguments: Any,
) -> Exported:
    """Export a Hugging Face model, named by its id or its folder, to the folder `destination`.

    Without a `precision`, the graphs compute in float32. The target "web" takes several, as in
    "fp32,int4". `dynamic_axes` adds to the axes that the model's preprocessors vary.
    `calibration` may also be a list of texts, a text file, or a folder of pictures or sounds.

    With `last_logits`, a decoder returns the
    logits of the last position only. With `stream`, the default above two billion weights, the
    weights are never held in memory. Other arguments are those of `onnxsmith.export`. If anything
    fails, `destination` is left as it was.
    """
    destination = Path(destination)
    with diagnostics.reporting(report, title=f"onnxsmith export {model}") as context:
        tasks = tasks_named(task)
        options = Options(
            target=target_named(target),
            opset_version=arguments.pop("opset_version", None),
            optimize=arguments.pop("optimize", True),
            outputs=outputs,
            skip_padding=skip_padding,
            verify=verify,
            tolerance=Tolerance(arguments.pop("rtol", None), arguments.pop("atol", None)),
            provider=provider,
            activations=activations,
            calibration=reusable(calibration),
            keep=keep,
            max_drift=max_drift,
            external_data=arguments.pop("external_data", None),
        )
        variants = _variants(options, precision)
        widen = options.target.serves_transformers_js or any(x.precision for x in variants)
        read_raw(options.calibration)  # a bad path is refused before the model is fetched
        folders.check_destination(destination)
        with diagnostics.stage("fetch"):
            source = fetch(model, revision, subfolder, trust_remote_code)
        request = Request(tasks, trust_remote_code, stream, widen, last_logits, dynamic_axes or {})
        request = replace(request, whole_caches=options.target.serves_genai)
        programs: dict[str, Program] = {}
        deliveries: dict[str, Delivery] = {}
        with (
            with_base(source, trust_remote_code) as (base, adapter),
            folders.delivering(base, destination) as folder,
            _load(base, replace(request, adapter=adapter)) as pretrained,
        ):
            with diagnostics.stage("save configs"):
                pretrained.write_companions(folder)
            for used, graphs, delivery in pretrained.export(folder, variants, arguments):
                programs |= {graph_name(file, used): program for file, program in graphs.items()}
                deliveries[used.precision or FLOAT] = delivery
            pretrained.finish(folder, programs, variants[0])
    checks = list(deliveries.values())
    return Exported(
        folder=destination,
        task=pretrained.task,
        programs=programs,
        decoding=checks[0].verification,
        diagnostics=context.diagnostics,
        drift=next((each.drift for each in checks if each.drift), None),
        deliveries=deliveries,
    )


def _load(source: Source, request: Request) -> AbstractContextManager[Pretrained]:
    return next(x for x in _FRONT_ENDS if x.detect(source, request)).load(source, request)


def _variants(options: Options, precision: str | Sequence[str] | None) -> list[Options]:
    """The options for each precision that is asked for."""
    listed = precision.split(",") if isinstance(precision, str) else precision or [FLOAT]
    names = list(dict.fromkeys(name.strip() for name in listed))
    if len(names) > 1 and not options.target.serves_transformers_js:
        raise bad_option("only the target web has names for several precisions in one folder")
    floats = options if names == [FLOAT] else options.in_float()
    variants = [floats if name == FLOAT else replace(options, precision=name) for name in names]
    if "int8" in names:  # the others have no integer activations
        variants = [x if x.precision == "int8" else replace(x, activations=None) for x in variants]
    for variant in variants:
        variant.check()
    return variants


def generate(
    folder: str | os.PathLike[str],
    inputs: str | Sequence[str] | Mapping[str, ArrayLike],
    max_new_tokens: int = 32,
    *,
    images: Media | Sequence[Media] | None = None,
    audio: Media | Sequence[Media] | None = None,
    precision: str | None = None,
    trust_remote_code: bool = False,
    **settings: object,
) -> str | list[str] | Array:
    """Continue a text or a list of texts, and return the new text in the same form.

    `inputs` may also be what a tokenizer or processor returns, padded on the left for a model
    without an encoder. The result is then an array of the new tokens, padded after each row's end.

    `images` and `audio` are those that a text is about, as files, PIL images or arrays. For a list
    of texts, they have an entry for each, which may be a list.

    `settings` are those of transformers' `generate`, and take the place of the folder's own.
    `precision` picks one of those in a folder for the web.
    """
    folder = Path(folder)
    graphs = find_graphs(folder, precision)
    from onnxsmith.hub.generation.greedy import GreedySearch  # which imports torch

    search = GreedySearch(folder, graphs, settings, trust_remote_code)
    has_media = images is not None or audio is not None
    if has_media and not graphs.embedders:
        raise HubError("bad-call", "this model takes no images or audio beside a text")
    if isinstance(inputs, Mapping):
        if has_media:
            raise HubError("bad-call", "images and audio go with a text, not a processor's result")
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        return search.continue_tokens(arrays, max_new_tokens)
    texts = [inputs] if isinstance(inputs, str) else list(inputs)
    if graphs.embedders:
        pictures, sounds = (_for_each_text(inputs, x) for x in (images, audio))
        answers = search.continue_prompts(texts, pictures, sounds, max_new_tokens)
    else:
        answers = search.continue_texts(texts, max_new_tokens)
    return answers[0] if isinstance(inputs, str) else answers


def _for_each_text(
    texts: str | Sequence[str], given: Media | Sequence[Media] | None
) -> list[list[Any]]:
    count = 1 if isinstance(texts, str) else len(texts)
    if given is None:
        return [[]] * count
    rows = [given] if isinstance(texts, str) else given
    if not isinstance(rows, list | tuple) or len(rows) != count:
        raise HubError("bad-call", f"images and audio need an entry for each of the {count} texts")
    return [list(row) if isinstance(row, list | tuple) else [row] for row in rows]
