"""Rewrites the expressions and assignments that Python does not let a tensor overload."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, TypeVar

from onnxsmith.language import liveness

RUNTIME = "_onnxsmith_"
_Node = TypeVar("_Node", bound=ast.AST)
_OPERATORS = {
    "Add": "add",
    "Sub": "sub",
    "Mult": "mul",
    "Div": "truediv",
    "FloorDiv": "floordiv",
    "Mod": "mod",
    "Pow": "pow",
    "MatMult": "matmul",
    "LShift": "lshift",
    "RShift": "rshift",
    "BitAnd": "and",
    "BitOr": "or",
    "BitXor": "xor",
}


def rewrite_expressions(function: ast.FunctionDef, naming: bool) -> None:
    """With `naming`, values are labelled after the variables that they are assigned to."""
    rewriter = _Rewriter(liveness.variables(function), naming)
    function.body = [rewriter.visit(statement) for statement in function.body]


def placed(node: _Node, at: ast.AST) -> _Node:
    for each in ast.walk(node):
        ast.copy_location(each, at)
    return node


class _Rewriter(ast.NodeTransformer):
    def __init__(self, variables: frozenset[str], naming: bool) -> None:
        self.variables = variables
        self.naming = naming

    def visit(self, node: ast.AST) -> Any:
        # A nested function is rewritten when it is called. A match pattern is no expression.
        foreign = isinstance(node, (*liveness.DEFINITIONS, ast.pattern))
        return node if foreign and not hasattr(node, "is_block") else super().visit(node)

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        base = node.func.value if isinstance(node.func, ast.Attribute) else None
        if not (isinstance(base, ast.Name) and base.id == RUNTIME):
            node.func = runtime_call("callee", node.func, node.func)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load):
            node.value = runtime_call("indexable", node.value, node.value)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.expr:
        self.generic_visit(node)
        return runtime_call("negate", node, node.operand) if isinstance(node.op, ast.Not) else node

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        self.generic_visit(node)
        if has_walrus(node.values[1:]):
            return node
        name = "both" if isinstance(node.op, ast.And) else "either"
        result = node.values[-1]
        for value in reversed(node.values[:-1]):
            result = runtime_call(name, node, value, _delayed(result))
        return result

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        self.generic_visit(node)
        if has_walrus([node.body, node.orelse]):
            return node
        return runtime_call("choose", node, node.test, _delayed(node.body), _delayed(node.orelse))

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        first, other = node.ops[0], node.comparators[-1]
        if (
            len(node.ops) == 1
            and type(first) in (ast.Is, ast.IsNot)
            and type(other) is ast.Constant
        ):
            same = runtime_call("identical", node, node.left, other)
            return same if type(first) is ast.Is else runtime_call("negate", node, same)
        if len(node.ops) == 1 or has_walrus(node.comparators):
            return node
        links: list[ast.expr] = []
        for operator, operand in zip(node.ops, node.comparators):
            a = ast.Name("a", ast.Load())
            b = ast.Name("b", ast.Load())
            comparison = placed(ast.Compare(a, [operator], [b]), node)
            links += [lambda_of("a, b", comparison), _delayed(operand)]
        return runtime_call("chain", node, node.left, *links)

    def visit_Assign(self, node: ast.Assign) -> ast.stmt:
        target = node.targets[0]
        if len(node.targets) == 1 and self._is_item(target):
            return self._item_assignment(node, target, None)
        self.generic_visit(node)
        if self.naming and isinstance(target, ast.Name):
            node.value = runtime_call("named", node.value, node.value, ast.Constant(target.id))
        items = [x for each in node.targets for x in _unpacked(each) if self._is_item(x)]
        if not items:
            return node
        # As in `x[0], x[1] = a, b`: unpack into temporaries, then assign item by item.
        steps: list[ast.stmt] = [node]
        for index, item in enumerate(items):
            value = ast.copy_location(ast.Name(f"_item_{index}", ast.Load()), item)
            steps.append(
                self._item_assignment(ast.copy_location(ast.Assign([], value), item), item, None)
            )
        names = {id(item): f"_item_{index}" for index, item in enumerate(items)}
        node.targets = [_replaced(each, names) for each in node.targets]
        return ast.copy_location(ast.If(ast.Constant(True), steps, []), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.stmt:
        name = _OPERATORS[type(node.op).__name__]
        if self._is_item(node.target):
            return self._item_assignment(node, node.target, name)
        self.generic_visit(node)
        if not isinstance(node.target, ast.Name):
            return node
        old = ast.copy_location(ast.Name(node.target.id, ast.Load()), node.target)
        new = runtime_call("update", node, ast.Constant(name), old, node.value)
        return ast.copy_location(ast.Assign([node.target], new), node)

    def _is_item(self, target: ast.expr) -> bool:
        base = liveness.indexed_name(target)
        return base is not None and base.id in self.variables

    def _item_assignment(
        self, node: ast.Assign | ast.AugAssign, target: ast.expr, operator: str | None
    ) -> ast.stmt:
        """`x[i][j] = v` becomes `x = assign(v, x, [key[i], key[j]], None)`."""
        keys: list[ast.expr] = []
        while not isinstance(target, ast.Name):
            if isinstance(target, ast.Call):  # already wrapped in `indexable`
                target = target.args[0]
                continue
            key = _expression(f"{RUNTIME}.key[0]", target)
            assert isinstance(key, ast.Subscript) and isinstance(target, ast.Subscript)
            key.slice = self.visit(target.slice)
            target = target.value
            keys.insert(0, key)
        arguments = (
            self.visit(node.value),
            target,
            ast.List(keys, ast.Load()),
            ast.Constant(operator),
        )
        variable = ast.copy_location(ast.Name(target.id, ast.Store()), target)
        return ast.copy_location(
            ast.Assign([variable], runtime_call("assign", node, *arguments)), node
        )


def _expression(text: str, at: ast.AST) -> ast.expr:
    return placed(ast.parse(text, mode="eval").body, at)


def runtime_call(
    name: str, at: ast.AST, *arguments: ast.expr, keywords: Sequence[ast.keyword] = ()
) -> ast.expr:
    # On one line: Python reports a method call at the line where its name ends.
    start = ast.copy_location(ast.Pass(), at)
    if start.end_lineno != start.lineno:
        start.end_lineno = start.lineno
        start.end_col_offset = start.col_offset
    function = placed(ast.Attribute(ast.Name(RUNTIME, ast.Load()), name, ast.Load()), start)
    return ast.copy_location(ast.Call(function, list(arguments), list(keywords)), at)


def _delayed(body: ast.expr) -> ast.expr:
    return lambda_of("", body)


def lambda_of(parameters: str, body: ast.expr) -> ast.expr:
    made = _expression(f"lambda {parameters}: 0", body)
    assert isinstance(made, ast.Lambda)
    made.body = body
    return made


def has_walrus(nodes: list[ast.expr]) -> bool:
    """Whether there is a `:=`, which would bind nothing from inside a lambda."""
    return any(isinstance(each, ast.NamedExpr) for node in nodes for each in ast.walk(node))


def _unpacked(target: ast.expr) -> list[ast.expr]:
    if isinstance(target, ast.Tuple | ast.List):
        return [each for item in target.elts for each in _unpacked(item)]
    return [target]


def _replaced(target: ast.expr, names: dict[int, str]) -> ast.expr:
    if id(target) in names:
        return ast.copy_location(ast.Name(names[id(target)], ast.Store()), target)
    if isinstance(target, ast.Tuple | ast.List):
        target.elts = [_replaced(item, names) for item in target.elts]
    return target
