"""The tasks that a model can be exported for."""

from __future__ import annotations

from onnxsmith.diagnostics import HubError

SENTENCES, FEATURES = "sentence-embedding", "feature-extraction"
# The ending of the AutoModel class for each task.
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
    SENTENCES: "",
}


def check_task(task: str | None) -> None:
    if task is not None and task not in TASKS:
        raise HubError("bad-call", f"there is no task {task!r}", fix=f"use {', '.join(TASKS)}")
