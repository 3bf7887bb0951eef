"""The front end for diffusers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onnxsmith import diagnostics
from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import PIPELINE_INDEX, Source, reading
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.tasks import DIFFUSION_TASKS

if TYPE_CHECKING:
    from onnxsmith.hub.pretrained import Pretrained


def detect(source: Source, request: Request) -> bool:
    return (source.root / PIPELINE_INDEX).is_file()


@contextmanager
def load(source: Source, request: Request) -> Iterator[Pretrained]:
    _check(request)
    with diagnostics.stage("import"), collector_paused(), reading(source.root):
        import diffusers

        from onnxsmith.hub.diffusers import loading, pipelines
        from onnxsmith.hub.quiet import quietly
    with quietly(), quietly(diffusers):
        with diagnostics.stage("load"):
            pipeline = loading.load(source.root, request.trust_remote_code)
        with diagnostics.stage("observe"):
            model = pipelines.split(source.root, pipeline)
        yield model


def _check(request: Request) -> None:
    if request.tasks and request.tasks[0] not in DIFFUSION_TASKS:
        raise HubError("bad-call", f"a diffusers pipeline has no task {request.tasks[0]}")
    request.require_no_last_logits("diffusion")
    if request.dynamic_axes:
        message = "a pipeline takes no further dynamic axes: its batch and sizes are dynamic"
        raise HubError("bad-call", message)
    if request.stream:
        raise HubError("model-unsupported", "a diffusers pipeline cannot be streamed")
