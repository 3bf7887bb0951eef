"""Trading digits for size and speed. Unlike the rules, this changes a model's results."""

from __future__ import annotations

from onnxsmith import diagnostics, ops
from onnxsmith.diagnostics import Level
from onnxsmith.ir import Model
from onnxsmith.optimizer.constants import declare_constants
from onnxsmith.optimizer.dead_code import remove_dead_code
from onnxsmith.optimizer.deployment import least_opset
from onnxsmith.optimizer.precision.half import to_half
from onnxsmith.optimizer.precision.integers import to_integers


def reduce_precision(model: Model, precision: str, target: str = "onnx") -> Model:
    """Change an optimized model in place. Its inputs and outputs keep their types."""
    with diagnostics.stage(f"convert to {precision}"):
        if precision == "fp16":
            changed = to_half(model)
        else:
            least = least_opset(target, precision)
            if target == "onnx" and model.opset_imports.get("", least) < least:
                ops.convert_opset(model, least)
            changed = to_integers(model, int(precision.removeprefix("int")), target != "onnx")
        remove_dead_code(model.graph)
        declare_constants(model.graph)
    if not changed:
        message = f"the model has no weight that can be stored as {precision}"
        diagnostics.report("precision-unchanged", message, level=Level.WARNING)
    return model
