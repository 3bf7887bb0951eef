"""Finding the first value of a graph that is wrong, in a few runs however large the graph is."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from onnxsmith import ir, ops
from onnxsmith.diagnostics import Difference
from onnxsmith.ir import Model, Node, Value
from onnxsmith.verifier.trials import Feeds

# A round holds this many values in memory at once, and narrows the search as many times.
PROBES = 256
ROUNDS = 6


@dataclass
class Located:
    """A wrong value, the nearest right ones that it is made from, and all that were measured."""

    value: Value
    sources: list[Value]
    layers: dict[Value, Difference]


def compute(model: Model, values: Sequence[Value], feeds: Feeds) -> list[Any]:
    """Run only as much of `model` as gives these values of its main graph."""
    session = ops.Session(ir.extract(model, model.graph.inputs, values))
    return session.run({name: feeds[name] for name in session.input_names if name in feeds})


def locate(
    model: Model,
    wrong: dict[Value, Difference],
    comparable: Container[Value],
    measure: Callable[[list[Value]], Iterable[Difference]],
) -> Located:
    """Walk back from `wrong` outputs. `measure` compares some of the `comparable` values."""
    made = (value for node in model.graph for value in node.outputs)
    order = {value: position for position, value in enumerate(made)}
    known = dict(wrong)

    def position(value: Value) -> int:
        return order.get(value, -1)

    def suspects(start: Value) -> list[Value]:
        right = {value for value, found in known.items() if found.ok}
        return sorted(upstream([start], right), key=position)

    target = min(wrong, key=position)
    for _ in range(ROUNDS):
        open_ = [v for v in suspects(target) if v in comparable and v in order and v not in known]
        if not open_:
            break
        sample = open_[:: math.ceil(len(open_) / PROBES)]
        known.update(zip(sample, measure(sample)))
        # A difference that later values no longer show is harmless, and is not a suspect.
        target = next(value for value in suspects(target) if value in known and not known[value].ok)
    sources = [
        v for v in suspects(target) if v in model.graph.inputs or (v in known and known[v].ok)
    ]
    return Located(target, sources, {value: known[value] for value in sorted(known, key=position)})


def upstream(values: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """`values` and all that they are computed from, up to and including those in `stop`."""
    found = dict.fromkeys(values)
    stack = list(found)
    while stack:
        if (value := stack.pop()) not in stop and (node := value.producer()) is not None:
            fresh = [source for source in reads(node) if source not in found]
            found.update(dict.fromkeys(fresh))
            stack += fresh
    return list(found)


def reads(node: Node) -> list[Value]:
    captured = (value for subgraph in node.subgraphs for value in subgraph.captured())
    return [value for value in dict.fromkeys([*node.inputs, *captured]) if value is not None]


def first_failing_node(model: Model, feeds: Feeds) -> Node | None:
    """The node at which a model stops running, found by running ever shorter parts of it."""
    nodes = model.graph.nodes()

    def fails(last: int) -> bool:
        part = nodes[: last + 1]
        read = {value for node in part for value in reads(node)}
        ends = [node.outputs for node in part if read.isdisjoint(node.outputs)]
        try:
            compute(model, [v for outputs in ends for v in outputs if v.use_count()], feeds)
        except Exception:
            return True
        return False

    found = bisect.bisect_left(range(len(nodes)), True, key=fails)
    return nodes[found] if found < len(nodes) else None
