"""Operators that make tensors of sizes, or ranges whose ends come from data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.proxies.numbers import from_torch
from onnxsmith.exporter.proxies.tensors import scalar_tensor
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.sizes import scalars


@decomposes(aten._shape_as_tensor)
def shape_as_tensor(x: Tensor) -> Tensor:
    sizes = [scalar_tensor(size, torch.int64) for size in x.shape]
    return torch.stack(sizes) if sizes else torch.zeros(0, dtype=torch.int64)


@decomposes(aten.meshgrid)
def meshgrid(tensors: Sequence[Tensor], *, indexing: str = "ij") -> list[Tensor]:
    """Torch's own needs plain sizes."""
    axes = list(range(len(tensors)))
    if indexing == "xy":
        axes[:2] = axes[1::-1]
    shape = [tensors[axis].numel() for axis in axes]
    return [
        x.reshape([x.numel() if other == axis else 1 for other in range(len(axes))]).expand(shape)
        for x, axis in zip(tensors, axes)
    ]


@decomposes(aten._dim_arange)
def dim_arange(like: Tensor, dim: int) -> Tensor:
    return torch.arange(like.shape[dim])


@decomposes(aten.arange.default, aten.arange.start, aten.arange.start_step)
def arange(*given: float, dtype: torch.dtype | None = None, **placement: object) -> Tensor:
    """Torch rejects a range that runs backwards, so its ends cannot be guessed. Its length can."""
    floats = [from_torch(number) for number in given if isinstance(number, torch.SymFloat)]
    if not any(isinstance(leaf, scalars.Datum) for x in floats for leaf in scalars.leaves(x)):
        return NotImplemented
    start, end = (0, given[0]) if len(given) == 1 else given[:2]
    step = given[2] if len(given) == 3 else 1
    if dtype == torch.int64:  # torch truncates the arguments for this type alone
        start, end, step = map(torch.sym_int, (start, end, step))
    steps = torch.arange(torch.sym_max(math.ceil((end - start) / step), 0)).double()
    return (steps * step + start).to(dtype or torch.get_default_dtype())
