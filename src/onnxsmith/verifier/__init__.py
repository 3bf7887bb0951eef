"""Run two NumPy callables on the same inputs; find where they first differ."""

from onnxsmith.verifier.bisection import Culprit, bisect_optimizer
from onnxsmith.verifier.comparison import compare
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.trials import reason, verify

__all__ = ["Culprit", "bisect_optimizer", "compare", "generate_inputs", "reason", "verify"]
