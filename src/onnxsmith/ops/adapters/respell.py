"""Taking a call through the steps between two opsets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType, Node, Value
from onnxsmith.ops.adapters.function_bodies import expand_body, has_body
from onnxsmith.ops.adapters.upgrades import OBSOLETE, RENAMED
from onnxsmith.ops.adapters.versioned_call import (
    DOWNGRADES,
    EXPANSIONS,
    UPGRADES,
    Inexpressible,
    Step,
    VersionedCall,
)
from onnxsmith.ops.inference import facts, infer_node
from onnxsmith.ops.inference.rules import constant_of
from onnxsmith.ops.node_builder import NodeBuilder
from onnxsmith.ops.opsets import Op
from onnxsmith.ops.schemas import NEWEST_OPSET, OpSignature, signature

OLDEST_TARGET = 7  # the first opset with NumPy's broadcasting
# Inside an adapter, a refusal goes up to the call that the user made.
_nested: ContextVar[bool] = ContextVar("nested", default=False)


def adapt(
    builder: NodeBuilder,
    operator: Op,
    inputs: list[Value | None],
    attributes: dict[str, object],
    outputs: int,
) -> Sequence[Value]:
    """Build what `operator` means in its own opset, with the operators of the builder's."""
    if domain := operator.opset.domain:
        _check_other_domain(operator, builder.opset_imports[domain], attributes)
        return builder.add_node(domain, operator.name, inputs, attributes, outputs).outputs
    call = VersionedCall(
        operator.name, inputs, attributes, outputs, operator.opset.version, builder
    )
    length = len(builder.graph)
    if not isinstance(result := translate(call), VersionedCall):
        return result
    added_nodes = len(builder.graph) > length
    results = builder.add_node("", result.name, result.inputs, result.attributes, outputs).outputs
    if added_nodes:
        _describe(results, call)
    return results


def modern(node: Node, version: int) -> tuple[Sequence[Value | None], dict[str, Any]] | None:
    """The node's inputs and attributes in the newest spelling, or None if it has no such view.

    Attributes that have become inputs are constant values. Do not change what is returned.
    """
    if node.domain or (version > 6 and not _steps(node.op_type, version, NEWEST_OPSET)):
        return node.inputs, node.attributes
    call = VersionedCall(
        node.op_type, list(node.inputs), dict(node.attributes), len(node.outputs), version
    )
    try:
        _run_steps(call, NEWEST_OPSET)
    except Inexpressible:
        return None
    return (call.inputs, call.attributes) if call.name == node.op_type else None


def translate(call: VersionedCall) -> VersionedCall | Sequence[Value]:
    """The same call for its builder's opset or, where that takes more nodes, tsuccessor results."""
    try:
        return _translate(call)
    except Inexpressible as reason:
        if _nested.get():
            raise
        raise _refusal(call, str(reason)) from None


def _translate(given: VersionedCall) -> VersionedCall | Sequence[Value]:
    builder = given.building()
    target = builder.opset_version
    known = _available(given.name, target)
    if known and not _steps(given.name, given.version, target):
        try:
            return _fitted(_copy(given), given.version, known)
        except Inexpressible:
            if not _can_expand(given):
                raise
    with _adapting(builder):
        result = _respell(given, target)
    if isinstance(result, VersionedCall):
        return result
    results = [result] if isinstance(result, Value) else list(result)
    _describe(results, given)
    return results


def _respell(given: VersionedCall, target: int) -> VersionedCall | Value | Sequence[Value]:
    try:
        if target < given.version and not _available(given.name, target):
            raise Inexpressible("")
        call = _copy(given)
        if (built := _run_steps(call, target)) is not None:
            return built
        return _fitted(call, given.version, _available(call.name, target))
    except Inexpressible:
        if target > given.version or not _can_expand(given):
            raise
    return expand(given)


def expand(given: VersionedCall) -> Value | Sequence[Value]:
    """Build the call out of other operators."""
    call = _copy(given)
    with _adapting(call.building()):
        if written := EXPANSIONS.get(call.name):
            built = _run_steps(call, NEWEST_OPSET)
            return written(call) if built is None else built
        if not has_body(_signature(call)):
            raise Inexpressible("")
        return expand_body(call, _signature(call))


@contextmanager
def _adapting(builder: NodeBuilder) -> Iterator[None]:
    token = _nested.set(True)
    try:
        # An adapter's own nodes say nothing about sizes that the call itself does not.
        with builder, facts.listening():
            yield
    finally:
        _nested.reset(token)


def _copy(call: VersionedCall) -> VersionedCall:
    inputs, attributes = list(call.inputs), dict(call.attributes)
    return VersionedCall(call.name, inputs, attributes, call.outputs, call.version, call.builder)


def _signature(call: VersionedCall) -> OpSignature:
    known = signature("", call.name, call.version)
    assert known is not None
    return known


@cache
def _available(name: str, version: int) -> OpSignature | None:
    known = signature("", name, version)
    return None if known is None or known.schema.deprecated else known


def _can_expand(call: VersionedCall) -> bool:
    return call.name in EXPANSIONS or has_body(_signature(call))


@cache
def _steps(name: str, source: int, target: int) -> tuple[tuple[int, Step], ...]:
    """Each step, with the opset whose spelling it takes."""
    if target < source:
        versions = range(source, target, -1)
        return tuple((v, step) for v in versions for step in DOWNGRADES.get((name, v), ()))
    since, successor = RENAMED.get(name, (0, name))
    steps = [
        (version - 1, step)
        for version in range(source + 1, target + 1)
        for step in UPGRADES.get((successor if version > since else name, version), ())
    ]
    if successor != name and target >= since:
        steps.append((target, lambda call: setattr(call, "name", successor)))
    return tuple(steps)


def _run_steps(call: VersionedCall, target: int) -> Value | Sequence[Value] | None:
    source = call.version
    for version, step in _steps(call.name, source, target):
        call.version = version
        if (built := step(call)) is not None:
            return built
    call.version = target
    if source < min(target, OLDEST_TARGET) and (known := signature("", call.name, target)):
        for name in OBSOLETE - known.attributes.keys():
            call.attributes.pop(name, None)
    return None


def _fitted(call: VersionedCall, source: int, known: OpSignature | None) -> VersionedCall:
    """Drop the attributes that `known` lacks, if they change nothing, and check the rest."""
    if known is None:
        raise Inexpressible("")
    for name in [name for name in call.attributes if name not in known.attributes]:
        call.version = source
        value = call.pop(name)
        if name not in OBSOLETE and not _changes_nothing(call, name, value):
            raise Inexpressible(f"its {name} is {value!r}")
    for formals, count in ((known.inputs, len(call.inputs)), (known.outputs, call.outputs)):
        if count > len(formals) and not (formals and formals[-1].variadic):
            raise Inexpressible("it uses an optional input or output that came later")
    if source > known.since_version:
        _check_types(call, known)
    return call


def _changes_nothing(call: VersionedCall, name: str, value: object) -> bool:
    if name in ("saturate", "round_mode"):  # they apply to types that came with them
        return True
    default = call.get(name)
    return value == default or (type(value) is float and ir.tensor(value).numpy() == default)


def _check_types(call: VersionedCall, known: OpSignature) -> None:
    strict = call.building().strict
    bound: dict[str | None, DataType] = {}
    for position, value in enumerate(call.inputs):
        if value is not None and (dtype := value.dtype):
            formal = known.input(position)
            if strict and dtype not in formal.dtypes:
                raise Inexpressible(f"its input {formal.name!r} is {dtype}")
            if formal.type_variable and bound.setdefault(formal.type_variable, dtype) != dtype:
                raise Inexpressible("its inputs differ in type")
    made = call.attributes.get("to")
    if type(made) is int and made not in known.outputs[0].dtypes:
        raise Inexpressible(f"it makes {DataType(made)}")


def _describe(results: Sequence[Value], call: VersionedCall) -> None:
    """An operator's own rule often tells more about its results than those of its parts."""
    node = Node("", call.name, call.inputs, call.attributes, num_outputs=call.outputs)
    infer_node(node, {"": call.version})
    node.set_inputs(())
    for result, inferred in zip(results, node.outputs):
        if result.producer() is None or result in call.inputs:
            continue
        result.dtype = result.dtype or inferred.dtype
        result.symbolic = inferred.symbolic or result.symbolic
        if inferred.shape is not None:
            own = result.shape if result.rank == inferred.rank else None
            pairs = zip(inferred.shape, own or inferred.shape)
            result.shape = tuple(a if _from_inputs(a, call) else b for a, b in pairs)
            if own is None:
                call.building().sizes.learn(result)


def _from_inputs(dim: ir.Dim | None, call: VersionedCall) -> bool:
    if not (isinstance(dim, ir.SymbolicDim) and dim.anonymous):
        return True
    sizes = [
        d for x in call.inputs if x is not None for d in (*(x.shape or ()), *(x.symbolic or ()))
    ]
    return set(dim.symbols) <= {symbol for d in sizes for symbol in ir.dims.symbols_of(d)}


def _refusal(call: VersionedCall, reason: str) -> BuildError:
    target = call.building().opset_version
    because = f", because {reason}" if reason else ""
    if target > call.version:
        message = f"{call.name} of opset {call.version} has no form in opset {target}{because}"
        return BuildError("cannot-convert", message)
    lowest = next((v for v in range(target + 1, call.version) if _would_do(call, v)), call.version)
    message = f"{call.name} needs opset {lowest} or newer{because}; the model has opset {target}"
    return BuildError("opset-too-low", message, fix=f"ask for opset {lowest} or newer")


def _would_do(call: VersionedCall, version: int) -> bool:
    """Try the call on copies of its inputs, in a graph that is thrown away."""
    trial = _copy(call)
    trial.builder = call.building().scratch(version)
    for position, value in enumerate(call.inputs):
        if value is not None:
            trial.inputs[position] = twin = Value(const_value=constant_of(value))
            twin.type, twin.symbolic = value.type, value.symbolic
    try:
        with _adapting(trial.builder):
            _translate(trial)
    except Inexpressible:
        return False
    return True


def _check_other_domain(operator: Op, version: int, attributes: dict[str, object]) -> None:
    known = signature(operator.opset.domain, operator.name, version)
    if known is None or not attributes.keys() <= known.attributes.keys():
        message = f"{operator} has no form in version {version} of its domain"
        raise BuildError("cannot-convert", message)
