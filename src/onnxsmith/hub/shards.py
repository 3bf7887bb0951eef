"""A checkpoint's safetensors files as NumPy arrays. Nothing here waits for torch to be imported."""

from __future__ import annotations

import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from safetensors import safe_open

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.fetching import read_json, reading, weight_files
from onnxsmith.ir import DataType
from onnxsmith.ir.io.mapped import MappedFile
from onnxsmith.ir.tensors import Array

# Checkpoints with more weights than this are streamed, unless the caller decides.
STREAMED_ABOVE = 2 * 10**9
_TYPES = {
    "F64": DataType.DOUBLE,
    "F32": DataType.FLOAT,
    "F16": DataType.FLOAT16,
    "BF16": DataType.BFLOAT16,
    "F8_E4M3": DataType.FLOAT8E4M3FN,
    "F8_E4M3FNUZ": DataType.FLOAT8E4M3FNUZ,
    "F8_E5M2": DataType.FLOAT8E5M2,
    "F8_E5M2FNUZ": DataType.FLOAT8E5M2FNUZ,
    "F8_E8M0": DataType.FLOAT8E8M0,
    "C64": DataType.COMPLEX64,
    "BOOL": DataType.BOOL,
    **{f"I{bits}": DataType[f"INT{bits}"] for bits in (8, 16, 32, 64)},
    **{f"U{bits}": DataType[f"UINT{bits}"] for bits in (8, 16, 32, 64)},
}
_NARROW_FLOATS = [x.numpy() for name, x in _TYPES.items() if name.startswith(("F8", "F16", "BF"))]


class Weights:
    """`streamed` has the arrays that stay in their files, and `widened` those that are loaded.

    Where both are empty, it is left to transformers to read the folder.
    """

    def __init__(self, stored: dict[str, Array], stream: bool, pool: ThreadPoolExecutor) -> None:
        self.streamed = stored if stream else {}
        self._jobs: dict[str, tuple[Array, Future[Array]]] = {}
        if not stream and any(array.dtype in _NARROW_FLOATS for array in stored.values()):
            self._jobs = {name: (x, pool.submit(_widened, x)) for name, x in stored.items()}

    def widened(self) -> dict[str, Array]:
        """What the other thread has not reached is converted here, from the far end."""
        jobs, self._jobs = self._jobs, {}
        own = {name: _widened(x) for name, (x, job) in reversed(jobs.items()) if job.cancel()}
        return {name: own[name] if name in own else job.result() for name, (_, job) in jobs.items()}


@contextmanager
def opened(folder: Path, stream: bool | None) -> Iterator[Weights]:
    """16-bit weights become float32 in the background, while torch and transformers load."""
    with reading(folder):
        settings = read_json(folder / "config.json")
        is_ours = stream is not False and _is_plain(settings)
        stored = mapped(weight_files(folder)) if is_ours else {}
    if stream and not stored:
        raise HubError("model-unsupported", "only plain safetensors checkpoints can be streamed")
    if stream is None:
        stream = sum(array.size for array in stored.values()) > STREAMED_ABOVE
    if not stream and "auto_map" in settings:  # its own code may want to see the folder
        stored = {}
    pool = ThreadPoolExecutor(1)
    try:
        yield Weights(stored, stream, pool)
    finally:
        pool.shutdown(cancel_futures=True)


def _is_plain(settings: dict[str, object]) -> bool:
    """Whether the files of the customary names are the weights, and all of them."""
    return not (settings.get("transformers_weights") or settings.get("quantization_config"))


def mapped(files: list[Path]) -> dict[str, Array]:
    """Nothing is read but the headers. Safetensors' own views are not mapped on every system."""
    arrays = {}
    for path in files:
        with safe_open(path, "numpy"):  # checks the header against the file
            data = MappedFile(path).view()
        start = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(bytes(data[8:start]))
        entries.pop("__metadata__", None)
        for name, entry in entries.items():
            if entry["dtype"] not in _TYPES:  # of under 8 bits, which is left to transformers
                return {}
            first, last = entry["data_offsets"]
            dtype = _TYPES[entry["dtype"]].numpy()
            array = np.frombuffer(data[start + first : start + last], dtype)
            arrays[name] = array.reshape(entry["shape"])
    return arrays


def _widened(array: Array) -> Array:
    """Always a copy, since a model may write to its weights, and the files are read-only."""
    return array.astype(np.float32 if array.dtype in _NARROW_FLOATS else array.dtype)
