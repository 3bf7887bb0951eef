"""What ONNX operators mean: schemas, the builder, adapters, shape inference and evaluation."""

from onnxsmith.ops.backend import Backend
from onnxsmith.ops.builder import GraphBuilder, current_builder
from onnxsmith.ops.control import branch, loop, subgraph
from onnxsmith.ops.conversion import convert_function, convert_opset
from onnxsmith.ops.evaluation import evaluate, is_random
from onnxsmith.ops.inference import infer_node, infer_shapes
from onnxsmith.ops.kernels import NEWEST_RUNNABLE
from onnxsmith.ops.legalization import legalize
from onnxsmith.ops.opsets import Op, Opset, op
from onnxsmith.ops.runtime import Session
from onnxsmith.ops.schemas import NEWEST_OPSET, OpSignature, ir_version_for, signature

__all__ = [
    "NEWEST_OPSET",
    "NEWEST_RUNNABLE",
    "Backend",
    "GraphBuilder",
    "Op",
    "OpSignature",
    "Opset",
    "Session",
    "branch",
    "convert_function",
    "convert_opset",
    "current_builder",
    "evaluate",
    "infer_node",
    "infer_shapes",
    "ir_version_for",
    "is_random",
    "legalize",
    "loop",
    "op",
    "signature",
    "subgraph",
]
