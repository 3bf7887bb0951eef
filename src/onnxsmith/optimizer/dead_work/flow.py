"""Proving which tokens reach an output.

Suppose that the layers with weights compute some tokens only, and leave other finite numbers in
the rows of the rest. This analysis follows those stale rows through the graph. They may vanish in
three ways: a mask hides them from an attention, a factor of 0 or a Where wipes them out, or a
selection passes them by. Each such place asks for some tokens to be live. If stale rows get
anywhere else, nothing can be skipped.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxsmith.ir import DataType, Dim, Graph, Node, Value, dims
from onnxsmith.ops import op
from onnxsmith.ops.size_tensors import SizeTensors
from onnxsmith.optimizer.dead_work import masks
from onnxsmith.optimizer.dead_work.axes import (
    ELEMENTWISE,
    Counter,
    axis_of,
    follow,
    has_shapes,
    is_plain_attention,
    operand,
    shape_of,
)
from onnxsmith.optimizer.dead_work.editing import reads_known_sizes, selects_few
from onnxsmith.optimizer.dead_work.masks import Mask, MaskFinder, NotMasked
from onnxsmith.optimizer.rules.graph_queries import VIEWS, made_by
from onnxsmith.rewriter import same_dim, single_element

_REARRANGING = VIEWS | {"Cast", "Identity", "Transpose"}
_DEEPEST_WIPE = 8  # how many nodes may lie between a wiping node and what needs its result


class Tokens(NamedTuple):
    """The sizes of a batch of sequences."""

    batch: Dim
    length: Dim


class Stale(NamedTuple):
    """An element may be wrong where one of `positions` counts a dead token of its sequence.

    Any other element is 0 where `zeros` counts a dead token. A batch of one has no counter.
    """

    batch: Counter | None
    positions: frozenset[Counter]
    zeros: Counter | None = None


class Wipe(NamedTuple):
    """A node that keeps the rows where `factor` is not 0, or with `inverted`, where it is."""

    factor: Value
    batch_axis: int | None
    token_axis: int
    inverted: bool = False


class Blocked(Exception):
    """Says why padding has to be computed."""


class Flow:
    """The result of the analysis, which is made on construction or raises `Blocked`."""

    def __init__(self, graph: Graph, tokens: Tokens, sizes: SizeTensors) -> None:
        self.tokens, self.sizes = tokens, sizes
        self.stale: dict[Value, Stale] = {}
        self.computed: set[Value] = set()  # all that depends on a layer with weights
        self.layers: list[Node] = []
        self.masks: dict[Node, Mask] = {}
        self.wipes: dict[Wipe, None] = {}
        self.selections: list[Node] = []
        self.needing_all_rows: set[Node] = set()
        self._finder = MaskFinder(self.computed)
        self._checked_masks: set[Value] = set()
        self._varying = set(graph.inputs)  # all that is no weight
        for node in graph.nodes():
            self._visit(node)
        for output in graph.outputs:
            if not self._wiped(output):
                raise PerTokenOutput(f"the output {output.name!r} has a value for each token")

    def _visit(self, node: Node) -> None:
        captured = [value for graph in node.subgraphs for value in graph.captured()]
        read = [value for value in (*node.inputs, *captured) if value is not None]
        if not self._varying.isdisjoint(read):
            self._varying.update(node.outputs)
        if reads_known_sizes(node, self.sizes):
            return
        is_layer = self._is_layer(node)
        if not self.computed.isdisjoint(read):
            try:
                result = self._transfer(node, read)
            except Blocked:
                if not all(map(self._wiped, read)):
                    raise
                result = None
        elif not is_layer or (result := self._first_rows(node)) is None:
            return
        self.computed.update(node.outputs)
        if result is not None and (result.positions or result.zeros):
            self.stale.update(dict.fromkeys(node.outputs, result))
            if is_layer:
                self.layers.append(node)

    def _is_layer(self, node: Node) -> bool:
        if node.op_type not in ("Gemm", "MatMul") or node.domain or not has_shapes(node):
            return False
        weight = operand(node, 1)
        is_plain = weight.rank == 2 and not node.attributes.get("transA")
        return is_plain and weight not in self._varying and node.inputs[0] in self._varying

    def _first_rows(self, layer: Node) -> Stale | None:
        """Where the tokens are in the result of a layer that reads no other layer's."""
        batch, length = self.tokens
        leading = shape_of(layer.outputs[0])[:-1]
        if leading == (batch, length):
            counters = Counter(0, batch), Counter(1, length)
        elif leading == (length, batch):
            counters = Counter(1, batch), Counter(0, length)
        elif leading == (batch * length,):
            counters = Counter(0, batch), Counter(0, length, batch)
        else:
            return None
        return Stale(None if batch == 1 else counters[0], frozenset(counters[1:]))

    def _is_stale(self, value: Value | None) -> bool:
        return value in self.stale and bool(self.stale[value].positions)

    def _transfer(self, node: Node, read: Sequence[Value]) -> Stale | None:
        if self.stale.keys().isdisjoint(read) or node.op_type in ("Shape", "Size"):
            return None
        if node.domain or node.subgraphs or not has_shapes(node):
            raise _mixes(node)
        if node.op_type == "MatMul":
            return self._product(node)
        if not any(map(self._is_stale, read)):
            return self._zeros_only(node)
        if node.op_type == "Attention":
            return self._attention(node)
        if node.op_type == "Softmax" and self._position_on(node.inputs[0], axis_of(node)):
            return self._softmax(node)
        try:
            return self._carried(node)
        except Blocked:
            if not self._selects_tokens(node):
                raise
            self.selections.append(node)
            return None

    def _position_on(self, value: Value | None, axis: int) -> Counter | None:
        """The counter of tokens that is all of this axis, if stale rows lie along it."""
        counter = Counter(axis % len(shape_of(value)), self.tokens.length)
        is_whole = same_dim(shape_of(value)[axis], counter.size)
        stale = self.stale.get(value) if value is not None else None
        return counter if stale and counter in stale.positions and is_whole else None

    def _carried(self, node: Node, vanishing: Sequence[tuple[int, Counter | None]] = ()) -> Stale:
        """The stale rows of all inputs in the result, but for the counters that vanish there."""

        def moved(position: int, counter: Counter) -> Counter:
            if (found := follow(node, position, counter)) is None:
                raise _mixes(node)
            return found

        batches: set[Counter | None] = set()
        positions: set[Counter] = set()
        for position, value in enumerate(node.inputs):
            if value is None or (stale := self.stale.get(value)) is None:
                continue
            batches.add(stale.batch and moved(position, stale.batch))
            kept = (counter for counter in stale.positions if (position, counter) not in vanishing)
            positions.update(moved(position, counter) for counter in kept)
        if len(batches) > 1:
            raise _mixes(node)
        return Stale(batches.pop(), frozenset(positions), self._zeros_after(node))

    def _zeros_only(self, node: Node) -> Stale | None:
        return self._carried(node) if self._zeros_after(node) else None

    def _zeros_after(self, node: Node) -> Counter | None:
        is_nan_guard = node.op_type == "Where" and single_element(node.inputs[1]) == 0
        if node.op_type not in _REARRANGING and not is_nan_guard:
            return None
        position = 2 if is_nan_guard else 0
        stale = self.stale.get(operand(node, position))
        return follow(node, position, stale.zeros) if stale and stale.zeros else None

    def _product(self, node: Node) -> Stale | None:
        """Stale rows of the right factor vanish where the left one has zeros."""
        left, right = operand(node, 0), operand(node, 1)
        if not (self._is_stale(left) or self._is_stale(right)):
            return None
        summed = self._position_on(right, -2) if len(shape_of(right)) > 1 else None
        if summed is None:
            return self._carried(node)
        last = len(shape_of(left)) - 1
        if left in self.stale and self.stale[left].zeros == Counter(last, summed.size):
            return self._carried(node, [(1, summed)])
        batch = self.stale[right].batch
        is_stacked = left.rank == right.rank and (batch is None or batch.axis < summed.axis)
        if not is_stacked or not self._wipes(left, batch, last, right):
            raise _mixes(node)
        return self._carried(node, [(1, summed)])

    def _attention(self, node: Node) -> Stale:
        q, k, v = node.inputs[:3]
        keys = [(1, self._position_on(k, -2)), (2, self._position_on(v, -2))]
        result = self._carried(node, keys)
        if not any(counter for _, counter in keys):
            return result
        queries = self._position_on(q, -2)
        if not is_plain_attention(node) or result.positions - {queries}:
            raise _mixes(node)
        mask = node.input(3)
        # `with_nan_rows` follows the operator with a sum that makes NaN of such rows.
        gives_nan = any(reader.op_type == "Add" for reader in node.outputs[0].consumers())
        if mask is not None and not gives_nan:
            mask = masks.as_boolean(mask)
        shaped = self._shaped_mask(node, mask, result.batch, 4)
        self.masks[node] = Mask(shaped, queries is not None, gives_nan)
        return result

    def _softmax(self, node: Node) -> Stale:
        given, scores = operand(node, 0), masks.before_views(operand(node, 0))
        rank = len(shape_of(given))
        if axis_of(node) != rank - 1 or scores not in self.stale:
            raise _mixes(node)
        keys = self._position_on(given, -1)
        queries = self._position_on(given, -2) if rank > 2 else None
        if self.stale[given].positions - {keys, queries}:
            raise _mixes(node)
        try:
            mask = self._finder.mask_in(scores)
        except NotMasked:
            raise Blocked(f"the mask of {_describe(node)} cannot be told from its scores") from None
        shaped = self._shaped_mask(node, mask, self.stale[scores].batch, len(shape_of(scores)))
        self.masks[node] = Mask(shaped, queries is not None, gives_nan=True)
        self._keep_whole(given)
        return self._carried(node, [(0, keys)])._replace(zeros=keys)

    def _keep_whole(self, scores: Value | None) -> None:
        """The mask must reach the dead keys, so the scores are not packed."""
        node = scores.producer() if scores in self.stale and scores is not None else None
        if node is not None and node not in self.needing_all_rows and not self._is_layer(node):
            self.needing_all_rows.add(node)
            for source in () if node.op_type == "MatMul" else node.inputs:
                self._keep_whole(source)

    def _shaped_mask(
        self, node: Node, mask: Value | None, batch: Counter | None, rank: int
    ) -> Value:
        """The mask of scores of that rank, as [batch, heads, queries, keys]."""
        if mask is None or mask not in self._checked_masks:
            mask = self._checked(node, mask)
        shape = (1,) * (rank - len(shape_of(mask))) + shape_of(mask)
        if rank == 2 and batch:
            shape = (shape[0], 1, shape[1])
        *stacked, queries, keys = shape
        sequences = batch.size if batch and stacked[:1] != [1] else 1
        heads = dims.divide_exactly(dims.product(stacked), sequences)
        is_batch_first = batch is None or (batch.axis, batch.outer) == (0, 1)
        if heads is None or not is_batch_first or not same_dim(keys, self.tokens.length):
            raise Blocked(f"the mask of {_describe(node)} is not known to have a column per token")
        wanted = (sequences, heads, queries, keys)
        if wanted == mask.shape:
            return mask
        if not all(map(self.sizes.can_compute, wanted)):
            raise _mixes(node)
        return self._finder.once(_reshape, mask, wanted)

    def _checked(self, node: Node, mask: Value | None) -> Value:
        if mask is None or not masks.inputs_behind(mask):
            raise Unmasked(f"no input masks {_describe(node)}")
        if mask in self.computed:
            raise Blocked(f"the mask of {_describe(node)} depends on the layers before it")
        if not masks.can_hide(mask):
            raise Blocked(
                f"the mask of {_describe(node)} only lowers the scores of padding, "
                "and large scores could outweigh it"
            )
        self._checked_masks.add(mask)
        return mask

    def _selects_tokens(self, node: Node) -> bool:
        if not selects_few(node) or not self.computed.isdisjoint(node.inputs[1:]):
            return False
        data = operand(node, 0)
        return row_axes(data, self.stale[data]) is not None

    def _wiped(self, value: Value, depth: int = _DEEPEST_WIPE) -> bool:
        """Whether all of `value` is right, once the tokens that a node before it keeps are live."""
        if not self._is_stale(value):
            return True
        node = made_by(value, *ELEMENTWISE, *_REARRANGING)
        if node is None or not depth:
            return False
        sources = (x for x in node.inputs if x is not None)
        if not (self._is_wiping(node) or all(self._wiped(x, depth - 1) for x in sources)):
            return False
        self.needing_all_rows.add(node)
        return True

    def _is_wiping(self, node: Node) -> bool:
        result, stale = node.outputs[0], self.stale[node.outputs[0]]
        places = [place for place, value in enumerate(node.inputs) if self._is_stale(value)]
        if node.op_type not in ("Mul", "Where") or len(places) > 1 or len(stale.positions) > 1:
            return False
        (position,) = stale.positions
        if self._position_on(result, position.axis) is None:
            return False
        factor = operand(node, 0 if node.op_type == "Where" else 1 - places[0])
        return self._wipes(factor, stale.batch, position.axis, result, inverted=places == [2])

    def _wipes(
        self, factor: Value, batch: Counter | None, axis: int, like: Value, inverted: bool = False
    ) -> bool:
        """Note a factor that is broadcast against `like`, if it is a mask of the tokens."""
        shape, added = shape_of(factor), len(shape_of(like)) - len(shape_of(factor))
        if axis < added or not same_dim(shape[axis - added], self.tokens.length):
            return False
        batch_axis = None
        if batch and batch.axis >= added and shape[batch.axis - added] != 1:
            batch_axis = batch.axis - added
            if not same_dim(shape[batch_axis], batch.size):
                return False
        is_number = factor.dtype not in (None, DataType.STRING)
        if factor in self.computed or not is_number or not masks.inputs_behind(factor):
            return False
        self.wipes[Wipe(factor, batch_axis, axis - added, inverted)] = None
        return True


class Unmasked(Blocked):
    """Nothing marks any token as padding."""


class PerTokenOutput(Blocked):
    """An output shows what the model computes for padding."""


def row_axes(value: Value, stale: Stale) -> tuple[int, ...] | None:
    """The axes that count the sequences and their tokens, if they count nothing else."""
    if len(stale.positions) != 1:
        return None
    shape, (position,) = shape_of(value), stale.positions
    axes: tuple[int, ...]
    if stale.batch is None:
        axes = (0, position.axis) if shape[0] == 1 else (position.axis,)
        rows = position.size
    else:
        axes = tuple(dict.fromkeys((stale.batch.axis, position.axis)))
        rows = stale.batch.size * position.size
    return axes if same_dim(dims.product(shape[axis] for axis in axes), rows) else None


def _reshape(value: Value, shape: tuple[Dim, ...]) -> Value:
    return op.Reshape(value, shape, allowzero=1)


def _describe(node: Node) -> str:
    name = (node.origin and node.origin.module_path) or node.name
    return f"the {node.op_type} {name!r}" if name else f"a {node.op_type} node"


def _mixes(node: Node) -> Blocked:
    return Blocked(f"{_describe(node)} may let padding into other tokens or into a result")
