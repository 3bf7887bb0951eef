"""Trading digits for size and speed. Unlike the optimizer, this changes a model's results."""

from __future__ import annotations

from onnxsmith.ir import Model
from onnxsmith.options import Options


def quantize(model: Model, options: Options) -> None:
    """Give an optimized model the precision of `options`. Inputs and outputs keep their types."""
    if options.precision is None:
        return
    from onnxsmith.quantize.calibration import given_data  # most jobs never need these
    from onnxsmith.quantize.quantization import Quantization

    Quantization([model], given_data([model], options), options).apply()
