"""What ONNX operators mean: schemas, the builder, adapters, shape inference and evaluation."""

from onnxsmith.ops.backend import Backend
from onnxsmith.ops.builder import GraphBuilder, current_builder
from onnxsmith.ops.control import branch, loop, subgraph
from onnxsmith.ops.inference import infer_node, infer_shapes
from onnxsmith.ops.opsets import Op, Opset, op
from onnxsmith.ops.schemas import NEWEST_OPSET, OpSignature, signature

__all__ = [
    "NEWEST_OPSET",
    "Backend",
    "GraphBuilder",
    "Op",
    "OpSignature",
    "Opset",
    "branch",
    "current_builder",
    "infer_node",
    "infer_shapes",
    "loop",
    "op",
    "signature",
    "subgraph",
]
