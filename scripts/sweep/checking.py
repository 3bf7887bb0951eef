"""Running exported files as their users do, in bare sessions, and comparing them with PyTorch.

Nothing here uses onnxsmith, so that a fault there cannot hide itself.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime
import torch

Tensors = dict[str, torch.Tensor]
_TOLERANCE = 1e-3  # of the largest value
_PAST, _PRESENT = "past_key_values.", "present."


class Mismatch(Exception):
    """The export runs, and does not give PyTorch's result."""


class Graph:
    def __init__(self, file: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
        self.inputs = {value.name: value for value in self._session.get_inputs()}

    def run(self, available: Mapping[str, torch.Tensor]) -> Tensors:
        """It takes those of the `available` tensors that it has inputs for."""
        feeds = {name: available[name].numpy() for name in self.inputs}
        results = map(torch.from_numpy, self._session.run(None, feeds))
        return dict(zip((value.name for value in self._session.get_outputs()), results))

    def empty_cache(self, rows: int) -> Tensors:
        def empty(value: onnxruntime.NodeArg) -> torch.Tensor:
            sizes = [size if isinstance(size, int) else 0 for size in value.shape[1:]]
            dtype = value.type.removeprefix("tensor(").removesuffix(")")
            return torch.zeros(rows, *sizes, dtype=getattr(torch, dtype))

        return {name: empty(value) for name, value in self.inputs.items() if _PAST in name}


def next_cache(outputs: Tensors) -> Tensors:
    """What a step hands on. After the first, that of cross-attention is empty and not taken."""
    return {
        name.replace(_PRESENT, _PAST): tensor
        for name, tensor in outputs.items()
        if name.startswith(_PRESENT) and (tensor.numel() or ".encoder." not in name)
    }


def require_close(what: str, got: torch.Tensor, wanted: torch.Tensor) -> None:
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        found, expected = (f"{x.dtype}{list(x.shape)}" for x in (got, wanted))
        raise Mismatch(f"{what} is {found}, not {expected}")
    values = wanted.detach().double().numpy()
    scale = np.abs(values[np.abs(values) < 1e30]).max(initial=0)  # masks hold the lowest float
    margin = _TOLERANCE * scale if wanted.is_floating_point() else 0
    if not (close := np.isclose(got.double().numpy(), values, 1e-6, margin, equal_nan=True)).all():
        raise Mismatch(f"{what} differs in {np.sum(~close)} of {close.size} values")


def require_informative(*wanted: torch.Tensor) -> None:
    """A reference of NaN or of one value would let a wrong export pass."""
    if any(x.isnan().any() or (x.numel() > 1 and x.min() == x.max()) for x in wanted):
        raise ValueError("PyTorch's result is constant or NaN")
