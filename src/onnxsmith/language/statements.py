"""Rewrites `if`, `for` and `while` into calls that a runtime carries out or records.

Each block becomes a nested function that shares the function's variables. Jumps become flags: in
loop n, `_running_n` is false for the rest of an iteration after any jump, and `_looping_n` after a
`break` or `return`. The function itself is level 0.

The runtime has `branch(test, then, otherwise, scope)`, `for_each(items, body, scope)`,
`repeat(test, body, scope)` and `result(unreturned, value)`. A scope is a tuple: the names that the
statement assigns; those that are live after it, after a `continue` and after a `break`; and the
names of its two flags.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from onnxsmith.language import liveness
from onnxsmith.language.expressions import RUNTIME, placed
from onnxsmith.language.liveness import Exits, Liveness

RESULT = "_result_"
UNRETURNED = "_running_0"


# A `Scope` as rewritten code spells it: a literal.
ScopeFields = tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...], tuple[str, ...], str, str]


class Scope(NamedTuple):
    """What a statement assigns, which of that is read later, and the flags for its jumps."""

    assigned: tuple[str, ...]
    live_after: tuple[str, ...]
    on_continue: tuple[str, ...]
    on_break: tuple[str, ...]
    running: str
    looping: str

    def needed(self, values: Mapping[str, object]) -> set[str]:
        """The variables that matter after a block that leaves them with these values."""
        running = values.get(self.running, True)
        looping = values.get(self.looping)
        needed = set() if running is False else set(self.live_after)
        if running is not True:
            returned = values.get(UNRETURNED) is False
            needed.update(self.on_continue if looping is not False else ())
            needed.update(self.on_break if looping is not True and not returned else ())
            needed.update(set(self.live_after) & {x for x in self.assigned if x.startswith(_FLAGS)})
        return needed


_FLAGS = ("_running_", "_looping_", "_result_")


class Level(NamedTuple):
    running: str
    looping: str


def rewrite_statements(function: ast.FunctionDef) -> None:
    compound = (ast.If, ast.For, ast.While)
    if any(isinstance(node, compound) for node in liveness.own_nodes(function.body)):
        Rewriter(function).rewrite()


class Rewriter:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.live = Liveness(function)
        self.variables = liveness.variables(function)
        self.outer = liveness.nonlocals(liveness.own_nodes(function.body))
        # Calling a nested function may set these.
        nested = [x for x in liveness.own_nodes(function.body) if isinstance(x, ast.FunctionDef)]
        self.shared = liveness.nonlocals(y for x in nested for y in ast.walk(x)) & self.variables
        self.flags = {UNRETURNED}
        self.levels = [Level(UNRETURNED, UNRETURNED)]

    def rewrite(self) -> None:
        function = self.function
        body = self._block(function.body)
        # Only a binding in the function itself makes a name its local variable.
        names = sorted(self.variables - self.outer | self.flags | {RESULT})
        start = f"if False: {' = '.join(names)} = None\n{UNRETURNED} = True"
        declared = f"nonlocal {', '.join(self.outer)}\n" if self.outer else ""
        end = f"return {RUNTIME}.result({UNRETURNED}, lambda: {RESULT})"
        header = header_of(function)
        function.body = [*parse(declared + start, header), *body, *parse(end, header)]

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        made: list[ast.stmt] = []
        for position, statement in enumerate(statements):
            jumps = bool(_jumps([statement]))
            rest = statements[position + 1 :] if jumps else []
            if rest and isinstance(statement, ast.If):
                # What follows an arm that always jumps belongs to the other arm.
                for arm, other in (
                    (statement.body, statement.orelse),
                    (statement.orelse, statement.body),
                ):
                    if rest and _always_jumps(arm):
                        self.live.exits[statement] = self.live.exits[rest[-1]]
                        other += rest
                        rest = []
            ends = _always_jumps([statement])
            made += self._statement(statement)
            if jumps:
                return made + (self._guarded(rest) if rest and not ends else [])
        return made

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        level = self.levels[-1]
        if isinstance(node, ast.Return):
            target = placed(ast.Name(RESULT, ast.Store()), node)
            value = node.value or placed(ast.Constant(None), node)
            assignment = ast.copy_location(ast.Assign([target], value), node)
            return [assignment, *_set([flag for x in self.levels for flag in x], False, node)]
        if isinstance(node, ast.Break | ast.Continue):
            return _set(level if isinstance(node, ast.Break) else [level.running], False, node)
        if isinstance(node, ast.If):
            arms = self._block(node.body), self._block(node.orelse)
            return self._branch(node.test, *arms, self.live.exits[node])
        if isinstance(node, ast.For | ast.While):
            return self._loop(node)
        if isinstance(node, ast.Nonlocal):
            return []
        if isinstance(node, ast.AnnAssign):  # a nonlocal name cannot be annotated
            plain = [ast.Assign([node.target], node.value)] if node.value else []
            return [ast.copy_location(each, node) for each in plain]
        guarded = node.orelse if isinstance(node, ast.Try) and _jumps(node.body) else None
        for block in liveness.blocks(node):
            made = self._guarded(block[:]) if block is guarded else self._block(block[:])
            block[:] = made or parse("pass", node)
        return [node]

    def _guarded(self, statements: list[ast.stmt], flag: str | None = None) -> list[ast.stmt]:
        """Statements that run only if no jump is under way."""
        first = header_of(statements[0])
        exits = self.live.exits[statements[-1]]
        body = self._block(statements)
        if flag is None:
            flag = self.levels[-1].running
            body = [*_set({flag, *self._flags_in(body)}, True, first), *body]
        test = placed(ast.Name(flag, ast.Load()), first)
        return self._branch(test, body, _set([flag], False, first), exits)

    def _branch(
        self, test: ast.expr, then: list[ast.stmt], otherwise: list[ast.stmt], exits: Exits
    ) -> list[ast.stmt]:
        names = self._assigned([*then, *otherwise])
        level = self.levels[-1]
        flags = self._flags_in([*then, *otherwise])
        if level.running in flags:
            names |= set(level)
        names |= self._assigned([test])
        scope = self._scope(names, Exits(*(each | flags for each in exits)), level)
        return self._branch_call(test, then, otherwise, names, scope)

    def _branch_call(
        self,
        test: ast.expr,
        then: list[ast.stmt],
        otherwise: list[ast.stmt],
        names: frozenset[str],
        scope: str,
    ) -> list[ast.stmt]:
        call = _runtime_call("branch", test, f"_then_, _else_, {scope}")
        return [
            define("_then_", names, then, test),
            define("_else_", names, otherwise, test),
            call,
        ]

    def _loop(self, node: ast.For | ast.While) -> list[ast.stmt]:
        jumps = _jumps(node.body)
        depth = len(self.levels)
        header = header_of(node)
        looping = f"_looping_{depth}"
        level = Level(f"_running_{depth}" if ast.Continue in jumps else looping, looping)
        self.flags.update(level)
        self.levels.append(level)
        body = self._block(node.body)
        flags = self._flags_in(body)
        self.levels.pop()
        body = [*_set(flags, True, header), *body]
        made = _set([looping], True, header)
        if isinstance(node, ast.For):
            item = placed(ast.Name("_item_", ast.Load()), header)
            first = ast.copy_location(ast.Assign([node.target], item), header)
            body, control = [first, *body], node.iter
        else:
            control = node.test
        names = self._assigned([*body, *([control] if isinstance(node, ast.While) else [])])
        names |= {looping}
        exits = self.live.exits[node]
        live_after = self.live.live_at_head[node] | exits.live_after | flags - set(level)
        scope = self._scope(names, Exits(live_after | ({looping} if node.orelse else set())), level)
        made.append(define("_body_", names, body, control, "_item_=None"))
        if isinstance(node, ast.For):
            call = _runtime_call("for_each", control, f"_body_, {scope}")
        else:
            made.append(define("_test_", names, [self._loop_test(control)], control))
            (call,) = parse(f"{RUNTIME}.repeat(_test_, _body_, {scope})", control)
        made.append(call)
        if liveness.never_ends(node) and ast.Break not in jumps:  # so it was left by `return`
            return made + _set([flag for x in self.levels for flag in x], False, header)
        return made + (self._guarded(node.orelse, looping) if node.orelse else [])

    def _loop_test(self, test: ast.expr) -> ast.stmt:
        return ast.copy_location(ast.Return(test), test)

    def _assigned(self, nodes: Sequence[ast.AST]) -> frozenset[str]:
        """What the rewritten statements set, in the functions that they define for blocks too."""
        inner = [x for x in liveness.own_nodes(nodes) if isinstance(x, Block)]
        names = liveness.bound(nodes) | liveness.item_assigned(nodes) | self.shared
        return names.union(*(x.names for x in inner)) & (self.variables | self.flags | {RESULT})

    def _flags_in(self, nodes: Sequence[ast.AST]) -> frozenset[str]:
        """The flags of the open levels that the statements set."""
        return self._assigned(nodes) & {flag for level in self.levels for flag in level}

    def _scope(self, names: frozenset[str], exits: Exits, level: Level) -> str:
        needed = (
            tuple(sorted(names & (each | self.live.always_live | {RESULT}))) for each in exits
        )
        return repr((tuple(sorted(names)), *needed, *level))


class Block(ast.FunctionDef):
    """A function made for a block. Its statements still belong to the function's scope."""

    names: frozenset[str]
    is_block = True


def define(
    name: str, names: frozenset[str], body: list[ast.stmt], at: ast.AST, parameters: str = ""
) -> ast.stmt:
    first = f"nonlocal {', '.join(sorted(names))}" if names else "pass"
    (plain,) = parse(f"def {name}({parameters}): {first}", at)
    assert isinstance(plain, ast.FunctionDef)
    made = Block(**{field: getattr(plain, field) for field in plain._fields})
    made.body = [*plain.body, *body]
    made.names = names
    return ast.copy_location(made, plain)


def _runtime_call(name: str, first: ast.expr, rest: str) -> ast.stmt:
    """The statement `RUNTIME.name(first, rest)`, at the place of `first`."""
    (statement,) = parse(f"{RUNTIME}.{name}(None, {rest})", first)
    assert isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)
    statement.value.args[0] = first
    return statement


def _set(flags: Iterable[str], value: bool, at: ast.AST) -> list[ast.stmt]:
    return parse("\n".join(f"{flag} = {value}" for flag in sorted(set(flags))), at)


def parse(text: str, at: ast.AST) -> list[ast.stmt]:
    return [placed(statement, at) for statement in ast.parse(text).body]


def header_of(node: ast.stmt) -> ast.AST:
    """The place of a statement's first word."""
    line, column = node.lineno, node.col_offset
    return ast.Pass(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column + 3)


def _jumps(statements: list[ast.stmt]) -> set[type]:
    """The kinds of jump that can leave these statements."""
    found: set[type] = set()
    for node in statements:
        if isinstance(node, ast.Return | ast.Break | ast.Continue):
            found.add(type(node))
        for block in liveness.blocks(node):
            own_loop = isinstance(node, ast.For | ast.While) and block is node.body
            found |= _jumps(block) & {ast.Return} if own_loop else _jumps(block)
    return found


def _always_jumps(statements: list[ast.stmt]) -> bool:
    return any(
        isinstance(node, ast.Return | ast.Break | ast.Continue)
        or (isinstance(node, ast.If) and _always_jumps(node.body) and _always_jumps(node.orelse))
        for node in statements
    )
