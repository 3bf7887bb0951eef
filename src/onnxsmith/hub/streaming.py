"""Weights that stay in their safetensors files, and pass for float32 tensors.

Transformers builds the module on the meta device and puts these in it. Their bytes are read when
the ONNX file is written, a chunk at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxsmith import ir
from onnxsmith.exporter.frontend import (
    TORCH_TYPES,
    OpOverload,
    Path,
    data_type,
    from_numpy,
    leaves,
    make_wrapper,
    no_torch_function,
    rebuilt,
    schema_of,
    to_numpy,
)
from onnxsmith.ir import DataType
from onnxsmith.ir.deferred import elementwise
from onnxsmith.ir.tensors import Array

_CAST_IN_THE_GRAPH = (DataType.FLOAT16, DataType.BFLOAT16)
_SAME = {"alias", "detach", "clone"}
# With these, transformers merges and splits the weights of a checkpoint as it loads them.
_REARRANGING = {"cat", "stack", "split", "split_with_sizes", "transpose", "permute", "view"}


class Streamed(torch.Tensor):
    """An operator on it reads it into memory for that call alone."""

    stored: ir.Tensor
    widen: bool
    __torch_function__ = no_torch_function  # type: ignore[assignment]

    def __new__(cls, stored: ir.Tensor, widen: bool) -> Streamed:
        dtype = torch.float32 if stored.dtype.is_floating_point() else TORCH_TYPES[stored.dtype]
        self = make_wrapper(cls, stored.shape, dtype=dtype)
        self.stored, self.widen = stored, widen or stored.dtype not in _CAST_IN_THE_GRAPH
        return self

    def onnx_weight(self) -> ir.Tensor:
        """What the file holds. The exporter casts it in the graph if its type is another."""
        if self.widen and self.dtype != TORCH_TYPES[self.stored.dtype]:
            return elementwise(lambda array: array, [self.stored], DataType.FLOAT)
        return self.stored

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Streamed({self.stored})"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: OpOverload,
        types: object,
        args: Any = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        name, call = operator.overloadpacket.__name__, (args, kwargs or {})
        if name in _SAME:
            return cls(args[0].stored, args[0].widen)
        tensors = [leaf for _, leaf in leaves(call) if isinstance(leaf, torch.Tensor)]
        streamed = [tensor for tensor in tensors if isinstance(tensor, cls)]
        if name in _REARRANGING and len(streamed) == len(tensors):
            return _rearranged(operator, call, streamed)
        if schema_of(operator).writes and isinstance(args[0], cls):
            raise RuntimeError(f"{name} changes a weight that is streamed from its file")
        return _called(operator, call, [_in_memory(tensor) for tensor in tensors])


def _in_memory(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Streamed):
        return from_numpy(tensor.stored.numpy()).to(tensor.dtype).contiguous()
    return tensor


def _called(operator: OpOverload, call: object, tensors: Sequence[torch.Tensor]) -> object:
    """The operator's result, with `tensors` in place of those of the call."""
    rest = iter(tensors)
    args, kwargs = rebuilt(call, lambda _, x: next(rest) if isinstance(x, torch.Tensor) else x)
    return operator(*args, **kwargs)


def _rearranged(operator: OpOverload, call: object, weights: Sequence[Streamed]) -> object:
    sources = [weight.stored for weight in weights]
    blanks = [torch.empty(x.shape, dtype=TORCH_TYPES[x.dtype], device="meta") for x in sources]

    def deferred(path: Path, blank: torch.Tensor) -> Streamed:
        def compute(*arrays: Array) -> Array:
            result = _called(operator, call, [from_numpy(x).contiguous() for x in arrays])
            return to_numpy(dict(leaves(result))[path])

        dtype = data_type(blank.dtype)
        return Streamed(ir.LazyTensor(compute, sources, dtype, blank.shape), weights[0].widen)

    return rebuilt(_called(operator, call, blanks), deferred)
