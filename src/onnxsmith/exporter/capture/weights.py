"""Real tensors that lie in one piece of memory, such as a cache and the views of its halves."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.torch_internals import base_of, torch


def extent(tensor: torch.Tensor) -> range:
    """The addresses from its first element to its last. A tensor without memory has none."""
    start = 0 if tensor.is_meta or not tensor.numel() else tensor.data_ptr()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(start, start + span * tensor.element_size()) if start else range(0)


def overlap(first: torch.Tensor, second: torch.Tensor) -> bool:
    a, b = extent(first), extent(second)
    return first.device == second.device and max(a.start, b.start) < min(a.stop, b.stop)


def covers(whole: torch.Tensor, part: torch.Tensor) -> bool:
    a, b = extent(whole), extent(part)
    return overlap(whole, part) and a.start <= b.start and b.stop <= a.stop


def common_base(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """A contiguous tensor that holds them all: one of the model's own, if it has one."""
    for candidate in (*tensors, *map(base_of, tensors)):
        if candidate.is_contiguous() and all(covers(candidate, each) for each in tensors):
            return candidate
    first = min(tensors, key=lambda tensor: extent(tensor).start)
    size = max(extent(tensor).stop for tensor in tensors) - extent(first).start
    return first.as_strided([size // first.element_size()], [1])
