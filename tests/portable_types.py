"""The element types that some consumers reject: float64 in browsers, and bytes in TensorRT."""

from onnxsmith.ir import DataType


def unportable_types(program):
    """Those inside the graph that none of its inputs and outputs has."""
    graph = program.model.graph
    values = [x for node in graph.all_nodes() for x in (*node.inputs, *node.outputs)]
    inside = {x.dtype for x in values if x is not None}
    edges = {x.dtype for x in (*graph.inputs, *graph.outputs)}
    return (inside - edges) & {DataType.DOUBLE, DataType.UINT8}
