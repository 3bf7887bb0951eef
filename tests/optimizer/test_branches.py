"""Tail merging. The reference is ONNX Runtime on the original graph."""

import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxsmith
from onnxsmith import ops

STEPS = 60


def value(name, kind=TensorProto.FLOAT, shape=("n", 4)):
    return helper.make_tensor_value_info(name, kind, shape)


def random_step(rng, index):
    """An operator, and the earlier steps that it reads. Step 0 is the input."""
    op_type = rng.choice(["MatMul", "MatMul", "Tanh", "Sin", "Add", "Max"])
    return op_type, [index - 1, rng.randrange(index)][: 1 + (op_type in ("Add", "Max"))]


def side(name, steps, results):
    def named(index):
        return f"{name}{index}" if index else "x"

    nodes = []
    for index, (op_type, read) in enumerate(steps, 1):
        inputs = [*map(named, read)] + ([f"w{index}"] if op_type == "MatMul" else [])
        nodes.append(helper.make_node(op_type, inputs, [named(index)]))
    return helper.make_graph(nodes, name, [], [value(named(index)) for index in results])


def branching_model(seed, changes, opset=17):
    rng = random.Random(seed)
    steps = [random_step(rng, index) for index in range(1, STEPS + 1)]
    changed = list(steps)
    for index in rng.sample(range(1, STEPS + 1), changes):
        changed[index - 1] = random_step(rng, index)
    sides = {
        "then_branch": side("a", steps, [STEPS, 20]),
        "else_branch": side("b", changed, [STEPS, rng.choice([20, 31])]),
    }
    weights = np.random.default_rng(seed).normal(0, 0.5, (STEPS + 1, 4, 4)).astype(np.float32)
    graph = helper.make_graph(
        [helper.make_node("If", ["c"], ["y", "z"], **sides)],
        "main",
        [value("x"), value("c", TensorProto.BOOL, ())],
        [value("y"), value("z")],
        [numpy_helper.from_array(weight, f"w{index}") for index, weight in enumerate(weights)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def products_in_sides(model):
    sides = (a.g for node in model.graph.node for a in node.attribute if a.HasField("g"))
    return sum(node.op_type in ("MatMul", "Gemm") for graph in sides for node in graph.node)


@pytest.mark.parametrize("seed", range(40))
def test_merged_sides_give_the_same(seed):
    model = branching_model(seed, changes=seed % 8)
    merged = onnxsmith.optimize(model)
    onnx.checker.check_model(merged, full_check=True)
    if seed % 8 < 2:
        assert products_in_sides(merged) <= 6 < products_in_sides(model)
    x = np.random.default_rng(seed).normal(size=(3, 4)).astype(np.float32)
    for condition in (True, False):
        feeds = {"x": x, "c": np.array(condition)}
        wanted = ops.Session(model).run(feeds)
        for got, want in zip(ops.Session(merged, optimize=True).run(feeds), wanted, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4)


def test_sides_with_little_in_common_stay_as_they_are():
    merged = onnxsmith.optimize(branching_model(0, changes=STEPS))
    assert [node.op_type for node in merged.graph.node] == ["If"]
