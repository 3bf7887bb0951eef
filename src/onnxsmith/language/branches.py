"""`if`, conditional expressions, `and` and `or`: on Python values now, on tensors as `If`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType, Value
from onnxsmith.ir.backend import Comparable
from onnxsmith.language import trees
from onnxsmith.language.statements import RESULT
from onnxsmith.language.tracer import Tensor, Tracer, can_be_int, current_tracer
from onnxsmith.language.variables import (
    Mismatch,
    Scope,
    Variables,
    common_type,
    converted,
    describe,
    outer_peer,
    placeholder,
    require_tensors,
    same,
)
from onnxsmith.ops import op
from onnxsmith.ops.runtime.eager import EagerTensor

# On scalars these are cheap and cannot fail, so `and` and `or` need not skip them.
_HARMLESS = {
    *("Abs", "Add", "And", "Cast", "CastLike", "Mul", "Neg", "Not", "Or", "Sub"),
    *("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}
_UNSET = object()


def truth(tensor: Any) -> Any:
    """Whether each element is other than zero."""
    if (tensor.value.dtype if type(tensor) is Tensor else tensor.dtype) == DataType.BOOL:
        return tensor
    return op.Cast(tensor, to=DataType.BOOL)


def condition(test: Tensor) -> Value:
    sizes = test.value.shape or ()
    if math.prod(size for size in sizes if type(size) is int) != 1:
        message = f"a condition has to be one element, and this is {test.value.type}"
        raise ScriptError("type-mismatch", message, fix="reduce it, or choose with op.Where")
    return truth(test).value


class _If:
    """An If node in the making. `join` gives placeholders that `finish` fills."""

    def __init__(self, test: Tensor) -> None:
        self.tracer, self.test = current_tracer(), condition(test)
        self.arms = self.tracer.nested("then"), self.tracer.nested("else")
        self._outputs: dict[tuple[Value, Value, bool, bool], Tensor] = {}

    def join(self, a: Any, b: Any) -> Any:
        """What is `a` after the first arm and `b` after the second. Either may be `_UNSET`."""
        if a is _UNSET or b is _UNSET:
            side, known = (0, b) if a is _UNSET else (1, a)
            filler = trees.map_leaves(functools.partial(self._filler, side), known)
            a, b = (filler, b) if a is _UNSET else (a, filler)
        if a is b:
            return a
        if trees.structure(a) != trees.structure(b):
            raise Mismatch
        pairs = [self._pair(*pair) for pair in zip(trees.leaves(a), trees.leaves(b))]
        return trees.refill(a, [self._output(*x) if type(x) is tuple else x[0] for x in pairs])

    def finish(self) -> None:
        graphs = [arm.builder.graph for arm in self.arms]
        if not self._outputs:
            for graph in graphs:
                graph.discard()
            return
        for pair in self._outputs:
            for graph, value in zip(graphs, pair[:2]):
                graph.add_output(value)
        sides = dict(zip(("then_branch", "else_branch"), graphs))
        results = self.tracer.call(op.If, [self.test], sides, None)
        for output, result in zip(self._outputs.values(), results):
            output._value = result.value

    def _filler(self, side: int, leaf: Any) -> Any:
        if type(leaf) is not Tensor or leaf.tracer.is_open:
            return leaf  # it is there on both paths
        inside = functools.partial(outer_peer, tracer=self.arms[1 - side])
        return placeholder(self.arms[side], leaf, inside)

    def _pair(self, a: Any, b: Any) -> Any:
        """A list of the joined leaf, or a tuple of what the arms have to put out."""
        if same(a, b):
            return [a]
        if type(a) is type(b) is bool and self.test.rank == 0:
            test = Tensor(self.tracer, self.test)
            return [Tensor(self.tracer, (test if a else op.Not(test)).value, weak=True)]
        require_tensors(a, b)
        tensors = [arm.tensor(leaf) for arm, leaf in zip(self.arms, (a, b))]
        like = common_type(*tensors)
        if isinstance(like, Value):
            like = outer_peer(like, self.arms[tensors[0].weak])
        values = [converted(arm, tensor, like) for arm, tensor in zip(self.arms, tensors)]
        return *values, all(tensor.weak for tensor in tensors), any(map(can_be_int, tensors))

    def _output(self, a: Value, b: Value, weak: bool, mixed: bool) -> Tensor:
        return self._outputs.setdefault((a, b, weak, mixed), Tensor(self.tracer, a, weak, mixed))


def branch(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], scope: Any) -> None:
    if type(test) is Tensor:
        branch_on(test, (then, otherwise), Scope(*scope), then, otherwise)
    else:
        (then if test else otherwise)()


def branch_on(test: Tensor, arms: tuple[Any, Any], scope: Scope, *blocks: Any) -> None:
    node, variables = _If(test), Variables(scope.assigned, *blocks)
    before, ends = variables.read(), []
    for tracer, arm in zip(node.arms, arms):
        variables.write(before)
        with tracer, variables.guarding_objects():
            arm()
        ends.append(variables.read())
    needed = [scope.needed(end) for end in ends]
    joined = {}
    for name in scope.assigned:
        values = [end.get(name, _UNSET) for end in ends]
        try:
            if values[0] is values[1] is not _UNSET:
                joined[name] = values[0]
            elif not any(name in each for each in needed):
                joined |= {name: before[name]} if name in before else {}  # nothing reads it
            elif values[0] is not values[1]:
                joined[name] = _join_variable(node, name, values, [name in x for x in needed])
        except Mismatch as reason:
            if name == RESULT:
                raise ScriptError("type-mismatch", f"the result {reason}") from None
            node.tracer.build.lost[name] = str(reason)
    node.finish()
    for name, value in joined.items():
        if type(value) is Tensor and value._value.producer():
            value._value.name = value._value.name or name.strip("_")
    variables.write(joined)


def _join_variable(node: _If, name: str, values: list[Any], needed: list[bool]) -> Any:
    if name != RESULT and any(need and x is _UNSET for need, x in zip(needed, values)):
        raise Mismatch("is set in only one branch of a condition on tensors")
    try:
        return node.join(*values)
    except Mismatch:
        if all(needed):
            raise Mismatch(_differing(*values)) from None
        return node.join(*(x if need else _UNSET for need, x in zip(needed, values)))


def _differing(a: Any, b: Any) -> str:
    return f"is {describe(a)} in one branch and {describe(b)} in the other"


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`then() if test else otherwise()`."""
    if type(test) is not Tensor:
        return then() if test else otherwise()
    node = _If(test)
    return _chosen(node, *(_run(arm, block) for arm, block in zip(node.arms, (then, otherwise))))


def both(left: Any, right: Callable[[], Any]) -> Any:
    return _logical(left, right, True)


def either(left: Any, right: Callable[[], Any]) -> Any:
    return _logical(left, right, False)


def negate(operand: Any) -> Any:
    if not isinstance(operand, Comparable) or (type(operand) is EagerTensor and not operand.rank):
        return not operand
    result = op.Not(truth(operand))
    if type(operand) is Tensor and operand.value.rank == 0:
        result.weak = True
    return result


def chain(left: Any, compare: Any, operand: Callable[[], Any], *rest: Any) -> Any:
    """`a < b < c`, given as `a` and a comparison and a delayed operand for each link."""
    result = compare(left, right := operand())
    return both(result, lambda: chain(right, *rest)) if rest else result


def _logical(left: Any, right: Callable[[], Any], is_and: bool) -> Any:
    """As in Python if `left` is a scalar, which may skip `right`; else element by element."""
    operator, traced = op.And if is_and else op.Or, type(left) is Tensor
    rank = left.value.rank if traced else left.rank if type(left) is EagerTensor else 0
    if rank != 0:
        if rank is None:
            left.tracer.build.guessed = True
        other = right()
        return operator(truth(left), truth(other) if isinstance(other, Comparable) else other)
    if not traced:
        return right() if bool(left) == is_and else left
    node = _If(left)
    arm = node.arms[not is_and]
    other = _run(arm, right)
    graph, boolean = arm.builder.graph, left.value.dtype == DataType.BOOL
    if boolean and type(other) is bool:
        graph.discard()
        return left if other == is_and else other
    if type(other) is Tensor and other._value.dtype == DataType.BOOL:
        left = Tensor(node.tracer, node.test, left.weak)
        if other._value.rank == 0 and all(
            x.op_type in _HARMLESS and x.outputs[0].rank == 0 for x in graph
        ):
            for each in graph.nodes():
                node.tracer.builder.insert(graph.take(each))
            result = operator(left, Tensor(node.tracer, other._value))
            result.weak = left.weak and other.weak
            return result
    return _chosen(node, other, left) if is_and else _chosen(node, left, other)


def _run(arm: Tracer, block: Callable[[], Any]) -> Any:
    with arm, Variables((), block).guarding_objects():
        return block()


def _chosen(node: _If, a: Any, b: Any) -> Any:
    try:
        result = node.join(a, b)
    except Mismatch:
        raise ScriptError("type-mismatch", f"this expression {_differing(a, b)}") from None
    node.finish()
    return result
