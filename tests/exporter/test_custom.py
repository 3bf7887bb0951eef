"""Users' own translations and nodes, and the error that asks for them."""

import pytest
import torch
from export_kit import check_export, op_types
from torch import randn

import onnxsmith
from onnxsmith import FLOAT, script
from onnxsmith import opset18 as op
from onnxsmith.diagnostics import UnsupportedOperatorError
from onnxsmith.exporter import symbolic, symbolic_multi_out

N = {"dynamic_shapes": ({0: "n"},)}
EXAMPLES = (randn(3, 2),), (randn(5, 2),)


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
    return torch.where(x == 0, 1.0, x * factor)


@torch.library.custom_op("tests::other", mutates_args=())
def other(x: torch.Tensor) -> torch.Tensor:
    return x + 1


def plain(x, factor):
    return op.Where(x == 0, 1.0, x * factor)


@script()
def scripted(x: FLOAT[...], factor: float):
    return op.Where(x == 0, 1.0, x * factor)


class Foreign:
    to_function_proto = scripted.to_function_proto


@pytest.mark.parametrize("translation", [plain, scripted, Foreign()])
@pytest.mark.parametrize("key", [scaled, torch.ops.tests.scaled, torch.ops.tests.scaled.default])
def test_translating_a_library_operator(translation, key):
    examples = *EXAMPLES, (torch.zeros(1, 2),)
    check_export(
        lambda x: scaled(x, 2.5), *examples, custom_translation_table={key: translation}, **N
    )


def test_overriding_an_aten_operator():
    table = {torch.ops.aten.relu.default: lambda x: op.Max(x, 0.0)}
    assert op_types(check_export(torch.relu, *EXAMPLES[:1], custom_translation_table=table)) == [
        "Max"
    ]


def test_all_unsupported_operators_are_reported_at_once():
    def forward(x):
        other(x * 5)  # unused, so harmless
        return other(scaled(scaled(x, 2.0), 3.0))

    with pytest.raises(UnsupportedOperatorError) as caught:
        onnxsmith.export(forward, EXAMPLES[0], **N)
    first, second = caught.value.diagnostics
    assert "tests.scaled.default (2 calls)" in first.message and "(1 call)" in second.message
    assert "custom_translation_table" in first.fix and "return other(" in first.location.source()
    assert len(str(caught.value).splitlines()) <= 15


def test_emitting_nodes_from_forward():
    def forward(x):
        y = symbolic("LeakyRelu", [x], {"alpha": 0.5}, dtype=x.dtype, shape=x.shape)
        sizes = [(x.shape[0], 1)] * 2
        a, b = symbolic_multi_out(
            "Split", [y], {"axis": 1, "num_outputs": 2}, dtypes=[x.dtype] * 2, shapes=sizes
        )
        return symbolic("com.microsoft::QuickGelu", [a - b], dtype=x.dtype, shape=a.shape)

    assert op_types(check_export(forward, *EXAMPLES, **N)) == [
        "LeakyRelu",
        "Split",
        "Sub",
        "QuickGelu",
    ]


def test_torchs_own_symbolic():
    def forward(x):
        if not torch.onnx.is_in_onnx_export():
            return x.t() + 1
        return (
            torch.onnx.ops.symbolic(
                "Transpose", [x], {"perm": [1, 0]}, dtype=x.dtype, shape=x.shape[::-1]
            )
            + 1
        )

    check_export(forward, *EXAMPLES, **N)
