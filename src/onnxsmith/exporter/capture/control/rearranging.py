"""Whether a tensor that was cut up, moved about and joined again is the one it was cut from."""

from __future__ import annotations

import math
from collections.abc import Callable, Container

from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import Tensor, schema_of, torch, untraced
from onnxsmith.exporter.trace.entries import OpCall, Ref

_MOST_ELEMENTS = 1 << 22
_MOST_STEPS = 16
_MOVES = {aten.cat, aten.permute, aten.transpose, aten.t, aten.slice, aten.select}


def reassembled(
    result: Ref,
    inside: Container[Ref],
    value_of: Callable[[object], object],
    reshapes: Container[object],
) -> Ref | None:
    """The tensor whose elements `result` has in order, found by moving their numbers instead.

    Only the calls that make refs `inside` are followed. `value_of` gives a size as an int if it
    has just one value, and `reshapes` are the operators that keep the order of elements.
    """
    sources: set[Ref] = set()

    def numbers(ref: Ref, steps: int) -> Tensor:
        sizes, call = walk(value_of, ref.meta.dims), ref.producer
        if not all(type(size) is int for size in sizes) or math.prod(sizes) > _MOST_ELEMENTS:
            raise _Unknown
        if isinstance(call, OpCall) and (ref is result or ref in inside) and steps:
            family, first = call.operator.overloadpacket, next(iter(flatten(call.args)), None)
            if type(first) is Ref and first.meta.dtype == ref.meta.dtype:
                if family in reshapes or _resamples_nothing(call, sizes, value_of):
                    return numbers(first, steps - 1).reshape(sizes)
                if family in _MOVES:
                    args = walk(
                        lambda x: numbers(x, steps - 1) if type(x) is Ref else fixed(x), call.args
                    )
                    return call.operator(*args)
        sources.add(ref)
        return torch.arange(math.prod(sizes), device="cpu").reshape(sizes)

    def fixed(number: object) -> int | None:
        if not isinstance(value := value_of(number), int | None):
            raise _Unknown
        return value

    try:
        with untraced():
            found = numbers(result, _MOST_STEPS).flatten()
            in_order = torch.equal(found, torch.arange(len(found), device="cpu"))
    except _Unknown:
        return None
    source = sources.pop()
    is_whole = len(found) == math.prod(walk(value_of, source.meta.dims))
    return source if in_order and is_whole and not sources and source is not result else None


class _Unknown(Exception):
    """A size has several values, or is too large to follow."""


def _resamples_nothing(call: OpCall, sizes: object, value_of: Callable[[object], object]) -> bool:
    is_resampling = schema_of(call.operator).name.lstrip("_").startswith("upsample")
    no_scales = all(isinstance(x, bool | None) for x in flatten(call.args[2:]))
    return is_resampling and no_scales and walk(value_of, call.args[0].meta.dims) == sizes
