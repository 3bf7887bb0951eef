"""Sparse tensors that no input reaches, such as the adjacency matrix of a fixed graph.

They stay real tensors while the model is traced, until one is multiplied by a traced tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.operators.tracing import Tracing, overrides
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import OpOverload, Tensor, schema_of, torch, untraced

_SMALL = 1 << 16  # elements, up to which a matrix is stored whole
_DENSE_ENOUGH = 16  # as it is if one element in so many is set


def is_sparse(item: object) -> bool:
    return type(item) is not Traced and isinstance(item, Tensor) and item.layout != torch.strided


def trace_sparse(
    tracer: Tracing, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
) -> object:
    """A call that takes a sparse tensor."""
    tensors = [item for item in flatten([args, kwargs]) if isinstance(item, Tensor)]
    is_constant = all(is_sparse(x) or tracer.memory.read(x).constant for x in tensors)
    if is_constant and not schema_of(operator).writes:
        return _computed(tracer, operator, *args, **kwargs)
    product = _PRODUCTS.get(operator) or _PRODUCTS.get(operator.overloadpacket)
    if product is None or schema_of(operator).writes:
        message = f"{operator} takes a sparse tensor, and only matrix products can"
        raise tracer.error("unsupported-type", message, "call .to_dense() on it")
    with tracer.tracing():
        return product(tracer, *args, **kwargs)


@overrides(torch.sparse_coo_tensor, torch.sparse_csr_tensor, Tensor.to_sparse, Tensor.to_sparse_csr)
def _computed(
    tracer: Tracing, function: Callable[..., object], *args: object, **kwargs: object
) -> object:
    def real(item: object) -> object:
        if not isinstance(item, Tensor) or is_sparse(item):
            return item
        if (value := tracer.memory.value_of(item)) is None:
            message = "a sparse tensor is made from one that depends on the inputs"
            raise tracer.error("unsupported-type", message, "use index_add, or a dense tensor")
        return value

    def traced(item: object) -> object:
        if isinstance(item, Tensor) and not is_sparse(item):
            return tracer.memory.literal(item)
        return item

    with untraced():
        args, kwargs = walk(real, (args, kwargs))
        return walk(traced, function(*args, **kwargs))


def _matmul(tracer: Tracing, left: Tensor, right: Tensor) -> Tensor:
    matrix, literal = left if is_sparse(left) else right, tracer.memory.literal
    with untraced():
        entries = (matrix if matrix is left else matrix.mT).detach().to_sparse_coo().coalesce()
        places: Sequence[Tensor] = entries.indices().unbind()
        values = entries.values()
        is_plain_matrix = len(places) == matrix.ndim == 2
        is_worth_it = matrix.numel() > max(_SMALL, _DENSE_ENOUGH * values.numel())
        whole = None if is_plain_matrix and is_worth_it else literal(matrix.to_dense())
    if whole is not None:
        return whole @ right if matrix is left else left @ whole
    # Each entry takes a row of the dense operand, scales it, and adds it to a row of the result.
    dense = right if matrix is left else left
    axis = max(dense.ndim - 2, 0) if matrix is left else dense.ndim - 1
    factors = literal(values).reshape(-1, *[1] * (dense.ndim - 1 - axis))
    terms = dense.index_select(axis, literal(places[1])) * factors
    sizes = [*dense.shape[:axis], entries.shape[0], *dense.shape[axis + 1 :]]
    return terms.new_zeros(sizes).index_add(axis, literal(places[0]), terms)


def _addmm(
    tracer: Tracing, bias: Tensor, left: Tensor, right: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor:
    product = _matmul(tracer, left, right) * alpha
    return product + bias * beta if beta else product


def _linear(tracer: Tracing, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = _matmul(tracer, x, weight.t())
    return product if bias is None else product + bias


_PRODUCTS: dict[object, Callable[..., Tensor]] = {
    **dict.fromkeys([aten.mm, aten.mv, aten.bmm, aten.matmul], _matmul),
    **dict.fromkeys([aten.addmm, aten._sparse_addmm], _addmm),
    aten._sparse_mm.default: _matmul,
    aten.linear: _linear,
}
