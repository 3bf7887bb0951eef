"""Tail merging: the work that both sides of an If do is done once, outside it.

    If(c){ g(a(x)) }{ g(b(x)) }  ->  g(If(c){ a(x) }{ b(x) })

Like nodes of the two sides are paired, in order. Each pair becomes one node, and where its two
inputs differ, a small If chooses between them. So every node gets the values that it got on the
side that is taken, and nothing runs that did not run before.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from onnxsmith import ops
from onnxsmith.ir import DataType, Graph, Model, Node, Value
from onnxsmith.ir.cloning import Cloner
from onnxsmith.ops.inference.node import GUARD_PREFIX
from onnxsmith.optimizer.rules.common_subexpressions import hashable

_BRANCHES = ("then_branch", "else_branch")
_SAVED_PER_IF = 8  # nodes, since an If costs more to run than they do to store
_LONGEST_SHAPE = 8
_SHAPES_MAY_DIFFER_SINCE = 11
# An If gives these in every opset.
_CHOOSABLE = {DataType.BOOL, DataType.FLOAT16, DataType.FLOAT, DataType.DOUBLE}
_CHOOSABLE |= {DataType.INT8, DataType.UINT8, DataType.INT32, DataType.INT64}


class _Choice(NamedTuple):
    """The values that stand in one place, on each side."""

    then: Value
    otherwise: Value


def merge_branch_tails(model: Model) -> bool:
    if model.opset_imports.get("", 0) < _SHAPES_MAY_DIFFER_SINCE:
        return False
    branching = [
        node for node in model.graph.all_nodes() if node.op_type == "If" and not node.domain
    ]
    merged = False
    for node in reversed(branching):  # inner ones first
        plan = _Plan(node)
        if plan.pays():
            plan.apply()
            merged = True
    return merged


class _Plan:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._sides: list[Graph] = [node.attributes[name] for name in _BRANCHES]
        self._pairs = _like_nodes(*self._sides)
        self._step_of = {each: step for step, pair in enumerate(self._pairs) for each in pair}
        self._order = {each: i for side in self._sides for i, each in enumerate(side)}
        # The choices that can be made right after each pair. Those at -1 need none.
        self._choices: dict[int, list[_Choice]] = defaultdict(list)
        self._merged: dict[Value, Value] = {}
        self._chosen: dict[_Choice, Value] = {}

    def pays(self) -> bool:
        if len(self._pairs) < _SAVED_PER_IF:
            return False
        self._schedule_choices()
        needed = [self._unpaired_for(_values_of(group)) for group in self._choices.values()]
        copies = Counter(node for nodes in needed for node in nodes)
        if any(count > 1 and not _is_size_arithmetic(node) for node, count in copies.items()):
            return False
        saved = len(self._pairs) - (copies.total() - len(copies))
        return saved >= _SAVED_PER_IF * max(len(self._choices), 1)

    def apply(self) -> None:
        node, graph = self._node, self._node.graph
        assert graph is not None
        graph.insert_before(node, self._choosing(-1))
        for step, pair in enumerate(self._pairs):
            graph.insert_before(node, self._merge(*pair), self._choosing(step))
        for old, choice in zip(node.outputs, self._results()):
            old.replace_all_uses_with(self._value_for(choice))
        graph.remove(node)

    def _results(self) -> Iterator[_Choice]:
        return map(_Choice, *(side.outputs for side in self._sides))

    def _schedule_choices(self) -> None:
        places = [
            _Choice(mine, theirs)
            for first, second in self._pairs
            for mine, theirs in zip(first.inputs, second.inputs)
            if mine is not None and theirs is not None and mine.const_value is None
        ]
        for choice in dict.fromkeys([*places, *self._results()]):
            if not self._is_one_value(choice):
                read = [*choice, *(x for node in self._unpaired_for(choice) for x in _reads(node))]
                self._choices[max(map(self._step_that_makes, read))].append(choice)

    def _step_that_makes(self, value: Value) -> int:
        producer = value.producer()
        return -1 if producer is None else self._step_of.get(producer, -1)

    def _is_one_value(self, choice: _Choice) -> bool:
        first, second = map(self._step_that_makes, choice)
        is_paired = first == second >= 0 and choice.then.index() == choice.otherwise.index()
        return is_paired or choice.then is choice.otherwise

    def _unpaired_for(self, values: Iterable[Value]) -> list[Node]:
        """The nodes of the sides that these values need, back to the pairs, in running order."""
        found: set[Node] = set()
        pending = list(values)
        while pending:
            node = pending.pop().producer()
            if node in self._order and node not in self._step_of and node not in found:
                found.add(node)
                pending += _reads(node)
        return sorted(found, key=self._order.__getitem__)

    def _value_for(self, choice: _Choice) -> Value:
        if choice in self._chosen:
            return self._chosen[choice]
        return self._merged.get(choice.then, choice.then)

    def _merge(self, first: Node, second: Node) -> Node:
        made = _Copier(self._merged).node(first)
        made.set_inputs(
            None if mine is None or theirs is None else self._value_for(_Choice(mine, theirs))
            for mine, theirs in zip(first.inputs, second.inputs)
        )
        for output, choice in zip(made.outputs, map(_Choice, first.outputs, second.outputs)):
            _give_common_type(output, choice)
            self._merged.update(dict.fromkeys(choice, output))
        return made

    def _choosing(self, step: int) -> list[Node]:
        """The If that makes the choices which are ready after this step, if there are any."""
        if not (choices := self._choices.get(step)):
            return []
        branches = {}
        for name, values in zip(_BRANCHES, zip(*choices)):
            copier = _Copier(self._merged)
            branches[name] = side = Graph(nodes=copier.nodes(self._unpaired_for(values)), name=name)
            for value in values:
                side.add_output(copier.copy_of(value))
        condition, origin = self._node.inputs, self._node.origin
        made = Node("", "If", condition, branches, num_outputs=len(choices), origin=origin)
        for output, choice in zip(made.outputs, choices):
            _give_common_type(output, choice)
            self._chosen[choice] = output
        return [made]


class _Copier(Cloner):
    """Its copies read the merged values, and the very constants that the originals read."""

    def __init__(self, merged: dict[Value, Value]) -> None:
        super().__init__()
        self._merged = merged

    def value(self, value: Value | None) -> Value | None:
        return None if value is None else self.copy_of(value)

    def copy_of(self, value: Value) -> Value:
        own = self.values.get(value)
        return self._merged.get(value, value) if own is None else own


def _like_nodes(then: Graph, otherwise: Graph) -> list[tuple[Node, Node]]:
    """Pairs that keep the order of both sides, so that none comes to wait for a later one."""
    first, second = ([node for node in side if _may_pair(node)] for side in (then, otherwise))
    matcher = SequenceMatcher(None, [*map(_outline, first)], [*map(_outline, second)])
    return [
        (first[mine + offset], second[theirs + offset])
        for mine, theirs, length in matcher.get_matching_blocks()
        for offset in range(length)
    ]


def _may_pair(node: Node) -> bool:
    given = [value for value in node.inputs if value is not None and value.const_value is None]
    is_typed = all(value.dtype in _CHOOSABLE and value.rank is not None for value in given)
    is_plain = not (node.subgraphs or ops.is_random(node) or _is_size_arithmetic(node))
    return is_typed and is_plain


def _outline(node: Node) -> Hashable:
    """What two nodes must share to become one. A constant stays one, as kernels may need it."""
    inputs = tuple(map(_outline_of_input, node.inputs))
    attributes = frozenset((name, hashable(value)) for name, value in node.attributes.items())
    outputs = tuple((value.dtype, value.rank, value.name == "") for value in node.outputs)
    guard = node.name if (node.name or "").startswith(GUARD_PREFIX) else None
    return node.op_identifier(), inputs, attributes, outputs, guard


def _outline_of_input(value: Value | None) -> Hashable:
    if value is None:
        return None
    return (value.dtype, value.rank) if value.const_value is None else hashable(value.const_value)


def _is_size_arithmetic(node: Node) -> bool:
    """Such a node is cheap to repeat, and the sides seldom spell a size alike."""
    if node.domain or node.subgraphs or ops.is_random(node):
        return False
    shapes = [value.shape for value in node.outputs]
    return all(
        shape is not None
        and len(shape) <= 1
        and all(isinstance(size, int) and size <= _LONGEST_SHAPE for size in shape)
        for shape in shapes
    )


def _reads(node: Node) -> list[Value]:
    captured = [value for graph in node.subgraphs for value in graph.captured()]
    return [value for value in node.inputs if value is not None] + captured


def _values_of(choices: Sequence[_Choice]) -> list[Value]:
    return [value for choice in choices for value in choice]


def _give_common_type(value: Value, choice: _Choice) -> None:
    first, second = choice
    value.type = first.type if first.dtype is None else None
    value.dtype, value.symbolic = first.dtype, None
    if first.shape is not None and second.shape is not None and first.rank == second.rank:
        value.shape = tuple(a if a == b else None for a, b in zip(first.shape, second.shape))
