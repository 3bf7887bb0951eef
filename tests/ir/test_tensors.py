import numpy as np
import pytest
from onnx import helper, numpy_helper

from onnxsmith import ir
from onnxsmith.diagnostics import GraphError
from onnxsmith.ir import DataType
from onnxsmith.ir.io.packing import pack
from onnxsmith.ir.tensors import blocks_of

NUMERIC = [dtype for dtype in DataType if dtype.bitwidth]


def sample(dtype, shape):
    numbers = np.random.default_rng(0).integers(-2 * dtype.is_signed(), 2, shape)
    if dtype.is_floating_point():
        numbers = 2.0**numbers
    array = np.asarray(numbers * (1 + 2j) if dtype.numpy().kind == "c" else numbers)
    return array.astype(dtype.numpy())


@pytest.mark.parametrize("dtype", NUMERIC, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (3, 5), (2, 3, 3)])
def test_elements_are_stored_as_onnx_stores_them(dtype, shape):
    array = sample(dtype, shape)
    reference = numpy_helper.from_array(array)
    assert ir.to_proto(ir.tensor(array)) == reference
    for proto in (reference, helper.make_tensor("t", dtype, shape, array.flatten())):
        read = ir.from_proto(proto).numpy()
        assert (read.dtype, read.shape, read.tolist()) == (array.dtype, shape, array.tolist())


@pytest.mark.parametrize("dtype", [*NUMERIC, DataType.STRING], ids=str)
def test_every_element_type_survives_text(dtype):
    array = np.array(['a"\\\né', ""]) if dtype is DataType.STRING else sample(dtype, (3, 3))
    model = ir.Model(ir.Graph([], [ir.constant(array, name="a/b:0")]), opset_imports={"": 23})
    (output,) = ir.parse(ir.to_text(model)).graph.outputs
    assert (output.name, output.const_value.numpy().tolist()) == ("a/b:0", array.tolist())
    scalar = array[(0,) * array.ndim + (...,)]
    model.graph.append(ir.Node("", "Constant", [], {"value": ir.tensor(scalar)}))
    assert ir.parse(ir.to_text(model)).graph.nodes()[0].attributes["value"].numpy() == scalar


@pytest.mark.parametrize("dtype", [DataType.INT4, DataType.UINT2, DataType.FLOAT6E2M3], ids=str)
def test_packing_goes_on_across_blocks(dtype):
    array = sample(dtype, (23,))
    packed = b"".join(block.tobytes() for block in pack(np.split(array, [1, 2, 9, 14]), dtype))
    assert packed == numpy_helper.from_array(array).raw_data


@pytest.mark.parametrize("dtype", [DataType.FLOAT, DataType.BFLOAT16, DataType.INT8], ids=str)
@pytest.mark.parametrize("shape", [(33, 40), (1000, 777), (3001, 450), (2, 700, 900)])
def test_blocks_of_any_layout_are_in_row_major_order(dtype, shape):
    array = np.random.default_rng(0).integers(0, 100, shape).astype(dtype.numpy())
    for view in (array, array.T, array[::2].T, array.T[::-1], array.T[:, ::-1], array.T[3:]):
        assert b"".join(block.tobytes() for block in blocks_of(view)) == view.tobytes()


def test_strings_that_are_not_utf8_stay_bytes():
    tensor = ir.from_proto(helper.make_tensor("s", DataType.STRING, [2], ["é".encode(), b"\xff"]))
    assert tensor.numpy().tolist() == ["é", b"\xff"]
    assert ir.to_proto(ir.tensor(tensor.numpy())).string_data == ["é".encode(), b"\xff"]


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_a_sparse_tensor_reads_as_dense(indices):
    sparse = ir.SparseTensor(ir.tensor([7.0, 8.0]), ir.tensor(indices), (2, 3))
    assert ir.from_proto(ir.to_proto(sparse)).numpy().tolist() == [[0, 7, 0], [0, 0, 8]]


def test_a_lazy_tensor_that_breaks_its_promise_is_not_written():
    with pytest.raises(GraphError, match="8 bytes, not 12"):
        ir.to_proto(ir.LazyTensor(lambda: np.ones(2), [], DataType.FLOAT, (3,)))
