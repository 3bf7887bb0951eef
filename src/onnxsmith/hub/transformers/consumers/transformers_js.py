"""What transformers.js reads from `config.json`."""

from __future__ import annotations

import glob
from collections.abc import Iterable, Mapping
from pathlib import Path

from transformers import PreTrainedConfig

from onnxsmith.hub.fetching import read_json, write_json
from onnxsmith.hub.layout import FLOAT, WEB_CONFIG_KEY, WEB_NAMES


def write_config(
    config: PreTrainedConfig, graphs: Iterable[str], precision: str | None, folder: Path
) -> None:
    """`precision` is what it loads unless it is told otherwise."""
    settings: dict[str, object] = {"dtype": WEB_NAMES[precision or FLOAT].dtype}
    data_files = {
        Path(name).name: count
        for name in graphs
        if (count := len(list(folder.glob(f"{glob.escape(name)}_data*"))))
    }
    if data_files:
        settings["use_external_data_format"] = data_files
    complete = _with_defaults(read_json(folder / "config.json"), config.to_dict())
    write_json(folder / "config.json", complete | {WEB_CONFIG_KEY: settings})


def _with_defaults(stored: Mapping[str, object], full: Mapping[str, object]) -> dict[str, object]:
    """It knows no default for a count or a flag that a file leaves out, as t5-small's does."""
    complete = dict(stored)
    for name, value in full.items():
        if isinstance(value, int):
            complete.setdefault(name, value)
        elif isinstance(value, dict) and isinstance(inner := stored.get(name), dict):
            complete[name] = _with_defaults(inner, value) if "model_type" in value else inner
    return complete
