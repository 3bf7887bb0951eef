"""Patterns, and the back end that turns operator calls into them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxsmith.diagnostics import RewriteError
from onnxsmith.ir.backend import Operand
from onnxsmith.ops import Backend, Op
from onnxsmith.ops.opsets import OTHER_ATTRIBUTES


class Pattern(Operand):
    """Stands for a value while a pattern is written."""

    def __bool__(self) -> bool:
        raise bad_pattern("a pattern cannot branch on its variables; put conditions in the rule")


@dataclass(eq=False)
class Variable(Pattern):
    """A parameter of the pattern. It binds an input, an attribute or, if `variadic`, inputs."""

    name: str
    optional: bool = False
    variadic: bool = False


@dataclass(eq=False)
class Literal(Pattern):
    data: Any
    rounded: bool = False


@dataclass(eq=False)
class Either(Pattern):
    choices: list[Pattern | None]


@dataclass(eq=False)
class NodePattern:
    """Stands for a node."""

    operator: Op
    inputs: list[Pattern | None]
    attributes: dict[str, object]
    other_attributes: Variable | None
    outputs: int

    def __post_init__(self) -> None:
        self.depth: int = 1 + max(map(_depth, self.inputs), default=0)


@dataclass(eq=False)
class Output(Pattern):
    call: NodePattern
    index: int


def either(*choices: object) -> Pattern:
    """In a pattern: any one of `choices`, tried in order. None stands for an absent input."""
    return Either([_pattern(choice) for choice in choices])


def near(number: float) -> Pattern:
    """In a pattern: a constant that differs from `number` by float rounding only."""
    return Literal(number, rounded=True)


def bad_pattern(message: str) -> RewriteError:
    return RewriteError("bad-rule", message)


class _PatternBuilder(Backend):
    def call(
        self,
        operator: Op,
        inputs: list[object],
        attributes: dict[str, object],
        outputs: int | None,
    ) -> Sequence[Output]:
        if outputs is None:
            known = operator.op_signature
            parts = attributes.get("num_outputs")
            required = sum(output.required for output in known.outputs) if known else 1
            outputs = parts if isinstance(parts, int) else max(1, required)
        others = attributes.pop(OTHER_ATTRIBUTES, None)
        assert isinstance(others, Variable | None)
        call = NodePattern(operator, [_pattern(x) for x in inputs], attributes, others, outputs)
        if sum(isinstance(x, Variable) and x.variadic for x in call.inputs) > 1:
            raise bad_pattern(f"{operator.name} is given variadic inputs twice")
        return [Output(call, index) for index in range(outputs)]


def _pattern(data: object) -> Pattern | None:
    if isinstance(data, list | tuple) and any(isinstance(item, Pattern) for item in data):
        raise bad_pattern("a list in a pattern holds numbers only; bind the whole input instead")
    return data if data is None or isinstance(data, Pattern) else Literal(data)


class Form:
    """One alternative of a rule. The node that makes its first output is the root."""

    def __init__(self, outputs: Sequence[Output], variables: Sequence[Variable]) -> None:
        self.outputs = outputs
        self.variables = variables
        self.root = outputs[0].call
        self.key = self.root.operator.opset.domain, self.root.operator.name
        # One operator of each set must feed the root. Testing that first rejects most nodes.
        self.fed_by = [names for names in map(_makers, self.root.inputs) if names]
        self.depth = max(map(_depth, outputs))
        if len(outputs) > 1:
            _check_connected(outputs)


def _check_connected(outputs: Sequence[Output]) -> None:
    reached: set[object] = set()
    for output in outputs:
        parts = set(_parts(output))
        if reached and not reached & parts:
            raise bad_pattern("the outputs of a pattern must share an input or a node")
        reached |= parts


def forms_of(function: Callable[..., object]) -> list[Form]:
    """Call a pattern function on its variables."""
    arguments, keywords, variables = [], {}, []
    for name, parameter in inspect.signature(function).parameters.items():
        variadic = parameter.kind == parameter.VAR_POSITIONAL
        variable = Variable(name, parameter.default is None, variadic)
        variables.append(variable)
        if parameter.kind == parameter.VAR_KEYWORD:
            keywords[OTHER_ATTRIBUTES] = variable
        elif parameter.kind == parameter.KEYWORD_ONLY:
            keywords[name] = variable
        else:
            arguments.append(variable)
    with _PatternBuilder():
        result = function(*arguments, **keywords)
    return [Form(outputs, variables) for outputs in _alternatives(result)]


def _alternatives(result: object) -> Iterator[Sequence[Output]]:
    if isinstance(result, Either):
        for choice in result.choices:
            yield from _alternatives(choice)
        return
    returned = result if isinstance(result, list | tuple) else [result]
    outputs = [output for output in returned if isinstance(output, Output)]
    if not outputs or len(outputs) < len(returned):
        raise bad_pattern("a pattern must return the result of an operator, or a tuple of those")
    yield outputs


def _depth(pattern: Pattern | None) -> int:
    if isinstance(pattern, Output):
        return pattern.call.depth
    return max(map(_depth, pattern.choices)) if isinstance(pattern, Either) else 0


def _makers(pattern: Pattern | None) -> set[str]:
    """The operators that can make a value that matches, or none if it need not come from one."""
    if isinstance(pattern, Either):
        each = [_makers(choice) for choice in pattern.choices]
        return set().union(*each) if all(each) else set()
    return {pattern.call.operator.name} if isinstance(pattern, Output) else set()


def _parts(pattern: Pattern | None) -> Iterator[object]:
    """The calls and variables that every match of `pattern` binds."""
    if isinstance(pattern, Variable):
        yield pattern
    elif isinstance(pattern, Output):
        yield pattern.call
        for source in pattern.call.inputs:
            yield from _parts(source)
