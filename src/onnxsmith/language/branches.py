"""`if`, conditional expressions, `and` and `or`: on Python values now, on tensors as `If`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import DataType, Value
from onnxsmith.ir.backend import Comparable
from onnxsmith.language import trees
from onnxsmith.language.statements import RESULT, Scope, ScopeFields
from onnxsmith.language.tracer import Tensor, Tracer, can_be_int, current_tracer
from onnxsmith.language.variables import (
    Mismatch,
    Variables,
    common_type,
    converted,
    describe,
    outer_of_same_type,
    placeholder,
    require_tensors,
    same,
)
from onnxsmith.ops import op
from onnxsmith.ops.runtime.eager import EagerTensor

# On scalars these are cheap and cannot fail, so `and` and `or` need not skip them.
_HARMLESS = {
    "Abs",
    "Add",
    "And",
    "Cast",
    "CastLike",
    "Equal",
    "Greater",
    "GreaterOrEqual",
    "Less",
    "LessOrEqual",
    "Mul",
    "Neg",
    "Not",
    "Or",
    "Sub",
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


class _ArmOutputs(NamedTuple):
    then: Value
    otherwise: Value
    weak: bool
    mixed: bool


class _If:
    """An If node in the making. `join` gives placeholders that `finish` fills."""

    def __init__(self, test: Tensor) -> None:
        self.tracer = current_tracer()
        self.test = condition(test)
        self.arms = self.tracer.nested("then"), self.tracer.nested("else")
        self._outputs: dict[_ArmOutputs, Tensor] = {}

    def join(self, a: object, b: object) -> object:
        """What is `a` after the first arm and `b` after the second. Either may be `_UNSET`."""
        if a is _UNSET:
            a = trees.map_leaves(functools.partial(self._filler, 0), b)
        elif b is _UNSET:
            b = trees.map_leaves(functools.partial(self._filler, 1), a)
        if a is b:
            return a
        if trees.structure(a) != trees.structure(b):
            raise Mismatch
        pairs = [self._pair(*pair) for pair in zip(trees.leaves(a), trees.leaves(b))]
        return trees.refill(a, [self._output(x) if type(x) is _ArmOutputs else x for x in pairs])

    def finish(self) -> None:
        graphs = [arm.builder.graph for arm in self.arms]
        if not self._outputs:
            for graph in graphs:
                graph.discard()
            return
        for pair in self._outputs:
            for graph, value in zip(graphs, (pair.then, pair.otherwise)):
                graph.add_output(value)
        sides = dict(zip(("then_branch", "else_branch"), graphs))
        results = self.tracer.call(op.If, [self.test], sides, None)
        for output, result in zip(self._outputs.values(), results):
            output._value = result.value

    def _filler(self, side: int, leaf: object) -> object:
        if type(leaf) is not Tensor or leaf.tracer.is_open:
            return leaf  # it is there on both paths
        inside = functools.partial(outer_of_same_type, tracer=self.arms[1 - side])
        return placeholder(self.arms[side], leaf, inside)

    def _pair(self, a: object, b: object) -> object:
        """The joined leaf, or the `_ArmOutputs` that the If node must choose between."""
        if same(a, b):
            return a
        if type(a) is type(b) is bool and self.test.rank == 0:
            test = Tensor(self.tracer, self.test)
            return Tensor(self.tracer, (test if a else op.Not(test)).value, weak=True)
        require_tensors(a, b)
        tensors = [arm.tensor(leaf) for arm, leaf in zip(self.arms, (a, b))]
        like = common_type(*tensors)
        if isinstance(like, Value):
            like = outer_of_same_type(like, self.arms[1 if tensors[0].weak else 0])
        then, otherwise = (converted(arm, x, like) for arm, x in zip(self.arms, tensors))
        weak = all(tensor.weak for tensor in tensors)
        return _ArmOutputs(then, otherwise, weak, mixed=any(map(can_be_int, tensors)))

    def _output(self, pair: _ArmOutputs) -> Tensor:
        return self._outputs.setdefault(pair, Tensor(self.tracer, pair.then, pair.weak, pair.mixed))


def branch(
    test: object, then: Callable[[], object], otherwise: Callable[[], object], scope: ScopeFields
) -> None:
    if type(test) is Tensor:
        branch_on(test, (then, otherwise), Scope(*scope), then, otherwise)
    else:
        (then if test else otherwise)()


def branch_on(
    test: Tensor, arms: Sequence[Callable[[], object]], scope: Scope, *blocks: Callable[..., object]
) -> None:
    node = _If(test)
    variables = Variables(scope.assigned, *blocks)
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
                if name in before:  # nothing reads it, so the old value will do
                    joined[name] = before[name]
            elif values[0] is not values[1]:
                joined[name] = _join_variable(node, name, values, [name in x for x in needed])
        except Mismatch as reason:
            if name == RESULT:
                raise ScriptError("type-mismatch", f"the result {reason}") from None
            node.tracer.build.unset_reasons[name] = str(reason)
    node.finish()
    for name, value in joined.items():
        if type(value) is Tensor and value._value.producer():
            value._value.name = value._value.name or name.strip("_")
    variables.write(joined)


def _join_variable(node: _If, name: str, values: list[object], needed: list[bool]) -> object:
    if name != RESULT and any(need and x is _UNSET for need, x in zip(needed, values)):
        raise Mismatch("is set in only one branch of a condition on tensors")
    try:
        return node.join(*values)
    except Mismatch:
        if all(needed):
            raise Mismatch(_differing(*values)) from None
        return node.join(*(x if need else _UNSET for need, x in zip(needed, values)))


def _differing(a: object, b: object) -> str:
    return f"is {describe(a)} in one branch and {describe(b)} in the other"


def choose(test: object, then: Callable[[], object], otherwise: Callable[[], object]) -> object:
    """`then() if test else otherwise()`."""
    if type(test) is not Tensor:
        return then() if test else otherwise()
    node = _If(test)
    return _chosen(node, *(_run(arm, block) for arm, block in zip(node.arms, (then, otherwise))))


def both(left: object, right: Callable[[], object]) -> object:
    return _logical(left, right, is_and=True)


def either(left: object, right: Callable[[], object]) -> object:
    return _logical(left, right, is_and=False)


def negate(operand: object) -> object:
    if not isinstance(operand, Comparable) or (type(operand) is EagerTensor and not operand.rank):
        return not operand
    result = op.Not(truth(operand))
    if type(operand) is Tensor and operand.value.rank == 0:
        result.weak = True
    return result


def chain(
    left: object,
    compare: Callable[[object, object], object],
    operand: Callable[[], object],
    *rest: Any,
) -> object:
    """`a < b < c`, given as `a` and a comparison and a delayed operand for each link."""
    result = compare(left, right := operand())
    return both(result, lambda: chain(right, *rest)) if rest else result


def _logical(left: object, right: Callable[[], object], is_and: bool) -> object:
    """As in Python if `left` is a scalar, which may skip `right`; else element by element."""
    operator = op.And if is_and else op.Or
    rank: int | None = 0
    if type(left) is Tensor:
        rank = left.value.rank
        left.tracer.build.assumed_type |= rank is None
    elif type(left) is EagerTensor:
        rank = left.rank
    if rank != 0:
        other = right()
        return operator(truth(left), truth(other) if isinstance(other, Comparable) else other)
    if type(left) is not Tensor:
        return right() if bool(left) == is_and else left
    node = _If(left)
    arm = node.arms[0 if is_and else 1]
    other = _run(arm, right)
    graph = arm.builder.graph
    boolean = left.value.dtype == DataType.BOOL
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


def _run(arm: Tracer, block: Callable[[], object]) -> object:
    with arm, Variables((), block).guarding_objects():
        return block()


def _chosen(node: _If, a: object, b: object) -> object:
    try:
        result = node.join(a, b)
    except Mismatch:
        raise ScriptError("type-mismatch", f"this expression {_differing(a, b)}") from None
    node.finish()
    return result
