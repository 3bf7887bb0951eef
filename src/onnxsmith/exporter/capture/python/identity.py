"""Tests that no object can answer for itself: `is`, `match` and `__class__`."""

from __future__ import annotations

import ast
import dis
import functools
import itertools
import sys
from types import CodeType
from typing import NamedTuple

from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.proxies.numbers import PLAIN_EXAMPLES

_NUMBER_SOURCES = {"shape", "size", "numel", "item", "len"}
_NUMBER_CLASSES = {"int", "float", "bool", "Number", "Real", "Integral"}
_COMPARING = ("IS_OP", "COMPARE_OP", "CONTAINS_OP")
_CLASS_ASKERS = ("functools", "abc")


class Tests(NamedTuple):
    identity: bool  # `is`, against anything but None
    classes: bool  # a class pattern, or a comparison of `__class__`
    calls_type: bool


@functools.lru_cache(4096)
def tests_in(code: CodeType) -> Tests:
    raw = code.co_code

    def follows_none(offset: int) -> bool:
        is_constant = raw[offset - 2] == dis.opmap["LOAD_CONST"]
        return is_constant and code.co_consts[raw[offset - 1]] is None

    classes = any(frames.offsets_of(code, "MATCH_CLASS"))
    classes &= not _NUMBER_CLASSES.isdisjoint(code.co_names)
    if "__class__" in code.co_names and not classes:
        classes = _compares_classes(code)
    calls_type = "type" in code.co_names and "type" in frames.names_at(code, "LOAD_GLOBAL")
    identity = not all(map(follows_none, frames.offsets_of(code, "IS_OP")))
    return Tests(identity, classes, calls_type)


def _compares_classes(code: CodeType) -> bool:
    attributes = frames.names_at(code, "LOAD_ATTR")
    if all(b == "__name__" for a, b in itertools.pairwise([*attributes, ""]) if a == "__class__"):
        return False  # as in most error messages
    steps = list(dis.get_instructions(code))
    return any(
        each.opname in _COMPARING
        for index, step in enumerate(steps)
        if step.argval == "__class__" and steps[index - 1].argval != "self"
        for each in steps[index : index + 5]
    )


def plain_class(number: object, name: str) -> object:
    """As `__getattribute__`, it shows the model `int`, `float` or `bool` as a number's class."""
    if name == "__class__":
        callers = frames.outwards(sys._getframe(1))
        if frames.is_models(next(f for f in callers if frames.module_of(f) not in _CLASS_ASKERS)):
            return type(PLAIN_EXAMPLES[type(number)])
    return object.__getattribute__(number, name)


def line_with_identity_of_sizes(code: CodeType) -> int | None:
    """Where the code has `a is b` on whole numbers, one of which it took from a tensor."""
    if not tests_in(code).identity or _NUMBER_SOURCES.isdisjoint(code.co_names):
        return None
    steps = list(dis.get_instructions(code))
    for before, step in itertools.pairwise(steps):
        is_singleton = before.opname == "LOAD_CONST" and type(before.argval) is not int
        if step.opname != "IS_OP" or is_singleton:
            continue
        source = frames.source_of(code)
        test = source.expression_at(frames.span_of(step.positions))
        if isinstance(test, ast.Compare):
            sizes = _size_variables(source.function_around(test))
            operands = [test.left, *test.comparators]
            if any(_is_size(x) or getattr(x, "id", None) in sizes for x in operands):
                return test.lineno
    return None


def _size_variables(function: ast.AST) -> set[str]:
    found = (n for n in ast.walk(function) if isinstance(n, ast.Assign) and _is_size(n.value))
    return {n.id for each in found for n in ast.walk(each.targets[0]) if isinstance(n, ast.Name)}


def _is_size(node: ast.AST) -> bool:
    match node:
        case ast.Subscript(value=inner) | ast.Call(func=inner):
            return _is_size(inner)
        case ast.BinOp(left=left, right=right):
            return _is_size(left) or _is_size(right)
        case ast.Tuple(elts=parts):
            return all(map(_is_size, parts))
    return getattr(node, "attr", None) in _NUMBER_SOURCES or getattr(node, "id", None) == "len"
