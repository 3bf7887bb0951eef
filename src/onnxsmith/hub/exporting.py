"""A loaded checkpoint becomes parts, and the parts become verified graphs."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxsmith import diagnostics
from onnxsmith.deliver import Delivery, deliver, was_compared
from onnxsmith.diagnostics import HubError, Verification
from onnxsmith.exporter import Program
from onnxsmith.hub import decoders, genai
from onnxsmith.hub.drift import compare_decoding
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part, whole_model
from onnxsmith.hub.sentences import sentence_model
from onnxsmith.hub.verification import verify_decoding
from onnxsmith.ir import Model
from onnxsmith.options import Options
from onnxsmith.verifier import Drift
from onnxsmith.verifier.drift import weight_bytes


def export_parts(
    checkpoint: Checkpoint,
    parts: list[Part],
    folder: Path,
    options: Options,
    arguments: Mapping[str, object],
) -> tuple[dict[str, Program], Delivery]:
    """Write the graphs to `folder`. Returns them by file, and how decoding and the drift came out.

    `arguments` are those of `onnxsmith.export` that `options` lacks.
    """
    if not _generates(checkpoint):
        programs = {part.file: part.export(folder, options, arguments) for part in parts}
        return programs, Delivery(drift=programs[parts[0].file].drift)
    if options.outputs is not None or options.skip_padding:
        message = "outputs and skip_padding are not for models that generate"
        raise HubError("bad-call", message, fix="for an embedder, use the task feature-extraction")
    if options.external_data is None:
        options = replace(options, external_data=True)  # a runtime then maps the weights
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        float_folder = Path(scratch) if options.precision else folder
        job = GeneratorJob(checkpoint, parts, options, arguments, folder, float_folder)
        delivery = deliver(job, options)
    if options.precision:
        for program in job.programs.values():
            program.note_quantized(options.precision)
    if options.target.serves_genai and len(parts) == 1:
        genai.write_config(checkpoint.model, job.programs[parts[0].file].model, folder)
    return job.programs, delivery


@dataclass
class GeneratorJob:
    """Delivers the graphs of a model that generates. They are checked together, by decoding.

    The float graphs go to `float_folder`, which is `folder` unless they are to be quantized.
    """

    checkpoint: Checkpoint
    parts: list[Part]
    options: Options
    arguments: Mapping[str, object]
    folder: Path
    float_folder: Path
    programs: dict[str, Program] = field(default_factory=dict)

    def optimize(self) -> Sequence[Model]:
        options = self.options
        folder: Path | None = self.float_folder
        if options.precision:
            options = replace(options, precision=None, max_drift=None, external_data=True)
            folder = folder if options.verify else None  # only the checks would read them
        for part in self.parts:
            self.programs[part.file] = part.export(folder, options, self.arguments)
        return [program.model for program in self.programs.values()]

    def verify(self, saved: Path | None) -> Verification | None:
        if not all(was_compared(program.verification) for program in self.programs.values()):
            return None
        with diagnostics.stage("verify decoding"):
            return verify_decoding(
                self.checkpoint.model, self.parts[0], self.float_folder, self.options.tolerance
            )

    def measure(self, floats: Sequence[Model], saved: Path | None) -> Drift:
        assert self.options.precision
        folders = self.float_folder, self.folder
        with diagnostics.stage("measure drift"):
            meter, basis = compare_decoding(self.checkpoint, self.parts[0], *folders)
        quantized = [program.model for program in self.programs.values()]
        sizes = weight_bytes(*floats), weight_bytes(*quantized)
        return meter.verdict(self.options.precision, self.options.max_drift, sizes, basis)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        """The whole folder is staged by `folders.delivering`."""
        if self.options.precision:
            with diagnostics.stage("save"):
                for file, program in self.programs.items():
                    program.save(self.folder / file, external_data=self.options.external_data)
        yield self.folder


def _generates(checkpoint: Checkpoint) -> bool:
    return checkpoint.pipeline is None and checkpoint.model.can_generate()


def parts_of(checkpoint: Checkpoint, last_logits: bool) -> list[Part]:
    if _generates(checkpoint):
        has_encoder = checkpoint.model.config.is_encoder_decoder
        split = decoders.encoder_decoder if has_encoder else decoders.decoder_only
        return split(checkpoint, last_logits)
    if last_logits:
        message = f"last_logits is for models that generate, and this one does {checkpoint.task}"
        raise HubError("bad-call", message)
    if checkpoint.pipeline is not None:
        return [sentence_model(checkpoint, checkpoint.pipeline)]
    return [whole_model(checkpoint)]
