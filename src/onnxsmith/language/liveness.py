"""Which variables a statement sets, and which of them are read later."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

Names = frozenset[str]
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_DEFERRED = (*DEFINITIONS, ast.Lambda, ast.GeneratorExp)
_CONSUMERS = {"list", "tuple", "sum", "min", "max", "any", "all"}


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes under `roots` that belong to this function's scope."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        if isinstance(node, ast.comprehension):
            stack += node.iter, *node.ifs
        elif not isinstance(node, (*DEFINITIONS, ast.Lambda)):
            stack += ast.iter_child_nodes(node)


def indexed_name(target: ast.AST) -> ast.Name | None:
    """The `x` of a target `x[i]` or `x[i][j]`."""
    base = target
    while isinstance(base, ast.Subscript):
        base = base.value
    return base if isinstance(base, ast.Name) and base is not target else None


def bound(roots: Iterable[ast.AST]) -> Names:
    names: set[str | None] = set()
    for node in own_nodes(roots):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif isinstance(node, (*DEFINITIONS, ast.ExceptHandler, ast.MatchAs, ast.MatchStar)):
            names.add(node.name)
        elif isinstance(node, ast.MatchMapping):
            names.add(node.rest)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
    return frozenset(filter(None, names))


def item_assigned(roots: Iterable[ast.AST]) -> Names:
    stores = (
        x for x in own_nodes(roots) if isinstance(x, ast.Subscript) and type(x.ctx) is ast.Store
    )
    return frozenset(name.id for name in map(indexed_name, stores) if name)


def variables(function: ast.FunctionDef) -> Names:
    """The names that the function can bind: its parameters, locals and nonlocals."""
    parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
    names = bound(function.body) | parameters | nonlocals(own_nodes(function.body))
    return names - declared_global(function)


def declared_global(function: ast.FunctionDef) -> Names:
    declarations = (x for x in own_nodes(function.body) if isinstance(x, ast.Global))
    return frozenset(name for x in declarations for name in x.names)


def consumed_by(node: ast.AST) -> ast.expr | None:
    """The iterable that a call such as `sum(items)` uses up before it returns."""
    if not isinstance(node, ast.Call) or not node.args:
        return None
    is_consumer = isinstance(node.func, ast.Name) and node.func.id in _CONSUMERS
    is_extension = isinstance(node.func, ast.Attribute) and node.func.attr == "extend"
    return node.args[0] if is_consumer or is_extension else None


def nonlocals(nodes: Iterable[ast.AST]) -> Names:
    return frozenset(name for x in nodes if isinstance(x, ast.Nonlocal) for name in x.names)


def read(root: ast.AST) -> Names:
    nodes = [x.target if isinstance(x, ast.AugAssign) else x for x in ast.walk(root)]
    updated = {id(x.target) for x in ast.walk(root) if isinstance(x, ast.AugAssign)}
    return frozenset(
        x.id
        for x in nodes
        if isinstance(x, ast.Name) and (type(x.ctx) is not ast.Store or id(x) in updated)
    )


def blocks(statement: ast.AST) -> list[list[ast.stmt]]:
    """The lists of statements inside a compound statement."""
    if isinstance(statement, DEFINITIONS):
        return []
    clauses = [statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    found = (getattr(x, name, None) for x in clauses for name in ("body", "orelse", "finalbody"))
    return [block for block in found if block]


class Exits(NamedTuple):
    """What is read later if a statement ends normally, by `continue` and by `break`."""

    live_after: Names
    on_continue: Names = frozenset()
    on_break: Names = frozenset()


class Liveness:
    """Backward liveness analysis of one function: the live variables at each statement's exits."""

    def __init__(self, function: ast.FunctionDef) -> None:
        nodes = list(own_nodes(function.body))
        consumed = set(map(consumed_by, nodes))
        deferred = [x for x in nodes if isinstance(x, _DEFERRED) and x not in consumed]
        # A nested function can read these at any time, and the caller those that are nonlocal.
        self.always_live = nonlocals(ast.walk(function)).union(*map(read, deferred))
        self.exits: dict[ast.AST, Exits] = {}
        # What a loop's next iteration, or its end, reads.
        self.live_at_head: dict[ast.AST, Names] = {}
        self._block(function.body, Exits(frozenset()))
        for node in nodes:  # a handler may run between any two assignments
            if isinstance(node, ast.Try):
                handling = [*node.handlers, *node.finalbody]
                later = frozenset().union(*map(read, handling), *self.exits[node])
                self.always_live |= bound(node.body) & later

    def _block(self, statements: list[ast.stmt], exits: Exits) -> Names:
        for statement in reversed(statements):
            self.exits[statement] = exits
            exits = exits._replace(live_after=self._statement(statement, exits))
        return exits.live_after

    def _statement(self, node: ast.stmt, exits: Exits) -> Names:
        if isinstance(node, ast.Break | ast.Continue):
            return exits.on_break if isinstance(node, ast.Break) else exits.on_continue
        if isinstance(node, ast.Return):
            return read(node)
        if isinstance(node, ast.If):
            return read(node.test) | self._block(node.body, exits) | self._block(node.orelse, exits)
        if isinstance(node, ast.For | ast.While):
            return self._loop(node, exits)
        if inner := blocks(node):  # an exception can leave these at any point
            around = Exits(*(names | read(node) for names in exits))
            return around.live_after.union(*(self._block(block, around) for block in inner))
        targets = node.targets if isinstance(node, ast.Assign) else []
        return exits.live_after - bound(targets) | read(node)

    def _loop(self, node: ast.For | ast.While, exits: Exits) -> Names:
        is_for = isinstance(node, ast.For)
        control = read(node.iter if isinstance(node, ast.For) else node.test)
        target = bound([node.target]) if isinstance(node, ast.For) else frozenset()
        head = self._block(node.orelse, exits) | (frozenset() if is_for else control)
        if never_ends(node):
            head = frozenset()
        for _ in range(2):  # the second pass records exits that know of the next iteration
            head |= self._block(node.body, Exits(head, head, exits.live_after)) - target
        self.live_at_head[node] = head
        return head | control


def never_ends(node: ast.AST) -> bool:
    """Whether this is a `while True`, which only a jump leaves."""
    test = node.test if isinstance(node, ast.While) else None
    return isinstance(test, ast.Constant) and bool(test.value)
