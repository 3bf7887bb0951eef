"""Inference and conversion, judged by the operator test cases that come with ONNX."""

import warnings

import numpy as np
import onnx
import pytest

from onnxsmith import ir, ops
from onnxsmith.diagnostics import BuildError, OnnxsmithError
from onnxsmith.ir import dims

# Their results' sizes depend on the elements of an input that these tests do not make constant.
DATA_DEPENDENT = {
    *("BlackmanWindow", "Compress", "ConstantOfShape", "HammingWindow", "HannWindow", "Range"),
    *("ImageDecoder", "Loop", "MelWeightMatrix", "NonMaxSuppression", "NonZero", "Resize"),
    *("StringNormalizer", "StringSplit", "Unique"),
}


@pytest.fixture(scope="module")
def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return collect_testcases(None)


def plain(data):
    return onnx.numpy_helper.to_array(data) if isinstance(data, onnx.TensorProto) else data


def is_array(data):
    return isinstance(data, np.ndarray | np.generic)


def load(case):
    """The case's model, with its short arguments as constants; the other inputs; the outputs."""
    model, (given, expected) = ir.from_proto(case.model), case.data_sets[0]
    feeds = {value.name: plain(data) for value, data in zip(model.graph.inputs, given)}
    for value in model.graph.inputs[1:]:
        data = feeds.get(value.name)
        if is_array(data) and value.dtype and data.dtype.kind in "if" and data.ndim <= 1:
            model.graph.inputs.remove(value)
            value.const_value = ir.tensor(np.asarray(feeds.pop(value.name)))
    return model, feeds, [plain(data) for data in expected]


@pytest.mark.parametrize("symbolic", [False, True])
def test_inference_never_contradicts_the_results(cases, symbolic):
    for case in cases:
        model, feeds, expected = load(case)
        known = {}
        for value in model.graph.inputs if symbolic else ():
            if value.shape and is_array(feeds.get(value.name)):
                value.shape = tuple(dims.symbol() for _ in value.shape)
                known |= {dim.atom: n for dim, n in zip(value.shape, feeds[value.name].shape)}
        for value in model.graph.outputs:
            value.type = None
        first, *rest = ops.infer_shapes(model).graph
        vague = symbolic or rest or first.domain or first.op_type in {*DATA_DEPENDENT, "Scan"}
        # ONNX and its runtime give different sizes here, so neither may be claimed.
        vague = vague or ("pool" in case.name and "dilations_same" in case.name)
        for value, want in zip(model.graph.outputs, expected):
            if is_array(want):
                assert value.dtype == ir.DataType.from_numpy(want.dtype), case.name
                assert vague or value.shape == want.shape, case.name
                assert value.rank in (None, want.ndim), case.name
                for dim, size in zip(value.shape or (), want.shape):
                    assert dims.equal(dims.substitute(dim, known), size) is not False, case.name


def matches(results, expected):
    tolerance = {"rtol": 1e-3, "atol": 1e-3, "equal_nan": True}
    pairs = zip(results, expected, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, **tolerance) for a, b in pairs)


def test_conversion_keeps_what_the_runtime_gets_right(cases):
    compared = 0
    for case in [case for case in cases if "expanded" not in case.name][::2]:
        model, feeds, expected = load(case)
        numeric = all(is_array(x) and x.dtype in (np.float32, np.int64, bool) for x in expected)
        if not numeric or any(map(ops.is_random, model.graph)):
            continue
        try:
            if not matches(
                ops.Session(ops.convert_opset(model, 21), threads=1).run(feeds), expected
            ):
                continue
        except OnnxsmithError:
            continue
        for version in (11, 13, 18):
            try:
                converted = ops.convert_opset(load(case)[0], version)
            except BuildError as error:
                assert error.code in ("opset-too-low", "cannot-convert"), case.name
                continue
            results = ops.Session(ops.legalize(converted), threads=1).run(feeds)
            assert matches(results, expected), (case.name, version)
            compared += 1
    assert compared > 1200
