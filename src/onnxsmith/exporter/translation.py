"""From the record of a trace to an ONNX graph."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.complex_value import Complex
from onnxsmith.exporter.operators.invocation import Number, invoke
from onnxsmith.exporter.operators.registry import (
    LoweringFunction,
    OperatorKey,
    Request,
    Result,
    Unsupported,
)
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.operators.support.shapes import reshape
from onnxsmith.exporter.scalar_nodes import ScalarNodes
from onnxsmith.exporter.sequence_nodes import sequence_nodes
from onnxsmith.exporter.tensors import data_type, to_numpy
from onnxsmith.exporter.torch_internals import schema_of, torch
from onnxsmith.exporter.trace.entries import (
    Entry,
    Guard,
    If,
    Item,
    Loop,
    Meta,
    OnnxNode,
    OpCall,
    Ref,
    Scan,
    SequenceOp,
    While,
)
from onnxsmith.exporter.trace.refusals import refuse_unsupported
from onnxsmith.exporter.trace.result import Given, Trace
from onnxsmith.ir import DataType, Graph, SymbolicDim, Value
from onnxsmith.ops import GraphBuilder, current_builder, op
from onnxsmith.ops.guards import guard
from onnxsmith.sizes.scalars import Condition, Datum, Formula, Truth

_FILLING = {"scalar_tensor", "full", "full_like", "new_full", "fill", "masked_fill"}
# A last digit of their number changes only a last digit of their result.
_SMOOTH = {"add", "sub", "rsub", "mul", "div", "clamp", *_FILLING}


def edge_type(meta: Meta) -> ir.TensorType:
    """The type of a tensor where it enters or leaves a graph."""
    if meta.dtype.is_complex:
        return ir.TensorType(data_type(meta.dtype.to_real()), (*meta.dims, 2))
    return ir.TensorType(data_type(meta.dtype), meta.dims)


def _sequence_type(meta: Meta) -> ir.SequenceType:
    item = edge_type(replace(meta, items=None))
    return ir.SequenceType(ir.TensorType(item.dtype, (*(meta.items or ()), *(item.shape or ()))))


class Translation:
    """`sources` has the value of each input, and `weight` gives that of any other tensor."""

    def __init__(
        self,
        trace: Trace,
        sources: Mapping[Ref, Value],
        weight: Callable[[Ref], Value],
        custom: Mapping[OperatorKey, LoweringFunction],
    ) -> None:
        self._trace, self._record, self._custom = trace, trace.record, custom
        self._sources, self._weight = dict(sources), weight
        self._schedule = trace.schedule
        # What the graph being built can see: by call its results, and by ref or scalar its value.
        self._made: ChainMap[object, Any] = ChainMap()
        self._scalars = ScalarNodes(self._element, lambda: self._made)

    def build(self, graph: Graph, opset_imports: dict[str, int], names: Sequence[str]) -> None:
        results = self._trace.results
        with GraphBuilder(graph, opset_imports, strict=False):
            for loop, given in self._trace.trips.items():
                values = map(self._given, loop.given, given)
                self._define(loop.parameters, loop.by_parameter(values))
            for ref, value, name in zip(results, self._block(results), names, strict=True):
                graph.add_output(value, name).type = edge_type(ref.meta)

    def _given(self, parameter: Ref, value: Given) -> Value:
        def constant(tensor: torch.Tensor) -> Value:
            return op.Identity(ir.constant(to_numpy(tensor), edge_type(parameter.meta).dtype))

        if not isinstance(value, list):
            return constant(value)
        if value:
            return op.SequenceConstruct(*map(constant, value))
        return op.SequenceEmpty(dtype=edge_type(parameter.meta).dtype)

    def _block(self, results: Sequence[Ref]) -> list[Value]:
        self._compute(results)
        return [self._edge(ref) for ref in results]

    def _compute(self, operands: object) -> None:
        builder = current_builder()
        for call in self._schedule.block(operands, self._made):
            builder.origin = call.origin
            self._define(call, self._run(call))

    def _scoped(self, build: Callable[..., list[Value]]) -> Callable[..., list[Value]]:
        def inside(*args: Value) -> list[Value]:
            self._made = self._made.new_child()
            try:
                return build(*args)
            finally:
                self._made = self._made.parents

        return inside

    def _run(self, entry: Entry) -> Sequence[Result]:
        match entry:
            case OpCall():
                return self._lower(entry)
            case If():
                then = self._scoped(lambda: self._block(entry.then.results))
                otherwise = self._scoped(lambda: self._block(entry.otherwise.results))
                return ops.branch(self._scalars.truth(entry.condition), then, otherwise)
            case Guard():
                return [self._guard(entry)]
            case OnnxNode():
                return self._node(entry)
            case SequenceOp():
                return [self._sequence_op(entry)]
            case While():
                return self._while(entry)
            case Scan():
                return self._scan(entry)
        raise LookupError("the parameters of a loop have no value outside its body")

    def _guard(self, entry: Guard) -> Value:
        checked = guard(self._flag(entry.condition), entry.text)
        return self._edge(entry.token) * op.ReduceMin(checked, keepdims=0)

    def _flag(self, truth: Truth) -> Value:
        return cast(truth if isinstance(truth, bool) else self._scalars.truth(truth), DataType.BOOL)

    def _sequence_op(self, entry: SequenceOp) -> Value:
        args = [self._edge(x) if isinstance(x, Ref) else self._scalars.size(x) for x in entry.args]
        dtype = edge_type(entry.results[0].meta).dtype
        return sequence_nodes(entry.name, args, dtype)

    def _node(self, node: OnnxNode) -> list[Value]:
        inputs, attributes = walk(lambda x: self._edge(x) if type(x) is Ref else x, node.operands)
        results = flatten(node.operator(*inputs, _outputs=len(node.outputs), **attributes))
        results[0].producer().metadata_props.update(node.metadata)
        for ref, result in zip(node.results, results):
            result.type = edge_type(ref.meta)
        return results

    def _lower(self, call: OpCall) -> Sequence[Result]:
        diagnostics.count("operators traced", str(call.operator))
        request = Request(
            call.operator, [data_type(ref.meta.dtype) if ref else None for ref in call.outputs]
        )
        args, kwargs = walk(partial(self._argument, call), (call.args, call.kwargs))
        try:
            return invoke(request, args, kwargs, self._custom)
        except (Unsupported, OnnxsmithError) as refusal:
            call.refusal = refusal
            refuse_unsupported([call])
            raise

    def _while(self, loop: While) -> Sequence[Value]:
        is_counted = loop.first_condition is True and loop.next_condition is True

        def body(*given: Value) -> list[Value]:
            for ref, value in zip(loop.given, given):
                value.type = edge_type(ref.meta)
            self._define(loop.parameters, loop.by_parameter(given))
            self._compute(loop.inner_operands)
            results = [self._edge(ref) for ref in loop.body.results]
            return results if is_counted else [self._flag(loop.next_condition), *results]

        initial = [self._edge(ref) for ref in loop.initial]
        trip_count = None if loop.trip_count is None else self._scalars.size(loop.trip_count)
        condition = None if is_counted else self._flag(loop.first_condition)
        results = ops.loop(
            trip_count, self._scoped(body), initial, condition=condition, same_shapes=False
        )
        return self._with_sized_stacks(loop, results)

    def _with_sized_stacks(self, loop: Loop, results: Sequence[Value]) -> list[Value]:
        """After no trip, the runtime cannot know the dynamic sizes of what was to be stacked."""
        sized = list(results)
        for ref in loop.results[len(loop.initial) :]:
            row = [self._scalars.size(dim) for dim in ref.meta.dims[1:]]
            if any(isinstance(dim, SymbolicDim) for dim in row):
                stack, trips = results[ref.index], ir.dims.symbol()
                row += [2] if ref.meta.dtype.is_complex else []
                stack.shape = (trips, *(ir.dims.symbol() for _ in row))
                current_builder().sizes.learn_axis(trips, stack, 0)
                sized[ref.index] = reshape(stack, [trips, *row])
        return sized

    def _scan(self, loop: Scan) -> Sequence[Value]:
        initial = [self._edge(ref) for ref in loop.initial]
        scanned = [self._edge(ref) for ref in loop.scanned]

        def body(index: Value, *carried: Value) -> list[Value]:
            rows = [op.Gather(whole, index, axis=0) for whole in scanned]
            self._define(loop.parameters, [index, *carried, *rows])
            return self._block(loop.body.results)

        trip_count = self._scalars.size(loop.scanned[0].meta.dims[0])
        return self._with_sized_stacks(loop, ops.loop(trip_count, self._scoped(body), initial))

    def _define(self, call: Entry, results: Sequence[Result]) -> None:
        """Keep a call's results, with the sizes that the trace gave them."""
        kept = self._made[call] = list(results)
        for ref, result in zip(call.outputs, results):
            if ref is None or isinstance(result, Unsupported | None):
                continue
            if ref.meta.is_sequence and isinstance(result, Value):
                result.type = _sequence_type(ref.meta)
                continue
            if ref.meta.dtype.is_complex and isinstance(result, Value):
                result = kept[ref.index] = Complex.unpack(result)
            for part in (result.real, result.imag) if isinstance(result, Complex) else (result,):
                if part.producer() is not None and part.shape != ref.meta.dims:
                    part.shape = ref.meta.dims
                if any(type(dim) is SymbolicDim and dim.anonymous for dim in ref.meta.dims):
                    current_builder().sizes.learn(part)

    def _value(self, ref: Ref) -> Value | Complex:
        if ref.producer is not None:
            if isinstance(value := self._made[ref.producer][ref.index], Unsupported | None):
                lacking = Unsupported(f"its result number {ref.index} has no ONNX form")
                ref.producer.refusal = value or lacking
                refuse_unsupported([ref.producer])
            return value
        if ref not in self._sources:
            self._sources[ref] = self._weight(ref)
        if not ref.meta.dtype.is_complex:
            return self._sources[ref]
        if ref not in self._made:
            self._made[ref] = Complex.unpack(self._sources[ref])
        return self._made[ref]

    def _edge(self, ref: Ref) -> Value:
        value = self._value(ref)
        return value.pack() if isinstance(value, Complex) else value

    def _argument(self, call: OpCall, item: object) -> object:
        if type(item) is Ref:
            return self._value(item)
        if isinstance(item, Formula):
            return Number(self._scalars.real(item, self._precision_for(call, item)))
        if isinstance(item, Condition):
            return Number(self._scalars.truth(item))
        return self._scalars.size(item) if type(item) is SymbolicDim else item

    def _precision_for(self, call: OpCall, formula: Formula) -> DataType:
        """Python's floats are doubles, but most operators round them to their tensors' type."""
        name = schema_of(call.operator).name
        refs = [x for x in flatten([call.args, call.kwargs, call.outputs]) if type(x) is Ref]
        has_doubles = any(ref.meta.dtype in (torch.float64, torch.complex128) for ref in refs)
        if has_doubles or not (torch.Tag.pointwise in call.operator.tags or name in _FILLING):
            return DataType.DOUBLE
        is_smooth = name in _SMOOTH and not call.kwargs.get("rounding_mode")
        is_smooth &= all(ref.meta.dtype.is_floating_point for ref in call.outputs if ref)
        is_accurate = self._scalars.is_accurate_in_float32(formula, exactly=not is_smooth)
        return DataType.FLOAT if is_accurate else DataType.DOUBLE

    def _element(self, datum: Datum) -> Value:
        assert isinstance(datum, Item)
        value = self._edge(datum.ref)
        return value if value.rank == 0 else op.Reshape(value, [])
