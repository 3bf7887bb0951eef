"""Pretrained models with real inputs, for inference.py. The weights are downloaded.

The data is a folder with `reviews.txt` (SST-2's development sentences), `paragraphs.txt`
(WikiText-2's test paragraphs) and `images/` (ImageNet pictures of 256 by 256 pixels).
"""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()


@dataclass
class Deployment:
    """`items` are timed, and `samples` are other ones, to calibrate on."""

    kind: str
    model: torch.nn.Module
    items: list[Any]
    samples: list[Any]
    collate: Callable[[list[Any]], dict[str, torch.Tensor]]
    axes: dict[str, dict[int, str]]
    transformer: str | None  # the model type that the runtime's optimizer is told
    length: Callable[[Any], int] = len


class Text(torch.nn.Module):
    """Gives a classifier's logits, or else the mean of the tokens that are not padding."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        result = self.model(input_ids=input_ids, attention_mask=attention_mask)
        if "logits" in result:
            return result.logits
        mask = attention_mask.unsqueeze(-1).float()
        mean = (result.last_hidden_state * mask).sum(1) / mask.sum(1).clamp(min=1e-9)
        return torch.nn.functional.normalize(mean, dim=1)


class Picture(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixel_values: torch.Tensor) -> torch.Tensor:
        result = self.model(pixel_values=pixel_values)
        return result.logits if "logits" in result else result.pooler_output


def text(name: str, head: Any, file: Path, count: int, seed: int = 0) -> Deployment:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    lines = file.read_text(encoding="utf-8").splitlines()
    random.Random(seed).shuffle(lines)
    axes = {key: {0: "batch", 1: "sequence"} for key in ("input_ids", "attention_mask")}

    def collate(items: list[str]) -> dict[str, torch.Tensor]:
        made = tokenizer(items, padding=True, truncation=True, max_length=384, return_tensors="pt")
        return {key: made[key] for key in axes}

    def length(item: str) -> int:
        return collate([item])["input_ids"].numel()

    model = Text(head.from_pretrained(name)).eval()
    return Deployment("text", model, lines[:count], lines[-64:], collate, axes, "bert", length)


def image(
    name: str, head: Any, folder: Path, transformer: str | None, count: int, seed: int = 0
) -> Deployment:
    files = sorted(folder.glob("*.jpg"))
    random.Random(seed).shuffle(files)
    mean, deviation = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

    def collate(items: list[Path]) -> dict[str, torch.Tensor]:
        pixels = np.stack([np.asarray(Image.open(file))[16:240, 16:240] for file in items]) / 255
        scaled = torch.from_numpy((pixels - mean) / deviation).float()
        return {"pixel_values": scaled.permute(0, 3, 1, 2).contiguous()}

    model, axes = Picture(head.from_pretrained(name)).eval(), {"pixel_values": {0: "batch"}}
    return Deployment("image", model, files[:count], files[-32:], collate, axes, transformer)


CASES = {
    "minilm": lambda data: text(
        "sentence-transformers/all-MiniLM-L6-v2",
        transformers.AutoModel,
        data / "paragraphs.txt",
        96,
    ),
    "sentiment": lambda data: text(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        transformers.AutoModelForSequenceClassification,
        data / "reviews.txt",
        160,
    ),
    "resnet50": lambda data: image(
        "microsoft/resnet-50",
        transformers.AutoModelForImageClassification,
        data / "images",
        None,
        48,
    ),
    "vit": lambda data: image(
        "google/vit-base-patch16-224",
        transformers.AutoModelForImageClassification,
        data / "images",
        "vit",
        16,
    ),
}
