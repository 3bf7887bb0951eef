"""The front end for sentence-transformers. It reads that library's files, and does not need it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

from onnxsmith import diagnostics
from onnxsmith._collector import collector_paused
from onnxsmith.hub import shards
from onnxsmith.hub.fetching import Source, reading
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.sentence_transformers.pipeline import read_pipeline
from onnxsmith.hub.tasks import RANKING, SENTENCES

if TYPE_CHECKING:
    from onnxsmith.hub.pretrained import Pretrained


def detect(source: Source, request: Request) -> bool:
    if request.tasks:
        return request.tasks[0] in (SENTENCES, RANKING)
    return (source.root / "modules.json").is_file()


@contextmanager
def load(source: Source, request: Request) -> Iterator[Pretrained]:
    with reading(source.model):
        pipeline = read_pipeline(source, next(iter(request.tasks), None))
    request.require_no_last_logits(pipeline.task)
    with shards.opened(source.model, request.stream) as weights:
        with diagnostics.stage("import"), collector_paused():
            from onnxsmith.hub.quiet import quietly
            from onnxsmith.hub.sentence_transformers.embedders import Embedder, sentence_model
            from onnxsmith.hub.transformers.checkpoints import loading
        with quietly():
            with diagnostics.stage("load"):
                backbone = replace(request, tasks=[pipeline.backbone.task])
                checkpoint = loading.load(source.model, backbone, weights, is_backbone=True)
                checkpoint.task = pipeline.task
                part = sentence_model(checkpoint, pipeline)
            yield Embedder(source, checkpoint, [part])
