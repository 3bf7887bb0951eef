"""The exporter's rewrite: ordinary Python, in which each statement can be run again by itself.

Jumps become flags and loops become calls, as in `statements`. But an `if` stays an `if`, inside a
block that is handed to `statement(block, scope)`. So is any other statement that may branch.
A scope has three more fields than a script's: what is needed even after a `return`, the variables
that are only ever tested, and a site, which names the statement.

Of expressions, only those that iterate or index change. The runtime has `iterate`, `consume`,
`comprehension`, `generator`, `argument`, `array_function`, `counting`, `fresh`, `new_list` and
`indexable` for them. A generator function becomes one that gathers its items in what
`start_yielding` gives.
"""

from __future__ import annotations

import ast
import inspect
import itertools
from collections.abc import Iterator
from types import CodeType, ModuleType

from onnxsmith.language import liveness
from onnxsmith.language.expressions import RUNTIME, has_walrus, lambda_of, placed, runtime_call
from onnxsmith.language.liveness import Exits
from onnxsmith.language.statements import RESULT, Block, Level, Rewriter, define, header_of, parse

BLOCK_NAMES = frozenset({"_block_", "_body_", "_test_"})

_YIELDED = "_yielded_"
_SUSPENDING = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_READING_THE_FRAME = {"locals", "eval", "exec", "_getframe", "currentframe"}
_ITERATORS = {"range", "enumerate", "zip", "reversed", "count"}
_MAKING_ARRAYS = {"array", "asarray", "meshgrid", "stack"}
_SIMPLE = (ast.Assign, ast.AugAssign, ast.AnnAssign, ast.Expr, ast.Assert, ast.Return)
_ASKING = (ast.Call, ast.IfExp, ast.BoolOp, ast.Compare, ast.Subscript, ast.Assert, ast.Not)
_ASKING_BY_ITERATING = (ast.comprehension, ast.Starred)


def can_scope(function: ast.FunctionDef, code: CodeType) -> bool:
    if code.co_flags & _SUSPENDING or not _READING_THE_FRAME.isdisjoint(code.co_names):
        return False
    if code.co_flags & inspect.CO_GENERATOR and not _can_run_ahead(function):
        return False
    names = liveness.variables(function) - {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    if any(name.startswith("__") and not name.endswith("__") for name in names):
        return False  # a class has given it a prefix
    for node in liveness.own_nodes(function.body):
        match node:
            case ast.Call(func=ast.Name("vars" | "dir"), args=[]):
                return False
            case ast.Try(finalbody=cleanup) if any(
                isinstance(x, ast.Return | ast.Break | ast.Continue)
                for x in liveness.own_nodes(cleanup)
            ):
                return False  # such a jump swallows an exception, and a flag would not
    return True


def _can_run_ahead(generator: ast.FunctionDef) -> bool:
    """Whether it is sure to end, takes nothing from its consumer, and holds nothing open."""
    nodes = list(liveness.own_nodes(generator.body))
    statements = {node.value for node in nodes if isinstance(node, ast.Expr)}
    yields = {node for node in nodes if isinstance(node, ast.Yield | ast.YieldFrom)}
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in nodes}
    return (
        yields <= statements
        and names.isdisjoint({"count", "cycle"})
        and not any(isinstance(node, ast.While | ast.With | ast.Try) for node in nodes)
    )


def _collect_yields(generator: ast.FunctionDef) -> None:
    """Make it a function that gathers what it yields, with a watch on all that it can read."""
    own, header = liveness.variables(generator), header_of(generator)
    outer = "".join(f"{name}, " for name in sorted(liveness.read(generator) - own))
    given = "".join(f"{x.arg}, " for x in ast.walk(generator.args) if isinstance(x, ast.arg))
    (end,) = parse(f"return {_YIELDED}", header)
    for node in list(liveness.own_nodes(generator.body)):
        if isinstance(node, ast.Return):
            node.value = placed(ast.Name(_YIELDED, ast.Load()), node)
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield | ast.YieldFrom):
            name = "append" if isinstance(node.value, ast.Yield) else "extend"
            method = placed(ast.parse(f"{_YIELDED}.items.{name}", mode="eval").body, node)
            value = node.value.value or placed(ast.Constant(None), node)
            node.value = ast.copy_location(ast.Call(method, [value], []), node)
    start = parse(f"{_YIELDED} = {RUNTIME}.start_yielding({given}lambda: ({outer}))", header)
    generator.body = [*start, *generator.body, end]


def is_generated(code: CodeType, runtime: ModuleType) -> bool:
    """Whether this rewrite has made the code: a function, or one of its blocks and lambdas."""
    is_part = code.co_name in BLOCK_NAMES or code.co_varnames[:1] == ("_item_",)
    return is_part or any(constant is runtime for constant in code.co_consts)


def rewrite_as_scopes(function: ast.FunctionDef, code: CodeType) -> None:
    sites = _sites(function, code)
    first = next(iter([*function.args.posonlyargs, *function.args.args]), None)
    if first and "__class__" in code.co_freevars:
        _spell_out_super(function, first.arg)
    if code.co_flags & inspect.CO_GENERATOR:
        _collect_yields(function)
    shared = liveness.declared_global(function)
    _Statements(function, sites).rewrite()
    expressions = _Expressions(sites)
    for statement in function.body:  # each is changed in place
        expressions.visit(statement)
    header = header_of(function)
    if shared:
        for block in [function, *(x for x in ast.walk(function) if isinstance(x, Block))]:
            block.body[:0] = parse(f"global {', '.join(shared)}", header)
    if code.co_freevars:  # dead code may have held the last use of one
        function.body += parse(f"if False: {', '.join(code.co_freevars)}", header)
    _RuntimeAsConstant().visit(function)


def _sites(function: ast.FunctionDef, code: CodeType) -> Iterator[tuple[str, int]]:
    place = f"{code.co_filename}:{function.lineno}:{function.col_offset}"
    return ((place, number) for number in itertools.count())


def _spell_out_super(function: ast.FunctionDef, first: str) -> None:
    for node in liveness.own_nodes(function.body):
        match node:
            case ast.Call(func=ast.Name("super"), args=[]):
                node.args = [placed(ast.Name(x, ast.Load()), node) for x in ("__class__", first)]


def _only_tested(function: ast.FunctionDef) -> frozenset[str]:
    """The variables whose truth is all that the function reads, and that nobody else sees."""
    tests = [x.test for x in ast.walk(function) if isinstance(x, ast.If | ast.While | ast.IfExp)]
    for test in tests:  # which grow
        if isinstance(test, ast.BoolOp):
            tests += test.values
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            tests.append(test.operand)
    tested = set(tests)
    names = [x for x in ast.walk(function) if isinstance(x, ast.Name) and x not in tested]
    used = {x.id for x in names if not isinstance(x.ctx, ast.Store)}
    return liveness.variables(function) - used - liveness.nonlocals(ast.walk(function))


class _Statements(Rewriter):
    def __init__(self, function: ast.FunctionDef, sites: Iterator[tuple[str, int]]) -> None:
        super().__init__(function)
        self._sites, self._tested = sites, _only_tested(function)
        self._kind = "If"  # of the statement whose scope is being written

    def _statement(self, node: ast.stmt) -> list[ast.stmt]:
        if isinstance(node, ast.Global):
            return parse("pass", node)
        made, exits = super()._statement(node), self.live.exits[node]
        if isinstance(node, ast.For | ast.While):
            return self._as_scope(made, exits, node)
        asking = (*_ASKING, *_ASKING_BY_ITERATING)
        if not (made and isinstance(node, _SIMPLE)):
            return made
        if not any(isinstance(x, asking) for x in ast.walk(node)):
            return made
        return self._as_scope(made[:1], exits, node) + made[1:]

    def _as_scope(self, body: list[ast.stmt], exits: Exits, at: ast.stmt) -> list[ast.stmt]:
        self._kind = type(at).__name__
        made = self._branch(placed(ast.Constant(True), header_of(at)), body, [], exits)
        self._kind = "If"
        return made

    def _branch_call(
        self,
        test: ast.expr,
        then: list[ast.stmt],
        otherwise: list[ast.stmt],
        names: frozenset[str],
        scope: str,
    ) -> list[ast.stmt]:
        choice = ast.copy_location(ast.If(test, then or parse("pass", test), otherwise), test)
        call = parse(f"{RUNTIME}.statement(_block_, {scope})", _start_of(test))
        return [define("_block_", names, [choice], test), *call]

    def _loop_test(self, test: ast.expr) -> ast.stmt:
        true, false = (placed(ast.Constant(x), test) for x in (True, False))
        return super()._loop_test(ast.copy_location(ast.IfExp(test, true, false), test))

    def _scope(self, names: frozenset[str], exits: Exits, level: Level) -> str:
        lasting = tuple(sorted(names & (self.live.always_live | {RESULT})))
        tested = tuple(sorted(names & (self._tested | self.flags)))
        place, number = next(self._sites)
        site = f"{place} {self._kind}", number
        return f"({super()._scope(names, exits, level)}, {lasting}, {tested}, {site})"


def _start_of(node: ast.expr) -> ast.AST:
    line, column = node.lineno, node.col_offset
    return ast.Pass(lineno=line, end_lineno=line, col_offset=column, end_col_offset=column + 1)


class _Expressions(ast.NodeTransformer):
    def __init__(self, sites: Iterator[tuple[str, int]]) -> None:
        self._sites = sites

    def visit(self, node: ast.AST) -> ast.AST:
        is_foreign = isinstance(node, (*liveness.DEFINITIONS, ast.Lambda, ast.pattern))
        return node if is_foreign and not isinstance(node, Block) else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        match node.func:
            case ast.Attribute(ast.Name(owner), "for_each") if owner == RUNTIME:
                node.args[0] = self._iterable(node.args[0])
                return node
        if isinstance(liveness.consumed_by(node), ast.Starred | None):
            made = self._other_call(node)
        else:
            items = self._iterable(node.args.pop(0))
            self.generic_visit(node)
            name = node.func.id if isinstance(node.func, ast.Name) else "extend"
            given = [ast.Constant(name), placed(self._site(), node), node.func, items, *node.args]
            made = runtime_call("consume", node, *given, keywords=node.keywords)
        is_list = isinstance(node.func, ast.Name) and node.func.id == "list"
        return self._new_list(made) if is_list else made

    def _other_call(self, node: ast.Call) -> ast.expr:
        match node.func, node.args:
            case ast.Name(name), [ast.GeneratorExp() as items, *_] if _can_move(items):
                function = placed(ast.Name(name, ast.Load()), node.func)
                given = runtime_call("argument", items, function, self._iterable(node.args.pop(0)))
                self.generic_visit(node)
                node.args.insert(0, given)
            case ast.Attribute(ast.Name(), name) | ast.Name(name), _ if name in _MAKING_ARRAYS:
                self.generic_visit(node)
                node.func = runtime_call("array_function", node.func, node.func)
            case ast.Attribute(_, "numel"), []:
                self.generic_visit(node)
                node.func = runtime_call("counting", node.func, node.func)
            case _:
                self.generic_visit(node)
        return node

    def visit_List(self, node: ast.List) -> ast.expr:
        self.generic_visit(node)
        return self._new_list(node) if isinstance(node.ctx, ast.Load) else node

    def visit_ListComp(self, node: ast.ListComp) -> ast.expr:
        if not _can_move(node):
            return self._new_list(self._parts_visited(node))
        items = self._generator(node.elt, node.generators, node)
        return self._new_list(runtime_call("comprehension", node, items))

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.slice, ast.Constant | ast.Slice | ast.Tuple):
            node.value = runtime_call("indexable", node.value, node.value)
        return node

    def _parts_visited(self, node: ast.expr) -> ast.expr:
        self.generic_visit(node)
        return node

    def _expression(self, node: ast.expr) -> ast.expr:
        made = self.visit(node)
        assert isinstance(made, ast.expr)
        return made

    def _site(self) -> ast.expr:
        return ast.parse(repr(next(self._sites)), mode="eval").body

    def _new_list(self, node: ast.expr) -> ast.expr:
        return runtime_call("new_list", node, node, placed(self._site(), node))

    def _iterable(self, node: ast.expr) -> ast.expr:
        """An expression that is iterated over right away, and that nothing else gets to see."""
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name) as function, args) if (
                name in _ITERATORS
            ):
                given = [ast.Constant(name), self._expression(function), *map(self._iterable, args)]
                return runtime_call("iterate", node, *given, keywords=node.keywords)
            case ast.GeneratorExp(element, clauses) if _can_move(node):
                return self._generator(element, clauses, node)
            case ast.Call():
                return runtime_call("fresh", node, self._expression(node))
        return self._expression(node)

    def _generator(
        self, element: ast.expr, clauses: list[ast.comprehension], at: ast.expr
    ) -> ast.expr:
        """`generator(items, lambda _item_: (element for target in (_item_,) if ...), ...)`."""
        clause, *inner = clauses
        items = self._iterable(clause.iter)
        element = self._generator(element, inner, at) if inner else self._expression(element)
        only = placed(ast.Tuple([ast.Name("_item_", ast.Load())], ast.Load()), clause.iter)
        tests = [*map(self._expression, clause.ifs)]
        once = ast.GeneratorExp(element, [ast.comprehension(clause.target, only, tests, 0)])
        step = lambda_of("_item_", ast.copy_location(once, at))
        shape = [ast.Constant(bool(each)) for each in (tests, inner)]
        return runtime_call("generator", at, items, step, *shape, placed(self._site(), at))


def _can_move(node: ast.ListComp | ast.GeneratorExp) -> bool:
    """A lambda inside would see each item's own variable, where Python shares one among all."""
    return not has_walrus([node]) and not any(isinstance(x, ast.Lambda) for x in ast.walk(node))


class _RuntimeAsConstant(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.copy_location(ast.Constant(RUNTIME), node) if node.id == RUNTIME else node
