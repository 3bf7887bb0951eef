"""The HTML form of a report: one page, with nothing to fetch."""

from __future__ import annotations

import base64
import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from typing import NamedTuple

import jinja2

from onnxsmith._version import __version__
from onnxsmith.diagnostics.catalog import entries
from onnxsmith.diagnostics.context import Context
from onnxsmith.diagnostics.diagnostic import Level, Location
from onnxsmith.diagnostics.outcome import Difference, Verification

MAX_BARS = 240
# The chart's axis, in powers of ten of the relative error.
LOWEST, HIGHEST = -8, 0


class Bar(NamedTuple):
    layer: Difference
    height: float  # from 0 to 1


def render(context: Context, title: str) -> str:
    counts = {group: tally for group, tally in context.counts.items() if tally}
    if context.outlines:  # each has its own table
        counts.pop("operators", None)
    operators = {
        when: tally
        for when in ("before", "after", "quantized")
        if (tally := counts.pop(f"operators {when}", None))
    }
    script = files("onnxsmith.diagnostics").joinpath("graph.js").read_text(encoding="utf-8")
    template = jinja2.Template(
        files("onnxsmith.diagnostics").joinpath("page.html").read_text(encoding="utf-8"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    return template.render(
        title=title,
        version=__version__,
        verdict=_verdict(context),
        diagnostics=sorted(context.diagnostics, key=lambda diagnostic: -diagnostic.level),
        entries=entries(),
        verifications=context.verifications,
        drifts=context.drifts,
        stages=context.stages,
        total_seconds=sum(stage.seconds for stage in context.stages if not stage.depth),
        operators=operators,
        operator_names=[name for name, _ in sum(operators.values(), Counter()).most_common()],
        counts=counts,
        outlines=context.outlines,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        excerpt=_excerpt,
        bars=_bars,
        is_scored=_is_scored,
        decades=range(HIGHEST, LOWEST - 1, -2),
    )


def _verdict(context: Context) -> tuple[str, str]:
    """The style and the word of the page's banner."""
    if any(verification.mismatch for verification in context.verifications):
        return "error", "Mismatch"
    if any(diagnostic.level >= Level.ERROR for diagnostic in context.diagnostics):
        return "error", "Failed"
    if context.outlines:
        return "note", "Inspected"
    if not context.verifications:
        return "note", "Done, without verification"
    return ("good", "Verified") if all(context.verifications) else ("warning", "Unverified")


def _is_scored(verification: Verification) -> bool:
    outputs = [output for trial in verification.trials for output in trial.outputs]
    return any(x.cosine is not None or x.label_agreement is not None for x in outputs)


def _excerpt(location: Location) -> list[tuple[int, str]]:
    if not location.source():
        return []
    numbers = range(max(location.line - 2, 1), location.line + 3)
    return [(number, location._replace(line=number).source()) for number in numbers]


def _bars(layers: Sequence[Difference]) -> list[Bar]:
    """One bar per layer, or in a long model the worst of each stretch."""
    step = math.ceil(len(layers) / MAX_BARS)
    bars = [Bar(layer, _height(layer)) for layer in layers]
    return [max(bars[i : i + step], key=lambda b: b.height) for i in range(0, len(bars), step)]


def _height(layer: Difference) -> float:
    decade = math.log10(min(max(layer.max_rel, 10.0**LOWEST), 10.0**HIGHEST))
    return (decade - LOWEST) / (HIGHEST - LOWEST)
