"""Operators that write to an argument, as their pure forms and a write."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import OpOverload, schema_of, torch


@cache
def pure_form(operator: OpOverload) -> OpOverload | None:
    """The overload that returns what this one writes, or None."""
    schema = schema_of(operator)
    wanted = [a.type for a in schema.arguments if not (a.written and a.keyword_only)]
    name = schema.name
    if name.startswith("__i"):  # as in __iand__
        name = "__" + name[3:]
    elif not name.endswith("__"):
        name = name.removesuffix("_")
    namespace = getattr(torch.ops, operator.namespace)
    for packet in filter(None, (getattr(namespace, n, None) for n in (f"{name}_functional", name))):
        for overload in (getattr(packet, each) for each in packet.overloads()):
            formals = schema_of(overload).arguments
            extra = formals[len(wanted) :]
            fits = [a.type for a in formals[: len(wanted)]] == wanted
            if fits and all(a.has_default for a in extra) and not schema_of(overload).writes:
                return overload
    return None


def mutate(
    dispatch: Callable[..., Any],
    memory: Memory,
    branches: Branches,
    origins: Origins,
    operator: OpOverload,
    pure: OpOverload,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> object:
    schema = schema_of(operator)
    given = dict(zip((formal.name for formal in schema.arguments), args)) | kwargs
    written = [given[formal.name] for formal in schema.arguments if formal.written]
    _refuse_tracking_in_inputs(memory, origins, operator, written)
    outs = {formal.name for formal in schema.arguments if formal.written and formal.keyword_only}
    kept = {name: value for name, value in kwargs.items() if name not in outs}
    if schema.reshapes_in_place:  # as in unsqueeze_: the object turns into a view of its old self
        tensor = memory.stand_in(args[0])
        if tensor is not args[0]:
            raise origins.error("unsupported-write", f"{schema.name} changes the shape of a weight")
        branches.about_to_reshape(tensor)
        memory.become(old := memory.wrap(memory.read(tensor)), tensor)
        memory.become(tensor, dispatch(pure, (old, *args[1:]), kept))
        return tensor
    if operator is aten.copy_.default:  # so that the result does not depend on the old value
        results = [dispatch(aten.expand.default, (args[1], list(args[0].shape)), {})]
    else:
        # The pure form may lack a default that this one has, as that of bernoulli_ does.
        formals = schema_of(pure).arguments
        needed = sum(not (formal.has_default or formal.keyword_only) for formal in formals)
        args = (*args, *(formal.default for formal in schema.arguments[len(args) : needed]))
        results = flatten(dispatch(pure, args, kept))
    targets = flatten(written)
    returned = results[: -len(targets)]  # the pure form gives these first, then what is written
    for target, result in zip(targets, results[-len(targets) :]):
        if result.dtype != target.dtype:
            result = dispatch(aten.to.dtype, (result, target.dtype), {})
        if outs and memory.read(result).meta.dims != memory.read(target).meta.dims:
            branches.about_to_reshape(memory.stand_in(target))
            memory.become(memory.stand_in(target), result)  # out= resizes
        else:
            memory.write(target, memory.read(result))
    answer = returned or written
    if not schema.returns:
        return None
    return answer[0] if schema.returns == 1 else tuple(answer)


def _refuse_tracking_in_inputs(
    memory: Memory, origins: Origins, operator: OpOverload, written: list[object]
) -> None:
    """Such a write does not show in the model's code, yet it would add outputs to the graph."""
    schemas = map(schema_of, (*origins.decomposing, operator))
    if any(formal.name == "running_mean" for schema in schemas for formal in schema.arguments):
        refs = [memory.read(tensor) for tensor in flatten(written) if tensor is not None]
        if any(ref.producer is None and ref.weight is None for ref in refs):
            message = "a norm in training mode updates running statistics that are model inputs"
            fix = "turn training off, keep them in buffers, or pass clones and return those"
            raise origins.error("unsupported-write", message, fix)


def for_each(operator: OpOverload, tensors: object, *args: object, **kwargs: object) -> object:
    """A `_foreach_` operator, as the plain one on each tensor."""
    schema = schema_of(operator)
    method = getattr(torch.Tensor, schema.name.removeprefix("_foreach_"), None)
    if method is None or not isinstance(tensors, list):
        return NotImplemented
    results = [
        method(tensor, *(arg[i] if isinstance(arg, list) else arg for arg in args), **kwargs)
        for i, tensor in enumerate(tensors)
    ]
    return results if schema.returns else None
