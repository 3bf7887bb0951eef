"""Loss functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from onnxsmith.exporter.operators.aten.stable_math import logaddexp, xlogy
from onnxsmith.exporter.operators.nn.activations import log_sigmoid, log_softmax
from onnxsmith.exporter.operators.nn.distances import pairwise_distance
from onnxsmith.exporter.operators.registry import (
    OperatorKey,
    Results,
    Scalar,
    aten,
    decomposes,
    lowers,
)
from onnxsmith.exporter.operators.support.axis_reductions import any_true, average, total
from onnxsmith.exporter.operators.support.dtypes import cast, cast_like, is_float, widens_halves
from onnxsmith.exporter.operators.support.numerics import INF, where
from onnxsmith.exporter.operators.support.shapes import rank, reshape, shape
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir import DataType, Dim, Value
from onnxsmith.ops import loop, op

NONE, MEAN, SUM = range(3)  # torch's `reduction`
Parameters = ParamSpec("Parameters")
Loss = TypeVar("Loss", bound=Results)


def _lowers_loss(
    *operators: OperatorKey, keep: tuple[str, ...] = ()
) -> Callable[[Callable[Parameters, Loss]], Callable[Parameters, Loss]]:
    """Register a loss. It is computed in the result's type, but in at least float32."""
    return lambda function: lowers(*operators, promote="result", keep=keep)(widens_halves(function))


def _reduced(loss: Value, reduction: int, weight: Value | None = None) -> Value:
    loss = loss if weight is None else loss * weight
    if reduction == NONE:
        return loss
    return average(loss) if reduction == MEAN else total(loss)


@_lowers_loss(aten.mse_loss)
def mse(x: Value, target: Value, reduction: int) -> Value:
    error = x - target
    return _reduced(error * error, reduction)


@_lowers_loss(aten.l1_loss)
def l1(x: Value, target: Value, reduction: int) -> Value:
    return _reduced(op.Abs(x - target), reduction)


@_lowers_loss(aten.smooth_l1_loss)
def smooth_l1(x: Value, target: Value, reduction: int, beta: Scalar) -> Value:
    error, beta = op.Abs(x - target), cast_like(beta, x)
    return _reduced(op.Where(error < beta, error * error / (beta * 2), error - beta / 2), reduction)


@_lowers_loss(aten.huber_loss)
def huber(x: Value, target: Value, reduction: int, delta: Scalar) -> Value:
    return smooth_l1(x, target, reduction, delta) * cast_like(delta, x)


@_lowers_loss(aten.binary_cross_entropy)
def binary_cross_entropy(x: Value, target: Value, weight: Value | None, reduction: int) -> Value:
    loss = (target - 1) * op.Max(op.Log1p(-x), -100) - target * op.Max(op.Log(x), -100)
    return _reduced(loss, reduction, weight)


@_lowers_loss(aten.binary_cross_entropy_with_logits)
def binary_cross_entropy_with_logits(
    x: Value, target: Value, weight: Value | None, positive_weight: Value | None, reduction: int
) -> Value:
    log_chance = log_sigmoid(x)
    if positive_weight is not None:
        log_chance = log_chance * ((positive_weight - 1) * target + 1)
    return _reduced((1 - target) * x - log_chance, reduction, weight)


@_lowers_loss(aten.kl_div)
def kl_div(x: Value, target: Value, reduction: int, *, log_target: bool) -> Value:
    if log_target:
        return _reduced(op.Exp(target) * (target - x), reduction)
    return _reduced(xlogy(target, target) - target * x, reduction)


@_lowers_loss(aten.poisson_nll_loss)
def poisson_nll(
    x: Value, target: Value, log_input: bool, full: bool, eps: float, reduction: int
) -> Value:
    loss = op.Exp(x) - target * x if log_input else x - target * op.Log(x + eps)
    if full:
        stirling = target * op.Log(target) - target + op.Log(target * (2 * math.pi)) / 2
        loss = loss + where(target <= 1, 0, stirling)
    return _reduced(loss, reduction)


@_lowers_loss(aten.soft_margin_loss)
def soft_margin(x: Value, target: Value, reduction: int) -> Value:
    return _reduced(op.Log1p(op.Exp(-x * target)), reduction)


@_lowers_loss(aten.margin_ranking_loss)
def margin_ranking(a: Value, b: Value, target: Value, margin: Scalar, reduction: int) -> Value:
    return _reduced(op.Relu(cast_like(margin, a) - target * (a - b)), reduction)


@_lowers_loss(aten.hinge_embedding_loss)
def hinge_embedding(x: Value, target: Value, margin: float, reduction: int) -> Value:
    apart = where(op.Equal(target, 1), 0, op.Relu(margin - x))
    return _reduced(apart + where(op.Equal(target, -1), 0, x), reduction)


@_lowers_loss(aten.cosine_embedding_loss)
def cosine_embedding(a: Value, b: Value, target: Value, margin: float, reduction: int) -> Value:
    cosine = total(a * b, -1) / op.Sqrt((total(a * a, -1) + 1e-12) * (total(b * b, -1) + 1e-12))
    apart = where(op.Equal(target, -1), op.Relu(cosine - margin), 0)
    return _reduced(op.Where(op.Equal(target, 1), 1 - cosine, apart), reduction)


@_lowers_loss(aten.triplet_margin_loss)
def triplet_margin(
    anchor: Value,
    positive: Value,
    negative: Value,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: int,
) -> Value:
    apart = pairwise_distance(anchor, negative, p, eps)
    if swap:
        apart = op.Min(apart, pairwise_distance(positive, negative, p, eps))
    return _reduced(
        op.Relu(margin + pairwise_distance(anchor, positive, p, eps) - apart), reduction
    )


def _class_axis(x: Value) -> int:
    return min(1, rank(x) - 1)


def _class_weighted(x: Value, weight: Value | None) -> Value:
    return x if weight is None else x * reshape(weight, [*shape(weight), *[1] * (rank(x) - 2)])


def _likelihood_loss(
    scores: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    smoothing: float = 0.0,
) -> tuple[Value, Value]:
    """The loss, and the total weight of the targets that count."""
    axis, target = _class_axis(scores), cast(target, DataType.INT64)
    target = reshape(target, []) if rank(scores) == 1 else target
    ignored = op.Equal(target, ignore_index)
    # Torch rejects a negative class, which ONNX would count from the end.
    classes = op.Where(ignored, 0, op.Where(target < 0, shape(scores)[axis], target))
    picked = op.GatherElements(scores, op.Unsqueeze(classes, [axis]), axis=axis)
    share = where(ignored, 0, 1 if weight is None else op.Gather(weight, classes), scores.dtype)
    loss = -op.Squeeze(picked, [axis]) * share
    if smoothing:
        spread = average(_class_weighted(scores, weight), axis)
        loss = loss * (1 - smoothing) - spread * smoothing
    loss = where(ignored, 0, loss)
    if reduction == NONE:
        return loss, total(share) if rank(scores) == 1 else cast_like(0, scores)
    return total(loss) / total(share) if reduction == MEAN else total(loss), total(share)


_lowers_loss(aten.nll_loss_forward, aten.nll_loss2d_forward, keep=("target",))(_likelihood_loss)
_lowers_loss(aten.nll_loss, aten.nll_loss2d, aten.nll_loss_nd, keep=("target",))(
    lambda *args: _likelihood_loss(*args)[0]
)


@_lowers_loss(aten.cross_entropy_loss, keep=("target",))
def cross_entropy(
    x: Value,
    target: Value,
    weight: Value | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Value:
    axis = _class_axis(x)
    scores = log_softmax(x, axis)
    if not is_float(target):
        return _likelihood_loss(scores, target, weight, reduction, ignore_index, smoothing)[0]
    target = cast_like(target, x)
    if smoothing:
        target = target * (1 - smoothing) + smoothing / cast_like(shape(x)[axis], x)
    return _reduced(-total(_class_weighted(scores * target, weight), axis), reduction)


@decomposes("torch_nn::_linear_cross_entropy_batch_chunked")
def _linear_cross_entropy(
    x: torch.Tensor,
    matrix: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None,
    weight: torch.Tensor | None,
    reduction: str,
    ignore: int,
    *chunking: object,
) -> tuple[torch.Tensor, None, None, None]:
    """Chunks only save memory in training. The last three results are gradients."""
    logits = torch.nn.functional.linear(x, matrix, bias)
    code = {"none": NONE, "mean": MEAN, "sum": SUM}[reduction]
    return aten.cross_entropy_loss(logits, target, weight, code, ignore), None, None, None


@decomposes("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def _linear_cross_entropy_by_row(
    x: torch.Tensor,
    matrix: torch.Tensor,
    target: torch.Tensor,
    bias: torch.Tensor | None,
    weight: torch.Tensor | None,
    ignore: int,
    *chunking: object,
) -> torch.Tensor:
    return _linear_cross_entropy(x, matrix, target, bias, weight, "none", ignore)[0]


def _rows(x: Value) -> Value:
    return reshape(x, [1, 1, *shape(x)][-2:])


@_lowers_loss(aten.multi_margin_loss, keep=("target", "p"))
def multi_margin(
    x: Value, target: Value, p: int, margin: Scalar, weight: Value | None, reduction: int
) -> Value:
    rows = _rows(x)
    count, classes = shape(rows)
    column = reshape(target, [count, 1])
    excess = rows - op.GatherElements(rows, column, axis=1) + cast_like(margin, x)
    counts = (excess > 0) & ~op.Equal(op.Range(0, classes, 1), column)
    excess = where(counts, excess if p == 1 else excess * excess, 0)
    loss = average(excess if weight is None else excess * op.Gather(weight, column), 1)
    return _reduced(loss if rank(target) else reshape(loss, []), reduction)


@_lowers_loss(aten.multilabel_margin_loss_forward, keep=("target",))
def multilabel_margin(x: Value, target: Value, reduction: int) -> tuple[Value, Value]:
    rows, labels = _rows(x), _rows(target)
    listed = op.Equal(op.CumSum(cast(labels < 0, DataType.INT64), 1), 0)  # up to the first -1
    matches = op.Equal(op.Unsqueeze(labels, [2]), op.Range(0, shape(rows)[1], 1))
    is_target = any_true(matches & op.Unsqueeze(listed, [2]), 1, True)
    wanted = op.GatherElements(rows, op.Where(listed, labels, 0), axis=1)
    excess = 1 - op.Unsqueeze(wanted, [2]) + op.Unsqueeze(rows, [1])
    counts = op.Unsqueeze(listed, [2]) & ~is_target & (excess > 0)
    loss = average(total(where(counts, excess, 0), 1), 1)
    loss = loss if rank(x) == 2 else reshape(loss, [])
    return _reduced(loss, reduction), reshape(is_target, shape(target))


_lowers_loss(aten.multilabel_margin_loss, keep=("target",))(
    lambda *args: multilabel_margin(*args)[0]
)


@decomposes(aten.ctc_loss.Tensor)
def _ctc_in_rows(
    scores: torch.Tensor,
    targets: torch.Tensor,
    frames: torch.Tensor,
    lengths: torch.Tensor,
    *rest: int,
) -> torch.Tensor:
    """Torch checks joined targets against the values in `lengths`, which tracing does not have."""
    if targets.dim() != 1:
        return NotImplemented
    counts, padded = lengths.reshape(-1, 1), torch.cat([targets, targets.new_zeros(1)])
    places = counts.cumsum(0) - counts + torch.arange(padded.shape[0], device=targets.device)
    rows = padded[places.clamp(max=targets.shape[0])]
    return aten.ctc_loss.Tensor(scores, rows, frames, lengths, *rest)


@_lowers_loss(aten.ctc_loss, keep=("targets", "input_lengths", "target_lengths"))
def ctc(
    scores: Value,
    targets: Value,
    input_lengths: Value | Sequence[Dim],
    target_lengths: Value | Sequence[Dim],
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Value:
    """The forward algorithm, over targets with a blank before, between and after their labels."""
    batched = scores if rank(scores) == 3 else op.Unsqueeze(scores, [1])
    steps, batch, _ = shape(batched)
    frames, lengths = (
        reshape(cast(given, DataType.INT64), [batch, 1])
        for given in (input_lengths, target_lengths)
    )
    if rank(targets) == 2:
        starts = op.Unsqueeze(op.Range(0, batch, 1), [1]) * shape(targets)[1]
    else:
        starts = op.CumSum(lengths, 0, exclusive=1)
    places = op.Range(0, op.ReduceMax(lengths, keepdims=0) * 2 + 1, 1)
    is_label = op.Equal(places % 2, 1) & (places < lengths * 2)
    listed = op.Concat([blank], op.Reshape(cast(targets, DataType.INT64), [-1]), axis=0)
    labels = op.Gather(listed, op.Where(is_label, starts + places / 2 + 1, 0))

    def earlier(x: Value, distance: int) -> Value:
        return op.Gather(x, op.Max(places - distance, 0), axis=1)

    may_skip = (places > 1) & ~op.Equal(labels, earlier(labels, 2))

    def step(time: Value, paths: Value) -> list[Value]:
        merged = logaddexp(paths, where(places > 0, earlier(paths, 1), -INF))
        merged = logaddexp(merged, where(may_skip, earlier(paths, 2), -INF))
        emitted = op.GatherElements(op.Gather(batched, time), labels, axis=1)
        return [op.Where(time < frames, merged + emitted, paths)]

    start = op.Expand(where(places > 0, -INF, 0, scores.dtype), op.Shape(labels))
    (paths,) = loop(steps, step, [start])
    on_blank, on_label = (op.GatherElements(paths, lengths * 2 - back, axis=1) for back in (0, 1))
    loss = -logaddexp(on_blank, where(lengths > 0, on_label, -INF))
    loss = where(op.Equal(loss, INF), 0, loss) if zero_infinity else loss
    loss = loss / cast_like(op.Max(lengths, 1), loss) if reduction == MEAN else loss
    return _reduced(reshape(loss, [batch] if rank(scores) == 3 else []), reduction)
