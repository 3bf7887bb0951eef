"""What a line of the model is doing when it looks a size up, read from its source."""

from __future__ import annotations

import ast
import enum
import re
from collections.abc import Collection, Mapping, Set
from types import BuiltinMethodType, FrameType
from typing import NamedTuple

from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.call_graph import CACHE
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.language import liveness

_READING = {"get", "pop", "discard", "remove"}
_STORING = {"setdefault", "add"}
_KEYLESS = {"clear", "values"}
_HARMLESS_CALLS = {"size", "keys", "values", "len"}
_BLIND_TO_ORDER = {"len", "sorted", "min", "max"}
_KEYED = (dict, torch.nn.ModuleDict, torch.nn.ParameterDict)
_PLAIN_LOOKUPS = [kind.__getitem__ for kind in _KEYED]
_NUMBER = "(0|-?[1-9][0-9]*)"


class Kind(enum.Enum):
    CACHED_CALL = "an argument of a function under functools.cache"
    READ = "a key to look for"
    STORE = "a key to store"


class Lookup(NamedTuple):
    kind: Kind
    keys: Collection[object] = ()  # all that the key will be compared with


class _Unreadable(Exception):
    """An expression cannot be evaluated a second time."""


def lookup_at(frame: FrameType) -> Lookup | None:
    """None if it cannot be told which keys the size will meet."""
    if frame.f_code.co_name == "<setcomp>" and frame.f_back:
        frame = frame.f_back
    source = frames.source_of(frame.f_code)
    try:
        return _Reader(frame, source).lookup(source.expression_at(frames.running_span(frame)))
    except _Unreadable:
        return None


def numbers_in_keys(frame: FrameType) -> list[int]:
    """At a line like `layers[f"expert_{n}"]`, the values of `n` that give a key, in order."""
    source = frames.source_of(frame.f_code)
    text = source.expression_at(frames.running_span(frame))
    if isinstance(text, ast.FormattedValue):
        text = source.parents[text]
    try:
        return _Reader(frame, source).numbers_in_keys(text) if text else []
    except _Unreadable:
        return []


class _Reader:
    def __init__(self, frame: FrameType, source: frames.Source) -> None:
        self._frame, self._source = frame, source

    def lookup(self, node: ast.AST | None) -> Lookup | None:
        match node:
            case ast.Compare(key, [ast.In() | ast.NotIn()], [ast.Set() as listed]):
                is_literal = all(map(_is_literal, listed.elts))
                others = [] if is_literal else [self._value(key)]
                return Lookup(Kind.READ, [*self._elements(listed), *others])
            case ast.Compare(key, [ast.In() | ast.NotIn()], [container]):
                return self._in_container(container, key, stores=False)
            case ast.Subscript(container, key, context):
                return self._in_container(container, key, stores=isinstance(context, ast.Store))
            case ast.Set() | ast.SetComp():
                if isinstance(parent := self._source.parents[node], ast.Compare):
                    return self.lookup(parent) if isinstance(node, ast.Set) else None
                return self._new_set(node, node)
            case ast.Call():
                return self._call(node)
        return None

    def numbers_in_keys(self, text: ast.AST) -> list[int]:
        match text, self._source.parents[text]:
            case ast.JoinedStr(parts), ast.Subscript(container, key, ast.Load()) if key is text:
                pattern = "".join(map(_as_pattern, parts))
            case _:
                return []
        keys = self._value(container)
        if not isinstance(keys, _KEYED) or type(keys).__getitem__ not in _PLAIN_LOOKUPS:
            return []
        if hasattr(keys, "__missing__") or pattern.count(_NUMBER) != 1:
            return []
        matches = (re.fullmatch(pattern, key) for key in keys if isinstance(key, str))
        return sorted(int(match[1]) for match in matches if match)

    def _call(self, call: ast.Call) -> Lookup | None:
        function = self._value(call.func)
        if type(getattr(function, "__func__", function)) is CACHE:
            return Lookup(Kind.CACHED_CALL)
        if (function is set or function is frozenset) and len(call.args) == 1:
            return self._new_set(call, call.args[0])
        match call:
            case ast.Call(ast.Attribute(container, method), [key, *_]):
                if isinstance(function, BuiltinMethodType) and method in _READING | _STORING:
                    return self._in_container(container, key, stores=method in _STORING)
        return None

    def _in_container(self, container: ast.expr, key: ast.expr, *, stores: bool) -> Lookup | None:
        if not isinstance(keys := self._value(container), Mapping | Set):
            return None
        if not stores and not hasattr(keys, "__missing__"):
            return Lookup(Kind.READ, keys)
        # Nothing sees a plain number being looked up, so no other line may do that.
        uses = self._uses_of(container)
        is_memo = bool(uses) and all(self._has_only_key(use, key) for use in uses)
        return Lookup(Kind.STORE, keys) if is_memo and self._stores_on_miss(uses, key) else None

    def _stores_on_miss(self, uses: list[ast.expr], key: ast.expr) -> bool:
        """Whether the one test for a key, if there is any, leads up to where `key` is stored."""
        source = self._source
        tests = [
            use
            for use in uses
            if isinstance(parent := source.parents[use], ast.Compare)
            or (isinstance(parent, ast.Attribute) and parent.attr in _READING)
        ]
        return len(tests) <= 1 and all(
            test.lineno <= key.lineno
            and source.function_around(test) is source.function_around(key)
            for test in tests
        )

    def _new_set(self, made: ast.expr, elements: ast.expr) -> Lookup | None:
        """A set that is only counted or sorted meets no keys but its own."""
        match self._source.parents[made]:
            case ast.Assign([ast.Name(name) as target]) if self._is_local(name, target):
                uses = self._uses_of(target)
            case _:
                uses = [made]
        if uses and all(map(self._is_only_counted, uses)):
            return Lookup(Kind.READ, self._elements(elements))
        return None

    def _is_only_counted(self, use: ast.AST) -> bool:
        match self._source.parents[use]:
            case ast.Call(ast.Name(name)):
                return name in _BLIND_TO_ORDER
            case ast.FormattedValue():
                return any(
                    isinstance(x, ast.Raise | ast.Assert) for x in self._source.ancestors(use)
                )
        return False

    def _has_only_key(self, use: ast.AST, key: ast.expr) -> bool:
        match parent := self._source.parents[use]:
            case ast.Compare(other, [ast.In() | ast.NotIn()]) | ast.Subscript(_, other):
                return ast.unparse(other) == ast.unparse(key)
            case ast.Attribute(_, method) if method in _READING | _STORING:
                arguments = getattr(self._source.parents[parent], "args", None)
                return bool(arguments and ast.unparse(arguments[0]) == ast.unparse(key))
            case ast.Attribute(_, method):
                return method in _KEYLESS
            case ast.Call(ast.Name("len")):
                return True
        return False

    def _uses_of(self, container: ast.expr) -> list[ast.expr]:
        """Where the file reads a variable or an attribute. Empty if it is known by other names."""
        nodes, function = self._source.nodes, self._source.function_around(container)
        match container:
            case ast.Name(name):
                parameters = [] if isinstance(function, ast.Module) else ast.walk(function)
                if any(isinstance(x, ast.arg) and x.arg == name for x in parameters):
                    return []
                if self._is_local(name, container):
                    nodes = list(ast.walk(function))
                named = [x for x in nodes if isinstance(x, ast.Name) and x.id == name]
                return [x for x in named if isinstance(x.ctx, ast.Load)]
            case ast.Attribute(_, name):
                held = [x for x in nodes if isinstance(x, ast.Attribute) and x.attr == name]
                return [x for x in held if isinstance(x.ctx, ast.Load)]
        return []

    def _is_local(self, name: str, use: ast.AST) -> bool:
        """Read from the source, since in rewritten code each variable is a cell."""
        function = self._source.function_around(use)
        if not isinstance(function, ast.FunctionDef):
            return False
        return name in liveness.variables(function) - liveness.nonlocals(ast.walk(function))

    def _elements(self, node: ast.expr) -> Collection[object]:
        """What a set is made of, without hashing it."""
        match node:
            case ast.Set(elements):
                node = ast.copy_location(ast.List(elements, ast.Load()), node)
            case ast.SetComp(item, loops) | ast.GeneratorExp(item, loops):
                node = ast.copy_location(ast.ListComp(item, loops), node)
        if not isinstance(found := self._value(node), Collection):
            raise _Unreadable
        return found

    def _value(self, node: ast.expr) -> object:
        for part in ast.walk(node):
            if isinstance(part, ast.comprehension):
                self._elements(part.iter)  # which is no iterator, that this would use up
            elif not _is_repeatable(part):
                raise _Unreadable
        code = compile(ast.Expression(node), "<key>", "eval")
        try:
            return eval(code, {**self._frame.f_globals, **self._frame.f_locals})
        except Exception:
            raise _Unreadable from None


def _as_pattern(part: ast.expr) -> str:
    match part:
        case ast.Constant(str(text)):
            return re.escape(text)
        case ast.FormattedValue(conversion=-1, format_spec=None):
            return _NUMBER
    raise _Unreadable


def _is_literal(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Name) for part in ast.walk(node))


def _is_repeatable(node: ast.AST) -> bool:
    match node:
        case ast.Call(ast.Name("tuple"), [ast.Attribute(_, "shape")]):
            return True
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name in _HARMLESS_CALLS
    return not isinstance(node, ast.Call | ast.NamedExpr | ast.Starred | ast.Yield | ast.Await)
