"""Finding the mask of an attention, and computing from it which keys each query sees."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Container, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops import op
from onnxsmith.optimizer.dead_work.axes import operand
from onnxsmith.optimizer.fusions.masks import ABOVE_LOWEST
from onnxsmith.optimizer.rules.graph_queries import VIEWS, held, made_by
from onnxsmith.rewriter import same_shape, single_element

# A key whose mask is this low has a weight of exactly 0 beside one whose mask is above `_SHOWN`,
# for all scores that are smaller than 1e29.
HIDDEN = -1e30
_SHOWN = -1e20
_CAN_HIDE = frozenset({"Add", "Concat", "Max", "Min", "Sub", "Sum", "Where"})


class Mask(NamedTuple):
    """A Boolean or additive mask of the shape [batch, heads, queries, keys], or 1 in their place.

    Unless `has_token_queries`, all of its queries count. With `gives_nan`, a query that has no key
    gives NaN, and otherwise zeros.
    """

    value: Value
    has_token_queries: bool
    gives_nan: bool


class NotMasked(Exception):
    """The scores may hold very large numbers that cannot be told apart from the products."""


class MaskFinder:
    """Separates what a Softmax reads into scores, which are in `computed`, and their mask."""

    def __init__(self, computed: Container[Value]) -> None:
        self.computed = computed
        self.made: dict[tuple[object, ...], Value] = {}
        self.mask_in = functools.cache(self._mask_in)
        self._is_product = functools.cache(self._holds_products_only)

    def once(self, build: Callable[..., Value], *arguments: object) -> Value:
        """All layers share one mask."""
        key = (build, *arguments)
        if key not in self.made:
            self.made[key] = build(*arguments)
        return self.made[key]

    def _mask_in(self, scores: Value) -> Value | None:
        """What `scores` would hold if every product were 0."""
        if scores not in self.computed:
            return scores
        if node := made_by(scores, "Add", "Max"):
            first, *rest = (self.mask_in(operand(node, i)) for i in range(len(node.inputs)))
            terms = [term for term in (first, *rest) if term is not None]
            if node.op_type == "Add" and len(terms) < 2:
                return terms[0] if terms else None
            if len(terms) == len(node.inputs):
                return self.once(getattr(op, node.op_type), *terms)
        if (node := made_by(scores, "Sub")) and node.inputs[1] not in self.computed:
            first, lowered = self.mask_in(operand(node, 0)), self.once(op.Neg, node.inputs[1])
            return lowered if first is None else self.once(op.Add, first, lowered)
        if (node := made_by(scores, "Where")) and node.inputs[0] not in self.computed:
            sides = [self.mask_in(operand(node, position)) for position in (1, 2)]
            return self.once(_chosen, node.inputs[0], *sides, scores.dtype)
        if not self._is_product(scores):
            raise NotMasked
        return None

    def _holds_products_only(self, scores: Value) -> bool:
        node = scores.producer()
        if node is None or node.op_type == "MatMul":
            return node is not None
        sources = [x for x in node.inputs if x is not None and x in self.computed]
        if node.op_type in _CAN_HIDE and len(sources) < len(node.inputs):
            return False
        return all(map(self._is_product, sources))


def _chosen(
    condition: Value, then: Value | None, otherwise: Value | None, dtype: DataType
) -> Value:
    zero = np.zeros((), dtype.numpy())
    return op.Where(condition, *(zero if side is None else side for side in (then, otherwise)))


def before_views(scores: Value) -> Value:
    """The scores before they were widened, or their batch and heads were merged."""
    while node := made_by(scores, "Cast", *VIEWS):
        source = operand(node, 0)
        if not (source.shape and scores.shape and same_shape(source.shape[-2:], scores.shape[-2:])):
            break
        if node.op_type == "Cast" and scores.dtype != DataType.FLOAT:
            break
        scores = source
    return scores


def as_boolean(mask: Value) -> Value:
    """The Boolean mask that an additive one was made from, if they mean the same to Attention."""
    node: Node | None = made_by(mask, "Where")
    if node is None or [single_element(side) for side in node.inputs[1:]] != [0, -math.inf]:
        return mask
    return operand(node, 0) if same_shape(node.inputs[0], mask) else mask


def _sources(node: Node) -> Iterable[Value | None]:
    if node.op_type in ("Shape", "Size"):
        return ()
    return (*node.inputs, *(x for graph in node.subgraphs for x in graph.captured()))


def upstream(
    value: Value, sources: Callable[[Node], Iterable[Value | None]] = _sources
) -> Iterator[Value]:
    """The values on whose elements this one depends, itself included."""
    seen, waiting = {value}, [value]
    while waiting:
        yield (value := waiting.pop())
        if (node := value.producer()) is not None:
            unseen = dict.fromkeys(x for x in sources(node) if x is not None and x not in seen)
            seen.update(unseen)
            waiting += unseen


def inputs_behind(value: Value) -> list[Value]:
    """The graph's inputs on whose elements the value depends."""
    sources = (x for x in upstream(value) if x.producer() is None)
    return [x for x in sources if x.const_value is None and x.default is None]


def can_hide(mask: Value) -> bool:
    """Whether a mask is likely to hide keys exactly. Only the gain depends on the answer."""
    if mask.dtype == DataType.BOOL or any(x.dtype == mask.dtype for x in inputs_behind(mask)):
        return True
    sources = upstream(mask, _numeric_sources)
    return any(abs(number) >= -HIDDEN for value in sources for number in _extremes(value))


def _numeric_sources(node: Node) -> Iterable[Value | None]:
    """Those whose numbers may end up in the result, and are more than what `above_lowest` adds."""
    if node.op_type == "Where" and single_element(node.inputs[1]) == ABOVE_LOWEST:
        test = made_by(node.inputs[0], "Equal")
        if test and test.inputs[0] is node.inputs[2]:
            return node.inputs[2:]
    return [x for x in _sources(node) if x is not None and x.dtype != DataType.BOOL]


def _extremes(value: Value) -> list[float]:
    node = made_by(value, "ConstantOfShape")
    tensor = node.attributes.get("value") if node else held(value)
    if tensor is None or not tensor.dtype.is_floating_point() or not tensor.size:
        return []
    return [float(tensor.numpy().min()), float(tensor.numpy().max())]


def visible_keys(mask: Value) -> Value:
    """1 where a query may give weight to a key in some head, else 0: [batch, queries, keys]."""
    if mask.dtype != DataType.BOOL:
        mask = _widened(mask)
        hidden = np.array(HIDDEN, (mask.dtype or DataType.FLOAT).numpy())
        # Where all of a row is low, the Softmax weighs the low keys against each other.
        limit = op.Where(op.ReduceMax(mask, [3]) > _SHOWN, hidden, -math.inf)
        mask = op.Not(op.LessOrEqual(mask, limit))
    return _of_any_head(mask)


def queries_without_keys(mask: Value) -> Value:
    """1 where all of an additive mask's row is -inf in some head: [batch, 1, queries]."""
    is_empty = op.Equal(op.ReduceMax(_widened(mask), [3]), -math.inf)
    return op.Transpose(_of_any_head(is_empty), perm=[0, 2, 1])


def _widened(value: Value) -> Value:
    is_wide = value.dtype in (DataType.FLOAT, DataType.DOUBLE)
    return value if is_wide else op.Cast(value, to=DataType.FLOAT)


def _of_any_head(flags: Value) -> Value:
    numbers = _widened(flags)
    if flags.shape and flags.shape[1] == 1:
        return op.Squeeze(numbers, [1])
    return op.ReduceMax(numbers, [1], keepdims=0)
