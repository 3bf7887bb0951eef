"""Finding the first value of a graph that is wrong, in a few runs however large the graph is."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Mapping
from typing import TypeVar

from onnxsmith.diagnostics import Difference
from onnxsmith.ir import Value

Item = TypeVar("Item")

# A round holds this many values in memory at once, and narrows the search as many times.
PROBES = 256
ROUNDS = 6


def locate(
    wrong: Mapping[Item, Difference],
    order: Mapping[Item, int],
    sources: Callable[[Item], Iterable[Item]],
    measure: Callable[[list[Item]], Iterable[Difference]],
) -> tuple[Item, dict[Item, Difference]]:
    """Walk back from `wrong` outputs to a wrong value whose `sources` are right.

    `order` has the position of each value that `measure` can compare with its reference. Also
    returns all that was measured, in order.
    """
    known = dict(wrong)

    def position(item: Item) -> float:
        return order.get(item, math.inf)

    def suspects(start: Item) -> list[Item]:
        """A difference that later values no longer show is harmless, and so is no suspect."""
        right = {item for item, found in known.items() if found.ok}
        return sorted(upstream([start], sources, right), key=position)

    target = min(wrong, key=position)
    for _ in range(ROUNDS):
        if not (unknown := [x for x in suspects(target) if x in order and x not in known]):
            break
        sample = unknown[:: math.ceil(len(unknown) / PROBES)]
        known.update(zip(sample, measure(sample)))
        target = next(item for item in suspects(target) if item in known and not known[item].ok)
    return target, {item: known[item] for item in sorted(known, key=position)}


def upstream(
    items: Iterable[Item], sources: Callable[[Item], Iterable[Item]], stop: Container[Item] = ()
) -> list[Item]:
    """`items` and all that they are computed from, up to and including those in `stop`."""
    found = dict.fromkeys(items)
    stack = list(found)
    while stack:
        if (item := stack.pop()) not in stop:
            fresh = dict.fromkeys(source for source in sources(item) if source not in found)
            found.update(fresh)
            stack += fresh
    return list(found)


def data_sources(value: Value) -> list[Value]:
    """`sources_of`, but for a tensor of which only the sizes are read."""
    node = value.producer()
    return [] if node is None or node.op_type in ("Shape", "Size") else sources_of(value)


def sources_of(value: Value) -> list[Value]:
    if (node := value.producer()) is None:
        return []
    captured = (read for subgraph in node.subgraphs for read in subgraph.captured())
    return [source for source in (*node.inputs, *captured) if source is not None]
