"""Rules: a pattern, and a function that returns a replacement or nothing."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import cached_property

from onnxsmith.diagnostics import Location, RewriteError
from onnxsmith.ir import Node
from onnxsmith.rewriter.patterns import Form, forms_of


class Rule:
    """Made by `@rule` or `@rule.on`. Its patterns are built when it is first used."""

    def __init__(
        self,
        function: Callable[..., object],
        patterns: Sequence[Callable[..., object]] = (),
        *,
        op_types: Sequence[str] = (),
        domain: str = "",
        since: int = 0,
        exclusive: bool = False,
    ) -> None:
        self.function = function
        self.patterns = patterns
        self.name = function.__name__
        self.op_types = op_types
        self.domain = domain
        self.since = since
        self.exclusive = exclusive
        self.__doc__ = function.__doc__

    @cached_property
    def parameters(self) -> list[str]:
        """What the function takes by name. With `**variables`, that is every variable."""
        formals = inspect.signature(self.function).parameters.values()
        names = [formal.name for formal in formals if formal.kind != formal.VAR_KEYWORD]
        if len(names) < len(formals):
            names += [n for form in self.patterns for n in inspect.signature(form).parameters]
        return names

    @cached_property
    def forms(self) -> list[Form]:
        forms = [form for pattern in self.patterns for form in forms_of(pattern)]
        names = {variable.name for form in forms for variable in form.variables}
        for name in self.parameters if forms else self.parameters[1:]:
            if name not in names and name != "match":
                raise self.error(f"takes {name!r}, which is no variable of its patterns")
        return forms

    @property
    def location(self) -> Location | None:
        code = getattr(self.function, "__code__", None)
        return code and Location(code.co_filename, code.co_firstlineno)

    def error(self, fault: str, node: Node | None = None) -> RewriteError:
        message = f"the rule {self.name} {fault}"
        return RewriteError("bad-rule", message, location=self.location, node=node)

    def __repr__(self) -> str:
        return f"Rule({self.name})"


class _RuleDecorator:
    def __call__(
        self, *patterns: Callable[..., object], since: int = 0, exclusive: bool = False
    ) -> Callable[[Callable[..., object]], Rule]:
        """Make a rule from one or more patterns and the decorated function.

        A pattern is a function of variables that calls operators. Its inputs may be numbers and
        lists, which match constants exactly, `near(number)` and `either(a, b)`. `*inputs` binds a
        tuple of inputs, and `**attributes` a dict of the attributes not named otherwise. Without
        it, those must have their defaults. Operands of commutative operators match either way.

        The decorated function takes any of the variables by name, and `match` if it likes. An
        absent input, or a variable of another alternative, is None; an absent attribute is its
        default or None. It returns what replaces the pattern's outputs, or None to decline.

        The rule runs from opset `since` on. If `exclusive`, it runs only where nothing else reads
        the values inside the pattern, so that all the matched nodes go away.
        """
        if not patterns:
            raise RewriteError("bad-rule", "a rule needs a pattern", fix="see also rule.on")
        return lambda function: Rule(function, patterns, since=since, exclusive=exclusive)

    def on(
        self, *op_types: str, domain: str = "", since: int = 0
    ) -> Callable[[Callable[..., object]], Rule]:
        """Make a rule on each node of `op_types`, or with none named, on every node of any domain.

        The decorated function takes the node, as its opset spells it, and `match` if it likes.
        It returns what replaces the node's outputs (None in a list leaves that one alone), or
        None to decline, or True if it has changed the node's inputs or attributes in place.
        Nodes that it inserts just before the node count as built by it.
        """
        return lambda function: Rule(function, op_types=op_types, domain=domain, since=since)


rule = _RuleDecorator()
