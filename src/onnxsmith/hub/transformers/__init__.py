"""The front end for transformers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from onnxsmith import diagnostics
from onnxsmith._collector import collector_paused
from onnxsmith.hub import shards
from onnxsmith.hub.fetching import Source
from onnxsmith.hub.front_end import Request

if TYPE_CHECKING:
    from onnxsmith.hub.pretrained import Pretrained


def detect(source: Source, request: Request) -> bool:
    return True  # whatever no other library claims


@contextmanager
def load(source: Source, request: Request) -> Iterator[Pretrained]:
    with shards.opened(source.model, request.stream) as weights:
        with diagnostics.stage("import"), collector_paused():
            from onnxsmith.hub.quiet import quietly
            from onnxsmith.hub.transformers import models
            from onnxsmith.hub.transformers.checkpoints import loading
        with quietly():
            with diagnostics.stage("load"):
                checkpoint = loading.load(source.model, request, weights)
                model = models.split(source, checkpoint, request)
            yield model
