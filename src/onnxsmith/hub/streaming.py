"""Weights that stay in their safetensors files, and pass for float32 tensors.

Transformers builds the module on the meta device and puts these in it. Their bytes are read when
the ONNX file is written, a chunk at a time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from onnxsmith import ir
from onnxsmith.exporter.inputs import containers
from onnxsmith.exporter.tensors import TORCH_TYPES, data_type, from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import make_wrapper, no_torch_function, schema_of
from onnxsmith.ir import DataType
from onnxsmith.ir.deferred import elementwise

_SAME = {"alias", "detach", "clone"}
# With these, transformers merges and splits the weights of a checkpoint as it loads them.
_REARRANGING = {"cat", "stack", "split", "split_with_sizes", "transpose", "permute", "view"}


class Streamed(torch.Tensor):
    """An operator on it reads it into memory for that call alone."""

    stored: ir.Tensor
    widen: bool
    __torch_function__ = no_torch_function

    def __new__(cls, stored: ir.Tensor, widen: bool) -> Any:
        dtype = torch.float32 if stored.dtype.is_floating_point() else TORCH_TYPES[stored.dtype]
        self = make_wrapper(cls, stored.shape, dtype=dtype)
        self.stored, self.widen = stored, widen or stored.dtype is DataType.DOUBLE
        return self

    def onnx_weight(self) -> ir.Tensor:
        """What the file holds. The exporter casts it in the graph if its type is another."""
        if self.widen and self.dtype != TORCH_TYPES[self.stored.dtype]:
            return elementwise(lambda array: array, [self.stored], DataType.FLOAT)
        return self.stored

    def __repr__(self) -> str:
        return f"Streamed({self.stored})"

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, call = operator.overloadpacket.__name__, (args, kwargs or {})
        if name in _SAME:
            return cls(args[0].stored, args[0].widen)
        tensors = [leaf for _, leaf in containers.leaves(call) if isinstance(leaf, torch.Tensor)]
        if name in _REARRANGING and all(isinstance(tensor, cls) for tensor in tensors):
            return _rearranged(operator, call, tensors)
        if schema_of(operator).writes and isinstance(args[0], cls):
            raise RuntimeError(f"{name} changes a weight that is streamed from its file")
        return _called(operator, call, [_in_memory(tensor) for tensor in tensors])


def _in_memory(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, Streamed):
        return from_numpy(tensor.stored.numpy()).to(tensor.dtype).contiguous()
    return tensor


def _called(operator: Any, call: Any, tensors: Sequence[torch.Tensor]) -> Any:
    """The operator's result, with `tensors` in place of those of the call."""
    rest = iter(tensors)
    args, kwargs = containers.rebuilt(
        call, lambda _, x: next(rest) if isinstance(x, torch.Tensor) else x
    )
    return operator(*args, **kwargs)


def _rearranged(operator: Any, call: Any, weights: Sequence[Streamed]) -> Any:
    sources = [weight.stored for weight in weights]
    blanks = [torch.empty(x.shape, dtype=TORCH_TYPES[x.dtype], device="meta") for x in sources]

    def deferred(path: containers.Path, blank: torch.Tensor) -> Streamed:
        def compute(*arrays: Any) -> Any:
            result = _called(operator, call, [from_numpy(x).contiguous() for x in arrays])
            return to_numpy(dict(containers.leaves(result))[path])

        dtype = data_type(blank.dtype)
        return Streamed(ir.LazyTensor(compute, sources, dtype, blank.shape), weights[0].widen)

    return containers.rebuilt(_called(operator, call, blanks), deferred)
