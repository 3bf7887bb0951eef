"""Finding the rewrite that breaks a model."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics import Location
from onnxsmith.ir import Model, Origin
from onnxsmith.optimizer.pipeline import Pipeline


@dataclass
class Culprit:
    """A rewrite, with the model just before and just after it. `origin` is that of the node it
    matched. `rule` is None if the fault lies in what the optimizer does besides rewriting."""

    rule: str | None
    definition: Location | None
    origin: Origin | None
    before: Model
    after: Model


def bisect_optimizer(
    model: Model, is_right: Callable[[Model], bool], pipeline: Pipeline | None = None
) -> Culprit | None:
    """The rewrite after which the result of `pipeline` stops being right, or None if it never
    does. `model` is taken to be right, and is left alone. N rewrites take about log2(N) runs."""

    def optimized(limit: int | None) -> tuple[Model, Pipeline]:
        optimizer = replace(pipeline or Pipeline(), limit=limit)
        with diagnostics.muted():
            return optimizer.call(ir.clone(model)).model, optimizer

    whole, optimizer = optimized(None)
    if is_right(whole):
        return None
    limits = range(optimizer.rewriter.count)
    first = bisect.bisect_left(limits, True, key=lambda limit: not is_right(optimized(limit)[0]))
    after, optimizer = optimized(first)
    name, origin = optimizer.rewriter.last_rule, optimizer.rewriter.last_origin
    definition = next((rule.location for rule in optimizer.rules() if rule.name == name), None)
    return Culprit(name, definition, origin, optimized(first - 1)[0] if first else model, after)
