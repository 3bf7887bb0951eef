"""`export_pretrained`: files, checkpoint, parts, verified graphs, folder."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxsmith import diagnostics
from onnxsmith.diagnostics import Diagnostic, HubError, Verification
from onnxsmith.exporter import Program
from onnxsmith.hub import decoders, folders, genai, loading
from onnxsmith.hub.fetching import fetch
from onnxsmith.hub.loading import Checkpoint
from onnxsmith.hub.parts import Part, whole_model
from onnxsmith.hub.reduction import reduce_generator
from onnxsmith.hub.sentences import sentence_embedder
from onnxsmith.hub.verification import verify_decoding
from onnxsmith.optimizer.deployment import check_deployment
from onnxsmith.verifier import Drift


@dataclass
class Exported:
    """An exported folder. `programs` has each graph by the name of its file, and `decoding` says
    how a few steps of generation compared with PyTorch. With a precision, `drift` says what
    that changed."""

    folder: Path
    task: str
    programs: dict[str, Program]
    decoding: Verification | None
    diagnostics: list[Diagnostic]
    drift: Drift | None = None


def export_pretrained(
    model: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    task: str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    last_logits: bool = False,
    stream: bool | None = None,
    target: str = "onnx",
    precision: str | None = None,
    max_drift: float | None = None,
    verify: bool = True,
    report: bool | str | os.PathLike[str] | None = False,
    **options: Any,
) -> Exported:
    """Export a Hugging Face model, named by its id or its folder, to the folder `destination`.

    Without a `precision`, the graphs compute in float32. With `last_logits`, a decoder returns the
    logits of the last position only. With `stream`, the default above two billion weights, the
    weights are never held in memory. Other options are those of `onnxsmith.export`. If anything
    fails, `destination` is left as it was.
    """
    destination = Path(destination)
    with diagnostics.reporting(report, title="onnxsmith export") as context, loading.quietly():
        loading.check_task(task)
        check_deployment(target, precision, options.get("opset_version"), max_drift)
        folders.check_destination(destination)
        with diagnostics.stage("fetch"):
            source = fetch(model, revision, trust_remote_code)
        with folders.delivering(source, destination, trust_remote_code) as folder:
            with diagnostics.stage("load"):
                checkpoint = loading.load(source, task, trust_remote_code, stream, bool(precision))
                parts = _parts_of(checkpoint, last_logits)
            options |= {"target": target, "verify": verify}
            if _generates(checkpoint):
                options.setdefault("external_data", True)  # a runtime then maps the weights
            if precision and _generates(checkpoint):
                programs = {part.file: part.export(None, **options) for part in parts}
                decoding, drift = reduce_generator(
                    *(checkpoint, parts[0], programs, folder),
                    *(precision, max_drift, options.get("external_data")),
                )
            else:
                options |= {"precision": precision, "max_drift": max_drift}
                programs = {part.file: part.export(folder, **options) for part in parts}
                decoding, drift = None, programs[parts[0].file].drift
                if _generates(checkpoint) and all(p.verification for p in programs.values()):
                    with diagnostics.stage("verify decoding"):
                        decoding = verify_decoding(checkpoint.model, parts[0], folder)
            if target == "onnxruntime" and _generates(checkpoint) and len(parts) == 1:
                genai.write_config(checkpoint.model, programs[parts[0].file].model, folder)
    return Exported(destination, checkpoint.task, programs, decoding, context.diagnostics, drift)


def _generates(checkpoint: Checkpoint) -> bool:
    return checkpoint.task != loading.SENTENCES and checkpoint.model.can_generate()


def _parts_of(checkpoint: Checkpoint, last_logits: bool) -> list[Part]:
    if _generates(checkpoint):
        has_encoder = checkpoint.model.config.is_encoder_decoder
        split = decoders.encoder_decoder if has_encoder else decoders.decoder_only
        return split(checkpoint, last_logits)
    if last_logits:
        message = f"last_logits is for models that generate, and this one does {checkpoint.task}"
        raise HubError("bad-call", message)
    is_pooled = checkpoint.task == loading.SENTENCES
    return [sentence_embedder(checkpoint) if is_pooled else whole_model(checkpoint)]
