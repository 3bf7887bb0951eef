"""The tasks that a model can be exported for."""

from __future__ import annotations

from onnxsmith.diagnostics import HubError

SENTENCES, RANKING, FEATURES = "sentence-embedding", "text-ranking", "feature-extraction"
TEXT_TO_IMAGE, IMAGE_TO_IMAGE, INPAINTING = "text-to-image", "image-to-image", "inpainting"
DIFFUSION_TASKS = (TEXT_TO_IMAGE, IMAGE_TO_IMAGE, INPAINTING)
SPEECH = ["text-to-waveform", "text-to-spectrogram"]
# The ending of the AutoModel class for each task, but for those of sentence-transformers.
TASKS = {
    "text-generation": "ForCausalLM",
    "text2text-generation": "ForSeq2SeqLM",
    "speech-to-text": "ForSpeechSeq2Seq",
    "image-to-text": "ForImageTextToText",
    "audio-text-to-text": "ForMultimodalLM",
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
    "audio-frame-classification": "ForAudioFrameClassification",
    "audio-xvector": "ForAudioXVector",
    "image-to-image": "ForImageToImage",
    "instance-segmentation": "ForInstanceSegmentation",
    "universal-segmentation": "ForUniversalSegmentation",
    "masked-im": "ForMaskedImageModeling",
    "visual-question-answering": "ForVisualQuestionAnswering",
    "zero-shot-object-detection": "ForZeroShotObjectDetection",
    "mask-generation": "ForMaskGeneration",
    "text-to-waveform": "ForTextToWaveform",
    "text-to-spectrogram": "ForTextToSpectrogram",
    FEATURES: "",
}
# The names of optimum and of the hub. The first task that the model has a class for is meant.
_OTHER_NAMES = {
    "audio-ctc": ["ctc"],
    "automatic-speech-recognition": ["speech-to-text", "ctc"],
    "causal-lm": ["text-generation"],
    "default": [FEATURES],
    "image-feature-extraction": [FEATURES],
    "image-segmentation": [
        f"{kind}-segmentation" for kind in ("image", "semantic", "instance", "universal")
    ],
    "image-text-to-text": ["image-to-text"],
    "masked-lm": ["fill-mask"],
    "sentence-similarity": [SENTENCES],
    "seq2seq-lm": ["text2text-generation"],
    "sequence-classification": ["text-classification"],
    "speech2seq-lm": ["speech-to-text"],
    "summarization": ["text2text-generation"],
    "text-to-audio": SPEECH,
    "text-to-speech": SPEECH,
    "translation": ["text2text-generation"],
    "vision2seq-lm": ["image-to-text"],
    "zero-shot-classification": ["text-classification"],
}


def tasks_named(name: str | None) -> list[str]:
    """The tasks that a name can mean. Decoders always have a cache, as "-with-past" asks."""
    if name is None:
        return []
    plain, known = (
        name.removesuffix("-with-past"),
        [*TASKS, SENTENCES, RANKING, TEXT_TO_IMAGE, INPAINTING],
    )
    if plain not in (*known, *_OTHER_NAMES):
        raise HubError("bad-call", f"there is no task {name!r}", fix=f"use {', '.join(known)}")
    return _OTHER_NAMES.get(plain, [plain])
