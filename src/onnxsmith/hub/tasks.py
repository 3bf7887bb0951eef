"""The tasks that a model can be exported for."""

from __future__ import annotations

from onnxsmith.diagnostics import HubError

SENTENCES, RANKING, FEATURES = "sentence-embedding", "text-ranking", "feature-extraction"
# The ending of the AutoModel class for each task, but for those of sentence-transformers.
TASKS = {
    "text-generation": "ForCausalLM",
    "text2text-generation": "ForSeq2SeqLM",
    "speech-to-text": "ForSpeechSeq2Seq",
    "image-to-text": "ForImageTextToText",
    "fill-mask": "ForMaskedLM",
    "text-classification": "ForSequenceClassification",
    "token-classification": "ForTokenClassification",
    "question-answering": "ForQuestionAnswering",
    "multiple-choice": "ForMultipleChoice",
    "image-classification": "ForImageClassification",
    "zero-shot-image-classification": "ForZeroShotImageClassification",
    "object-detection": "ForObjectDetection",
    "image-segmentation": "ForImageSegmentation",
    "semantic-segmentation": "ForSemanticSegmentation",
    "depth-estimation": "ForDepthEstimation",
    "audio-classification": "ForAudioClassification",
    "ctc": "ForCTC",
    FEATURES: "",
}


def check_task(task: str | None) -> None:
    if task is not None and task not in (names := [*TASKS, SENTENCES, RANKING]):
        raise HubError("bad-call", f"there is no task {task!r}", fix=f"use {', '.join(names)}")
