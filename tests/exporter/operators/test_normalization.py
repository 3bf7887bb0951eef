"""Normalization layers and dropout."""

import copy

import pytest
import torch
import torch.nn.functional as F
from export_kit import check_export, module, op_types
from torch import nn, randn

import onnxsmith

LAYERS = [
    lambda: nn.LayerNorm(6),
    lambda: nn.LayerNorm([4, 6], elementwise_affine=False),
    lambda: nn.RMSNorm(6),
    lambda: nn.GroupNorm(2, 4),
    lambda: nn.InstanceNorm1d(4, affine=True),
    lambda: nn.InstanceNorm1d(4, track_running_stats=True),
    lambda: nn.BatchNorm1d(4),
    lambda: nn.BatchNorm1d(4, affine=False, track_running_stats=False),
    lambda: nn.LocalResponseNorm(2, alpha=0.5),
    lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 2, 3)),
    lambda: nn.utils.parametrizations.weight_norm(nn.Linear(6, 2), dim=None),
]
BATCH = ({0: "n"},)


def trained(layer):
    torch.manual_seed(0)
    for tensor in layer.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 2)
    return layer.eval()


@pytest.mark.parametrize(
    ("dtype", "opset", "tolerance"),
    [(torch.float32, 13, 1e-4), (torch.float32, 23, 1e-4), (torch.bfloat16, 20, 5e-2)],
)
@pytest.mark.parametrize("make", LAYERS)
def test_layers(make, dtype, opset, tolerance):
    layer = trained(make()).to(dtype)
    calls = [(randn(n, 4, 6, dtype=dtype),) for n in (3, 1)]
    options = {"rtol": tolerance, "atol": tolerance, "opset_version": opset}
    check_export(layer, *calls, dynamic_shapes=BATCH, **options)


@pytest.mark.parametrize("make", LAYERS[:8])
def test_float64_keeps_its_precision(make):
    check_export(trained(make()).double(), (randn(2, 4, 6).double() / 100,), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("make", [LAYERS[i] for i in (0, 2, 3, 6)])
def test_large_offsets_constant_rows_and_empty_batches(make):
    inputs = randn(2, 4, 6) + 1000, torch.zeros(1, 4, 6), randn(0, 4, 6)
    check_export(trained(make()), *zip(inputs), dynamic_shapes=BATCH, atol=2e-3)


def test_float32_weights_beside_a_half_input():
    layers = nn.Sequential(trained(nn.LayerNorm(6)), trained(nn.BatchNorm1d(4))).eval()
    check_export(layers, (randn(2, 4, 6).half(),), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_training_returns_the_new_running_statistics(kind):
    layer = trained(kind(4, affine=True, track_running_stats=True)).train()
    twin, x = copy.deepcopy(layer), randn(5, 4, 6)
    program = onnxsmith.export(
        layer, (randn(3, 4, 6),), dynamic_shapes=BATCH, training=torch.onnx.TrainingMode.PRESERVE
    )
    session = onnxsmith.ops.Session(program.model)
    got = dict(zip(session.output_names, session.run(program.feeds([x]))))
    torch.testing.assert_close(torch.from_numpy(next(iter(got.values()))), twin(x).detach())
    for name in ("running_mean", "running_var"):
        torch.testing.assert_close(torch.from_numpy(got[f"{name}_updated"]), getattr(twin, name))


@pytest.mark.parametrize("kind", [nn.Dropout, nn.Dropout1d, nn.AlphaDropout])
def test_idle_dropout_is_its_input(kind):
    def forward(self, x):
        y = x * 2
        self.drop(y).add_(1)
        return y

    assert op_types(check_export(module(forward, drop=kind()), (randn(2, 3, 4),))) == ["Mul", "Add"]


@pytest.mark.parametrize("drop", [F.dropout, F.dropout1d, F.alpha_dropout, F.feature_alpha_dropout])
@pytest.mark.parametrize("inplace", [False, True])
def test_dropout_in_training_has_the_distribution_of_torch(drop, inplace):
    def forward(x):
        return drop(x + 0, 0.25, True, inplace)

    x = torch.ones(100, 100, 2)
    results = onnxsmith.export(forward, (x,))(x)[0], forward(x)
    got, wanted = (result.unique(return_counts=True) for result in results)
    torch.testing.assert_close(got[0], wanted[0])
    torch.testing.assert_close(got[1], wanted[1], rtol=0.2, atol=0)
