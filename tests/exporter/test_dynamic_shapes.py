"""Both spellings of dynamic axes, and what the file says about them."""

import pytest
import torch
from export_kit import check_export, module
from torch import nn, randn
from torch.export import Dim

import onnxsmith
from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter import (
    from_dynamic_axes_to_dynamic_shapes,
    from_dynamic_shapes_to_dynamic_axes,
    infer_dynamic_shapes,
)


def declared(program):
    graph = program.model_proto.graph
    return {
        value.name: [d.dim_param or d.dim_value for d in value.type.tensor_type.shape.dim]
        for value in (*graph.input, *graph.output)
    }


def codes(program):
    return [diagnostic.code for diagnostic in program.diagnostics]


def joined(a, b):
    return torch.cat([a, b])


n = Dim("n", max=20)


@pytest.mark.parametrize(
    ("spec", "shapes"),
    [
        (({0: "past"}, {0: "new"}), [["past", 3], ["new", 3], ["new + past", 3]]),
        ({"b": ["k", None]}, [[2, 3], ["k", 3], ["k + 2", 3]]),
        (({0: n}, {-2: 2 * n}), [["n", 3], ["2*n", 3], ["3*n", 3]]),
        (({0: "n"}, {0: "n+2"}), [["n", 3], ["n + 2", 3], ["2*n + 2", 3]]),
        (([Dim.DYNAMIC, Dim.STATIC], [4, 3]), [["a_dim0", 3], [4, 3], ["a_dim0 + 4", 3]]),
        ((None, {0: "batch-size"}), [[2, 3], ["batch-size", 3], ["batch-size + 2", 3]]),
    ],
)
def test_names_reach_the_file(spec, shapes):
    program = check_export(joined, (randn(2, 3), randn(4, 3)), dynamic_shapes=spec)
    assert list(declared(program).values()) == shapes


def test_a_size_known_only_through_a_sum():
    check_export(
        lambda new, mask: mask[mask.shape[0] - new.shape[0] :] * new,
        (randn(1), randn(4)),
        (randn(3), randn(3)),
        dynamic_shapes=({0: "new"}, {0: "past+new"}),
    )


def test_nested_inputs():
    def forward(pair, extra, flag):
        return pair[0] + pair[1]["k"].sum() + extra

    make = lambda n, m: ([randn(n), {"k": randn(m)}], randn(n), True)
    spec = {"pair": [{0: "n"}, {"k": {0: "m"}}], "extra": {0: "n"}, "flag": None}
    program = check_export(forward, make(2, 3), make(4, 1), dynamic_shapes=spec)
    assert declared(program) == {
        "pair_0": ["n"],
        "pair_1_k": ["m"],
        "extra": ["n"],
        "output": ["n"],
    }


def test_names_that_prove_equal():
    spec = {0: "rows", 1: "a"}, {0: "b"}
    program = check_export(lambda x, y: x @ y, (randn(2, 3), randn(3, 4)), dynamic_shapes=spec)
    assert declared(program)["y"] == ["a", 4]
    assert codes(program) == ["axes-equal"]


def test_broadcast_axes_may_each_be_one():
    sizes = (3, 3), (1, 4), (4, 1)
    program = check_export(
        lambda x, y: (x + y) / (x + y).shape[0] + x.shape[0],
        *[(randn(a), randn(b)) for a, b in sizes],
        dynamic_shapes=({0: "a"}, {0: "b"}),
    )
    assert codes(program) == ["axes-equal"]


def test_one_name_for_two_sizes():
    spec = {0: "n"}, {0: "n"}
    program = check_export(joined, (randn(2), randn(3)), (randn(4), randn(1)), dynamic_shapes=spec)
    assert codes(program) == ["axis-renamed"]


def test_an_axis_with_one_possible_size():
    program = check_export(
        nn.Linear(3, 2), (randn(1, 3),), (randn(5, 3),), dynamic_shapes=(["b", "f"],)
    )
    assert declared(program)["input"] == ["b", 3]
    assert codes(program) == ["axis-static"]


def test_bounds_settle_branches_and_are_enforced():
    forward = lambda x: x * 2 if x.shape[0] < 30 else x
    program = onnxsmith.export(forward, (randn(3),), dynamic_shapes=({0: n},))
    assert "If" not in [node.op_type for node in program.model.graph]
    with pytest.raises(ExportError, match="n < 21"):
        program(randn(21))


def test_dynamic_axes_beside_keywords():
    model = module(lambda self, x, flip=False, gain=None, bias=None: (x * gain + bias).nonzero())
    program = onnxsmith.export(
        model,
        (randn(2, 3),),
        kwargs={"bias": randn(2, 1), "flip": True, "gain": randn(3)},
        input_names=["X", "G", "B"],
        output_names=["Y"],
        dynamic_axes={"X": {0: "n"}, "G": None, "B": [0], "Y": {0: "found"}},
    )
    assert declared(program) == {"X": ["n", 3], "G": [3], "B": ["n", 1], "Y": ["found", 2]}


def test_the_spellings_convert():
    forward = lambda x, pair, scale=1.0, last=None: x
    axes = {"x": {0: "n"}, "c": {1: "m"}, "out": {0: "n"}}
    shapes = from_dynamic_axes_to_dynamic_shapes(
        *(forward, (randn(2), (randn(2), randn(2, 2))), {"scale": 2.0}),
        dynamic_axes=axes,
        input_names=["x", "b", "c"],
        output_names=["out"],
    )
    assert shapes == {"x": {0: "n"}, "pair": (None, {1: "m"}), "scale": None}
    del shapes["scale"], axes["out"]
    assert from_dynamic_shapes_to_dynamic_axes(shapes, ["x", "b", "c"]) == axes
    with pytest.raises(ExportError, match="2 names for 3"):
        from_dynamic_shapes_to_dynamic_axes(shapes, ["x", "b"])


def test_axes_from_examples():
    calls = [(randn(2, 3), randn(3, 4)), (randn(2, 5), randn(5, 4)), (randn(6, 5), randn(5, 4))]
    forward = lambda x, y: x @ y
    assert infer_dynamic_shapes(forward, calls) == {
        "x": {0: Dim.DYNAMIC, 1: Dim.DYNAMIC},
        "y": {0: Dim.DYNAMIC},
    }
    program = check_export(forward, *calls, examples=calls[1:])
    assert declared(program)["y"] == ["x_dim1", 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dynamic_shapes": ({0: "n"},)}, "1 entries"),
        ({"dynamic_shapes": {"c": {0: "n"}}}, "'c'"),
        ({"dynamic_shapes": ({5: "n"}, None)}, "no axis 5"),
        ({"dynamic_shapes": ({0: 1.5}, None)}, "1.5"),
        ({"dynamic_shapes": ("n", None)}, "dict, a list"),
        ({"dynamic_shapes": ({0: 7}, None)}, "declared as 7"),
        ({"dynamic_shapes": ({0: "n"}, {0: "n+5"})}, "does not fit"),
        ({"dynamic_shapes": ({0: Dim("k", min=3)}, None)}, "outside"),
        ({"dynamic_axes": {"nobody": [0]}}, "'nobody'"),
        ({"dynamic_axes": {"a": "n"}}, "dict, a list"),
    ],
)
def test_malformed_axes(options, message):
    with pytest.raises(ExportError, match=message):
        onnxsmith.export(joined, (randn(2), randn(3)), **options)
