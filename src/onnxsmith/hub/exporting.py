"""A loaded checkpoint becomes parts, and the parts become verified graphs."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnxsmith import diagnostics
from onnxsmith.diagnostics import HubError, Verification
from onnxsmith.exporter import Program
from onnxsmith.hub import decoders, genai
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part, whole_model
from onnxsmith.hub.reduction import reduce_generator
from onnxsmith.hub.sentences import sentence_model
from onnxsmith.hub.verification import verify_decoding
from onnxsmith.verifier import Drift


def export_parts(
    checkpoint: Checkpoint,
    parts: list[Part],
    folder: Path,
    precision: str | None,
    max_drift: float | None,
    options: dict[str, Any],
) -> tuple[dict[str, Program], Verification | None, Drift | None]:
    """Write the graphs to `folder`. Returns them by file, how decoding compared, and the drift."""
    if generates := _generates(checkpoint):
        options = {"external_data": True} | options  # a runtime then maps the weights
    if precision and generates:
        programs = {part.file: part.export(None, **options) for part in parts}
        decoding, drift = reduce_generator(
            checkpoint, parts[0], programs, folder, precision, max_drift, options["external_data"]
        )
    else:
        options = options | {"precision": precision, "max_drift": max_drift}
        programs = {part.file: part.export(folder, **options) for part in parts}
        decoding, drift = None, programs[parts[0].file].drift
        if generates and all(program.verification for program in programs.values()):
            with diagnostics.stage("verify decoding"):
                decoding = verify_decoding(checkpoint.model, parts[0], folder)
    if options["target"] == "onnxruntime" and generates and len(parts) == 1:
        genai.write_config(checkpoint.model, programs[parts[0].file].model, folder)
    return programs, decoding, drift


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
