"""Which values of a model are random, and a copy in which they are the same in every run."""

from __future__ import annotations

import functools

import numpy as np

from onnxsmith import ir, ops
from onnxsmith.ir import DataType, Graph, Model, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import op

_TABLE_SIZE = 65521  # a prime, so that the rows of a large tensor differ
_LEAST_OPSET = 14


def is_random(model: Model) -> bool:
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return any(ops.is_random(node) for graph in graphs for node in graph)


def with_fixed_noise(model: Model) -> Model:
    """The model, or a copy in which each standard random operator reads a fixed table.

    What is drawn depends only on the distribution and the place in the tensor. So two models get
    the same numbers, in whatever order they draw them.
    """
    if not is_random(model):
        return model
    ir.inline(model := ir.clone(model))
    if model.opset_imports.get("", _LEAST_OPSET) < _LEAST_OPSET:
        ops.convert_opset(model, _LEAST_OPSET)
    for graph in list(model.graph.all_graphs()):
        for node in graph.nodes():
            if node.domain or node.subgraphs or not ops.is_random(node):
                continue
            with ops.GraphBuilder(graph, model.opset_imports, before=node, strict=False):
                results = _fixed(node)
            for old, new in zip(node.outputs, results):
                old.replace_all_uses_with(new)
                new.name = new.name or old.name
            graph.remove(node)
    return model


def _fixed(node: Node) -> list[Value]:
    attributes, x = node.attributes, node.input(0)
    shape = op.Identity(np.array(attributes["shape"], np.int64)) if x is None else op.Shape(x)
    dtype = attributes.get("dtype") or (x is not None and x.dtype) or DataType.FLOAT
    if node.op_type == "Dropout":
        ratio = 0.5 if node.input(1) is None else op.Cast(node.inputs[1], to=DataType.FLOAT)
        ratio = op.Cast(node.inputs[2], to=DataType.FLOAT) * ratio
        kept = _noise(shape) >= ratio
        return [x * op.Cast(op.Cast(kept, to=DataType.FLOAT) / (1.0 - ratio), to=dtype), kept]
    if node.op_type == "Bernoulli":
        drawn = _noise(shape) < op.Cast(x, to=DataType.FLOAT)
    elif node.op_type == "Multinomial":  # the largest logit wins, once Gumbel noise is added
        logits = op.Unsqueeze(op.Cast(x, to=DataType.FLOAT), [1])
        logits = op.Tile(logits, [1, attributes.get("sample_size", 1), 1])
        drawn = op.ArgMax(logits - op.Log(-op.Log(_noise(op.Shape(logits)))), axis=2, keepdims=0)
        dtype = attributes.get("dtype", DataType.INT32)
    elif "Normal" in node.op_type:
        drawn = _noise(shape, True) * attributes.get("scale", 1.0) + attributes.get("mean", 0.0)
    else:
        low, high = attributes.get("low", 0.0), attributes.get("high", 1.0)
        drawn = _noise(shape) * (high - low) + low
    return [op.Cast(drawn, to=dtype)]


def _noise(shape: Value, is_normal: bool = False) -> Value:
    places = op.Range(0, op.ReduceProd(shape, keepdims=0), 1)
    drawn = op.Gather(_table(is_normal), op.Mod(places, _TABLE_SIZE))
    return op.Reshape(drawn, shape, allowzero=1)


@functools.cache
def _table(is_normal: bool) -> Array:
    random = np.random.default_rng(0)
    draw = random.standard_normal if is_normal else random.random
    return draw(_TABLE_SIZE, np.float32)


def random_values(model: Model) -> set[Value]:
    """The values of the main graph whose elements vary from run to run."""
    functions = model.functions
    drawing: set[tuple[str, str, str]] = set()

    def draws(node: Node) -> bool:
        return ops.is_random(node) or node.op_identifier() in drawing

    while more := {
        key
        for key in functions.keys() - drawing
        if any(map(draws, functions[key].graph.all_nodes()))
    }:
        drawing |= more

    found: set[Value] = set()

    def visit(graph: Graph) -> None:
        for node in graph:
            for subgraph in node.subgraphs:
                visit(subgraph)
            reached = [value for value in node.inputs if value in found]
            if node.op_type in ("Shape", "Size"):
                reached = [value for value in reached if has_random_sizes(value)]
            elif node.op_type == "CastLike" and node.inputs[0] not in found:
                reached = []
            if node.op_type == "If" and not reached:
                ends = zip(node.outputs, *(subgraph.outputs for subgraph in node.subgraphs))
                found.update(output for output, *sides in ends if found.intersection(sides))
            elif (
                reached or draws(node) or any(found.intersection(g.outputs) for g in node.subgraphs)
            ):
                found.update(node.outputs)

    visit(model.graph)
    return found


def has_random_sizes(value: Value | None) -> bool:
    """Whether a random value's shape may be random as well, not being known from the inputs'."""
    if value is None or value.shape is None:
        return True
    return any(size is None or getattr(size, "anonymous", False) for size in value.shape)


def random_outputs(model: Model) -> dict[int, bool]:
    """The position of each random output, and whether its sizes are random too."""
    found = random_values(model)
    return {i: has_random_sizes(v) for i, v in enumerate(model.graph.outputs) if v in found}
