"""Which checks on the sizes of the inputs need guards, and where those go in the graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxsmith import ops
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.scalar_nodes import ScalarNodes
from onnxsmith.exporter.trace.checks import Cause, Check
from onnxsmith.ir import DataType, Dim, Graph, Model, Node, SymbolicDim, Value, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.ops import op
from onnxsmith.ops.guards import guard, measure
from onnxsmith.ops.size_tensors import SizeTensors
from onnxsmith.sizes import scalars, solver
from onnxsmith.sizes.answers import Outcome
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.sizes.scalars import Datum, Truth

_BROADCASTING = {"Add", "Sub", "Mul", "Div"}
_CARRIERS = (DataType.INT64, DataType.INT32, DataType.FLOAT, DataType.BOOL)
# These check a cache against their other inputs, and may be given a longer buffer for it.
_CACHE_INPUTS = {"GroupQueryAttention": (3, 4), "Attention": (4, 5)}

Place = tuple[Value, int]  # an axis of an input


def add_size_guards(
    model: Model,
    inputs: Sequence[Value],
    checks: Sequence[Check],
    relied_on: set[Symbol],
    example: dict[Symbol, int],
) -> None:
    """Enforce the checks, and that the axes which share a symbol in `relied_on` have one size."""
    graph = model.graph
    places = _places(inputs)
    enforced = list(_enforced_by_nodes(graph, example)) if checks else []
    needed = [check for check in checks if not _fails_anyway(check, enforced, example)]
    sources = _sources(places)
    relied_on = relied_on | {s for check in needed for s in scalars.free_symbols(check.condition)}
    ties = {
        dim: others
        for dim, own in places.items()
        if not relied_on.isdisjoint(dim.symbols)
        and (others := [place for place in own if not _is_settled(place, dim, sources)])
    }
    if not needed and not ties:
        return
    carrier = min(filter(_is_computed_with, inputs), key=_cost, default=None)
    uses = carrier.uses() if carrier is not None else []
    first = next(iter(graph), None)
    with ops.GraphBuilder(graph, model.opset_imports, before=first, strict=False) as builder:
        builder.sizes = _sizes_from(sources)
        made: dict[object, Value] = {}
        nodes = ScalarNodes(_no_data, lambda: made)
        ones = [guard(nodes.truth(_total(c.condition)), format_scalar(c.condition)) for c in needed]
        ones += [_guard_tie(dim, others) for dim, others in ties.items()]
        one = op.ReduceMin(op.Concat(*ones, axis=0) if len(ones) > 1 else ones[0], keepdims=0)
        if carrier is not None:
            guarded = _times(carrier, one)
            for node, position in uses:
                if node.op_type != "Shape":
                    node.replace_input_with(position, guarded)
            return
    with ops.GraphBuilder(graph, model.opset_imports, strict=False):
        output, *rest = graph.outputs
        name, output.name = output.name, None
        guarded = _times(output, one)
        guarded.name = name
        graph.outputs = [guarded, *rest]


def _times(value: Value, one: Value) -> Value:
    factor = cast(one, value.dtype)
    result = op.And(value, factor) if value.dtype == DataType.BOOL else op.Mul(value, factor)
    result.type = value.type
    return result


def _is_computed_with(value: Value) -> bool:
    return value.dtype in _CARRIERS and any(
        node.op_type != "Shape" and position not in _CACHE_INPUTS.get(node.op_type, ())
        for node, position in value.uses()
    )


def _cost(value: Value) -> tuple[int, int]:
    """Orders the inputs by how much a copy is likely to cost."""
    return value.rank or 0, _CARRIERS.index(value.dtype or DataType.FLOAT)


def _no_data(datum: Datum) -> Value:
    raise AssertionError(f"a check on sizes reads {datum}")


def _total(condition: scalars.Condition) -> scalars.Condition:
    """The same, with no division by 0 at sizes where another part of it decides."""
    match condition:
        case scalars.Not(inner):
            return scalars.opposite(_total(inner))
        case scalars.And(parts):
            return scalars.And(tuple(map(_total, parts)))
    gap = _never_dividing_by_zero(condition.gap)
    return (
        scalars.Comparison(condition.relation, gap) if isinstance(gap, SymbolicDim) else condition
    )


def _never_dividing_by_zero(dim: Dim) -> Dim:
    def safe(atom: dims.Atom) -> Dim:
        if isinstance(atom, Symbol):
            return atom.dim
        args = [_never_dividing_by_zero(arg) for arg in atom.args]
        if atom.name == "floordiv":
            args[1] += scalars.as_dim(scalars.is_zero(args[1]))
        return dims.FUNCTIONS[atom.name](*args)

    if not isinstance(dim, SymbolicDim):
        return dim
    return sum(dims.product(map(safe, monomial)) * factor for monomial, factor in dim.terms)


def _places(inputs: Sequence[Value]) -> dict[SymbolicDim, list[Place]]:
    places: dict[SymbolicDim, list[Place]] = {}
    for value in inputs:
        for axis, dim in enumerate(value.shape or ()):
            if isinstance(dim, SymbolicDim):
                places.setdefault(dim, []).append((value, axis))
    return places


def _sources(places: dict[SymbolicDim, list[Place]]) -> dict[SymbolicDim, Place]:
    """An axis for each symbol to be read from, as the graph does: the first that gives it."""
    sources: dict[SymbolicDim, Place] = {}
    known: set[Symbol] = set()
    candidates = [(dim, place) for dim, own in places.items() for place in own]
    candidates.sort(key=lambda each: (_is_cache(each[1][0]), each[0].atom is None))
    while usable := [each for each in candidates if len(set(each[0].symbols) - known) == 1]:
        dim, place = usable[0]
        sources[dim] = place
        known.update(dim.symbols)
    return sources


def _sizes_from(sources: dict[SymbolicDim, Place]) -> SizeTensors:
    sizes = SizeTensors()
    for dim, (value, axis) in sources.items():
        sizes.learn_axis(dim, value, axis)
    return sizes


def _is_settled(place: Place, dim: SymbolicDim, sources: dict[SymbolicDim, Place]) -> bool:
    """Whether the axis has the size `dim` by definition, or the graph fails anyway if not."""
    value, axis = place
    if dim in sources and sources[dim][0] is value and sources[dim][1] == axis:
        return all(abs(factor) == 1 for monomial, factor in dim.terms if monomial)
    readers = value.consumers()
    is_checked = bool(readers) and all(_is_concatenated_across(node, axis) for node in readers)
    return is_checked or _is_cache(value)


def _is_cache(value: Value) -> bool:
    uses = value.uses()
    return bool(uses) and all(at in _CACHE_INPUTS.get(node.op_type, ()) for node, at in uses)


def _is_concatenated_across(node: Node, axis: int) -> bool:
    """Whether the node checks that axis of its inputs against a tensor that the graph computes."""
    if node.op_type != "Concat" or node.attributes["axis"] % (node.outputs[0].rank or 1) == axis:
        return False
    return any(value is not None and value.producer() is not None for value in node.inputs)


def _guard_tie(dim: SymbolicDim, places: Sequence[Place]) -> Value:
    names = [f"{value.name}.shape[{axis}]" for value, axis in places]
    sizes = [measure(value, axis) for value, axis in places]
    found = op.Concat(*sizes, axis=0) if len(sizes) > 1 else sizes[0]
    builder = ops.current_builder()
    terms = []  # one by one, so that the builder computes the size and does not just read it
    for monomial, factor in dim.terms:
        term = builder.sizes.vector([dims.product(atom.dim for atom in monomial)])
        terms.append(term if factor == 1 else term * factor)
    listed = " == ".join(names if len(names) <= 3 else [names[0], "...", names[-1]])
    return guard(op.Equal(found, sum(terms[1:], terms[0])), f"{listed} == {dim}")


def _enforced_by_nodes(graph: Graph, axes: dict[Symbol, int]) -> Iterator[Truth]:
    """Conditions on the inputs' axes without which a node that always runs is sure to fail."""
    for node in graph:
        shapes = [_known_shape(value, axes) for value in (*node.inputs, *node.outputs)]
        if node.domain or len(shapes) != 3:
            continue
        first, second, result = shapes
        if first is None:
            continue
        if node.op_type == "Reshape" and result is not None:
            yield scalars.is_zero(dims.product(first) - dims.product(result))
        elif node.op_type == "MatMul" and first and second:
            yield scalars.is_zero(first[-1] - second[max(len(second) - 2, 0)])
        elif node.op_type in _BROADCASTING and second is not None:
            for a, b in zip(first[::-1], second[::-1]):
                yield scalars.disjunction(*(scalars.is_zero(gap) for gap in (a - b, a - 1, b - 1)))


def _known_shape(value: Value | None, axes: dict[Symbol, int]) -> list[Dim] | None:
    if value is None or value.shape is None:
        return None
    known = [
        dim
        for dim in value.shape
        if dim is not None and all(symbol in axes for symbol in dims.symbols_of(dim))
    ]
    return known if len(known) == len(value.shape) else None


def _fails_anyway(check: Check, enforced: Sequence[Truth], example: dict[Symbol, int]) -> bool:
    if check.cause is Cause.EXPORT:  # the runtime may rewrite the node that would have failed
        return False
    symbols = set(scalars.free_symbols(check.condition))
    related = (
        fact
        for fact in dict.fromkeys(enforced)
        if not isinstance(fact, bool) and symbols.issuperset(scalars.free_symbols(fact))
    )
    broken = scalars.opposite(check.condition)
    return any(solver.solve([fact, broken], example) is Outcome.IMPOSSIBLE for fact in related)
