import numpy as np
import pytest
import torch

from onnxsmith import ir
from onnxsmith.diagnostics import format_value, formats

X = ir.Value("x", ir.DataType.FLOAT, (2, ir.dims.symbol("seq")))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        (np.zeros((2, 3), np.uint8), "u8[2, 3]"),
        (torch.empty(10**9, 4, dtype=torch.bfloat16, device="meta"), "bf16[1000000000, 4]"),
        (torch.nn.Parameter(torch.zeros(3)), "Parameter(f32[3])"),
        (torch.nn.Linear(2, 3), "Linear(in_features=2, out_features=3, bias=True)"),
        (torch.ops.aten.add.Tensor, "aten.add.Tensor"),
        (X, "%x: f32[2, seq]"),
        (ir.dims.symbol("n") + 1, "n + 1"),
        (format_value, "format_value"),
        (list(range(12)), "[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, ... 2 more]"),
        ({"k": (np.zeros(1, bool), None)}, "{'k': (bool[1], None)}"),
    ],
)
def test_built_in_forms(value, shown):
    assert format_value(value) == shown


def test_users_extend_the_table_for_subclasses_too():
    class Box: ...

    class Crate(Box): ...

    formats(Box)(lambda box: "a box")
    assert format_value([Crate()]) == "[a box]"


def test_awkward_values_stay_short():
    class Broken:
        def __repr__(self):
            raise RuntimeError

    cycle = []
    cycle.append(cycle)
    assert format_value(Broken()) == "<Broken>"
    assert format_value(cycle) == "[[[[[...]]]]]"
    assert len(format_value("x" * 10**6)) < 210
