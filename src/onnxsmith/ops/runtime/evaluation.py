"""Computing one node's results from arrays, just as ONNX Runtime would."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType, Graph, Model, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops.adapters import modern
from onnxsmith.ops.conversion import convert_opset
from onnxsmith.ops.inference import infer_node
from onnxsmith.ops.inference.rules import INDEX_TYPES
from onnxsmith.ops.kernels import NEWEST_RUNNABLE, runnable_opset
from onnxsmith.ops.legalization.legalize import legalize
from onnxsmith.ops.randomness import is_random
from onnxsmith.ops.runtime.numpy_kernels import KERNELS
from onnxsmith.ops.runtime.session import Session
from onnxsmith.ops.schemas import NEWEST_OPSET, ir_version_for


def evaluate(node: Node, arrays: Sequence[object], opset_imports: Mapping[str, int]) -> list[Any]:
    """The node's outputs, given an array (None if omitted) for each input.

    Results may be read-only views of the inputs. Subgraphs may capture only constants. Raises an
    OnnxsmithError if the runtime cannot compute the node.
    """
    if not node.domain and node.op_type in KERNELS:
        _check_division(node, arrays)
        if (results := _with_numpy(node, arrays, opset_imports.get("", NEWEST_OPSET))) is not None:
            return results
    model, feeds = _model_of(node, arrays, opset_imports)
    try:
        data = ir.to_proto(model).SerializeToString()
    finally:
        model.graph.discard()  # its subgraphs must not stay users of outer constants
    session = Session(data, threads=1) if is_random(node) or len(data) > 1 << 16 else _session(data)
    computed = iter(session.run(feeds))
    return [None if output.name == "" else next(computed) for output in node.outputs]


def _check_division(node: Node, arrays: Sequence[object]) -> None:
    """Refuse an integer division on which the processor would trap, and end this process."""
    if node.op_type in ("Div", "Mod") and (divisor := np.asarray(arrays[1])).dtype.kind in "iu":
        lowest = np.iinfo(divisor.dtype).min
        if not divisor.all() or (lowest and np.any(divisor == -1) and np.any(arrays[0] == lowest)):
            message = f"an integer {node.op_type} divides by zero or overflows"
            raise OnnxsmithError("runtime-failed", message, node=node)


def _with_numpy(node: Node, arrays: Sequence[object], version: int) -> list[Array] | None:
    if (view := modern(node, version)) is None or any(isinstance(x, list) for x in arrays):
        return None
    inputs, attributes = view
    given = [*arrays, *(None if x is None else x.const_value for x in inputs[len(arrays) :])]
    try:
        with np.errstate(all="ignore"):
            operands = [None if x is None else np.asarray(x) for x in given]
            result = KERNELS[node.op_type](*operands, **attributes)
    except (TypeError, ValueError, LookupError, ArithmeticError, AttributeError, MemoryError):
        return None
    if result is None:
        return None
    return result if isinstance(result, list) else [np.asarray(result)]


@lru_cache(128)
def _session(model: bytes) -> Session:
    return Session(model, threads=1)


def _model_of(
    node: Node, arrays: Sequence[object], opset_imports: Mapping[str, int]
) -> tuple[Model, dict[str, object]]:
    imports = {"": NEWEST_OPSET, **opset_imports}
    target = min(imports[""], NEWEST_RUNNABLE)
    if not node.domain and not node.subgraphs:
        target = max(runnable_opset(node.op_type, target) or target, 7)
    inputs = [_stand_in(f"x{i}", x, node.inputs[i]) for i, x in enumerate(arrays)]
    attributes = {k: ir.clone(x) if isinstance(x, Graph) else x for k, x in node.attributes.items()}
    outputs = [Value("" if x.name == "" else f"y{i}") for i, x in enumerate(node.outputs)]
    copy = Node(node.domain, node.op_type, inputs, attributes, outputs=outputs)
    infer_node(copy, imports)
    fed = {x: data for x, data in zip(inputs, arrays) if x is not None and x.const_value is None}
    graph = Graph(fed, [x for x in outputs if x.name], nodes=[copy])
    model = Model(graph, opset_imports=imports)
    legalize(convert_opset(model, target), exact=True)
    model.ir_version = max(ir_version_for(imports), 10)
    for output in graph.outputs:
        output.shape = None
    return model, {x.name or "": data for x, data in fed.items()}


def _stand_in(name: str, data: object, original: Value | None) -> Value | None:
    """An input of any size, so that calls share a session. An axis becomes a constant."""
    if data is None:
        return None
    value = Value(name)
    if isinstance(data, list):
        item = ir.TensorType(DataType.from_numpy(data[0].dtype), None) if data else None
        value.type = ir.SequenceType(item) if item or original is None else original.type
        return value
    array = np.asarray(data)
    value.dtype, value.shape = DataType.from_numpy(array.dtype), (None,) * array.ndim
    if name != "x0" and value.dtype in INDEX_TYPES and array.ndim == 0:
        return ir.constant(array, name=name)
    if name != "x0" and array.ndim == 1 and array.size <= 16:
        value.shape = array.shape  # ONNX's check of Resize needs the length of its sizes
    return value
