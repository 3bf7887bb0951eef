"""A file that is run with its weights mapped, against NumPy."""

import numpy as np
import pytest

from onnxsmith import ir, ops
from onnxsmith.ir import DataType
from onnxsmith.ops import op
from onnxsmith.verifier.mapping import mapped_session

TABLE = np.random.default_rng(0).standard_normal((600, 600), np.float32)
X = np.random.default_rng(1).standard_normal((2, 600), np.float32)


def in_a_branch(x, turned):
    return ops.branch(op.ReduceSum(x) < 1e9, lambda: [x @ turned], lambda: [x])[0]


READERS = {
    "a product": (lambda x, turned: [x @ turned], [X @ TABLE.T]),
    "the left operand": (lambda x, turned: [turned @ op.Transpose(x)], [TABLE.T @ X.T]),
    "an output too": (lambda x, turned: [x @ turned, turned], [X @ TABLE.T, TABLE.T]),
    "a branch too": (lambda x, turned: [x @ turned, in_a_branch(x, turned)], [X @ TABLE.T] * 2),
}


@pytest.mark.parametrize("stored", [np.float32, np.float64])
@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("case", READERS)
def test_a_transposed_weight_serves_every_reader(tmp_path, case, external_data, stored):
    function, wanted = READERS[case]
    graph = ir.Graph([x := ir.Value("x", DataType.FLOAT, X.shape)], name="g")
    with ops.GraphBuilder(graph, {"": 20}):
        table = TABLE if stored is np.float32 else op.Cast(TABLE.astype(stored), to=DataType.FLOAT)
        for number, result in enumerate(function(x, op.Transpose(table, perm=[1, 0]))):
            graph.add_output(result, f"y{number}")
    file = tmp_path / "m.onnx"
    ir.save(ir.Model(graph, opset_imports={"": 20}), file, external_data=external_data)
    before = sorted(tmp_path.iterdir())
    for got, want in zip(mapped_session(file).run({"x": X}), wanted, strict=True):
        np.testing.assert_allclose(got, want, atol=1e-3)
    assert sorted(tmp_path.iterdir()) == before
