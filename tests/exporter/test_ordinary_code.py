"""Rarer calls that real models make, and who is blamed when a trace fails."""

import pytest
import torch
from export_kit import check_export, module, op_types
from torch import nn
from torch.export import Dim

import onnxsmith
from onnxsmith import ExportError

ROWS = {"dynamic_shapes": [{0: "n"}]}
pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def rows(*counts, width=4):
    return [(torch.randn(count, width),) for count in counts]


def test_sizes_as_tensors():
    def forward(x):
        top = x.topk(torch._shape_as_tensor(x)[0].clamp(max=3)).values
        return top, torch._dim_arange(x, 0), torch._shape_as_tensor(x.sum())

    check_export(forward, *rows(5, 2, 7), **ROWS)


@pytest.mark.parametrize("dtype", [None, torch.int64, torch.float64])
def test_ranges_between_float_tensors(dtype):
    def forward(end, step):
        return [torch.arange(*given, dtype=dtype) for given in [(2, end), (end,), (end, 1, -step)]]

    pairs = [(8.5, 1.5), (4.0, 1.0), (2.0, 2.25)]
    check_export(forward, *(tuple(map(torch.tensor, pair)) for pair in pairs))


def test_a_nested_compile_region():
    region = torch.compiler.nested_compile_region(lambda x, power: x.sin() ** power)
    check_export(lambda x: region(region(x, 2), power=3), *rows(5, 2), **ROWS)


@pytest.mark.parametrize("size", [4, 300])
@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr])
def test_a_constant_sparse_matrix(size, layout):
    dense = torch.randn(size + 1, size) * (torch.rand(size + 1, size) < 2 / size)

    def forward(self, x):
        matrix = self.matrix.to(x.device) * 2
        made = torch.sparse_coo_tensor([[0, 1], [1, 0]], [2.0, 3.0], (size, 2))
        return (
            torch.sparse.mm(matrix, x.T),
            matrix @ x[0],
            nn.functional.linear(x, matrix),
            torch.addmm(self.bias[:, None], matrix, x.T, alpha=2),
            x @ made,
        )

    model = module(forward, matrix=dense.to_sparse(layout=layout), bias=torch.randn(size + 1))
    program = onnxsmith.export(model, *rows(5, width=size), **ROWS)
    (x,) = rows(2, width=size)[0]
    torch.testing.assert_close(program(x), model(x))
    assert program.model_proto.ByteSize() < 100_000


def test_a_sparse_matrix_from_the_inputs_is_refused():
    with pytest.raises(ExportError, match="depends on the inputs"):
        onnxsmith.export(lambda x: x.to_sparse() @ x.T, *rows(4))


@torch.library.custom_op("ordinary::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float, shift: float = 0.5) -> torch.Tensor:
    return x * factor + shift


def test_a_float_from_a_size_reaches_a_custom_operator():
    op = onnxsmith.opset20
    table = {scaled: lambda x, factor, shift=0.5: x * op.CastLike(factor, x) + shift}
    forward = lambda x: scaled(x, x.shape[0] ** -0.5)
    check_export(forward, *rows(5, 2, 9), custom_translation_table=table, **ROWS)


def test_automatic_axes_on_the_state_of_an_lstm():
    def call(steps, batch):
        return torch.randn(steps, batch, 3), (torch.randn(4, batch, 5), torch.randn(4, batch, 5))

    every = dict.fromkeys(range(3), Dim.AUTO)
    model = nn.LSTM(3, 5, 2, bidirectional=True)
    check_export(model, call(6, 2), call(3, 7), dynamic_shapes=(every, (every, every)))


@pytest.mark.parametrize(
    "holds",
    [
        lambda n, c: c == 4,
        lambda n, c: n > 1 and c == 4,
        lambda n, c: 3 < c < 5,
        lambda n, c: c * c == 16,
        lambda n, c: c in (4,) and n % 2,
    ],
)
def test_an_axis_that_an_assert_fixes_is_static(holds):
    def forward(x):
        assert holds(*x.shape)
        return x.relu()

    program = check_export(forward, *rows(5, 7), dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}])
    assert program.model.graph.inputs[0].shape[1] == 4


def standardized(self, x):
    variance, mean = torch.var_mean(self.weight, dim=[1, 2, 3], keepdim=True, unbiased=False)
    return nn.functional.conv2d(x, (self.weight - mean) * torch.rsqrt(variance + 1e-5))


def standardized_by_batch_norm(self, x):
    flat = self.weight.reshape(1, self.weight.shape[0], -1)
    weight = nn.functional.batch_norm(flat, None, None, training=True, momentum=0.0)
    return nn.functional.conv2d(x, weight.reshape_as(self.weight))


@pytest.mark.parametrize("channels", [4, 256])
@pytest.mark.parametrize(
    "make",
    [
        lambda c: nn.utils.parametrizations.weight_norm(nn.Conv2d(c, c, 3)),
        lambda c: nn.utils.parametrizations.weight_norm(nn.Conv2d(c, c, 3), dim=2),
        lambda c: nn.utils.parametrizations.spectral_norm(nn.Conv2d(c, c, 3)),
        lambda c: module(standardized, weight=torch.randn(c, c, 3, 3)),
        lambda c: module(standardized_by_batch_norm, weight=torch.randn(c, c, 3, 3)),
    ],
)
def test_weight_arithmetic_is_folded(make, channels):
    program = check_export(make(channels).eval(), (torch.randn(1, channels, 4, 4),), atol=1e-3)
    assert op_types(program) == ["Conv"]


def test_a_failure_of_tracing_is_not_blamed_on_the_model():
    def forward(self, x):
        result = x * x.shape[0].bit_count()
        self.calls += 1
        return result

    model = module(forward, calls=torch.zeros(()))
    with pytest.raises(ExportError, match="PyTorch runs the example"):
        onnxsmith.export(model, *rows(5), **ROWS)
    assert model.calls == 0
    with pytest.raises(ExportError, match="the model raised RuntimeError"):
        onnxsmith.export(lambda x: x @ x, *rows(5))
