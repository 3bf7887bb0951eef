"""Run two NumPy callables on the same inputs; find where they first differ."""

from onnxsmith.verifier.bisection import Culprit, bisect_optimizer
from onnxsmith.verifier.comparison import compare
from onnxsmith.verifier.drift import Drift, measure_drift
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.trials import reason, verify

__all__ = [
    "Culprit",
    "Drift",
    "bisect_optimizer",
    "compare",
    "generate_inputs",
    "measure_drift",
    "reason",
    "verify",
]
