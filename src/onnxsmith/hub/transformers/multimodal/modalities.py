"""What pictures or sounds do to a language model's call, and the encoder that does the same.

The call is observed on a sample. What the model would not pass there without the pictures is what
the encoder hands to the decoder.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from transformers import AutoProcessor

from onnxsmith.diagnostics import ExportError, HubError, OnnxsmithError
from onnxsmith.exporter.frontend import Path, isolated, rebuilt
from onnxsmith.hub.fetching import reading
from onnxsmith.hub.front_end import Request
from onnxsmith.hub.generation.media import AUDIO, IMAGE, kinds_of, placeholder_of, positions_of
from onnxsmith.hub.layout import AUDIO_ENCODER, VISION_ENCODER
from onnxsmith.hub.parts import (
    BATCH,
    FROM_LOOPS,
    SEQUENCE,
    Example,
    Function,
    Part,
    Tensors,
    warn_of_limit,
)
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import parameters_of
from onnxsmith.hub.transformers.inputs.preprocessors import has_preprocessor, load_preprocessor
from onnxsmith.hub.transformers.inputs.sample_prompts import Samples, samples_of
from onnxsmith.hub.transformers.multimodal.language_calls import (
    Arguments,
    LanguageCall,
    not_split,
    observe,
    tensors_in,
)
from onnxsmith.hub.transformers.outputs import outputs_of, require_all_trained, uncached
from onnxsmith.verifier.embedding import EMBEDS, FEATURES, MERGED_EMBEDS, OPTIONAL, TOKEN_TYPES

_FILES = {IMAGE: VISION_ENCODER, AUDIO: AUDIO_ENCODER}
MEDIA_TASKS = {IMAGE: "image-to-text", AUDIO: "audio-text-to-text"}
_PIXEL_MASK = "pixel_attention_mask"  # where it has each pixel, transformers.js sends booleans
TEXT_AXES = {0: BATCH, 1: SEQUENCE}


@dataclass
class Modality:
    """What one kind of input does to the language model's call.

    `text_inputs` are those from which the model makes the rest of that call itself, as a mask from
    token types. The arguments that are `carried` must come from the encoder, as features for later
    layers do.
    """

    checkpoint: Checkpoint
    kind: str
    samples: Samples
    call: LanguageCall = field(init=False)
    text_inputs: list[str] = field(init=False)
    carried: list[str] = field(init=False)

    def __post_init__(self) -> None:
        model, inputs = self.checkpoint.model, self.samples.traced
        self.call, self.text_inputs, self.carried = observe(model, inputs), [], []
        self.positions = positions_of(model, inputs)
        if self.call.gives_logits:  # it is called directly
            self.carried = self.call.differences(inputs)
            return
        types = [x for x in parameters_of(model) if x.endswith(TOKEN_TYPES) and x in inputs]
        choices = [[], types, ["input_ids"], ["input_ids", *types]]
        outcomes = [(x, lacking) for x in choices if (lacking := self._lacking(x)) is not None]
        if not outcomes:
            raise not_split("it cannot be called without them")
        self.text_inputs, self.carried = min(outcomes, key=lambda outcome: len(outcome[1]))

    def _lacking(self, names: list[str]) -> list[str] | None:
        """What the language model misses if the model gets only a text with these inputs."""
        model, inputs = self.checkpoint.model, self.samples.traced
        given = {x: inputs[x] for x in (*names, "attention_mask")} | self._positions(inputs)
        if "input_ids" not in names:
            given[EMBEDS] = self.call.arguments[EMBEDS]
        try:
            with isolated(), torch.no_grad():
                return self.call.differences(self.call.arguments_in(lambda: model(**given)))
        except (ValueError, TypeError, AttributeError, RuntimeError, KeyError):
            return None

    def _positions(self, inputs: Tensors) -> Tensors:
        """Any will do, and spare the model a search for them that is made in Python."""
        if "position_ids" not in parameters_of(self.checkpoint.model):
            return {}
        places = inputs["attention_mask"].long().cumsum(1) - 1
        return {"position_ids": places.expand(*self.positions.shape[:-2], -1, -1)}

    def embedded(self, ids: torch.Tensor) -> torch.Tensor:
        """What the language model is given for a text. Some tokens may have tables of their own."""
        model = self.checkpoint.model
        if not self.call.gives_logits:
            text = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            text |= self._positions(text)
            return self.call.arguments_in(lambda: model(**text, **uncached(model)))[EMBEDS]
        return model.get_input_embeddings()(ids)

    def encoder(self) -> Part:
        part = self._feature_encoder() or self._prompt_encoder()
        require_all_trained(self.checkpoint, part)
        part = part._replace(function=_without_empty_inputs(part))
        return part._replace(fallback=partial(_of_one_row, part))

    def _feature_encoder(self) -> Part | None:
        """The form that transformers.js runs. It serves if features just replace placeholders."""
        model, inputs = self.checkpoint.model, self.samples.traced
        method = f"get_{self.kind}_features"
        features = getattr(model.base_model, method, None) or getattr(model, method, None)
        token = placeholder_of(model.config, self.kind)
        if self.carried or features is None or token is None:
            return None
        example = self.samples.example(
            x for x in inspect.signature(features).parameters if x in inputs
        )

        types = {name: x.dtype for name, x in example.inputs.items()}
        if (mask := example.inputs.get(_PIXEL_MASK)) is not None and mask.ndim > 2:
            example.inputs[_PIXEL_MASK] = mask.bool()

        def encode(inputs: Tensors) -> Tensors:
            given = {name: x.to(types[name]) for name, x in inputs.items()}
            pooled = features(**given, return_dict=True).pooler_output
            joined = pooled if isinstance(pooled, torch.Tensor) else torch.cat(pooled)
            return {self.kind + FEATURES: joined.reshape(-1, joined.shape[-1])}

        try:
            with isolated(), torch.no_grad():
                embeds = self.embedded(inputs["input_ids"])
                embeds[inputs["input_ids"] == token] = encode(example.inputs)[self.kind + FEATURES]
        except (ValueError, TypeError, AttributeError, RuntimeError):
            return None
        is_right = torch.allclose(embeds, self.call.arguments[EMBEDS], atol=1e-6)
        return Part(_FILES[self.kind], model, encode, example) if is_right else None

    def _prompt_encoder(self) -> Part:
        """All that the model does before its language model, but for looking tokens up."""
        model, table = self.checkpoint.model, self.checkpoint.model.get_input_embeddings()

        def encode(inputs: Tensors) -> Tensors:
            def looked_up(_: object, __: object, result: torch.Tensor) -> torch.Tensor:
                return inputs[EMBEDS].clone() if result.ndim == 3 else result

            given = {x: inputs[x] for x in inputs if x != EMBEDS} | self._positions(inputs)
            with table.register_forward_hook(looked_up):
                arguments = self.call.arguments_in(lambda: model(**given, **uncached(model)))
            return {MERGED_EMBEDS: arguments[EMBEDS]} | self.for_each_token(arguments)

        example = self.samples.example(x for x in parameters_of(model) if x in self.samples.traced)
        with torch.no_grad():
            example.add(EMBEDS, self.embedded(example.inputs["input_ids"]), TEXT_AXES)
        return Part(_FILES[self.kind], model, encode, example)

    def for_each_token(self, arguments: Arguments) -> Tensors:
        """The carried tensors as [batch, sequence, ...]. Rows of features get zeros between."""
        found: Tensors = {}
        for path, tensor in tensors_in({name: arguments[name] for name in self.carried}).items():
            if self._is_rows(path):
                places = self._places(found | _named(arguments, self.carried))
                rows, tensor = tensor, tensor.new_zeros(*places.shape, *tensor.shape[1:])
                tensor[places] = rows
            found[_name(path)] = tensor
        return found

    def restored(self, inputs: Tensors) -> Arguments:
        """The carried arguments, from what `for_each_token` has made of them."""

        def leaf(path: Path, sample: object) -> object:
            if not isinstance(sample, torch.Tensor):
                return sample
            tensor = inputs[_name(path)]
            return tensor[self._places(inputs)] if self._is_rows(path) else tensor

        return rebuilt({name: self.call.arguments[name] for name in self.carried}, leaf)

    def _is_rows(self, path: Path) -> bool:
        sample = tensors_in({path[0]: self.call.arguments[str(path[0])]})[path]
        return sample.shape[:2] != self.samples.traced["input_ids"].shape

    def _places(self, tensors: Tensors) -> torch.Tensor:
        """The carried mask that says which tokens the rows are for."""
        samples = _named(self.call.arguments, self.carried)
        shape = self.samples.traced["input_ids"].shape
        counts = {len(x) for x in samples.values() if x.ndim and x.shape[:2] != shape}
        for name, sample in samples.items():
            is_mask = sample.dtype == torch.bool and sample.shape[:2] == shape
            if is_mask and counts == {int(_of_tokens(sample).sum())}:
                return _of_tokens(tensors[name])
        carried = " and ".join(self.carried)
        raise not_split(f"its language model takes {carried}, and not for each token")


def modalities_of(checkpoint: Checkpoint, request: Request) -> list[Modality]:
    """There are none for a model of text, or if only its text part is asked for."""
    model = checkpoint.model
    is_asked = not request.tasks or checkpoint.task in (*MEDIA_TASKS.values(), "speech-to-text")
    is_decoder = model.can_generate() and not model.config.is_encoder_decoder
    kinds = [kind for kind in MEDIA_TASKS if kind in model.input_modalities]
    if not (is_asked and is_decoder and kinds and has_preprocessor(checkpoint)):
        return []
    if checkpoint.dynamic_axes:
        raise HubError("bad-call", "each axis that the model's processor varies is dynamic already")
    with reading(checkpoint.folder):
        processor = load_preprocessor(AutoProcessor, checkpoint)
    found: list[Modality] = []
    failures: dict[str, str] = {}
    for kind in (kind for kind in kinds_of(processor) if kind in kinds):
        try:
            samples = samples_of(processor, kind, placeholder_of(model.config, kind))
            modality = Modality(checkpoint, kind, samples)
            if found:  # the first kind is of use without this one, so it is traced for a trial
                encoder = modality.encoder()
                outputs_of(checkpoint, encoder.function, encoder.example.inputs)
            found.append(modality)
        except OnnxsmithError as error:
            if not found:
                raise
            failures[kind] = error.diagnostics[0].message
        except Exception as error:  # a checkpoint may lack a tower that its class can have
            failures[kind] = f"transformers fails on a sample {kind} input with {error!r}"
    if not found:
        raise not_split(next(iter(failures.values()), "its processor takes neither"))
    for kind, reason in failures.items():
        warn_of_limit(f"it takes no {kind} input, as {reason}")
    if "video" in model.input_modalities:
        warn_of_limit("it takes no video")
    return found


def _without_empty_inputs(part: Part) -> Function:
    """Where the processor leaves an input out, the graph gets it empty."""
    axes = part.example.axes
    optional = [name for name in axes if axes[name].get(0, "").startswith(OPTIONAL)]

    def encode(inputs: Tensors) -> Tensors:
        empty = [name for name in optional if inputs[name].shape[0] == 0]
        return part.function({name: x for name, x in inputs.items() if name not in empty})

    return encode


def _of_one_row(part: Part, error: Exception) -> Part | None:
    """For a model whose Python goes through the rows in a way that cannot be traced."""
    labels = {axes.get(0) for axes in part.example.axes.values()}
    is_from_loop = isinstance(error, ExportError) and error.code in FROM_LOOPS
    if not is_from_loop or len(labels) > 1 or None in labels:
        return None
    warn_of_limit(f"{part.file} takes one row a call, as the loop over them cannot be exported")
    example = Example()
    for name, tensor in part.example.inputs.items():
        axes = {axis: label for axis, label in part.example.axes[name].items() if axis}
        example.add(name, tensor[:1], axes)
    return part._replace(example=example)


def _name(path: Path) -> str:
    return ".".join(map(str, path))


def _named(arguments: Mapping[str, object], names: Sequence[str]) -> Tensors:
    return {_name(path): x for path, x in tensors_in({x: arguments[x] for x in names}).items()}


def _of_tokens(mask: torch.Tensor) -> torch.Tensor:
    """A mask may be repeated along the embedding."""
    return mask if mask.ndim == 2 else mask.flatten(2)[..., 0]
