"""An adapter's settings, and whether they allow it to be merged."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, reading
from onnxsmith.hub.tasks import FEATURES

_TASKS = {
    "CAUSAL_LM": "text-generation",
    "SEQ_2_SEQ_LM": "text2text-generation",
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "FEATURE_EXTRACTION": FEATURES,
}
# These are followed, or show in the saved weights, or matter only to training. Any other setting
# that is switched on may change what the weights mean.
_UNDERSTOOD = """
    peft_type peft_version task_type auto_mapping base_model_name_or_path revision inference_mode
    r rank_pattern lora_alpha alpha_pattern use_rslora use_dora lora_bias bias fan_in_fan_out
    target_modules exclude_modules layers_to_transform layers_pattern modules_to_save
    ensure_weight_tying modules_to_tie target_modules_to_tie
    init_lora_weights lora_dropout eva_config velora_config megatron_core qalora_group_size
    runtime_config merge_weights
""".split()  # noqa: SIM905
# The others, such as PiSSA, also take something out of the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica")


@dataclass(frozen=True)
class Adapter:
    folder: Path
    weights: Path
    settings: dict[str, Any]

    @property
    def task(self) -> str | None:
        return _TASKS.get(self.settings.get("task_type") or "")

    @property
    def class_name(self) -> str:
        """That of the model it was trained on, which peft notes if there is no task."""
        return (self.settings.get("auto_mapping") or {}).get("base_model_class") or ""

    def scale(self, module: str, rank: int) -> float:
        patterns = self.settings.get("alpha_pattern") or {}
        own = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(own, self.settings.get("lora_alpha", 8))
        return alpha / (math.sqrt(rank) if self.settings.get("use_rslora") else rank)

    def has_own_copy(self, weight: str) -> bool:
        """Whether the weight is in a module that was copied for training, and so is not tied."""
        modules = self.settings.get("modules_to_save") or ()
        is_copied = any(f"{module}." in weight for module in modules)
        return is_copied and not self.settings.get("ensure_weight_tying")


def read_adapter(folder: Path) -> Adapter:
    with reading(folder):
        settings = read_json(folder / ADAPTER_CONFIG)
        if (kind := settings.get("peft_type")) != "LORA":
            raise unmergeable(f"its peft_type is {kind}, and only LORA is merged")
        if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise unmergeable(f"it was started with {start}, which changed the base's weights too")
        if unknown := [
            name for name, value in settings.items() if value and name not in _UNDERSTOOD
        ]:
            raise unmergeable(f"it uses {unknown[0]}")
    for name in ADAPTER_WEIGHTS:
        if (folder / name).is_file():
            return Adapter(folder, folder / name, settings)
    raise HubError("model-unreadable", f"the adapter in {folder} has no {ADAPTER_WEIGHTS[0]}")


def unmergeable(why: str, fix: str | None = None) -> HubError:
    return HubError(
        "adapter-unmergeable",
        f"the adapter cannot be merged: {why}",
        fix=fix or "if peft's merge_and_unload can merge it, save the result and export that",
    )
