"""Text-in, text-out tests of rules, with values checked in ONNX Runtime.

A graph is ONNX text from its signature on: `(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }`.
Text that starts with `<` is a whole model. `rules` is a rule, a list of them, or a function that
changes an `ir.Model` in place.
"""

import numpy as np
import onnx

from onnxsmith import ir, ops
from onnxsmith.rewriter import constant_array, rewrite

SIZES = (3, 5, 2, 7, 4, 6)  # for the dynamic axes, in order of appearance


def parse(text, opset=23):
    if not text.lstrip().startswith("<"):
        version = ops.ir_version_for({"": opset})
        text = f'<ir_version: {version}, opset_import: ["" : {opset}]> graph {text}'
    return ir.parse(text)


def op_types(model):
    return [node.op_type for node in model.graph.all_nodes() if node.op_type != "Constant"]


def structure(model):
    """What each output is computed from, whatever the names, the order and the constants' form."""
    return _structure(model.graph, {}, model.opset_imports)


def _structure(graph, known, imports):
    def describe(value):
        if value is None or value in known:
            return known.get(value, "")
        array = constant_array(value)
        return f"{array.dtype}{array.tolist()}"

    def attribute(name, value):
        if isinstance(value, ir.Graph):
            value = _structure(value, known, imports)
        elif isinstance(value, ir.Tensor):
            value = value.numpy().tolist()
        return f"{name}={np.float32(value) if isinstance(value, float) else value!s}"

    for position, value in enumerate(graph.inputs):
        known[value] = f"in{position}" + "'" * _nesting(graph)
    for node in graph:
        if node.op_type != "Constant":
            arguments = [describe(value) for value in node.inputs]
            while arguments and not arguments[-1]:
                arguments.pop()
            arguments += [attribute(*item) for item in sorted(node.attributes.items())]
            for index, value in enumerate(node.outputs):
                known[value] = f"{node.op_type}({', '.join(arguments)})" + f".{index}" * bool(index)
    return [describe(value) for value in graph.outputs]


def _nesting(graph):
    return 1 + _nesting(graph.owner.graph) if graph.owner else 0


def random_feeds(model, seed=0, sizes=SIZES):
    rng, chosen, feeds = np.random.default_rng(seed), {}, {}

    def size(dim):
        if isinstance(dim, int):
            return dim
        return chosen.setdefault(object() if dim is None else dim, sizes[len(chosen) % len(sizes)])

    for value in model.graph.inputs:
        shape = [size(dim) for dim in value.shape]
        floating = value.dtype.is_floating_point()
        data = rng.normal(size=shape) if floating else rng.integers(0, 2, shape)
        feeds[value.name] = np.asarray(data).astype(value.dtype.numpy())
    return feeds


def assert_same_values(original, changed, feeds=None, tolerance=1e-5):
    """Compare on `feeds`, a dict or a list of dicts, with random data for inputs that they lack."""
    sessions = ops.Session(original), ops.Session(changed)
    if feeds is None:
        trials = [random_feeds(original), random_feeds(original, 1, (1,))]
    else:
        trials = [random_feeds(original) | f for f in ([feeds] if type(feeds) is dict else feeds)]
    for trial in trials:
        for want, got in zip(*(session.run(trial) for session in sessions), strict=True):
            assert (got.dtype, got.shape) == (want.dtype, want.shape)
            if ir.DataType.from_numpy(want.dtype).is_floating_point():
                np.testing.assert_allclose(got.astype(float), want.astype(float), *[tolerance] * 2)
            else:
                np.testing.assert_array_equal(got, want)


def apply(rules, text, opset=23):
    model = parse(text, opset)
    rules(model) if callable(rules) else rewrite(model, rules)
    return model


def assert_rewrites(rules, before, after, *, opset=23, feeds=None, tolerance=1e-5):
    """`after` is a graph's text, a body in braces for the same signature, or a list of op types.

    With None, only validity and values are checked, and the caller inspects the returned model.
    """
    model = apply(rules, before, opset)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    if isinstance(after, list):
        assert op_types(model) == after, ir.to_text(model)
    elif after is not None:
        if after.lstrip().startswith(("{", "<")) and "=>" not in after.split("{")[0]:
            after = before[: before.index(")", before.index("=>")) + 1] + after
        wanted = parse(after, opset)
        assert structure(model) == structure(wanted), f"{structure(model)}\n{structure(wanted)}"
        assert sorted(op_types(model)) == sorted(op_types(wanted)), ir.to_text(model)
    assert_same_values(parse(before, opset), model, feeds, tolerance)
    return model


def assert_declines(rules, text, *, opset=23):
    """A near miss: the graph stays as it is."""
    model, original = apply(rules, text, opset), parse(text, opset)
    assert op_types(model) == op_types(original), ir.to_text(model)
    assert structure(model) == structure(original), ir.to_text(model)
