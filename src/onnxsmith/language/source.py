"""From a Python function to one with rewritten code, at the same lines of the same file."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from onnxsmith._collector import collector_paused
from onnxsmith.language.errors import is_library
from onnxsmith.language.expressions import RUNTIME, rewrite_expressions
from onnxsmith.language.statements import rewrite_statements
from onnxsmith.ops import Opset
from onnxsmith.ops.frames import per_code


def staged(function: Any, *, eager: bool = False) -> Any:
    """The function, rewritten to build a graph or to run eagerly; or as it is, without source."""
    if not isinstance(function, FunctionType):
        return function
    with collector_paused():  # a long function's syntax tree is a great many objects
        code = (_eager_code if eager else _graph_code)(function.__code__)
    if code is None:
        return function
    cells = cells_of(function)
    cells[RUNTIME] = CellType(import_module("onnxsmith.language.runtime"))  # which imports this
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def cells_of(function: Any) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def contents(cells: Mapping[str, CellType]) -> dict[str, Any]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # the variable is unset
            found[name] = cell.cell_contents
    return found


def mentioned(root: Any) -> Iterator[Any]:
    """`root`, and the objects that its code names, directly or through the functions it names."""
    seen, pending = set(), [root]
    while pending:
        if id(found := pending.pop()) in seen:
            continue
        seen.add(id(found))
        yield found
        if hasattr(type(found), "to_function_proto"):
            pending.append(getattr(found, "function", None))
        elif isinstance(found, MethodType):
            pending.append(found.__func__)
        elif isinstance(found, FunctionType) and not is_library(found.__globals__):
            names = sorted(_names(found.__code__))
            near = [*map(found.__globals__.get, names), *contents(cells_of(found)).values()]
            modules = [vars(each) for each in near if isinstance(each, ModuleType)]
            pending += [*near, *(module.get(name) for module in modules for name in names)]
            pending += [Opset("", int(x[5:])) for x in names if re.fullmatch(r"opset\d+", x)]


def _names(code: CodeType) -> set[str]:
    inner = [_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)


@per_code
def source_of(code: CodeType) -> str | None:
    linecache.checkcache(code.co_filename)
    lines = linecache.getlines(code.co_filename)
    last = _last_lines("".join(lines)).get((code.co_firstlineno, code.co_name))
    return None if last is None else "".join(lines[code.co_firstlineno - 1 : last])


@functools.lru_cache(8)
def _last_lines(text: str) -> dict[tuple[int, str], int | None]:
    """Where each function ends, by its first line and name. `inspect` is many times slower."""
    try:
        pending: list[Any] = [*ast.parse(text).body]
    except SyntaxError:
        return {}
    found = {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            first = min([node.lineno, *(each.lineno for each in node.decorator_list)])
            found[first, node.name] = node.end_lineno
        for field in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, field, ())
    return found


def definition(code: CodeType) -> ast.FunctionDef | None:
    """A fresh syntax tree of the function, with the lines and columns that it has in its file."""
    if (text := source_of(code)) is None:
        return None
    indented = text[:1].isspace()
    tree: Any = ast.parse("if 1:\n" * indented + text)
    found = tree.body[0].body[0] if indented else tree.body[0]
    return ast.increment_lineno(found, code.co_firstlineno - 1 - indented)


def _compiled(code: CodeType, eager: bool) -> CodeType | None:
    tree = definition(code)
    if tree is None or not _can_rewrite(tree, code):
        return None
    if not eager:
        rewrite_statements(tree)
    rewrite_expressions(tree, naming=not eager)
    # The outer function makes the original's free variables free here too. It never runs.
    outer: Any = ast.parse(f"def outer({', '.join({*code.co_freevars, RUNTIME})}): pass")
    outer.body[0].body, tree.name, tree.decorator_list = [tree], "<script>", []
    flags = code.co_flags & __future__.annotations.compiler_flag
    made = compile(ast.fix_missing_locations(outer), code.co_filename, "exec", flags, True)
    for name in ("outer", "<script>"):
        made = next(x for x in made.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return made.replace(co_name=code.co_name, co_qualname=code.co_qualname)


_eager_code = per_code(functools.partial(_compiled, eager=True))
_graph_code = per_code(functools.partial(_compiled, eager=False))


def _can_rewrite(tree: ast.FunctionDef, code: CodeType) -> bool:
    """Generators, `global`, `super()` and private names would not survive being moved."""
    if code.co_flags & inspect.CO_GENERATOR or "__class__" in code.co_freevars:
        return False
    return not any(
        isinstance(node, ast.Global)
        or (isinstance(node, ast.Attribute) and node.attr[:2] == "__" != node.attr[-2:])
        for node in ast.walk(tree)
    )
