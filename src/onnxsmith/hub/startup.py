"""Importing transformers' index of models without reading their sources a second time."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import transformers
from transformers.utils import import_utils

_SCAN = "create_import_structure_from_path"


def import_model_index() -> None:
    """`transformers` has just scanned 1,700 files for it, which takes a third of a second.

    `transformers.models` would repeat that, as it names the folder in a way that misses the cache.
    """
    if (scan := getattr(import_utils, _SCAN, None)) is None:
        return
    folder = Path(transformers.__file__).with_name("models")

    def scan_once(path: str) -> Any:
        return scan(folder if Path(path) == folder / "__init__.py" else path)

    with mock.patch.object(import_utils, _SCAN, scan_once):
        import_module("transformers.models")
