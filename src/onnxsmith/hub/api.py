"""`export_pretrained` and `generate`. What can fail early precedes the slow imports."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxsmith import diagnostics
from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import Diagnostic, HubError, Verification
from onnxsmith.hub import folders, shards
from onnxsmith.hub.fetching import fetch
from onnxsmith.hub.generation import DECODER, MODEL
from onnxsmith.hub.tasks import check_task
from onnxsmith.options import Options
from onnxsmith.targets import target_named
from onnxsmith.verifier.tolerance import Tolerance

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from onnxsmith.exporter import Program
    from onnxsmith.ir.tensors import Array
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
    outputs: Sequence[str] | None = None,
    skip_padding: bool = False,
    precision: str | None = None,
    max_drift: float | None = None,
    verify: bool = True,
    report: bool | str | os.PathLike[str] | None = False,
    **arguments: Any,
) -> Exported:
    """Export a Hugging Face model, named by its id or its folder, to the folder `destination`.

    Without a `precision`, the graphs compute in float32. With `last_logits`, a decoder returns the
    logits of the last position only. With `stream`, the default above two billion weights, the
    weights are never held in memory. Other arguments are those of `onnxsmith.export`. If anything
    fails, `destination` is left as it was.
    """
    destination = Path(destination)
    with diagnostics.reporting(report, title="onnxsmith export") as context:
        check_task(task)
        options = Options(
            target=target_named(target),
            opset_version=arguments.pop("opset_version", None),
            optimize=arguments.pop("optimize", True),
            outputs=outputs,
            skip_padding=skip_padding,
            verify=verify,
            tolerance=Tolerance(arguments.pop("rtol", None), arguments.pop("atol", None)),
            precision=precision,
            max_drift=max_drift,
            external_data=arguments.pop("external_data", None),
        )
        options.check()
        folders.check_destination(destination)
        with diagnostics.stage("fetch"):
            source = fetch(model, revision, trust_remote_code)
        with shards.opened(source, stream) as weights:
            with diagnostics.stage("import"), collector_paused():
                from onnxsmith.hub import exporting, loading
            delivery = folders.delivering(source, destination, trust_remote_code)
            with loading.quietly(), delivery as folder:
                with diagnostics.stage("load"):
                    checkpoint = loading.load(
                        source, task, trust_remote_code, weights, bool(precision)
                    )
                    parts = exporting.parts_of(checkpoint, last_logits)
                programs, checks = exporting.export_parts(
                    checkpoint, parts, folder, options, arguments
                )
    return Exported(
        folder=destination,
        task=checkpoint.task,
        programs=programs,
        decoding=checks.verification,
        diagnostics=context.diagnostics,
        drift=checks.drift,
    )


def generate(
    folder: str | os.PathLike[str],
    inputs: str | Sequence[str] | Mapping[str, ArrayLike],
    max_new_tokens: int = 32,
    *,
    trust_remote_code: bool = False,
    **settings: object,
) -> str | list[str] | Array:
    """Continue a text or a list of texts, and return the new text in the same form.

    `inputs` may also be what a tokenizer or processor returns, padded on the left for a model
    without an encoder. The result is then an array of the new tokens, padded after each row's end.

    `settings` are those of transformers' `generate`, and take the place of the folder's own.
    """
    folder = Path(folder)
    if not (folder / MODEL).is_file() and not (folder / DECODER).is_file():
        raise HubError("model-not-found", f"{folder} holds no exported model")
    from onnxsmith.hub.greedy import GreedySearch  # which imports torch

    search = GreedySearch(folder, settings, trust_remote_code)
    if isinstance(inputs, Mapping):
        arrays = {name: np.asarray(x) for name, x in inputs.items()}
        return search.continue_tokens(arrays, max_new_tokens)
    if isinstance(inputs, str):
        return search.continue_texts([inputs], max_new_tokens)[0]
    return search.continue_texts(list(inputs), max_new_tokens)
