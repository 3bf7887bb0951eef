"""Matrix products and contractions."""

from __future__ import annotations

import functools
import string
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from onnxsmith.exporter.operators.registry import Scalar, aten, lowers
from onnxsmith.exporter.operators.support.axes import (
    moved,
    permuted,
    positions,
    transposed,
    unsqueezed,
)
from onnxsmith.exporter.operators.support.axis_reductions import total
from onnxsmith.exporter.operators.support.constants import element
from onnxsmith.exporter.operators.support.dtypes import dtype_of, is_bool, is_float
from onnxsmith.exporter.operators.support.numerics import is_number
from onnxsmith.exporter.operators.support.shapes import axis_of, expand, rank, reshape, shape
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op

Label: TypeAlias = str | int
Term = tuple[Value, Sequence[Label]]  # a tensor, and a label for each of its axes


@lowers(aten.matmul, aten.linalg_matmul, aten.mm, aten.bmm, aten.mv, promote="result")
@lowers(aten.dot, aten.vdot, promote="result")
def matmul(a: Value, b: Value, out_dtype: DataType | None = None) -> Value:
    if rank(b) == 1 and not dims.less_equal(1, dims.product(shape(a))):
        # ONNX Runtime leaves the product of a vector unset, or fails, if the other is empty.
        return op.Squeeze(matmul(a, op.Unsqueeze(b, [1])), [-1])
    return op.MatMul(a, b)


@lowers(aten.linear, promote="result")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    if rank(x) == rank(weight) == 2 and is_float(x) and (bias is None or rank(bias) < 2):
        return op.Gemm(x, weight, bias, transB=1)
    product = matmul(x, transposed(weight) if rank(weight) == 2 else weight)
    return product if bias is None else product + bias


def _accumulated(start: Value, product: Value, beta: Scalar, alpha: Scalar) -> Value:
    """beta * start + alpha * product. A beta of 0 hides even a NaN in `start`."""
    dtype = dtype_of(product)
    if is_bool(product):
        return (product & element(alpha, dtype)) | (start & element(beta, dtype))
    if not is_number(alpha, 1):
        product = product * element(alpha, dtype)
    if is_number(beta, 0):
        return product
    return product + (start if is_number(beta, 1) else start * element(beta, dtype))


@lowers(aten.addmm.default, promote="result")
def addmm(start: Value, a: Value, b: Value, *, beta: Scalar = 1, alpha: Scalar = 1) -> Value:
    if is_float(a) and is_number(beta, 1) and is_number(alpha, 1):
        return op.Gemm(a, b, start)
    return batched_addmm(start, a, b, beta=beta, alpha=alpha)


@lowers(aten.baddbmm.default, aten.addmv, promote="result")
def batched_addmm(start: Value, a: Value, b: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    return _accumulated(start, matmul(a, b), beta, alpha)


@lowers(aten.addbmm, promote="result")
def addbmm(start: Value, a: Value, b: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    return _accumulated(start, tensordot(a, b, [0, 2], [0, 1]), beta, alpha)


def _times(a: Value, b: Value) -> Value:
    return a & b if is_bool(a) else a * b


@lowers(aten.outer, aten.ger, promote="result")
def outer(a: Value, b: Value) -> Value:
    return _times(op.Unsqueeze(a, [1]), b)


@lowers(aten.addr, promote="result")
def addr(start: Value, a: Value, b: Value, *, beta: Scalar, alpha: Scalar) -> Value:
    return _accumulated(start, outer(a, b), beta, alpha)


@lowers(aten.inner, promote="result")
def inner(a: Value, b: Value) -> Value:
    return tensordot(a, b, [-1], [-1]) if rank(a) and rank(b) else _times(a, b)


@lowers(aten.linalg_multi_dot, aten.chain_matmul)
def multi_dot(factors: Sequence[Value]) -> Value:
    """Starts at the end that is known to be the thinner."""
    if dims.less_equal(dims.product(shape(factors[-1])[1:]), dims.product(shape(factors[0])[:-1])):
        return functools.reduce(lambda b, a: matmul(a, b), factors[::-1])
    return functools.reduce(matmul, factors)


@lowers(aten.kron, promote="result")
def kron(a: Value, b: Value) -> Value:
    count = max(rank(a), rank(b))
    a, b = (unsqueezed(x, range(count - rank(x))) for x in (a, b))
    blocks = _times(unsqueezed(a, range(1, 2 * count, 2)), unsqueezed(b, range(0, 2 * count, 2)))
    return reshape(blocks, [m * n for m, n in zip(shape(a), shape(b))])


@lowers(aten.tensordot, promote="result")
def tensordot(a: Value, b: Value, a_dims: Sequence[int], b_dims: Sequence[int]) -> Value:
    shared = {axis_of(b, j): axis_of(a, i) for i, j in zip(a_dims, b_dims)}
    left, right = range(rank(a)), [shared.get(j, rank(a) + j) for j in range(rank(b))]
    kept = [label for label in (*left, *right) if label not in shared.values()]
    return contracted([(a, left), (b, right)], kept)


@lowers(aten.bilinear, promote="result")
def bilinear(a: Value, b: Value, weight: Value, bias: Value | None) -> Value:
    batch = range(rank(a) - 1)
    terms: list[Term] = [(a, [*batch, "i"]), (weight, ["o", "i", "j"]), (b, [*batch, "j"])]
    product = contracted(terms, [*batch, "o"])
    return product if bias is None else product + bias


@lowers(aten._trilinear)
def trilinear(
    a: Value,
    b: Value,
    c: Value,
    added_to_a: Sequence[int],
    added_to_b: Sequence[int],
    added_to_c: Sequence[int],
    summed: Sequence[int],
    unroll_dim: int,
) -> Value:
    count = rank(a) + len(added_to_a)

    def others(axes: Sequence[int]) -> list[int]:
        return sorted(set(range(count)) - {axis % count for axis in axes})

    terms = [(a, others(added_to_a)), (b, others(added_to_b)), (c, others(added_to_c))]
    return contracted(terms, others(summed))


@lowers(aten.einsum, promote="result")
def einsum(equation: str, operands: Sequence[Value], *, path: Sequence[int] | None = None) -> Value:
    given, arrow, wanted = equation.replace(" ", "").partition("->")

    def labels(term: str, count: int) -> list[Label]:
        """The axes under an ellipsis are numbered from its end, as they broadcast."""
        before, _, after = term.partition("...")
        return [*before, *range(len(before + after) - count, 0), *after]

    terms = [(x, labels(term, rank(x))) for x, term in zip(operands, given.split(","))]
    ellipsis_rank = max(sum(isinstance(label, int) for label in term) for _, term in terms)
    if not arrow:
        once = [name for name, count in Counter(given).items() if count == 1 and name.isalpha()]
        wanted = "..." + "".join(sorted(once))
    result_rank = len(wanted) - len("...") + ellipsis_rank if "..." in wanted else len(wanted)
    return contracted(terms, labels(wanted, result_rank))


def contracted(terms: Sequence[Term], result: Sequence[Label]) -> Value:
    """The product of tensors with labelled axes, summed over the labels that `result` lacks."""
    sizes: dict[Label, Dim] = {}
    for x, labels in terms:
        for label, size in zip(labels, shape(x)):
            sizes[label] = dims.broadcast(sizes.get(label, 1), size)
    terms = [(expand(x, [sizes[label] for label in labels]), labels) for x, labels in terms]
    # ONNX Runtime's Einsum takes no scalars, and an empty operand can crash it.
    none_empty = all(dims.less_equal(1, size) for size in sizes.values())
    if none_empty and len(sizes) <= 26 and all(labels for _, labels in terms):
        letters = dict(zip(sizes, string.ascii_lowercase))
        given = ["".join(letters[label] for label in labels) for _, labels in terms]
        wanted = "".join(letters[label] for label in result)
        return op.Einsum(*(x for x, _ in terms), equation=f"{','.join(given)}->{wanted}")
    done, *pending = (_diagonals(*term) for term in terms)
    while pending:
        term = pending.pop(0)
        done = _multiplied(done, term, {*result, *(label for _, t in pending for label in t)})
    return _arranged(done, result)


def _arranged(term: Term, wanted: Sequence[Label]) -> Value:
    """A term's axes in the wanted order, summed over the others."""
    x, labels = term
    if others := [axis for axis, label in enumerate(labels) if label not in wanted]:
        x, labels = total(x, others), [label for label in labels if label in wanted]
    return permuted(x, map(labels.index, wanted))


def _diagonals(x: Value, labels: Sequence[Label]) -> Term:
    """The term with each label once."""
    for label, count in Counter(labels).items():
        if count > 1:
            same = [axis for axis, other in enumerate(labels) if other == label]
            size, x = shape(x)[same[0]], moved(x, same, range(-count, 0))
            merged = reshape(x, [*shape(x)[:-count], size**count])
            step = sum(size**power for power in range(count))
            x = op.Gather(merged, positions(size) * step, axis=-1)
            labels = [*(other for other in labels if other != label), label]
    return x, labels


def _multiplied(left: Term, right: Term, needed: set[Label]) -> Term:
    """The contraction of two terms, as one batched matrix product."""
    sizes = dict(zip([*left[1], *right[1]], [*shape(left[0]), *shape(right[0])]))
    shared = [label for label in left[1] if label in right[1]]
    batch = [label for label in shared if label in needed]
    depth = [label for label in shared if label not in needed]
    rows = [label for label in left[1] if label in needed and label not in shared]
    columns = [label for label in right[1] if label in needed and label not in shared]

    def matrices(term: Term, down: list[Label], across: list[Label]) -> Value:
        merged = [dims.product(sizes[label] for label in group) for group in (down, across)]
        return reshape(
            _arranged(term, batch + down + across), [*(sizes[n] for n in batch), *merged]
        )

    labels = batch + rows + columns
    product = matrices(left, rows, depth) @ matrices(right, depth, columns)
    return reshape(product, [sizes[label] for label in labels]), labels
