"""Why a rule does not apply."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxsmith import ir, ops
from onnxsmith.diagnostics import format_value
from onnxsmith.ir import Model, Node, Value
from onnxsmith.rewriter.constants import constant_tensor
from onnxsmith.rewriter.display import format_nodes
from onnxsmith.rewriter.driver import Rewriter, Run
from onnxsmith.rewriter.match import Match
from onnxsmith.rewriter.matching import Matcher
from onnxsmith.rewriter.patterns import Form, Literal, Output
from onnxsmith.rewriter.rules import Rule

_MOST_SHOWN = 8  # elements of a constant


@dataclass(frozen=True)
class Miss:
    """The pattern got as far as the nodes `matched`, and failed at `node` for `reason`."""

    rule: str
    reason: str
    node: Node | None = None
    matched: Sequence[Node] = ()

    def __str__(self) -> str:
        lines = [f"{self.rule} does not apply: {self.reason}"]
        if self.node is not None:
            lines.append(f"  at {format_nodes([self.node])}")
        if len(self.matched) > 1:
            lines += [
                "  having matched",
                *("    " + x for x in format_nodes(self.matched).split("\n")),
            ]
        return "\n".join(lines)


@ir.takes_model
def why_not(model: Model, rule: Rule, at: str | None = None) -> Miss | None:
    """The nearest miss of `rule`, or None if it applies. The model is not changed.

    `at` limits the search to the node of that name, or the one that makes the value of that name.
    """
    model = ops.infer_shapes(ir.clone(model))
    rewriter, matcher = Rewriter([rule]), _NearestMissMatcher(rule)
    if rule.since > (version := model.opset_imports.get("", 0)):
        return Miss(rule.name, f"it needs opset {rule.since}, and the model has opset {version}")
    bodies: list[Model | ir.Function] = [model, *model.functions.values()]
    for body in bodies:
        run = _DryRun(rewriter, model, body.graph, body.opset_imports)
        run.matcher, matcher.opset_imports = matcher, body.opset_imports
        for node in run.worklist:
            if at is None or at in (node.name, *(value.name for value in node.outputs)):
                run.visit(node)
                if run.applies:
                    return None
    roots = " or ".join(dict.fromkeys([*rule.op_types, *(form.key[1] for form in rule.forms)]))
    place = "" if at is None else f" at {at!r}"
    return matcher.nearest or Miss(rule.name, f"there is no {roots or 'such'} node{place}")


class _DryRun(Run):
    applies = False

    def may_match(self, form: Form, sources: frozenset[str]) -> bool:
        return True

    def commit(
        self,
        rule: Rule,
        match: Match,
        pairs: list[tuple[Value, Value]],
        inputs: Sequence[Value | None],
    ) -> bool:
        self.applies = True
        return True


class _NearestMissMatcher(Matcher):
    """Remembers the attempt that got furthest."""

    def __init__(self, rule: Rule) -> None:
        super().__init__({})
        self.rule, self.progress = rule, (False, -1, -1)
        self.nearest: Miss | None = None

    def miss(self, node: Node, reason: str, *details: object, complete: bool = False) -> bool:
        matched = self.nodes()
        if (progress := (complete, len(matched), len(self.bound))) > self.progress:
            self.progress = progress
            self.nearest = Miss(self.rule.name, reason.format(*map(_text, details)), node, matched)
        return False


def _text(item: object) -> str:
    if isinstance(item, Value):
        held = constant_tensor(item)
        if held is not None and held.size <= _MOST_SHOWN:
            return f"%{item.name or '?'} (the constant {held.numpy().tolist()})"
        node = item.producer()
        return f"%{item.name or '?'}" + (f" (from {node.op_type})" if node else "")
    if isinstance(item, Output):
        return f"from {item.call.operator.name}"
    if isinstance(item, Literal):
        return f"the constant {format_value(item.data)}"
    if item is None:
        return "absent"
    return item if isinstance(item, str) else format_value(item)
