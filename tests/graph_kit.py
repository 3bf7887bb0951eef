"""Building small models from Python functions, and running them."""

import numpy as np
import onnx

from onnxsmith import ir, ops


def build(function, *arrays, opset=20, strict=True, dynamic=False):
    """The model of `function`, for inputs like `arrays`. With `dynamic`, every axis is a symbol."""
    inputs = []
    for index, array in enumerate(arrays):
        symbols = tuple(ir.dims.symbol(f"x{index}_{axis}") for axis in range(array.ndim))
        dtype = ir.DataType.from_numpy(array.dtype)
        inputs.append(ir.Value(f"x{index}", dtype, symbols if dynamic else array.shape))
    graph, imports = ir.Graph(inputs), {"": opset}
    with ops.GraphBuilder(graph, imports, strict=strict):
        results = function(*inputs)
    for result in results if isinstance(results, tuple | list) else [results]:
        graph.add_output(result)
    return ir.Model(graph, opset_imports=imports, ir_version=ops.ir_version_for(imports))


def run(model, *arrays, check=True):
    if check:
        onnx.checker.check_model(ir.to_proto(model), full_check=True)
    session = ops.Session(model, threads=1)
    return session.run(dict(zip(session.input_names, arrays)))


def op_types(model):
    return [node.op_type for node in model.graph.all_nodes()]


def floats(*shape, dtype=np.float32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)
