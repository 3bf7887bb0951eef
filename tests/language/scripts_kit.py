"""Running a script in all the ways that it can run."""

import linecache
import textwrap

import numpy as np
import onnx
import onnxruntime

from onnxsmith import ir


def f32(*values):
    return np.array(values, np.float32)


def i64(value):
    return np.array(value, np.int64)


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def run(model, *arrays):
    names = [value.name for value in model.graph.input]
    return session(model).run(None, dict(zip(names, arrays)))


def model_for(function, *arrays):
    """The model for arrays of these types and ranks."""
    types = [ir.TensorType(ir.DataType.from_numpy(x.dtype), (None,) * x.ndim) for x in arrays]
    return function.to_model_proto(input_types=types)


def assert_same(got, want):
    got, want = (x if isinstance(x, tuple | list) else [x] for x in (got, want))
    assert len(got) == len(want)
    for a, b in zip(got, want):
        assert np.shape(a) == np.shape(b)
        np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-6)


def check(function, *cases, want=None):
    """Plain NumPy, eager mode and the model agree on each tuple of arguments."""
    model = model_for(function, *cases[0])
    if all(value.type.tensor_type.HasField("shape") for value in model.graph.output):
        onnx.checker.check_model(model, full_check=True)
    for case in cases:
        expected = (want or function.function)(*(x.copy() for x in case))
        assert_same(function(*case), expected)
        assert_same(run(model, *case), expected)
    return model


def op_types(model):
    return [node.op_type for node in ir.from_proto(model).graph.all_nodes()]


def run_cell(text, name, namespace=None):
    """Execute source as a notebook does: it is in the line cache, and in no file."""
    text, namespace = textwrap.dedent(text), namespace or {"__name__": "__main__"}
    linecache.cache[name] = len(text), None, text.splitlines(keepends=True), name
    exec(compile(text, name, "exec"), namespace)
    return namespace
