"""Operators that hand Python a number, or whose result's rank depends on a size."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.operators.tracing import current_tracer
from onnxsmith.exporter.proxies.numbers import PLAIN_EXAMPLES, Number, Size, from_torch
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import Tensor, insist, torch, untraced


@decomposes(aten.item, aten._local_scalar_dense)
def item(x: Tensor) -> Number:
    tracer = current_tracer()
    if (value := tracer.memory.value_of(x)) is not None:
        with untraced():
            return value.item()
    if x.is_complex():
        raise tracer.error("unsupported-type", "a complex tensor is made a Python number")
    insist(x.numel() == 1, "only a tensor of one element can become a Python number")
    return tracer.number_in(x)


@decomposes(aten.is_nonzero)
def is_nonzero(x: Tensor) -> bool:
    return bool((x if x.dtype == torch.bool else x != 0).item())


@decomposes(aten.is_same_size)
def is_same_size(x: Tensor, y: Tensor) -> bool:
    return x.ndim == y.ndim and all(a == b for a, b in zip(x.shape, y.shape))


@decomposes(aten.equal)
def equal(x: Tensor, y: Tensor) -> bool:
    return is_same_size(x, y) and bool((x == y).all())


@decomposes(aten.allclose)
def allclose(
    x: Tensor, y: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(torch.isclose(x, y, rtol, atol, equal_nan).all())


@decomposes(aten.sym_size, aten.size)
def size(x: Tensor, *dim: int) -> object:
    return x.size(*dim)


@decomposes(aten.sym_stride, aten.stride)
def stride(x: Tensor, *dim: int) -> object:
    return x.stride(*dim)


@decomposes(aten.sym_numel, aten.numel)
def numel(x: Tensor) -> Size:
    return x.numel()


@decomposes(
    aten.result_type, aten.can_cast, aten.promote_types, aten._has_compatible_shallow_copy_type
)
def type_question(*args: object) -> object:
    operator = current_tracer().decomposing[-1]
    with untraced():
        plain = [
            torch.empty([0] * x.ndim, dtype=x.dtype) if isinstance(x, torch.Tensor) else _plain(x)
            for x in args
        ]
        return operator(*plain)


def _plain(value: object) -> object:
    return PLAIN_EXAMPLES.get(type(value), value)


@decomposes(aten.lift_fresh, aten.lift_fresh_copy)
def lift_fresh(x: Tensor) -> Tensor:
    return x.clone() if type(x) is Traced else current_tracer().memory.literal(x)


@decomposes(aten._assert_scalar)
def assert_scalar(condition: bool | torch.SymBool, message: str) -> None:
    insist(condition, message)


@decomposes(aten._assert_async)
def assert_async(x: Tensor, message: str = "an assertion on a tensor fails") -> None:
    tracer, holds = current_tracer(), (x if x.dtype == torch.bool else x != 0).item()
    if holds is False:
        insist(False, message)
    tracer.require(from_torch(holds), message)


@decomposes(aten.detach_, aten.requires_grad_)
def leave_autograd(x: Tensor, *_: object) -> Tensor:
    return x


@decomposes(aten.squeeze)
def squeeze(x: Tensor, dim: int | Sequence[int] | None = None) -> Tensor:
    """Whether a dynamic axis goes is a branch."""
    chosen = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    axes = [axis % x.ndim for axis in chosen] if x.ndim else []
    if all(isinstance(x.shape[axis], int) for axis in axes):
        return NotImplemented
    return x.view([n for axis, n in enumerate(x.shape) if not (axis in axes and n == 1)])
