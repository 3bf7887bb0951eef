"""Small models for the tests of quantizing, and ways to look at what they become."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime

from onnxsmith import ir, ops
from onnxsmith.ir import DataType

N = ir.dims.symbol("n")


def weight(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 8


def model_of(function, shape, dtype=DataType.FLOAT, name="y", opset=20):
    graph = ir.Graph([x := ir.Value("x", dtype, shape)], name="g")
    with ops.GraphBuilder(graph, {"": opset}):
        graph.add_output(function(x), name)
    return ir.Model(graph, opset_imports={"": opset})


def calls(shape, count=8, seed=0):
    random = np.random.default_rng(seed)
    return [{"x": random.standard_normal(shape, np.float32)} for _ in range(count)]


def error(model, result, feeds):
    """That of `result` in a default session, against `model` as it is written."""
    want, got = ops.Session(model).run(feeds)[0], ops.Session(result, optimize=True).run(feeds)[0]
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def kernels(model, folder):
    """The operators that a default session runs."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder / "run.onnx"), 3
    onnxruntime.InferenceSession(ir.to_proto(model).SerializeToString(), options)
    return Counter(node.op_type for node in onnx.load(folder / "run.onnx").graph.node)
