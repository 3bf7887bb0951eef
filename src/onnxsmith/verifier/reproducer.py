"""The least that shows a fault, as files to attach to a bug report."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from onnxsmith import ir
from onnxsmith.ir.io.saving import writing
from onnxsmith.verifier.archives import write_arrays
from onnxsmith.verifier.trials import Feeds


def write_reproducer(
    artifacts_dir: str | os.PathLike[str],
    models: Mapping[str, ir.Model],
    arrays: Mapping[str, Feeds],
) -> Path:
    """Write NAME.onnx and NAME.npz files into a new folder in `artifacts_dir`."""
    with writing(artifacts_dir):
        os.makedirs(artifacts_dir, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix="onnxsmith-reproducer-", dir=artifacts_dir))
        for name, model in models.items():
            ir.save(model, folder / f"{name}.onnx")
        for name, named in arrays.items():
            write_arrays(folder / f"{name}.npz", named)
    return folder
