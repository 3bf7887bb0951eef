"""`export_pretrained`: from a name to a folder. What can fail early precedes the slow imports."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxsmith import diagnostics
from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import Diagnostic, Verification
from onnxsmith.hub import folders, shards
from onnxsmith.hub.fetching import fetch
from onnxsmith.hub.tasks import check_task
from onnxsmith.optimizer.deployment import check_deployment

if TYPE_CHECKING:
    from onnxsmith.exporter import Program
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
    with diagnostics.reporting(report, title="onnxsmith export") as context:
        check_task(task)
        check_deployment(target, precision, options.get("opset_version"), max_drift)
        folders.check_destination(destination)
        with diagnostics.stage("fetch"):
            source = fetch(model, revision, trust_remote_code)
        with shards.opened(source, stream) as weights:
            with diagnostics.stage("import"), collector_paused():
                from onnxsmith.hub.startup import import_model_index

                import_model_index()
                from onnxsmith.hub import exporting, loading
            delivery = folders.delivering(source, destination, trust_remote_code)
            with loading.quietly(), delivery as folder:
                with diagnostics.stage("load"):
                    checkpoint = loading.load(
                        source, task, trust_remote_code, weights, bool(precision)
                    )
                    parts = exporting.parts_of(checkpoint, last_logits)
                options |= {"target": target, "verify": verify}
                programs, decoding, drift = exporting.export_parts(
                    checkpoint, parts, folder, precision, max_drift, options
                )
    return Exported(destination, checkpoint.task, programs, decoding, context.diagnostics, drift)
