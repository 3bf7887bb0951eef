"""Keeping the most sensitive layers wider, until the drift is within its limit."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

from onnxsmith import diagnostics
from onnxsmith.quantize.layers import Layer
from onnxsmith.quantize.quantization import Quantization
from onnxsmith.verifier.drift import Drift, Reference

# Each trial builds and runs a model. Where layers are many, stretches of them are tried first.
_STRETCHES, _SINGLE_TRIALS = 12, 28
_CALLS_IN_A_TRIAL = 2

Harm = Callable[[Sequence[Layer]], float]


def widen(quantization: Quantization, reference: Reference, drift: Drift) -> list[Layer]:
    """The fewest layers found to bring `drift` within its limit, or else the worse half."""
    layers, most = quantization.layers, len(quantization.layers) // 2

    def harm(chosen: Sequence[Layer]) -> float:
        """The drift when only these are rounded. That of several layers about adds up."""
        models = quantization.build(floats=set(layers).difference(chosen))
        return reference.compare(models, _CALLS_IN_A_TRIAL).harm()

    if not most:
        return []
    with diagnostics.stage("find the sensitive layers"):
        harms = _harms(layers, harm)
    ranked = sorted(layers, key=harms.__getitem__, reverse=True)
    left = list(itertools.accumulate(harms[layer] for layer in reversed(ranked)))[::-1]
    allowed = left[0] * drift.allowed_share()
    count = next((count for count in range(1, most) if left[count] <= allowed), most)
    while count < most:
        with diagnostics.stage(f"keep {count} of {len(layers)} layers wider"):
            meter = reference.compare(quantization.build(widened=ranked[:count]))
        if meter.figure() <= drift.limit:
            break
        count = min(count + 1 + count // 3, most)
    return ranked[:count]


def _harms(layers: Sequence[Layer], harm: Harm) -> dict[Layer, float]:
    if len(layers) <= _STRETCHES + _SINGLE_TRIALS:
        return {layer: harm([layer]) for layer in layers}
    size = -(-len(layers) // _STRETCHES)
    harms: dict[Layer, float] = {}
    for stretch in (layers[start : start + size] for start in range(0, len(layers), size)):
        harms |= dict.fromkeys(stretch, harm(stretch) / len(stretch))
    suspects = sorted(layers, key=harms.__getitem__, reverse=True)[: max(_SINGLE_TRIALS, size)]
    return harms | {layer: harm([layer]) for layer in suspects}
