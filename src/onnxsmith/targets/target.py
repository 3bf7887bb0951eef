"""`Target`: the opsets, kernels, fusions and quantized forms of one place to run."""

from __future__ import annotations

import enum
import os
from dataclasses import dataclass, field

from onnxsmith import ops
from onnxsmith.diagnostics import RewriteError
from onnxsmith.ir import DataType, Model
from onnxsmith.optimizer.pipeline import TargetFusions
from onnxsmith.targets.precisions import INTEGER_BITS

# DequantizeLinear with a scale for each channel, and for each block.
_DEQUANTIZE_BY_AXIS_SINCE, BLOCKED_DEQUANTIZE_SINCE = 13, 21


class IntegerWeights(enum.Enum):
    """The operators that read weights which are stored as integers."""

    DEQUANTIZE_LINEAR = "DequantizeLinear before a standard operator"
    MATMUL_NBITS = "ONNX Runtime's MatMulNBits, MatMulIntegerToFloat and GatherBlockQuantized"


@dataclass(frozen=True, eq=False)
class Target:
    """The defaults are those of standard ONNX."""

    name: str
    fusions: TargetFusions = field(default_factory=TargetFusions, repr=False)
    integer_weights: IntegerWeights = IntegerWeights.DEQUANTIZE_LINEAR
    # Whether the form MATMUL_NBITS may use GatherBlockQuantized, which WebAssembly lacks.
    gathers_blocks: bool = True
    # The types that a layer with integer weights can compute in.
    activation_types: tuple[DataType, ...] = (DataType.FLOAT, DataType.FLOAT16)
    # Whether int8 rounds activations unless told otherwise. Only a CPU has the kernels for it.
    rounds_activations: bool = True
    # Whether a decoder's folder gets the config that ONNX Runtime GenAI reads.
    serves_genai: bool = False
    # Whether a Hugging Face folder has the names that transformers.js looks for.
    serves_transformers_js: bool = False
    # The element types that its runtimes have no kernels for.
    missing_types: tuple[DataType, ...] = ()

    @property
    def has_own_operators(self) -> bool:
        return bool(self.fusions.rules)

    def least_opset(self, precision: str | None) -> int:
        """The oldest opset in which the target can have that precision."""
        blocks = self.opset_for_blocks(precision)
        return _DEQUANTIZE_BY_AXIS_SINCE if precision == "int8" else blocks

    def opset_for_blocks(self, precision: str | None) -> int:
        """The oldest opset in which its products can read weights with a scale for each block."""
        is_standard = self.integer_weights is IntegerWeights.DEQUANTIZE_LINEAR
        return BLOCKED_DEQUANTIZE_SINCE if is_standard and precision in INTEGER_BITS else 0

    def preferred_opset(self, precision: str | None) -> int:
        """The opset that a model is exported in, unless the user names one."""
        return max(self.fusions.opset, self.opset_for_blocks(precision))

    def legalize(self, model: Model) -> None:
        """Rewrite each node that the target has no kernel for."""
        ops.legalize(model, must_load=True)

    def check_types(self, model: Model) -> None:
        """Refuse a model that the target's runtimes could not load."""
        for node in model.graph.all_nodes() if self.missing_types else ():
            for value in (*node.inputs, *node.outputs):
                if value is not None and value.dtype in self.missing_types:
                    kind = value.dtype.name.lower()
                    raise RewriteError(
                        "bad-deployment-option",
                        f"the target {self.name} has no {kind}, which a {node.op_type} uses",
                        location=node.origin.location if node.origin else None,
                        fix="compute it in float32 or int32, or choose another target",
                    )

    def open_session(
        self, model: Model | os.PathLike[str], provider: str | None = None
    ) -> ops.Session:
        """A session as the target's users get it, with the runtime's own rewrites on."""
        return ops.Session(model, optimize=True, provider=provider)
