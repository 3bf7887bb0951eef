"""Calling a script: eagerly, inline in a graph, or as a node that refers to its function."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import ScriptError
from onnxsmith.ir import AttributeType, DataType, Graph, RefAttr, Value
from onnxsmith.ir.backend import Comparable
from onnxsmith.language import trees
from onnxsmith.language.definition import ScriptDefinition
from onnxsmith.language.errors import located
from onnxsmith.language.runtime import rewritten
from onnxsmith.language.signatures import Parameter
from onnxsmith.language.tracer import (
    NUMBERS,
    Build,
    Tensor,
    Tracer,
    as_literals,
    attribute_data,
    body,
    current_tracer,
)
from onnxsmith.ops import GraphBuilder, Op, op
from onnxsmith.ops.inference.control import map_sizes
from onnxsmith.ops.literals import literal_tensor
from onnxsmith.ops.runtime.eager import Eager, EagerTensor, from_arrays, to_arrays
from onnxsmith.ops.runtime.evaluators import ArrayList


class EagerScripts(Eager):
    """Eager mode inside a script, whose nested functions can be graph attributes."""

    def call(
        self, operator: Op, inputs: list[object], attributes: dict[str, object], outputs: int | None
    ) -> Sequence[object]:
        known = operator.op_signature
        for name, value in attributes.items():
            if callable(value):
                attributes[name] = body(value, Build(rewritten))
            elif any(isinstance(leaf, Comparable) for leaf in trees.leaves(value)):
                kind = known.attributes[name].type if known else None
                attributes[name] = trees.map_leaves(lambda x: attribute_data(x, kind), value)  # noqa: B023
        return super().call(operator, inputs, attributes, outputs)

    def operator(self, name: str, *operands: object) -> object:
        return super().operator(name, *as_literals(operands))

    def tensor(self, data: object, dtype: DataType | None = None) -> EagerTensor:
        data = data.const_value if isinstance(data, Value) else to_arrays(data)
        return EagerTensor(literal_tensor(data, dtype).numpy())


def run_eagerly(
    function: ScriptDefinition, arguments: inspect.BoundArguments, nested: bool
) -> object:
    with EagerScripts() as backend, located({}):
        _coerce(function, arguments, backend.tensor, _eager_argument)
        result = function.rewritten(eager=True)(*arguments.args, **arguments.kwargs)
        result = _results(function, result, backend.tensor)
    return result if nested else trees.map_leaves(to_arrays, result)


def run_inline(
    function: ScriptDefinition, tracer: Tracer, arguments: inspect.BoundArguments
) -> object:
    with located(tracer.build.unset_reasons):
        _coerce(function, arguments, tracer.tensor, lambda x, _: _graph_argument(tracer, x))
        result = function.rewritten()(*arguments.args, **arguments.kwargs)
        return _results(
            function, result, lambda x, dtype: Tensor(tracer, tracer.as_result(x, dtype))
        )


def call_in_graph(
    function: ScriptDefinition, tracer: Tracer, arguments: inspect.BoundArguments
) -> object:
    """Add a node that calls the function, if one body serves every call; else add its nodes."""
    if tracer.build.functions is None or not function.is_callable_by_name:
        return run_inline(function, tracer, arguments)
    _coerce(function, arguments, tracer.tensor, lambda x, _: _graph_argument(tracer, x))
    given = arguments.arguments
    signature = function.signature
    attributes = {x.name: attribute_value(x, given[x.name]) for x in signature.attributes}
    fits = None not in attributes.values() and all(
        _fits(x, given[x.name]) for x in signature.inputs
    )
    if not fits or (shared := _shared_body(function, tracer)) is None:
        return run_inline(function, tracer, arguments)
    # Building the call inline checks its types, and tells those of its results.
    inline = dataclasses.replace(tracer.build, functions=None)
    with Tracer(tracer.builder.subgraph(), inline) as scratch:
        result = run_inline(function, scratch, arguments)
    scratch.builder.graph.discard()
    typed = trees.leaves(result)
    if len(typed) != len(shared.graph.outputs):
        return run_inline(function, tracer, arguments)
    inputs = [given[x.name].value for x in signature.inputs]
    tracer.builder.opset_imports.setdefault(shared.domain, function.opset.version)
    node = tracer.building().add_node(shared.domain, shared.name, inputs, attributes, len(typed))
    for output, like in zip(node.outputs, typed):
        output.type = like._value.type
        tracer.builder.sizes.learn(output)
    return trees.refill(result, [Tensor(tracer, output) for output in node.outputs])


def build_function(
    function: ScriptDefinition, imports: dict[str, int], build: Build
) -> ir.Function:
    """The function for inputs of any shape, whose attributes are references."""
    signature = function.signature
    graph = Graph(name=function.name)
    if variadic := [x.name for x in signature.parameters.values() if x.variadic]:
        message = f"an ONNX function has a fixed number of inputs, so it cannot take *{variadic[0]}"
        raise ScriptError("bad-signature", message, location=function.location)
    with Tracer(GraphBuilder(graph, imports), build) as tracer:
        given = {x.name: _reference(tracer, x) for x in signature.attributes}
        for each in signature.inputs:
            graph.inputs.append(value := Value(each.name))
            value.type = (
                None if isinstance(each.type, ir.OptionalType) else map_sizes(each.type, None)
            )
            given[each.name] = Tensor(tracer, value)
        result = run_inline(function, tracer, function.bind_by_name(given))
        for tensor, name in zip(*function.named_outputs(result)):
            graph.add_output(tracer.as_result(tensor), name)
    prune(graph)
    if any(not x.is_initializer() or x.const_value is None for x in graph.captured()):
        graph.discard()
        message = f"{function.name} reads tensors of an enclosing function, which ONNX cannot"
        raise ScriptError("bad-signature", message, location=function.location)
    defaults = {x.name: attribute_value(x, x.default) for x in signature.attributes}
    used = {"", *(node.domain for node in graph.all_nodes())}
    own_imports = {domain: version for domain, version in imports.items() if domain in used}
    made = ir.Function(
        function.opset.domain, function.name, graph, opset_imports=own_imports, attributes=defaults
    )
    made.doc_string = function.__doc__ or ""
    return made


def prune(graph: Graph) -> None:
    """Remove the nodes that no output needs."""
    for node in reversed(graph):
        if not node.is_used():
            graph.remove(node)
        else:
            for subgraph in node.subgraphs:
                prune(subgraph)


def attribute_value(parameter: Parameter, given: Any) -> object:
    """What a node holds for this attribute, or None if it cannot hold it."""
    kind = parameter.attribute
    assert kind is not None
    if type(given) is Tensor:
        return given.reference if given.reference and given.reference.type == kind else None
    given = given.tolist() if isinstance(given, np.ndarray | np.generic) else given
    many = kind.name.endswith("S")
    if many != isinstance(given, list | tuple | range):
        return None
    convert = {"INT": int, "FLOAT": float, "STRING": str}[kind.name.removesuffix("S")]
    items = list(given) if many else [given]
    if not all(isinstance(x, convert) or (convert is float and isinstance(x, int)) for x in items):
        return None
    if not many:
        return convert(given)
    return [convert(x) for x in items] or ir.EmptyList(kind)


def _reference(tracer: Tracer, parameter: Parameter) -> Tensor:
    kind = parameter.attribute
    assert kind is not None
    reference = RefAttr(parameter.name, kind)
    many = kind.name.endswith("S")
    node = tracer.builder.add_node("", "Constant", [], {f"value_{kind.name.lower()}": reference})
    value = node.outputs[0]
    value.dtype = _REFERENCE_TYPES[AttributeType[kind.name.removesuffix("S")]]
    value.name = parameter.name
    value.shape = (ir.dims.symbol(),) if many else ()
    if parameter.is_boolean:
        value = op.Cast(value, to=DataType.BOOL).value
    made = Tensor(tracer, value, weak=True)
    made.reference = reference
    return made


_REFERENCE_TYPES = {
    AttributeType.INT: DataType.INT64,
    AttributeType.FLOAT: DataType.FLOAT,
    AttributeType.STRING: DataType.STRING,
}


def _shared_body(function: ScriptDefinition, tracer: Tracer) -> ir.Function | None:
    """The body for every call, or None if the function needs to know its arguments."""
    known = tracer.build.functions
    assert known is not None
    if function in known:
        if known[function] is _UNFINISHED:
            raise ScriptError("bad-signature", "an ONNX function cannot call itself")
        return known[function]
    known[function] = _UNFINISHED
    build = Build(rewritten, known)
    try:
        made = build_function(function, tracer.builder.opset_imports, build)
    except Exception:  # a real mistake comes up again when the call is built inline
        made = None
    known[function] = None
    if made is None or build.assumed_type:
        return None
    taken = {each.identifier() for each in known.values() if each}
    while made.identifier() in taken:
        made.name += "_"
    known[function] = made
    return made


_UNFINISHED = ir.Function("", "", Graph(), opset_imports={})


def _fits(parameter: Parameter, given: object) -> bool:
    """Whether the function's shared body is right for this argument."""
    if type(given) is not Tensor or given.weak or given.mixed:
        return False
    if not isinstance(given.value.type, ir.TensorType | None):  # the body took it for a tensor
        return isinstance(parameter.type, ir.SequenceType)
    return parameter.dtype is None or given.value.dtype in (None, parameter.dtype)


def _coerce(
    function: ScriptDefinition,
    arguments: inspect.BoundArguments,
    tensor: Callable[[object, DataType | None], object],
    wrap: Callable[[object, Parameter], object],
) -> None:
    """Make tensors of the arguments. A number stays one unless an annotation gives it a type."""
    given = arguments.arguments
    signature = function.signature
    for name, parameter in signature.parameters.items():
        if parameter.attribute is None or not isinstance(given[name], np.ndarray | np.generic):
            given[name] = wrap(given[name], parameter)
    for parameter in signature.inputs:
        data = given[parameter.name]
        dtype = parameter.dtype
        if dtype is None and isinstance(parameter.annotation, TypeVar):
            peers = (
                given[x.name] for x in signature.inputs if x.annotation is parameter.annotation
            )
            dtype = next(filter(None, map(_known_dtype, peers)), None)
        is_vector = isinstance(data, list) and not function.is_traced
        if type(data) is Tensor and (data.weak or data.mixed) and dtype:
            tracer = current_tracer()
            given[parameter.name] = Tensor(tracer, tracer.as_result(data, dtype))
        elif _is_numbers(data) and not parameter.variadic and (dtype or is_vector):
            given[parameter.name] = tensor(data, dtype)


def _known_dtype(data: object) -> DataType | None:
    if type(data) is Tensor:
        return None if data.weak else data.value.dtype
    return data.dtype if type(data) is EagerTensor else None


def _is_numbers(data: object) -> bool:
    leaves = trees.leaves(data)
    return bool(leaves) and all(type(leaf) in NUMBERS for leaf in leaves)


def _eager_argument(data: object, parameter: Parameter) -> object:
    if isinstance(parameter.type, ir.SequenceType) and isinstance(data, list | tuple):
        data = ArrayList(data, parameter.type)
    return trees.map_leaves(from_arrays, data)


def _graph_argument(tracer: Tracer, data: object) -> object:
    arrays = (np.ndarray, np.generic, EagerTensor, ir.Tensor)
    return trees.map_leaves(
        lambda x: tracer.tensor(x) if isinstance(x, arrays) else x, tracer.wrap(data)
    )


def _results(
    function: ScriptDefinition, result: object, tensor: Callable[[object, DataType | None], object]
) -> object:
    if result is None:
        message = f"{function.name} returns nothing"
        raise ScriptError("missing-return", message, location=function.location)
    if type(result) is list and result and function.signature.returns_sequence:
        result = op.SequenceConstruct(*result)
    if isinstance(result, list) and _is_numbers(result):
        return tensor(result, function.signature.output_dtype(0))
    made = []
    for position, leaf in enumerate(trees.leaves(result)):
        literal = type(leaf) in NUMBERS or (type(leaf) is Tensor and leaf.weak)
        dtype = function.signature.output_dtype(position) if literal else None
        kept = leaf is None or isinstance(leaf, ArrayList)
        made.append(leaf if kept else tensor(leaf, dtype))
    return trees.refill(result, made)
