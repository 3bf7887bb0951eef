"""Attributes that became inputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from onnxsmith import ir
from onnxsmith.ir import AttributeType, DataType, RefAttr, Value
from onnxsmith.ops.adapters.versioned_call import Inexpressible, VersionedCall, downgrade, upgrade
from onnxsmith.ops.inference.linear import REDUCTIONS
from onnxsmith.ops.inference.rules import constant_of
from onnxsmith.ops.opsets import op


class _Moved(NamedTuple):
    name: str
    position: int
    dtype: DataType | None = DataType.INT64  # None: that of the first input
    scalar: bool = False


_MOVED: dict[tuple[str, int], list[_Moved]] = {
    ("Reshape", 5): [_Moved("shape", 1)],
    ("Upsample", 9): [_Moved("scales", 1, DataType.FLOAT)],
    ("Slice", 10): [_Moved("starts", 1), _Moved("ends", 2), _Moved("axes", 3)],
    ("TopK", 10): [_Moved("k", 1, scalar=True)],
    ("Clip", 11): [_Moved("min", 1, None, True), _Moved("max", 2, None, True)],
    ("Pad", 11): [_Moved("pads", 1), _Moved("value", 2, None, True)],
    ("Dropout", 12): [_Moved("ratio", 1, DataType.FLOAT, True)],
    ("Split", 13): [_Moved("split", 1)],
    ("Squeeze", 13): [_Moved("axes", 1)],
    ("Unsqueeze", 13): [_Moved("axes", 1)],
    ("DFT", 20): [_Moved("axis", 2, scalar=True)],
    **{
        (name, 13 if name == "ReduceSum" else 18): [_Moved("axes", 1)]
        for name in REDUCTIONS.split()
    },
}
# What each reduction still does when it reduces over no axis.
_WITHOUT_AXES: dict[str, Callable[[Value], Value]] = {
    "ReduceL1": lambda x: op.Abs(x),
    "ReduceL2": lambda x: op.Sqrt(x * x),
    "ReduceLogSum": lambda x: op.Log(x),
    "ReduceSumSquare": lambda x: x * x,
}


def _to_inputs(moves: list[_Moved], call: VersionedCall) -> None:
    for name, position, dtype, _ in moves:
        if (data := call.attributes.pop(name, None)) is None:
            continue
        like = call.operand(0)
        if isinstance(data, RefAttr):
            call.building()
            reference: dict[str, Any] = {f"value_{data.type.name.lower()}": data}
            value = op.Constant(**reference)
            value = op.Unsqueeze(value, [0]) if name == "k" else value
        else:
            value = ir.constant([data] if name == "k" else data, dtype or like.dtype)
        if dtype is None and (like.dtype is None or value.dtype != like.dtype):
            call.building()
            value = op.CastLike(value, like)
        call.set_input(position, value)


def _to_attributes(moves: list[_Moved], call: VersionedCall) -> None:
    for name, position, dtype, scalar in moves:
        value = call.input(position)
        source = None if value is None else value.producer()
        given = next(iter(source.attributes.values()), None) if source else None
        if source and source.op_type == "Constant" and _fits(given, dtype, scalar):
            call.attributes[name] = given
        elif items := call.constant(position):
            items = items if dtype == DataType.INT64 else [_single(x) for x in items]
            call.attributes[name] = items[0] if scalar else items
        elif items is not None and call.name in ("Reshape", "Slice", "Unsqueeze", "Pad"):
            call.attributes[name] = []
        call.set_input(position, None)


def _fits(given: object, dtype: DataType | None, scalar: bool) -> bool:
    kind = ("INT" if dtype == DataType.INT64 else "FLOAT") + ("" if scalar else "S")
    return isinstance(given, RefAttr) and given.type == AttributeType[kind]


def _single(number: float) -> float:
    if ir.tensor(number, DataType.FLOAT).numpy().item() != number and number == number:
        raise Inexpressible(f"a float attribute cannot hold {number}")
    return float(number)


def _reduce_nothing(call: VersionedCall) -> Value | None:
    if call.pop("noop_with_empty_axes") and not call.constant(1):
        return _WITHOUT_AXES.get(call.name, op.Identity)(call.operand(0))
    return None


@downgrade("Slice", 10)
def _unit_steps(call: VersionedCall) -> None:
    if any(step != 1 for step in call.constant(4) or ()):
        raise Inexpressible("it has steps")
    call.set_input(4, None)


@downgrade("Clip", 11)
def _clip_by_tensors(call: VersionedCall) -> Value | None:
    x = call.operand(0)
    low = call.input(1)
    high = call.input(2)
    lowest, highest = constant_of(low), constant_of(high)
    if lowest and highest and lowest.numpy() <= highest.numpy():
        return None
    # An omitted bound would mean the largest float, and so turn infinities finite.
    x = op.Identity(x) if low is None else op.Max(x, low)
    return x if high is None else op.Min(x, high)


@downgrade("Dropout", 12)
def _inference_only(call: VersionedCall) -> None:
    if any(call.constant(2) or ()):
        raise Inexpressible("it is in training mode")
    if call.outputs > 1:
        raise Inexpressible("older runtimes leave its mask empty")
    call.attributes.pop("seed", None)
    del call.inputs[1:]


@upgrade("DFT", 20)
def _old_dft_axis(call: VersionedCall) -> None:
    call.attributes.setdefault("axis", 1)


@downgrade("DFT", 20)
def _new_dft_axis(call: VersionedCall) -> None:
    (axis,) = call.constant(2) or [-2]
    call.set_input(2, axis if axis >= 0 or call.operand(0).rank is None else axis + call.rank())


def _register(name: str, version: int, moves: list[_Moved]) -> None:
    if name.startswith("Reduce"):
        downgrade(name, version)(_reduce_nothing)
    downgrade(name, version)(partial(_to_attributes, moves))
    upgrade(name, version)(partial(_to_inputs, moves))


for _key, _moves in _MOVED.items():
    _register(*_key, _moves)
