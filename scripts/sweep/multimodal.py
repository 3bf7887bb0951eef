"""Models that read pictures or sounds: their graphs together, against transformers' `generate`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoProcessor, PreTrainedConfig

from onnxsmith.hub import generate
from onnxsmith.hub.generation.decoding import Decoding
from onnxsmith.hub.generation.media import completed

from .checking import Graph, Mismatch, Tensors, require_close, require_informative
from .tiny_multimodal import requests, save_tiny, tiny_config
from .trial import Check, Task

_STEPS = 4
# Batches of rows of pictures' sizes, or of sounds' seconds. The export has seen none of them.
_PICTURES = ([[(75, 110)]], [[(200, 90), (60, 64)], [(130, 330)]])
_SOUNDS = ([[1.4]], [[0.8, 2.3], [3.1]])


def task_for(name: str, classes: dict[str, str], hears: bool) -> Task:
    def configs(architecture: str) -> Iterator[PreTrainedConfig]:
        yield tiny_config(architecture, classes[architecture])

    return Task(name, classes, partial(_prepare, hears=hears), configs, needs="torchvision")


def _prepare(config: PreTrainedConfig, source: Path, hears: bool) -> Check:
    save_tiny(config, source)
    kind = getattr(transformers, config.architectures[0])
    model = kind.from_pretrained(source, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(source)
    single, batch = _SOUNDS if hears else _PICTURES
    cases = [_case(model, processor, single, hears)]
    for rows in (batch, [row[:1] for row in batch], batch[-1:]):  # as far as the model takes them
        try:
            cases.append(_case(model, processor, rows, hears))
            break
        except Exception as error:
            print(f"PyTorch refuses {rows}: {error!r}")

    def check(folder: Path) -> None:
        for inputs, result in cases:
            _check(folder, inputs, result)

    return check


def _case(model: Any, processor: Any, rows: list[list[Any]], hears: bool) -> tuple[Tensors, Any]:
    batch = requests(processor, [], rows) if hears else requests(processor, rows, [])
    tensors = {x: torch.as_tensor(y) for x, y in batch.items() if y is not None and x != "labels"}
    inputs = {name: x.float() if x.is_floating_point() else x for name, x in tensors.items()}
    if not any(x.is_floating_point() for x in inputs.values()):
        raise ValueError("the processor gives no picture or sound")
    options = {
        "do_sample": False,
        "num_beams": 1,
        "max_new_tokens": _STEPS,
        "min_new_tokens": _STEPS,
    }
    result = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    require_informative(*result.logits)
    return inputs, result


def _check(folder: Path, inputs: Tensors, result: Any) -> None:
    arrays = {name: x.numpy() for name, x in inputs.items()}
    wanted = result.sequences[:, -_STEPS:].numpy()
    tokens = generate(folder, arrays, _STEPS, min_new_tokens=_STEPS)
    if (config := AutoConfig.from_pretrained(folder)).is_encoder_decoder:
        ids, mask = result.sequences[:, :-_STEPS].numpy(), None
    else:
        ids, mask = arrays["input_ids"], arrays["attention_mask"]
        has_axes = _has_position_axes(folder)
        arrays = completed(config, arrays, has_axes)
    decoding = Decoding(folder, arrays)
    for step, logits in enumerate(result.logits):
        got = decoding.step(wanted[:, step - 1 : step]) if step else decoding.step(ids, mask)
        require_close(f"the logits of step {step + 1}", torch.from_numpy(got), logits)
    if not np.array_equal(tokens, wanted):
        raise Mismatch("generate gives other tokens")


def _has_position_axes(folder: Path) -> bool:
    positions = Graph(folder / "decoder_model_merged.onnx").inputs.get("position_ids")
    return positions is not None and len(positions.shape) > 2
