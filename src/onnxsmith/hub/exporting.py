"""A loaded checkpoint becomes parts, and the parts become verified graphs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxsmith.deliver import Delivery, deliver
from onnxsmith.diagnostics import HubError
from onnxsmith.exporter import Program
from onnxsmith.hub import drift, genai, transformers_js
from onnxsmith.hub.decoders import decoder_only
from onnxsmith.hub.encoder_decoders import encoder_decoder
from onnxsmith.hub.generator_jobs import FloatJob, QuantizedJob
from onnxsmith.hub.layout import FLOAT, graph_name, repeat_in_subfolder
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part, whole_model
from onnxsmith.hub.sentences import sentence_model
from onnxsmith.options import Options


class Written(NamedTuple):
    """The graphs by their paths in the folder, and what the checks found for each precision."""

    programs: dict[str, Program]
    deliveries: dict[str, Delivery]


def export_parts(
    checkpoint: Checkpoint,
    parts: list[Part],
    folder: Path,
    variants: Sequence[Options],
    arguments: Mapping[str, object],
) -> Written:
    """Write the graphs to `folder`, for each of the `variants`, which differ in their precision.

    `arguments` are those of `onnxsmith.export` that the options lack.
    """
    options, written = variants[0], Written({}, {})
    (folder / graph_name(parts[0].file, options)).parent.mkdir(exist_ok=True)
    export = _export_generator if _generates(checkpoint) else _export_whole
    for variant, programs, delivery in export(checkpoint, parts, folder, variants, arguments):
        written.programs.update({graph_name(file, variant): x for file, x in programs.items()})
        written.deliveries[variant.precision or FLOAT] = delivery
    if options.target.serves_genai and _generates(checkpoint) and len(parts) == 1:
        genai.write_config(checkpoint.model, written.programs[parts[0].file].model, folder)
    if options.target.serves_transformers_js:
        config = checkpoint.model.config
        transformers_js.write_config(config, written.programs, options.precision, folder)
    elif _suits_sentence_transformers(checkpoint, folder):
        repeat_in_subfolder(folder)
    return written


def _suits_sentence_transformers(checkpoint: Checkpoint, folder: Path) -> bool:
    is_reranker = (
        checkpoint.task == "text-classification" and checkpoint.model.config.num_labels == 1
    )
    return bool(checkpoint.pipeline) or is_reranker or (folder / "modules.json").is_file()


# The options of one precision, its programs by their part's name, and what its checks found.
_Variant = tuple[Options, dict[str, Program], Delivery]


def _export_whole(
    checkpoint: Checkpoint,
    parts: list[Part],
    folder: Path,
    variants: Sequence[Options],
    arguments: Mapping[str, object],
) -> Iterator[_Variant]:
    for variant in variants:
        options, checks = drift.for_whole_model(checkpoint, parts[0], variant)
        given = {"verify_inputs": checks, **arguments}
        programs = {part.file: part.export(folder, options, given) for part in parts}
        first = programs[parts[0].file]
        yield options, programs, Delivery(None, first.drift, first.provider_check)


def _export_generator(
    checkpoint: Checkpoint,
    parts: list[Part],
    folder: Path,
    variants: Sequence[Options],
    arguments: Mapping[str, object],
) -> Iterator[_Variant]:
    """The float graphs are traced and verified once. Each precision starts from copies of them."""
    if variants[0].outputs is not None or variants[0].skip_padding:
        message = "outputs and skip_padding are not for models that generate"
        raise HubError("bad-call", message, fix="for an embedder, use the task feature-extraction")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        wanted = next((options for options in variants if not options.precision), None)
        if wanted:
            floats = FloatJob(checkpoint, parts, wanted, arguments, folder)
        else:  # only the checks read them, and a runtime maps external weights
            options = replace(variants[0].in_float(), provider=None, external_data=True)
            floats = FloatJob(checkpoint, parts, options, arguments, Path(scratch), is_kept=False)
        delivery = deliver(floats, floats.options)
        for options in variants:
            if options is wanted:
                yield options, floats.programs, delivery
            else:
                calibrated = drift.for_generator(checkpoint, parts[0], options)
                job = QuantizedJob(floats, delivery.verification, calibrated, folder)
                quantized = deliver(job, calibrated)
                for program in job.programs.values():
                    program.note_quantized(options.precision or FLOAT)
                yield options, job.programs, quantized


def _generates(checkpoint: Checkpoint) -> bool:
    return checkpoint.pipeline is None and checkpoint.model.can_generate()


def parts_of(checkpoint: Checkpoint, last_logits: bool) -> list[Part]:
    if _generates(checkpoint):
        has_encoder = checkpoint.model.config.is_encoder_decoder
        split = encoder_decoder if has_encoder else decoder_only
        return split(checkpoint, last_logits)
    if last_logits:
        message = f"last_logits is for models that generate, and this one does {checkpoint.task}"
        raise HubError("bad-call", message)
    if checkpoint.pipeline is not None:
        return [sentence_model(checkpoint, checkpoint.pipeline)]
    return [whole_model(checkpoint)]
