"""A model in figures, found without reading a weight."""

from __future__ import annotations

from collections import Counter

from onnxsmith.ir.graph import Model
from onnxsmith.ir.io.stored import SparseTensor
from onnxsmith.ir.node import Value
from onnxsmith.ir.passes import takes_model
from onnxsmith.ir.tensors import Tensor


@takes_model
def summarize(model: Model) -> dict[str, object]:
    """Inputs, outputs, operators and weights, as plain data. Subgraphs and functions count too."""
    operators: Counter[str] = Counter()
    tensors: dict[Tensor | None, None] = {}
    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in root.all_graphs():
            tensors.update((value.default, None) for value in graph.inputs)
            values: list[Value | None] = [*graph.initializers, *graph.outputs]
            for node in graph.nodes():
                operators[f"{node.domain}.{node.op_type}" if node.domain else node.op_type] += 1
                values += node.inputs
                tensors.update((x, None) for x in node.attributes.values() if isinstance(x, Tensor))
            tensors.update((value._const_value, None) for value in values if value is not None)
    weights: dict[str, Counter[str]] = {}
    for held in filter(None, tensors):
        parts = (held.values, held.indices) if isinstance(held, SparseTensor) else (held,)
        weights.setdefault(held.dtype.short_name(), Counter()).update(
            tensors=1,
            elements=held.size,
            bytes=sum(part.nbytes for part in parts),
            missing=int(not held.available),
        )
    return {
        "ir_version": model.ir_version,
        "producer": f"{model.producer_name} {model.producer_version}".strip(),
        "opsets": {domain or "ai.onnx": version for domain, version in model.opset_imports.items()},
        "metadata": dict(model.metadata_props),
        "inputs": [
            _describe_value(v) | {"optional": v.default is not None} for v in model.graph.inputs
        ],
        "outputs": [_describe_value(value) for value in model.graph.outputs],
        "nodes": operators.total(),
        "functions": len(model.functions),
        "operators": dict(sorted(operators.items(), key=lambda item: (-item[1], item[0]))),
        "weights": {name: dict(weights[name]) for name in sorted(weights)},
        "weight_bytes": sum(row["bytes"] for row in weights.values()),
    }


def _describe_value(value: Value) -> dict[str, object]:
    shape = value.shape and [d if d is None or isinstance(d, int) else str(d) for d in value.shape]
    return {
        "name": value.name,
        "type": str(value.type or "?"),
        "dtype": value.dtype and value.dtype.name.lower(),
        "shape": None if shape is None else list(shape),
    }
