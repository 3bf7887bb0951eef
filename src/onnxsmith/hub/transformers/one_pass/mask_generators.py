"""Models that segment what a prompt points at, as SAM does: an image encoder and a decoder.

The names are those that transformers.js sends. To a model with one feature map it sends boxes only
if there are any, so there the boxes need a second decoder. To one with several it sends empty ones.
"""

from __future__ import annotations

import numpy as np
import torch
from transformers import PreTrainedModel

from onnxsmith.hub.parts import BATCH, BOXES, POINTS, Example, Function, Part, Tensors
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.inputs.examples import example_for, parameters_of
from onnxsmith.hub.transformers.inputs.preprocessors import noise
from onnxsmith.hub.transformers.one_pass.composites import Arrays, Route, Run, Split
from onnxsmith.hub.transformers.outputs import outputs_of, require_trained

_ENCODER, _DECODER = "vision_encoder.onnx", "prompt_encoder_mask_decoder.onnx"
_BOX_DECODER = "prompt_encoder_mask_decoder_with_boxes.onnx"
_EMBEDDINGS, _POSITIONS = "image_embeddings", "image_positional_embeddings"
_POINTS, _LABELS, _BOXES = "input_points", "input_labels", "input_boxes"
_PROMPTS = "point_batch_size"


def takes_prompts(model: PreTrainedModel) -> bool:
    names = {"pixel_values", _EMBEDDINGS, _POINTS, _LABELS, _BOXES}
    return hasattr(model, "get_image_embeddings") and names.issubset(parameters_of(model))


def encoder_and_decoder(checkpoint: Checkpoint) -> Split:
    """The examples are of one picture: at its full size, each takes gigabytes to verify."""
    model, pictures = checkpoint.model, example_for(checkpoint)
    pictures.inputs = {name: x[:1] for name, x in pictures.inputs.items()}
    encoder = Part(_ENCODER, model, _encoding(model), pictures)
    embedded = outputs_of(checkpoint, encoder.function, pictures.inputs)
    embeddings = {name: noise(*output.blank.shape) for name, output in embedded.items()}
    prompts = _prompts(min(pictures.inputs["pixel_values"].shape[-2:]))
    points = {name: prompts[name] for name in (_POINTS, _LABELS)}
    decoders = (
        {_DECODER: points, _BOX_DECODER: prompts} if _POSITIONS in embedded else {_DECODER: prompts}
    )
    parts = [
        Part(file, model, _decoding(model), _example(given, embeddings))
        for file, given in decoders.items()
    ]
    decoded = outputs_of(checkpoint, parts[-1].function, parts[-1].example.inputs)
    for output in (*embedded.values(), *decoded.values()):
        require_trained(checkpoint, output)
    return Split([encoder, *parts], list(decoders), [_route(model, pictures, prompts, decoders)])


def _encoding(model: PreTrainedModel) -> Function:
    """A tuple from `get_image_embeddings` holds an argument of `forward` in each place."""
    arguments = [name for name in parameters_of(model) if name.endswith("_embeddings")]

    def encode(inputs: Tensors) -> Tensors:
        result = model.get_image_embeddings(**inputs)
        outputs: Tensors = {}
        for name, value in zip(arguments, result if isinstance(result, tuple) else [result]):
            if isinstance(value, torch.Tensor):
                outputs[name] = value
            else:
                outputs |= {f"{name}.{level}": tensor for level, tensor in enumerate(value)}
        if _EMBEDDINGS in outputs:
            positions = model.get_image_wide_positional_embeddings()
            outputs[_POSITIONS] = positions.repeat(outputs[_EMBEDDINGS].shape[0], 1, 1, 1)
        return outputs

    return encode


def _decoding(model: PreTrainedModel) -> Function:
    def decode(inputs: Tensors) -> Tensors:
        """The model has the positions itself. An empty prompt is one that is not given."""
        arguments = _nested({name: x for name, x in inputs.items() if name != _POSITIONS})
        points, labels, boxes = inputs[_POINTS], inputs[_LABELS], inputs.get(_BOXES)
        if boxes is not None and boxes.shape[1] == 0:
            boxes = arguments[_BOXES] = None
        if boxes is not None and points.shape[2] == 0:
            arguments[_POINTS] = arguments[_LABELS] = None
        else:
            torch._check(labels.shape[1] == points.shape[1], lambda: "each point needs a label")
        return _masks(model, arguments)

    return decode


def _masks(model: PreTrainedModel, arguments: dict[str, object]) -> Tensors:
    return {name: x for name, x in model(**arguments).items() if isinstance(x, torch.Tensor)}


def _nested(inputs: Tensors) -> dict[str, object]:
    """The inputs `name.0`, `name.1` and so on become one list."""
    lists: dict[str, list[torch.Tensor]] = {}
    for name in (name for name in inputs if "." in name):
        lists.setdefault(name.partition(".")[0], []).append(inputs[name])
    return {**{name: x for name, x in inputs.items() if "." not in name}, **lists}


def _prompts(side: int) -> Tensors:
    """Two prompts, each with a box and every kind of label that a processor gives."""
    random = np.random.default_rng(0)
    points, corners = (random.random((1, 2, n, 2), np.float32) * side for n in (4, 2))
    return {
        _POINTS: torch.from_numpy(points),
        _LABELS: torch.tensor([1, 0, -1, -10]).repeat(1, 2, 1),
        _BOXES: torch.from_numpy(np.sort(corners, 2).reshape(1, 2, 4)),
    }


def _example(prompts: Tensors, embeddings: Tensors) -> Example:
    if _BOXES in prompts:  # where there are no points, their other axes say nothing
        axes = {_POINTS: {1: _PROMPTS, 2: POINTS}, _LABELS: {1: "label_batch_size", 2: POINTS}}
    else:
        axes = {name: {1: _PROMPTS, 2: "nb_points_per_image"} for name in prompts}
    axes[_BOXES] = {1: BOXES}
    example = Example()
    for name, tensor in (prompts | embeddings).items():
        example.add(name, tensor, {0: BATCH} | axes.get(name, {}))
    return example


def _route(
    model: PreTrainedModel, pictures: Example, prompts: Tensors, decoders: dict[str, Tensors]
) -> Route:
    """The picture goes through the encoder, and on to each decoder."""

    def by_model(inputs: Tensors) -> Tensors:
        results: Tensors = {}
        for file, given in decoders.items():
            masks = _masks(model, {name: inputs[name] for name in (*pictures.inputs, *given)})
            results |= {f"{name} of {file}": x for name, x in masks.items()}
        return results

    def by_graphs(run: Run, feeds: Arrays) -> Arrays:
        feeds = feeds | run(_ENCODER, feeds)
        return {f"{name} of {file}": x for file in decoders for name, x in run(file, feeds).items()}

    return Route("the masks of a picture", pictures.inputs | prompts, by_model, by_graphs)
