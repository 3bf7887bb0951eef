"""Checking what a rule returns, before the graph is changed."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.ir import Node, Value, dims
from onnxsmith.rewriter.match import Match
from onnxsmith.rewriter.rules import Rule
from onnxsmith.rewriter.worklist import inherit_facts


def replacements(rule: Rule, match: Match, result: object) -> list[tuple[Value, Value]]:
    """Each output that changes, with its replacement."""
    results = result if isinstance(result, (list, tuple)) else (result,)
    if isinstance(result, bool) or len(results) > len(match.outputs):
        raise rule.error(f"returned {result!r:.60} for {len(match.outputs)} outputs", match.root)
    if rule.patterns and len(results) < len(match.outputs):
        raise rule.error(f"replaced {len(results)} of {len(match.outputs)} outputs", match.root)
    pairs = []
    for old, given in zip(match.outputs, results):
        if given is None or given is old or not old.use_count():
            continue
        new = given if type(given) is Value else match.builder.literal(given, old.dtype)
        if _conflicts(old, new):
            raise rule.error(f"replaces a {old.type} by a {new.type}, at {match.root}", match.root)
        if not _is_needed_copy(old, new):
            pairs.append((old, new))
    if rule.patterns and len(pairs) > 1 and _feeds_back(match, pairs):
        match.decline("the replacement would depend on a value that it replaces")
        return []
    return pairs


def _conflicts(old: Value, new: Value) -> bool:
    if old.dtype != new.dtype and old.dtype and new.dtype:
        return True
    if old.shape is None or new.shape is None or old.shape == new.shape:
        return False
    return old.rank != new.rank or False in map(dims.equal, old.shape, new.shape)


def _is_needed_copy(old: Value, new: Value) -> bool:
    """Whether `old` is a graph output's Identity that replacing it would only make again."""
    node, source = old.producer(), new.producer()
    if node is None or node.op_type != "Identity" or node.domain or not old.is_graph_output():
        return False
    if old.use_count() > 1 and old.consumers():
        return False
    if source is not None and source.op_type == "Identity" and source.inputs == node.inputs:
        return new.is_graph_output()
    if (copied := node.inputs[0]) is not new:
        return copied is not None and copied.const_value is not None and source is None
    return source is None or source.graph is not node.graph or new.is_graph_output()


def _feeds_back(match: Match, pairs: list[tuple[Value, Value]]) -> bool:
    """Whether a replacement depends on a replaced value, as it may if several nodes make those."""
    replaced = {old for old, _ in pairs}
    if len({old.producer() for old in replaced}) < 2:
        return False
    # What all the replaced values are made from cannot be made from one of them.
    seen = set.intersection(*(_sources(old, match.nodes) for old in replaced))
    stack = [new for _, new in pairs]
    while stack:
        if (value := stack.pop()) in replaced:
            return True
        if value not in seen and (node := value.producer()) is not None:
            seen.add(value)
            stack += [x for x in node.inputs if x is not None]
            stack += [x for subgraph in node.subgraphs for x in subgraph.captured()]
    return False


def _sources(value: Value, nodes: Sequence[Node]) -> set[Value]:
    node = value.producer()
    inputs = [x for x in node.inputs if x is not None] if node and node in nodes else []
    return set(inputs).union(*(_sources(x, nodes) for x in inputs))


def inherit(old: Value, new: Value, built: list[Node]) -> None:
    """Give a replacement the names, the notes and the known sizes of what it replaces."""
    source, node = old.producer(), new.producer()
    if new.name is None and not old.is_graph_output():
        new.name = old.name
    if source is not None and node is not None and node in built:
        inherit_facts(new, old)
        node.name = node.name or source.name
        if source._notes and source.metadata_props:
            node.metadata_props.update(source.metadata_props | node.metadata_props)
