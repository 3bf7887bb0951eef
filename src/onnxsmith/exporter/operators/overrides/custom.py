"""Calls through `torch.ops`, whose parser would freeze a float that comes from a size."""

from __future__ import annotations

from contextlib import suppress

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.overrides.functions import may_bypass_parser
from onnxsmith.exporter.operators.tracing import Tracing
from onnxsmith.exporter.torch_internals import (
    OpOverload,
    OpOverloadPacket,
    Tensor,
    schema_of,
    torch,
    untraced,
)


def call_operator(
    tracer: Tracing, function: OpOverload | OpOverloadPacket, /, *args: object, **kwargs: object
) -> object:
    """The lowering gets the float as a value. If it cannot take one, the float is made plain."""
    arguments = [args, kwargs]
    has_float = any(isinstance(item, torch.SymFloat) for item in flatten(arguments))
    if has_float and may_bypass_parser(tracer, arguments) and (operator := _only(function)):
        formals = schema_of(operator).arguments[len(args) :]
        rest = [kwargs.get(x.name, x.default) for x in formals if not x.keyword_only]
        keywords = {x.name: kwargs[x.name] for x in formals if x.keyword_only and x.name in kwargs}
        with suppress(Exception), untraced():
            result = tracer.dispatch(operator, (*args, *rest), keywords)
            made = [tracer.memory.read(x) for x in flatten(result) if isinstance(x, Tensor)]
            if not any(ref.producer and ref.producer.refusal for ref in made):
                return result
    return function(*args, **kwargs)


def _only(function: OpOverload | OpOverloadPacket) -> OpOverload | None:
    """The overload that is meant, if it is a pure one of a library and there is no choice."""
    if isinstance(function, OpOverloadPacket):
        if len(names := function.overloads()) != 1:
            return None
        function = getattr(function, names[0])
    assert isinstance(function, OpOverload)
    return None if function.namespace == "aten" or schema_of(function).writes else function
