"""The settings of operators that slide over spatial axes, such as convolution and pooling."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypedDict

from onnxsmith.exporter.operators.support.shapes import rank
from onnxsmith.ir import Dim, Value, dims
from onnxsmith.ops import op

Dims = Sequence[Dim]


class Attributes(TypedDict, total=False):
    """Those of ONNX's convolution and pooling operators. None leaves one out."""

    kernel_shape: Dims | None
    strides: Dims | None
    pads: Dims | None
    dilations: Dims | None
    output_padding: Dims | None
    group: int
    ceil_mode: int | None


def per_axis(given: Dim | Dims, count: int) -> list[Dim]:
    """Torch lets one number stand for every spatial axis."""
    listed = list(given) if isinstance(given, Sequence) else [given]
    return listed * count if len(listed) == 1 else listed


def is_static(*lists: Dims) -> bool:
    return all(isinstance(size, int) for sizes in lists for size in sizes)


def sizes_attribute(sizes: Dims, default: int | None = None) -> list[int] | None:
    """Dims for an attribute, which is left out if all have the default."""
    return None if all(size == default for size in sizes) else list(map(dims.static, sizes))


def with_batch_axis(x: Value, count: int, build: Callable[[Value], Value]) -> Value:
    """Build on a batch of `count` spatial axes, where torch also takes a single sample."""
    return build(x) if rank(x) == count + 2 else op.Squeeze(build(op.Unsqueeze(x, [0])), [0])
