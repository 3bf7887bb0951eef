"""Torch tensors and element types as ONNX's. Complex values get a last axis of 2."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter.torch_internals import torch, version_of
from onnxsmith.ir import DataType
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import Op

DATA_TYPES = {
    getattr(torch, dtype.numpy().name): dtype
    for dtype in DataType
    if dtype.bitwidth >= 8 and hasattr(torch, dtype.numpy().name)
}
TORCH_TYPES = {onnx: dtype for dtype, onnx in DATA_TYPES.items()}
_RAW = {1: torch.uint8, 2: torch.int16}


def data_type(dtype: torch.dtype) -> DataType:
    if dtype not in DATA_TYPES:
        message = f"ONNX has no element type for {dtype}"
        if str(dtype).startswith("torch.q"):
            message += "; quantize with PT2E, or export the fake-quantized model before convert()"
        raise ExportError("unsupported-type", message)
    return DATA_TYPES[dtype]


def to_numpy(tensor: torch.Tensor) -> Array:
    """A view of the tensor's memory, where it is on the CPU."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor)
    raw = _RAW.get(tensor.itemsize, tensor.dtype)  # torch gives NumPy no bfloat16 or float8
    return tensor.view(raw).numpy().view(data_type(tensor.dtype).numpy())


def from_numpy(array: Array) -> torch.Tensor:
    dtype = TORCH_TYPES[DataType.from_numpy(array.dtype)]
    with warnings.catch_warnings(action="ignore"):  # that the array is read-only
        raw = array.view({1: np.uint8, 2: np.int16}.get(array.itemsize, array.dtype.str))
        return torch.from_numpy(raw).view(dtype)


def evaluate_node(
    operator: Op,
    inputs: Sequence[torch.Tensor | None],
    attributes: Mapping[str, object],
    count: int,
) -> list[torch.Tensor]:
    """Run one ONNX operator on tensors."""
    arrays = [x if x is None else to_numpy(x) for x in inputs]
    results = operator(*arrays, _outputs=count, **attributes)
    return [from_numpy(np.array(result)) for result in (results if count > 1 else [results])]


class TorchTensor(ir.Tensor):
    """A weight, by reference. It refuses to be read once it has been changed in place."""

    def __init__(self, tensor: torch.Tensor, name: str | None = None) -> None:
        self.tensor = tensor.detach()
        self.name = name
        self._version = version_of(tensor)
        self.dtype = data_type(tensor.dtype.to_real() if tensor.is_complex() else tensor.dtype)
        self.shape = (*tensor.shape, 2) if tensor.is_complex() else tuple(tensor.shape)
        self.available = not tensor.is_meta

    def check_unchanged(self) -> None:
        if version_of(self.tensor) != self._version:
            raise ExportError(
                "weight-changed",
                f"the weight {self.name or self} was changed in place after the export",
                fix="call program.apply_weights(model.state_dict()), or export again",
            )

    def require_available(self) -> None:
        if not self.available:
            raise ExportError(
                "weight-missing",
                f"the weight {self.name or self} is on the meta device, so it has no values",
                fix="call program.apply_weights(state_dict), or pass export_params=False",
            )

    def numpy(self) -> Array:
        self.require_available()
        self.check_unchanged()
        return to_numpy(self.tensor)
