"""Finding the ways in which a pattern fits a graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from onnxsmith.ir import Node, RefAttr, Tensor, Value
from onnxsmith.ops import NEWEST_OPSET, OpSignature, adapters, signature
from onnxsmith.rewriter.constants import equals_literal, is_near, same_constant
from onnxsmith.rewriter.patterns import (
    Either,
    Form,
    Literal,
    NodePattern,
    Output,
    Pattern,
    Variable,
)

_COMMUTATIVE = frozenset(
    "Add Mul And Or Xor Equal Max Min Sum Mean BitwiseAnd BitwiseOr BitwiseXor".split()  # noqa: SIM905
)
_SEARCH = object()  # in a goal, for an output of the pattern that has yet to be found

# What is left to match, as a linked list: a pattern, its value, the value's reader, and the rest.
Goals: TypeAlias = "tuple[Pattern | None, Any, Node, Goals] | None"
View: TypeAlias = tuple[Sequence[Value | None], Mapping[str, object], OpSignature | None]


class Matcher:
    """A backtracking search. `bound` maps variables to what they stand for, and calls to nodes."""

    def __init__(self, opset_imports: Mapping[str, int]) -> None:
        self.opset_imports = opset_imports
        self.bound: dict[Variable | NodePattern, Any] = {}
        self._accept: Callable[[], bool] = bool
        self._compared: dict[tuple[Literal, Value], bool] = {}

    def search(self, form: Form, root: Node, accept: Callable[[], bool]) -> bool:
        """Call `accept` on each match at `root`, until it returns True."""
        self.bound, self._accept = {}, accept
        first = form.outputs[0]
        goals: Goals = None
        if first.index >= len(root.outputs):
            return False
        for output in reversed(form.outputs[1:]):
            goals = output, _SEARCH, root, goals
        return self._solve((first, root.outputs[first.index], root, goals))

    def nodes(self) -> list[Node]:
        """The nodes matched so far, the root first."""
        return list({node: None for key, node in self.bound.items() if type(key) is NodePattern})

    def miss(self, node: Node, reason: str, *details: object, complete: bool = False) -> bool:
        """Give up on one way to match, or on a `complete` match. `reason` is a format string."""
        return False

    def _solve(self, goals: Goals) -> bool:
        bound = self.bound
        while goals is not None:
            pattern, value, reader, goals = goals
            if type(pattern) is Variable:
                known = bound.setdefault(pattern, value)
                if known is not value and not _same(known, value):
                    return self.miss(reader, "{} is both {} and {}", pattern.name, known, value)
            elif type(pattern) is Either:
                return self._any([(choice, value, reader, goals) for choice in pattern.choices])
            elif value is None or pattern is None:
                if value is not pattern:
                    return self.miss(reader, "the input {} should be {}", value, pattern)
            elif type(pattern) is Output:
                if value is _SEARCH:
                    found = self._candidates(pattern) or ()
                    ways = [(pattern, v, reader, goals) for v in found if _beside(v, reader)]
                    return self._any(ways) or self.miss(reader, "nothing nearby is {}", pattern)
                return self._output(pattern, value, reader, goals)
            elif type(pattern) is Literal and not self._is_literal(pattern, value, reader):
                return self.miss(reader, "the input {} should be {}", value, pattern)
        return self._accept()

    def _any(self, ways: Sequence[Goals]) -> bool:
        bound, size = self.bound, len(self.bound)
        for goals in ways:
            if self._solve(goals):
                return True
            while len(bound) > size:
                bound.popitem()
        return False

    def _output(self, pattern: Output, value: Value, reader: Node, goals: Goals) -> bool:
        call, node = pattern.call, value.producer()
        operator = call.operator
        if (
            node is None
            or node.op_type != operator.name
            or node.domain != operator.opset.domain
            or pattern.index >= len(node.outputs)
            or node.outputs[pattern.index] is not value
        ):
            return self.miss(reader, "the input {} should be {}", value, pattern)
        if call in self.bound:
            if self.bound[call] is node:
                return self._solve(goals)
            return self.miss(reader, "{} should be the node matched before", value)
        self.bound[call] = node
        if node.overload or (view := self._view(call, node)) is None:
            return self.miss(node, "it cannot be spelled as the pattern's {}", operator)
        inputs, attributes, known = view
        if len(node.outputs) != call.outputs and not _spare_outputs(node, call.outputs, known):
            return self.miss(node, "it has {} outputs, not {}", len(node.outputs), call.outputs)
        if (
            attributes or call.attributes or call.other_attributes is not None
        ) and not self._attributes(call, node, attributes, known):
            return False
        if (
            len(inputs) == 2 == len(call.inputs)
            and not node.domain
            and node.op_type in _COMMUTATIVE
        ):
            (a, b), (x, y) = call.inputs, inputs
            if x is not y and not (_is_variadic(a) or _is_variadic(b)):
                straight = a, x, node, (b, y, node, goals)
                return self._any([straight, (a, y, node, (b, x, node, goals))])
        return self._inputs(call, node, inputs, known, goals)

    def _inputs(
        self,
        call: NodePattern,
        node: Node,
        inputs: Sequence[Value | None],
        known: OpSignature | None,
        goals: Goals,
    ) -> bool:
        patterns = call.inputs
        values: list[object] = list(inputs)
        for start, pattern in enumerate(patterns):
            if type(pattern) is Variable and pattern.variadic:
                end = max(start, len(values) - (len(patterns) - start - 1))
                values[start:end] = [tuple(values[start:end])]
        if any(value is not None for value in values[len(patterns) :]):
            return self.miss(node, "it has more inputs than the pattern's {}", len(patterns))
        for position in range(len(patterns) - 1, -1, -1):
            pattern = patterns[position]
            value = values[position] if position < len(values) else None
            if value is None and type(pattern) is Variable and not pattern.optional:
                formal = known.input(position) if known else None
                if formal is None or formal.required or formal.variadic:
                    return self.miss(node, "it has no input for {}", pattern.name)
            goals = pattern, value, node, goals
        return self._solve(goals)

    def _attributes(
        self,
        call: NodePattern,
        node: Node,
        attributes: Mapping[str, object],
        known: OpSignature | None,
    ) -> bool:
        defaults, others = attribute_defaults(known), {}
        for name, given in attributes.items():
            if type(given) is RefAttr:
                return self.miss(node, "its attribute {} is up to the function's caller", name)
            if name in call.attributes:
                continue
            if call.other_attributes is not None:
                others[name] = given
            elif not _same(given, defaults.get(name)):
                return self.miss(node, "it has {}={}, which the pattern lacks", name, given)
        for name, wanted in call.attributes.items():
            given = attributes.get(name, defaults.get(name))
            if type(wanted) is Variable:
                wanted = self.bound.setdefault(wanted, given)
            if wanted is not given and not _same(wanted, given):
                return self.miss(node, "its attribute {} is {}, not {}", name, given, wanted)
        if call.other_attributes is None:
            return True
        known_others = self.bound.setdefault(call.other_attributes, others)
        return _same(known_others, others) or self.miss(node, "its other attributes differ")

    def _view(self, call: NodePattern, node: Node) -> View | None:
        """The node's arguments as the pattern would spell them."""
        written = call.operator.op_signature
        if written is None:
            return node.inputs, node.attributes, None
        version = self.opset_imports.get(node.domain, NEWEST_OPSET)
        if written is signature(node.domain, node.op_type, version):
            return node.inputs, node.attributes, written
        newest = None if node.domain else _newest_superset(written)
        if newest is None or node.has_references():
            return None
        view = adapters.modern(node, version)
        return None if view is None else (view[0], view[1], newest)

    def _is_literal(self, pattern: Literal, value: Value, reader: Node) -> bool:
        if value.shape and np.ndim(pattern.data) == 0:
            # [[2.0]] stands for 2.0 only where broadcasting it adds no axis.
            others = [x.rank or 0 for x in reader.inputs if x is not None and x is not value]
            if len(value.shape) > max(others, default=0):
                return False
        if (equal := self._compared.get((pattern, value))) is None:
            equal = (is_near if pattern.rounded else equals_literal)(value, pattern.data)
            self._compared[pattern, value] = equal
        return equal

    def _candidates(self, pattern: Pattern | None) -> list[Value] | None:
        """The values that `pattern` may match, going forward from what is bound."""
        if isinstance(pattern, Variable) and pattern in self.bound:
            found = self.bound[pattern]
            return [v for v in (found if pattern.variadic else [found]) if v is not None] or None
        if not isinstance(pattern, Output):
            return None
        nodes = [self.bound[pattern.call]] if pattern.call in self.bound else None
        if nodes is None:
            anchored = [c for c in map(self._candidates, pattern.call.inputs) if c is not None]
            if not anchored:
                return None
            sources = min(anchored, key=lambda values: sum(v.use_count() for v in values))
            readers = dict.fromkeys(node for value in sources for node in value.consumers())
            nodes = [node for node in readers if node.op_type == pattern.call.operator.name]
        return [node.outputs[pattern.index] for node in nodes if pattern.index < len(node.outputs)]


@cache
def attribute_defaults(known: OpSignature | None) -> dict[str, object]:
    return {name: formal.default for name, formal in known.attributes.items()} if known else {}


@cache
def _newest_superset(written: OpSignature) -> OpSignature | None:
    """The newest form of the operator, if it only adds to the form that a pattern uses."""
    newest = signature("", written.name, NEWEST_OPSET)
    if newest is None or len(written.inputs) > len(newest.inputs):
        return None
    old, new = attribute_defaults(written), attribute_defaults(newest)
    kept = all(n in newest.attributes and old.get(n) == new.get(n) for n in written.attributes)
    same_inputs = all(a.name == b.name for a, b in zip(written.inputs, newest.inputs))
    return newest if kept and same_inputs else None


def _is_variadic(pattern: Pattern | None) -> bool:
    return type(pattern) is Variable and pattern.variadic


def _beside(value: Value, node: Node) -> bool:
    producer = value.producer()
    return producer is not None and producer.graph is node.graph


def _spare_outputs(node: Node, count: int, known: OpSignature | None) -> bool:
    """Whether the outputs past the first `count` are optional ones that nothing reads."""
    if len(node.outputs) < count or (known is not None and known.outputs[-1].variadic):
        return False
    return not any(value.use_count() for value in node.outputs[count:])


def _same(a: object, b: object) -> bool:
    """Whether two inputs, attributes or collections of those mean the same."""
    if a is b:
        return True
    if isinstance(a, Value | Tensor):
        return isinstance(b, Value | Tensor) and same_constant(a, b)
    if isinstance(a, list | tuple):
        return isinstance(b, list | tuple) and len(a) == len(b) and all(map(_same, a, b))
    if isinstance(a, dict):
        return isinstance(b, dict) and a.keys() == b.keys() and all(_same(a[k], b[k]) for k in a)
    if isinstance(a, float) and isinstance(b, float):
        return bool(np.float32(a) == np.float32(b))  # files hold float attributes as float32
    return bool(a == b)
