"""Where the graph relies on axes that share a name having one size. No runtime checks that."""

from __future__ import annotations

from collections import Counter

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.entries import Entry, OpCall, Ref
from onnxsmith.exporter.trace.result import Trace
from onnxsmith.ir import Graph
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes.scalars import free_symbols

# Their nodes treat unequal sizes just as torch does.
_SAME_RULES = {aten.matmul, aten.mm, aten.bmm, aten.linear, aten.cat, aten.stack, aten.masked_fill}


def axes_relied_on(trace: Trace, graph: Graph) -> set[Symbol]:
    """All but the symbols that are sure to play no part in what the graph computes."""
    found = set(trace.examined)
    axes = Counter(s for ref in trace.inputs for dim in ref.meta.dims for s in free_symbols(dim))
    is_derived = any(
        not isinstance(dim, int) and dim.atom is None
        for ref in trace.inputs
        for dim in ref.meta.dims
    )
    if max(axes.values(), default=0) < 2 and not is_derived:
        return found
    for node in graph.all_nodes():
        if node.op_type in ("Shape", "Size") and (measured := node.input(0)) is not None:
            found.update(free_symbols(*measured.shape) if measured.shape else axes)
    for call in trace.calls:
        if found >= axes.keys():
            break
        found.update(_compared_by(call))
    if is_derived:  # the algebra knows, for one, that 2*n is even
        derived = (d for ref in trace.inputs for d in ref.meta.dims if not isinstance(d, int))
        found.update(free_symbols(*(dim for dim in derived if dim.atom is None)))
    return found


def _compared_by(call: Entry) -> list[Symbol]:
    args = flatten(call.operands)
    given = free_symbols(*args)
    if isinstance(call, OpCall) and (
        torch.Tag.pointwise in call.operator.tags or call.operator.overloadpacket in _SAME_RULES
    ):
        return given
    sizes = (dim for arg in args if type(arg) is Ref for dim in arg.meta.dims)
    counts = Counter(symbol for dim in sizes for symbol in free_symbols(dim))
    return given + [symbol for symbol, count in counts.items() if count > 1]
