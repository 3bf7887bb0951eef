"""Other answers that PyTorch could as rightly have given, to tell rounding from faults."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.tensors import from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import DispatchMode, OpOverload, schema_of, torch
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.tolerance import Tolerance, coarsened, difference

_ORDERING = {
    "topk",
    "sort",
    "argsort",
    "argmax",
    "argmin",
    "max",
    "min",
    "kthvalue",
    "median",
    "nanmedian",
    "max_pool1d_with_indices",
    "max_pool2d_with_indices",
    "max_pool3d_with_indices",
}
# These return a value, and the position of any one of the elements that have it.
ANY_POSITION = {"kthvalue", "median", "nanmedian", "mode"}
_GROUP_NORMS = (aten.group_norm.default, aten.native_group_norm.default)
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty"}


class Undefined(BaseException):
    """PyTorch's answer means nothing for these inputs. The model must not be able to catch this."""


def variants(
    run: Callable[[list[torch.Tensor], DispatchMode], list[Array]], tensors: Sequence[torch.Tensor]
) -> list[list[Array]]:
    """`run` with ties broken as in ONNX, then with every value rounded down, then rounded up."""
    found = []
    for up in (None, False, True, None):
        with suppress(Exception):
            found.append(run([x if up is None else _rounded(x, up) for x in tensors], Variant(up)))
    # A model that moves by itself, as one with a counter does, must not pass for a sensitive one.
    is_steady = len(found) > 1 and difference("", found[0], found.pop(), Tolerance()).ok
    return found if is_steady else []


class Variant(DispatchMode):
    """Breaks ties as ONNX does and, unless `up` is None, rounds each result that way."""

    def __init__(self, up: bool | None) -> None:
        super().__init__()
        self._up = up

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        _: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(operator, OpOverload):
            return operator(*args, **kwargs)
        schema = schema_of(operator)
        given = {formal.name: formal.default for formal in schema.arguments}
        given |= dict(zip(given, args)) | kwargs
        _check_defined(operator, given)
        result = _with_open_choices_made(operator, _run(operator, args, kwargs), given, self._up)
        if "linalg" in schema.name and schema.name.endswith("_ex") and result[-1].any():
            raise Undefined(f"{operator} reports that it failed")
        if self._up is None:
            return result
        if schema.name in _ORDERING and not schema.writes and _is_inexact(args[0]):
            nudged = operator(_nudged(args[0], self._up), *args[1:], **kwargs)
            for kept, other in zip(flatten(result), flatten(nudged)):
                if kept.dtype == torch.int64:
                    kept.copy_(other)
        held = {x.untyped_storage().data_ptr() for x in flatten(given) if _is_inexact(x)}
        for tensor in filter(_is_inexact, flatten(result)):
            if tensor.untyped_storage().data_ptr() not in held:  # never a view of a weight
                with suppress(RuntimeError):  # an expanded result cannot be written to
                    tensor.copy_(_rounded(tensor, self._up))
        return result


def _run(operator: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """PyTorch's group norm scales before it centres, which loses digits if a group is constant."""
    if operator not in _GROUP_NORMS or args[0].dtype != torch.float32:
        return operator(*args, **kwargs)
    wide = (x.double() if _is_inexact(x) else x for x in args)
    return walk(torch.Tensor.float, operator(*wide, **kwargs))


def _check_defined(operator: OpOverload, given: dict[str, Any]) -> None:
    if operator.namespace == "onnx_symbolic":
        raise Undefined("torch.onnx.ops.symbolic has no meaning in PyTorch")
    if operator is aten.segment_reduce.default and given["lengths"] is not None:
        if (given["lengths"].sum(-1) != given["data"].shape[given["axis"]]).any():
            raise Undefined(f"{operator} needs lengths that add up to the size")
    elif operator.overloadpacket in (aten.searchsorted, aten.bucketize):
        knots = given["sorted_sequence" if "sorted_sequence" in given else "boundaries"]
        if given.get("sorter") is not None:
            knots = knots.gather(-1, given["sorter"])
        if (knots[..., 1:] < knots[..., :-1]).any():
            raise Undefined(f"{operator} needs a sorted sequence")


def _with_open_choices_made(
    operator: OpOverload, result: Any, given: dict[str, Any], up: bool | None
) -> Any:
    name, source, dim = schema_of(operator).name, given.get("self"), given.get("dim")
    if name in _UNINITIALISED:
        return result.fill_(bool(up))
    if source is None or not isinstance(result, tuple) or not getattr(source, "ndim", 0):
        return result
    if name == "topk":
        ordered = source.sort(dim=dim, descending=given["largest"], stable=True)
        for kept, whole in zip(result, ordered):
            kept.copy_(whole.narrow(dim, 0, given["k"]))
    elif name in ANY_POSITION:
        values, positions = result if given["keepdim"] else (x.unsqueeze(dim) for x in result)
        hits = ((source == values) | (source.isnan() & values.isnan())).int()
        last = source.shape[dim] - 1 - hits.flip(dim).argmax(dim, keepdim=True)
        positions.copy_(last if up else hits.argmax(dim, keepdim=True))
    return result


def _is_inexact(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    return not value.is_meta and (value.is_floating_point() or value.is_complex())


def _rounded(tensor: torch.Tensor, up: bool) -> torch.Tensor:
    if not _is_inexact(tensor):
        return tensor
    rounded = from_numpy(coarsened(to_numpy(tensor), up).copy()).to(tensor.device)
    return torch.view_as_complex(rounded) if tensor.is_complex() else rounded


def _nudged(tensor: torch.Tensor, up: bool) -> torch.Tensor:
    """Each pair of near ties falls one way if `up`, and the other way if not."""
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)) - 0.5
    step = (_rounded(tensor * (1 + torch.finfo(tensor.dtype).eps), True) - tensor).abs().double()
    nudge = 2 * step * noise.to(tensor.device) * (1 if up else -1)
    return torch.where(tensor == tensor.floor(), tensor, tensor + nudge)
