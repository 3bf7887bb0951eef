"""Rules for products, reductions, normalizations, attention, recurrences and transforms."""

from __future__ import annotations

from collections import Counter

from onnxsmith.ir import DataType, Dim, Node, dims
from onnxsmith.ops.inference import facts
from onnxsmith.ops.inference.rules import (
    Dims,
    Unknown,
    argument,
    axis_in,
    axis_of,
    broadcast,
    elements,
    fresh,
    given,
    length,
    replaced,
    shape,
    shape_or,
    shape_rule,
    unified,
)

REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare
"""


def _shape_if_known(node: Node, position: int) -> Dims | None:
    value = node.input(position)
    return None if value is None or value.shape is None else shape(node, position)


@shape_rule("MatMul MatMulInteger QLinearMatMul")
def _matmul(node: Node, version: int) -> Dims:
    a, b = shape(node), shape(node, 3 if node.op_type == "QLinearMatMul" else 1)
    if len(b) == 1:
        facts.unify(a[-1], b[0])
        return a[:-1]
    facts.unify(a[-1], b[-2])
    return (*broadcast(a[:-2], b[:-2]), *a[-2:-1], b[-1])


@shape_rule("Gemm")
def _gemm(node: Node, version: int) -> Dims:
    *rows, inner = shape_or(node, 0, 2) if version < 29 else shape(node)
    if rows and node.attributes.get("transA"):
        rows[-1], inner = inner, rows[-1]
    depth, columns = shape_or(node, 1, 2)
    if node.attributes.get("transB"):
        depth, columns = columns, depth
    facts.unify(inner, depth)
    broadcast((*rows, columns), _shape_if_known(node, 2) or ())
    return (*rows, columns)


@shape_rule("Einsum")
def _einsum(node: Node, version: int) -> Dims:
    terms, arrow, result = node.attributes["equation"].replace(" ", "").partition("->")
    sizes: dict[str, Dims] = {".": ()}
    for position, term in enumerate(terms.replace("...", ".").split(",")):
        rest = shape(node, position) if "." in term else shape_or(node, position, len(term))
        spread = len(rest) - len(term) + 1
        for label in term:
            count = spread if label == "." else 1
            sizes[label], rest = broadcast(sizes.get(label, ()), rest[:count]), rest[count:]
    if not arrow:
        once = [label for label, count in Counter(terms).items() if count == 1 and label.isalpha()]
        result = "..." + "".join(sorted(once))
    return tuple(dim for label in result.replace("...", ".") for dim in sizes[label])


shape_rule("Det")(lambda node, version: shape(node)[:-2])


@shape_rule(REDUCTIONS)
def _reduce(node: Node, version: int) -> Dims:
    keep, noop = node.attributes.get("keepdims", 1), node.attributes.get("noop_with_empty_axes")
    try:
        axes = argument(node, "axes", 1)
        if not axes and not noop and not keep:
            return ()
        source = shape(node)
        if not axes:
            return source if noop else (1,) * len(source)
        return _reduced(source, {axis_in(axis, len(source)) for axis in axes}, keep)
    except Unknown:
        if keep:
            return tuple(1 if dim == 1 else dims.symbol() for dim in shape(node))
        return fresh(len(shape(node)) - length(node, 1))


def _reduced(source: Dims, axes: set[int], keep: int) -> Dims:
    return tuple(1 if a in axes else dim for a, dim in enumerate(source) if keep or a not in axes)


@shape_rule("ArgMax ArgMin")
def _arg_extreme(node: Node, version: int) -> Dims:
    source = shape(node)
    return _reduced(source, {axis_of(node, len(source))}, node.attributes.get("keepdims", 1))


@shape_rule("LayerNormalization RMSNormalization")
def _layer_norm(node: Node, version: int) -> list[Dims]:
    for statistic in node.outputs[1:]:
        statistic.dtype = DataType(node.attributes.get("stash_type", 1))
    source = shape(node)
    axis = axis_of(node, len(source), -1)
    for position in (1, 2):
        for size, weights in zip(source[::-1], (_shape_if_known(node, position) or ())[::-1]):
            relate = facts.unify if isinstance(weights, int) and weights > 1 else facts.broadcast
            relate(size, weights)
    return [source, *[_reduced(source, set(range(axis, len(source))), 1)] * 2]


@shape_rule("BatchNormalization InstanceNormalization GroupNormalization")
def _channel_norm(node: Node, version: int) -> list[Dims]:
    source, weights = shape(node), shape_or(node, 1, 1)
    if len(source) > 1 and len(weights) == 1 and version != 18:  # 18 has a scale for each group
        source = replaced(source, 1, facts.unify(source[1], weights[0]))
    return [source, *[weights] * 4]


@shape_rule("NegativeLogLikelihoodLoss SoftmaxCrossEntropyLoss")
def _loss(node: Node, version: int) -> list[Dims | None]:
    scores, labels = _shape_if_known(node, 0), _shape_if_known(node, 1)
    if scores is not None and labels is not None:
        labels = unified(replaced(scores, 1), labels)
    return [labels if node.attributes.get("reduction") == "none" else (), scores]


@shape_rule("Attention")
def _attention(node: Node, version: int) -> list[Dims]:
    rank = len(shape(node))
    query, key, value = (shape_or(node, position, rank) for position in range(3))
    if rank == 3:
        query = _split_heads(query, node.attributes["q_num_heads"])
        key, value = (_split_heads(x, node.attributes["kv_num_heads"]) for x in (key, value))
    batch, heads, queries, width = query
    batch = facts.unify(facts.unify(batch, key[0]), value[0])
    groups, keys = unified(key[1:3], value[1:3])
    facts.unify(width, key[3])
    if node.input(4) is not None:
        keys += shape_or(node, 4, 4)[2]
    result = (batch, queries, heads * value[3]) if rank == 3 else (batch, heads, queries, value[3])
    cache = batch, groups, keys
    return [result, (*cache, key[3]), (*cache, value[3]), (batch, heads, queries, keys)]


def _split_heads(sizes: Dims, heads: int) -> Dims:
    return sizes[0], heads, sizes[1], sizes[2] // heads


@shape_rule("RNN GRU LSTM")
def _recurrent(node: Node, version: int) -> list[Dims]:
    batch_first = node.attributes.get("layout")
    steps, batch, width = shape_or(node, 0, 3)
    if batch_first:
        steps, batch = batch, steps
    facts.unify(width, shape_or(node, 1, 3)[2])
    for position in (5, 6):
        if (initial := _shape_if_known(node, position)) is not None:
            batch = facts.unify(batch, initial[0 if batch_first else 1])
    hidden = node.attributes.get("hidden_size", shape_or(node, 2, 3)[2])
    directions = 2 if node.attributes.get("direction") == "bidirectional" else 1
    if batch_first:
        return [(batch, steps, directions, hidden), *[(batch, directions, hidden)] * 2]
    return [(steps, directions, batch, hidden), *[(directions, batch, hidden)] * 2]


def _scalar(node: Node, position: int) -> Dim:
    return (elements(given(node, position)) or fresh(1))[0]


@shape_rule("DFT")
def _dft(node: Node, version: int) -> Dims:
    source, attributes = shape(node), node.attributes
    inverse, onesided = attributes.get("inverse"), attributes.get("onesided")
    parts = 1 if inverse and onesided else 2
    axis: Dim = attributes.get("axis", 1 if version < 20 else -2)
    if node.input(2) is not None and not isinstance(axis := _scalar(node, 2), int):
        return (*fresh(len(source) - 1), parts)
    axis = axis_in(axis, len(source))
    size = 2 * (source[axis] - 1) if inverse and onesided else source[axis]
    if node.input(1) is not None:
        size = _scalar(node, 1)
    return (
        *replaced(source[:-1], axis, size // 2 + 1 if onesided and not inverse else size),
        parts,
    )


@shape_rule("STFT")
def _stft(node: Node, version: int) -> Dims:
    batch, samples, *_ = shape_or(node, 0, 3)
    frame = samples if node.input(2) is None else shape_or(node, 2, 1)[0]
    if node.input(3) is not None:
        frame = _scalar(node, 3)
    bins = frame // 2 + 1 if node.attributes.get("onesided", 1) else frame
    return batch, (samples - frame) // _scalar(node, 1) + 1, bins, 2


@shape_rule("MelWeightMatrix")
def _mel_weights(node: Node, version: int) -> Dims:
    return _scalar(node, 1) // 2 + 1, _scalar(node, 0)
