"""Fake-quantized, PT2E and dynamically quantized modules, against eager PyTorch."""

import pytest
import torch
from export_kit import check_export, module, op_types
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.fx import _decomposed  # noqa: F401  (defines the operators)

from onnxsmith import ExportError
from onnxsmith.diagnostics import BuildError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
pt2e = torch.ops.quantized_decomposed
SCALES, ZEROS = torch.tensor([0.01, 0.1, 0.3]), torch.tensor([0, 2, 7], dtype=torch.int32)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("limits", [(0, 255), (-128, 127), (0, 15), (-127, 127), (0, 65535)])
def test_fake_quantization(limits):
    def forward(self, x):
        return (
            torch.fake_quantize_per_tensor_affine(x, 0.05, 3, *limits),
            torch.fake_quantize_per_channel_affine(x, SCALES, ZEROS, 1, *limits),
        )

    x = torch.randn(4, 3, 5) * 9
    x[0, 0, :2] = torch.tensor([1e9, -1e9])
    program = check_export(module(forward), (x,))
    assert op_types(program).count("DequantizeLinear") == (2 if limits[1] < 256 else 0)


def test_a_network_trained_with_fused_observers():
    model = nn.Sequential(
        quantization.QuantStub(), nn.Conv2d(2, 3, 1), nn.Flatten(), nn.Linear(12, 2)
    )
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    model, x = quantization.prepare_qat(model), torch.randn(5, 2, 2, 2)
    model(x)
    with pytest.raises(ExportError, match="observer is still learning"):
        check_export(model.eval(), (x,))
    model.apply(quantization.disable_observer)
    assert op_types(check_export(model, (x,))).count("DequantizeLinear") == 5


def quantized_product(x, weight):
    byte = 1.0, 0, 0, 255, torch.uint8
    x = pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, *byte), *byte)
    return x @ pt2e.dequantize_per_tensor(weight, 1.0, 0, -128, 127, torch.int8)


def test_a_program_does_not_saturate_quantized_products():
    weight, x = torch.full((32, 4), 127, dtype=torch.int8), torch.full((2, 32), 255.0)
    model = module(lambda self, x: quantized_product(x, self.weight), weight=weight)
    torch.testing.assert_close(check_export(model, (x,))(x)[0], model(x))


def test_signed_data_does_not_saturate_either():
    def forward(self, x):
        byte = (0, -128, 127, torch.int8)
        x = pt2e.dequantize_per_tensor(pt2e.quantize_per_tensor(x, 1.0, *byte), 1.0, *byte)
        return x @ pt2e.dequantize_per_tensor(self.weight, 1.0, *byte)

    weight, x = torch.full((32, 4), 127, dtype=torch.int8), torch.full((2, 32), 127.0)
    model = module(forward, weight=weight)
    torch.testing.assert_close(check_export(model, (x,))(x)[0], model(x))


def test_an_opset_whose_quantization_the_runtime_lacks_is_refused():
    example = torch.ones(2, 3), torch.ones(3, 2, dtype=torch.int8)
    with pytest.raises(BuildError, match=r"(?s)quantize_per_tensor.*use opset 27 or older"):
        check_export(quantized_product, example, opset_version=28)
    check_export(quantized_product, example, opset_version=27)


def test_quantized_tensors_are_refused_with_a_way_out():
    with pytest.raises(ExportError, match="PT2E"):
        check_export(
            lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.quint8).dequantize(), (SCALES,)
        )


def test_pt2e_operators():
    def forward(self, x):
        byte, nibble = (-128, 127, torch.int8), (-8, 7, torch.int8)
        chosen = pt2e.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        rows = pt2e.choose_qparams_per_token_asymmetric(x, torch.int8)
        groups = SCALES[:, None].repeat(1, 2), ZEROS[:, None].repeat(1, 2), *nibble, 4
        results = [*pt2e.choose_qparams_symmetric.tensor(x, 0, 255, 1e-7, torch.uint8)]
        for name, grid, extra in [
            ("tensor", (0.02, 5, 0, 127, torch.uint8), ()),
            ("tensor", (*chosen, *byte), ()),
            ("channel", (SCALES, ZEROS.long(), 0, *byte), ()),
            ("token", (*rows, *byte), (torch.float32,)),
            ("channel_group", groups, (torch.float32,)),
        ]:
            q = getattr(pt2e, f"quantize_per_{name}")(x, *grid)
            results += [q, getattr(pt2e, f"dequantize_per_{name}")(q, *grid, *extra)]
        return results

    check_export(module(forward), (torch.randn(3, 8),), (torch.rand(3, 8) * 5,))


@pytest.mark.parametrize("config", ["default", "per_channel", "float16"])
def test_dynamic_linear(config):
    model = nn.Sequential(nn.Linear(8, 6), nn.ReLU(), nn.Linear(6, 3, bias=False))
    model = quantization.quantize_dynamic(
        model, {nn.Linear: getattr(quantization, f"{config}_dynamic_qconfig")}
    )
    inputs = [
        torch.randn(2, 3, 8),
        torch.rand(5, 3, 8),
        torch.zeros(1, 3, 8),
        torch.randn(1, 3, 8) / 1e4,
    ]
    program = check_export(model, *((x,) for x in inputs), dynamic_shapes=({0: "batch"},))
    assert op_types(program).count("MatMulInteger") == (0 if config == "float16" else 2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_dynamic_recurrent_layers(kind):
    layer = kind(4, 3, 2, batch_first=True, bidirectional=True)
    model = quantization.quantize_dynamic(nn.Sequential(layer))
    runs = [(torch.randn(*sizes, 4),) for sizes in [(2, 5), (3, 1), (1, 7)]]
    check_export(model, *runs, dynamic_shapes=({0: "batch", 1: "time"},))


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell, nn.RNNCell])
def test_dynamic_cells(kind):
    model = module(lambda self, x: self.cell(x, self.cell(x)), cell=kind(4, 3))
    check_export(quantization.quantize_dynamic(model), (torch.randn(2, 4),))
