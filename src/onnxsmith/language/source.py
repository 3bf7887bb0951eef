"""From a Python function to one with rewritten code, at the same lines of the same file."""

from __future__ import annotations
import __future__

import ast
import dis
import functools
import inspect
import itertools
import linecache
import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, CodeType, FunctionType, ModuleType

from onnxsmith._collector import collector_paused
from onnxsmith.language.expressions import RUNTIME, rewrite_expressions
from onnxsmith.language.scopes import can_scope, rewrite_as_scopes
from onnxsmith.language.statements import rewrite_statements
from onnxsmith.ops.frames import per_code

_INCIDENTAL = {"EXTENDED_ARG", "NOP", "PUSH_NULL"}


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


class Cells:
    """The variables `names`, reached through the functions that were made for a statement."""

    def __init__(self, names: tuple[str, ...], *blocks: Callable[..., object]) -> None:
        self._blocks = [block for block in blocks if isinstance(block, FunctionType)]
        self._reachable = {name: cell for x in self._blocks for name, cell in cells_of(x).items()}
        self._cells = {name: self._reachable[name] for name in names}

    def read(self) -> dict[str, object]:
        return contents(self._cells)

    def write(self, values: Mapping[str, object]) -> None:
        """Set these variables, and unset the others."""
        for name, cell in self._cells.items():
            if name in values:
                cell.cell_contents = values[name]
            else:
                del cell.cell_contents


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


@per_code
def only_loops_over_first(code: CodeType) -> bool:
    """Whether all that a function does with its first argument is one `for`, outside any other."""
    tree = definition(code)
    if tree is None or not code.co_argcount or not can_scope(tree, code):
        return False
    name = code.co_varnames[0]
    uses = [x for x in ast.walk(tree) if isinstance(x, ast.Name) and x.id == name]
    return len(uses) == 1 and any(isinstance(x, ast.For) and x.iter in uses for x in tree.body)


def _compiled(code: CodeType, eager: bool) -> CodeType | None:
    tree = definition(code)
    if tree is None or not _can_rewrite(tree, code):
        return None
    if not eager:
        rewrite_statements(tree)
    rewrite_expressions(tree, naming=not eager)
    return _compile(tree, code, {*code.co_freevars, RUNTIME})


def _compile(tree: ast.FunctionDef, code: CodeType, free: set[str]) -> CodeType:
    """The code of `tree`, to stand in for `code`, with these free variables on offer."""
    # The outer function never runs. The class gives private names their prefix.
    module = ast.parse(f"def outer({', '.join(free)}): pass")
    (outer,) = module.body
    assert isinstance(outer, ast.FunctionDef)
    outer.body, path = [tree], ["outer", "<script>"]
    if owner := _class_around(code):
        (wrapper,) = module.body = ast.parse(f"class {owner}: pass").body
        assert isinstance(wrapper, ast.ClassDef)
        wrapper.body, path = [outer], [owner, *path]
    tree.name = "<script>"
    tree.decorator_list = []
    flags = code.co_flags & __future__.annotations.compiler_flag
    made = compile(
        ast.fix_missing_locations(module), code.co_filename, "exec", flags, dont_inherit=True
    )
    for name in path:
        made = next(x for x in made.co_consts if isinstance(x, CodeType) and x.co_name == name)
    return made.replace(co_name=code.co_name, co_qualname=code.co_qualname)


def _class_around(code: CodeType) -> str | None:
    pairs = itertools.pairwise(code.co_qualname.split("."))
    classes = [name for name, inner in pairs if name.isidentifier() and inner != "<locals>"]
    return classes[-1] if classes else None


def scoped_code(code: CodeType, runtime: ModuleType) -> CodeType | None:
    """Code that acts as this does, and has each statement run by `runtime`: see `scopes`.

    It has the same free variables, so it can be assigned to a function's `__code__`. None if there
    is no source, or the source is not that of the code, or its statements cannot be moved.
    """
    with collector_paused():
        tree, as_written = _matching_definition(code) or (None, code)
        if tree is None or not can_scope(tree, as_written):
            return None
        try:
            rewrite_as_scopes(tree, code)
            made = _compile(tree, code, set(code.co_freevars))
        except (RecursionError, SyntaxError):  # jumps have nested it too deeply
            return None
    if made.co_freevars != code.co_freevars:
        return None
    return with_constant(made, lambda x: type(x) is str and x == RUNTIME, runtime)


def with_constant(code: CodeType, is_old: Callable[[object], bool], new: object) -> CodeType:
    """The code with a constant replaced, in its nested functions too. Itself if it has none."""
    constants = [
        new if is_old(x) else with_constant(x, is_old, new) if type(x) is CodeType else x
        for x in code.co_consts
    ]
    is_same = all(map(operator.is_, constants, code.co_consts))
    return code if is_same else code.replace(co_consts=tuple(constants))


def _matching_definition(code: CodeType) -> tuple[ast.FunctionDef, CodeType] | None:
    """The function's tree, and the code of that.

    The file may have been edited since it was imported, and a line may have several lambdas.
    """
    trees = _lambdas_on_line(code) if code.co_name == "<lambda>" else [definition(code)]
    for tree in filter(None, trees):
        with suppress(SyntaxError):
            compiled = _compile(tree, code, set(code.co_freevars))
            ignored = _lines_of_asserts(tree) if _is_from_pytest(code) else set()
            if _outline(compiled, ignored) == _outline(code, ignored):
                return tree, compiled
    return None


def _is_from_pytest(code: CodeType) -> bool:
    """pytest compiles each `assert` of a test file into code of its own, which acts the same."""
    inner = (x for x in code.co_consts if isinstance(x, CodeType))
    return "@pytest_ar" in code.co_names or any(map(_is_from_pytest, inner))


def _lines_of_asserts(tree: ast.FunctionDef) -> set[int]:
    asserts = (node for node in ast.walk(tree) if isinstance(node, ast.Assert))
    return {line for x in asserts for line in range(x.lineno, (x.end_lineno or x.lineno) + 1)}


def _lambdas_on_line(code: CodeType) -> Iterator[ast.FunctionDef | None]:
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse("".join(linecache.getlines(code.co_filename)))):
            if isinstance(node, ast.Lambda) and node.lineno == code.co_firstlineno:
                (made,) = ast.parse("def made(): pass").body
                assert isinstance(made, ast.FunctionDef)
                made.args = node.args
                made.body = [ast.copy_location(ast.Return(node.body), node.body)]
                yield ast.copy_location(made, node)


def _outline(code: CodeType, ignored_lines: set[int]) -> list[object]:
    """What code does, without the details that depend on the module around it."""
    steps: list[object] = []
    for step in dis.get_instructions(code):
        if step.positions and step.positions.lineno in ignored_lines:
            continue
        if isinstance(step.argval, CodeType):
            steps.append(_outline(step.argval, ignored_lines))
        elif step.opcode in dis.hasconst:
            is_set = isinstance(step.argval, frozenset)
            is_name = isinstance(step.argval, str) and "<locals>" in step.argval  # of a class
            steps.append(step.argval if is_set else None if is_name else repr(step.argval))
        elif step.opcode in dis.hasname:
            steps.append(step.argval)
        elif step.opname not in _INCIDENTAL:
            steps.append((step.opname, None if step.opcode in dis.hasjrel else step.argval))
    return steps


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
