"""Trading digits for size and speed. Unlike the optimizer, this changes a model's results."""

from __future__ import annotations

from onnxsmith import diagnostics, ops
from onnxsmith.diagnostics import Level
from onnxsmith.ir import Model
from onnxsmith.optimizer.constants import declare_constants
from onnxsmith.optimizer.dead_code import remove_dead_code
from onnxsmith.options import Options
from onnxsmith.quantize.half import to_half
from onnxsmith.quantize.integers import to_integers
from onnxsmith.targets.precisions import INTEGER_BITS


def quantize(model: Model, options: Options) -> None:
    """Give an optimized model the precision of `options`. Inputs and outputs keep their types."""
    precision, target = options.precision, options.target
    if precision is None:
        return
    with diagnostics.stage(f"convert to {precision}"):
        least = target.least_opset(precision)
        if model.opset_imports.get("", least) < least:
            ops.convert_opset(model, least)
        if precision in INTEGER_BITS:
            changed = to_integers(model, INTEGER_BITS[precision], target)
        else:
            changed = to_half(model)
        remove_dead_code(model.graph)
        declare_constants(model.graph)
    if not changed:
        message = f"the model has no weight that can be stored as {precision}"
        diagnostics.report("precision-unchanged", message, level=Level.WARNING)
