"""From a Python function to one with rewritten code, at the same lines of the same file."""

from __future__ import annotations
import __future__

import ast
import functools
import inspect
import linecache
from collections.abc import Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType

from onnxsmith._collector import collector_paused
from onnxsmith.language.expressions import RUNTIME, rewrite_expressions
from onnxsmith.language.statements import rewrite_statements
from onnxsmith.ops.frames import per_code


def with_rewritten_code(
    function: FunctionType, runtime: ModuleType, *, eager: bool = False
) -> FunctionType:
    """A copy of the function whose control flow calls `runtime`; or itself, if it has no source.

    `statements` and `expressions` name the functions that `runtime` must have. With `eager`, only
    expressions are rewritten.
    """
    with collector_paused():  # a long function's syntax tree is a great many objects
        code = (_eager_code if eager else _graph_code)(function.__code__)
    if code is None:
        return function
    cells = cells_of(function)
    cells[RUNTIME] = CellType(runtime)
    closure = tuple(cells[name] for name in code.co_freevars)
    made = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    made.__kwdefaults__ = function.__kwdefaults__
    return made


def cells_of(function: FunctionType) -> dict[str, CellType]:
    return dict(zip(function.__code__.co_freevars, function.__closure__ or ()))


def contents(cells: Mapping[str, CellType]) -> dict[str, object]:
    found = {}
    for name, cell in cells.items():
        with suppress(ValueError):  # the variable is unset
            found[name] = cell.cell_contents
    return found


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
        pending: list[ast.AST] = [*ast.parse(text).body]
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
    lines_before = code.co_firstlineno - 1
    if text[:1].isspace():  # an indented definition parses only inside a block
        text = f"if True:\n{text}"
        lines_before -= 1
    found = next(x for x in ast.walk(ast.parse(text)) if isinstance(x, ast.FunctionDef))
    return ast.increment_lineno(found, lines_before)


def _compiled(code: CodeType, eager: bool) -> CodeType | None:
    tree = definition(code)
    if tree is None or not _can_rewrite(tree, code):
        return None
    if not eager:
        rewrite_statements(tree)
    rewrite_expressions(tree, naming=not eager)
    # The outer function makes the original's free variables free here too. It never runs.
    module = ast.parse(f"def outer({', '.join({*code.co_freevars, RUNTIME})}): pass")
    (outer,) = module.body
    assert isinstance(outer, ast.FunctionDef)
    outer.body = [tree]
    tree.name = "<script>"
    tree.decorator_list = []
    flags = code.co_flags & __future__.annotations.compiler_flag
    made = compile(
        ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True
    )
    for name in ("outer", "<script>"):
        made = next(x for x in made.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return made.replace(co_name=code.co_name, co_qualname=code.co_qualname)


_eager_code = per_code(functools.partial(_compiled, eager=True))
_graph_code = per_code(functools.partial(_compiled, eager=False))


def _is_private(name: str) -> bool:
    return name.startswith("__") and not name.endswith("__")


def _can_rewrite(tree: ast.FunctionDef, code: CodeType) -> bool:
    """Generators, `global`, `super()` and private names would not survive being moved."""
    if code.co_flags & inspect.CO_GENERATOR or "__class__" in code.co_freevars:
        return False
    return not any(
        isinstance(node, ast.Global) or (isinstance(node, ast.Attribute) and _is_private(node.attr))
        for node in ast.walk(tree)
    )
