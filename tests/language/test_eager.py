import sys

import ml_dtypes
import numpy as np
import pytest
from language.scripts_kit import assert_same, f32, i64

import onnxsmith
from onnxsmith import evaluator, script
from onnxsmith import opset18 as op


def test_an_operator_computes_on_arrays():
    result = op.Add(np.float16([1, 2]), 1)
    np.testing.assert_array_equal(result.value, np.float16([2, 3]), strict=True)
    assert_same(op.Reshape(result, [-1, 1]), np.array([[2], [3]]))
    assert_same(op.TopK(f32(1, 3, 2), [2]), (f32(3, 2), i64([1, 2])))
    assert_same(op.Split(f32(1, 3, 2), [2, 1]), (f32(1, 3), f32(2)))
    assert_same(op.ConstantOfShape([2], value=f32(7)), f32(7, 7))
    assert_same(op.ConstantOfShape([2], value=f32(8)), f32(8, 8))
    assert_same(onnxsmith.opset_ai_onnx_ml1.Binarizer(f32(1, 3), threshold=2), f32(0, 1))
    assert_same(onnxsmith.opset1.Relu(f32(1, -3)), f32(1, 0))


def test_types_that_the_runtime_lacks():
    result = op.Add(np.array([1.5], ml_dtypes.bfloat16), 1)
    assert result.dtype == ml_dtypes.bfloat16 and result[0] == 2.5


def test_sequences_keep_their_type_when_empty():
    items = op.SequenceInsert(op.SequenceEmpty(dtype=onnxsmith.INT64), i64([1]))
    assert_same(op.ConcatFromSequence(op.SequenceInsert(items, i64([2])), axis=0), i64([1, 2]))


def test_dividing_integers_by_zero_is_an_error():
    with pytest.raises(onnxsmith.OnnxsmithError, match="zero"):
        op.Div(i64([1]), i64([0]))


def test_sessions_are_kept_for_all_shapes():
    class Counting(evaluator.ORTEvaluator):
        prepared = 0

        def prepare(self, model):
            self.prepared += 1
            return super().prepare(model)

    with evaluator.default_as(counting := Counting()):
        for size in (1, 2, 3):
            assert_same(op.Softmax(np.zeros(size, np.float32), axis=0), np.full(size, 1 / size))
    assert counting.prepared == 1


def test_another_evaluator_can_be_swapped_in():
    class Logging(evaluator.OnnxReferenceRuntimeEvaluator):
        def eval_op(self, op, args, kwargs):
            names.append(op.name)
            return super().eval_op(op, args, kwargs)

    names, f = [], script(lambda x: op.Relu(x) * 2)
    with evaluator.default_as(Logging()):
        assert_same(f(f32(-1, 2)), f32(0, 4))
    assert type(f(f32(1))) is np.ndarray and names == ["Relu", "Mul"]


def test_a_debugger_sees_the_scripts_own_lines_and_variables():
    @script
    def f(x):
        if x[0] > 0:
            x = x + 1
        else:
            x -= 1
        return x

    def trace(frame, event, arg):
        if frame.f_code.co_name == "f":
            if event == "line":
                steps.append((frame.f_lineno - first, frame.f_locals["x"].value.tolist()))
            return trace

    steps, first, before = [], f.function.__code__.co_firstlineno, sys.gettrace()
    sys.settrace(trace)
    try:
        f(f32(1))
    finally:
        sys.settrace(before)
    assert steps == [(2, [1]), (3, [1]), (6, [2])]
