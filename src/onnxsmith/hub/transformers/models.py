"""The kinds of transformers model: one that is run once, and one that generates."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from onnxsmith.deliver import deliver
from onnxsmith.diagnostics import HubError, Verification
from onnxsmith.exporter import Program
from onnxsmith.hub.calibration import read_raw
from onnxsmith.hub.fetching import Source
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.layout import FLOAT, MODEL, repeat_in_subfolder
from onnxsmith.hub.parts import Part, Tensors
from onnxsmith.hub.pretrained import Pretrained, Variant
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.consumers import companions, genai, transformers_js
from onnxsmith.hub.transformers.decoding import drift
from onnxsmith.hub.transformers.decoding.decoders import decoder_only
from onnxsmith.hub.transformers.decoding.encoder_decoders import encoder_decoder
from onnxsmith.hub.transformers.decoding.generator_jobs import (
    Checks,
    FloatJob,
    QuantizedJob,
    TextChecks,
)
from onnxsmith.hub.transformers.multimodal.checks import MultimodalChecks
from onnxsmith.hub.transformers.multimodal.graphs import multimodal_parts
from onnxsmith.hub.transformers.multimodal.modalities import MEDIA_TASKS, modalities_of
from onnxsmith.hub.transformers.one_pass import composites
from onnxsmith.hub.transformers.one_pass.dual_encoders import with_towers
from onnxsmith.hub.transformers.one_pass.mask_generators import encoder_and_decoder, takes_prompts
from onnxsmith.hub.transformers.one_pass.speech_synthesis import makes_sound, synthesizer
from onnxsmith.hub.transformers.one_pass.whole_models import whole_model
from onnxsmith.options import Options

_OF_ONE_GRAPH = ("examples", "verify_inputs", "input_names", "output_names")
_RUN_ONCE = ("fill-mask", "ctc")  # though some of their classes have a `generate`


def split(source: Source, checkpoint: Checkpoint, request: Request) -> Pretrained:
    model = checkpoint.model
    if makes_sound(checkpoint):
        request.require_no_last_logits(checkpoint.task)
        return Model(source, checkpoint, [synthesizer(checkpoint)])
    if modalities := modalities_of(checkpoint, request):
        checkpoint = replace(checkpoint, task=MEDIA_TASKS[modalities[0].kind])
        parts = multimodal_parts(modalities, request.last_logits)
        return Generator(source, checkpoint, parts, MultimodalChecks(modalities))
    is_run_once = checkpoint.task in _RUN_ONCE and not model.config.is_encoder_decoder
    if model.can_generate() and not is_run_once:
        parts_of = encoder_decoder if model.config.is_encoder_decoder else decoder_only
        parts = parts_of(checkpoint, request.last_logits)
        return Generator(source, checkpoint, parts, TextChecks(checkpoint, parts[0]))
    request.require_no_last_logits(checkpoint.task)
    if takes_prompts(model):
        return Composite(source, checkpoint, encoder_and_decoder(checkpoint))
    whole = whole_model(checkpoint)
    if towers := with_towers(checkpoint, whole):
        return Composite(source, checkpoint, towers)
    return Model(source, checkpoint, [whole])


@dataclass
class Model(Pretrained):
    source: Source
    checkpoint: Checkpoint
    parts: list[Part]

    def __post_init__(self) -> None:
        self.task = self.checkpoint.task

    def write_companions(self, folder: Path) -> None:
        inputs = self.parts[0].example.inputs
        companions.write_companions(self.source, self.checkpoint, inputs, folder)

    def with_data(self, part: Part, options: Options) -> tuple[Options, list[Tensors]]:
        return drift.for_whole_model(self.checkpoint, part, options)

    def finish(self, folder: Path, programs: Mapping[str, Program], options: Options) -> None:
        if options.target.serves_transformers_js:
            config = self.checkpoint.model.config
            transformers_js.write_config(config, programs, options.precision, folder)
        elif MODEL in programs and self.suits_sentence_transformers(folder):
            repeat_in_subfolder(folder)

    def suits_sentence_transformers(self, folder: Path) -> bool:
        config = self.checkpoint.model.config
        is_reranker = self.task == "text-classification" and config.num_labels == 1
        return is_reranker or (folder / "modules.json").is_file()


class Composite(Model):
    """A model of several graphs, each of which is run once."""

    def __init__(self, source: Source, checkpoint: Checkpoint, split: composites.Split) -> None:
        super().__init__(source, checkpoint, split.parts)
        self._split = split

    def with_data(self, part: Part, options: Options) -> tuple[Options, list[Tensors]]:
        """The user's data is for the model's own inputs, and each part takes its share."""
        first = self.parts[0]
        if read_raw(options.calibration):
            options = composites.calibrated(part, super().with_data(first, options)[0])
        elif part is not first:
            options = composites.calibrated(part, options)
        return super().with_data(part, composites.options_for(self._split, part, options))

    def _export_part(
        self, part: Part, folder: Path, options: Options, arguments: Mapping[str, object]
    ) -> Program:
        if part is not self.parts[0]:
            arguments = {name: x for name, x in arguments.items() if name not in _OF_ONE_GRAPH}
        return super()._export_part(part, folder, options, arguments)

    def check(self, graphs: Mapping[str, Path], options: Options) -> Verification:
        return composites.verify_routes(self.checkpoint, self._split.routes, graphs, options)


@dataclass
class Generator(Model):
    checks: Checks

    def export(
        self, folder: Path, variants: Sequence[Options], arguments: Mapping[str, object]
    ) -> Iterator[Variant]:
        """The float graphs are traced and verified once. Each precision starts from copies."""
        checks, parts = self.checks, self.parts
        if variants[0].outputs is not None or variants[0].skip_padding:
            message = "outputs and skip_padding are not for models that generate"
            raise HubError(
                "bad-call", message, fix="for an embedder, use the task feature-extraction"
            )
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            wanted = next((options for options in variants if not options.precision), None)
            if wanted:
                floats = FloatJob(checks, parts, wanted, arguments, folder)
            else:  # only the checks read them, and a runtime maps external weights
                options = replace(variants[0].in_float(), provider=None, external_data=True)
                floats = FloatJob(checks, parts, options, arguments, Path(scratch), is_kept=False)
            delivery = deliver(floats, floats.options)
            for options in variants:
                if options is wanted:
                    yield Variant(options, floats.programs, delivery)
                else:
                    calibrated = checks.calibrated(options)
                    job = QuantizedJob(floats, delivery.verification, calibrated, folder)
                    quantized = deliver(job, calibrated)
                    for program in job.programs.values():
                        program.note_quantized(options.precision or FLOAT)
                    yield Variant(options, job.programs, quantized)

    def finish(self, folder: Path, programs: Mapping[str, Program], options: Options) -> None:
        if options.target.serves_genai and MODEL in programs:
            genai.write_config(self.checkpoint.model, programs[MODEL].model, folder)
        super().finish(folder, programs, options)
