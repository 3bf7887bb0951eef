"""Steps from an operator's older spelling to its next."""

from __future__ import annotations

from onnxsmith import ir
from onnxsmith.ir import DataType, Value
from onnxsmith.ops.adapters.versioned_call import Inexpressible, VersionedCall, upgrade
from onnxsmith.ops.inference.rules import constant_of
from onnxsmith.ops.opsets import op

# Operators that were deprecated in favour of another: since when, and which.
RENAMED = {"Upsample": (10, "Resize"), "Scatter": (11, "ScatterElements")}
# Attributes that were dropped, and that never changed a result in inference.
OBSOLETE = frozenset({"consumed_inputs", "output_sequence", "is_test", "broadcast"})


@upgrade("Pad", 2)
def _pads(call: VersionedCall) -> None:
    call.attributes["pads"] = call.pop("paddings")


@upgrade("GlobalLpPool LpPool", 2)
def _whole_power(call: VersionedCall) -> None:
    if (power := call.get("p")) != int(power):
        raise Inexpressible("its p is a fraction")
    call.attributes["p"] = int(power)


@upgrade("Concat", 4)
def _concat_axis(call: VersionedCall) -> None:
    call.attributes.setdefault("axis", 1)


@upgrade("Cast", 6)
def _numbered_type(call: VersionedCall) -> None:
    call.attributes["to"] = int(DataType[call.get("to")])


@upgrade("Selu", 6)
def _old_selu_defaults(call: VersionedCall) -> None:
    call.attributes = {"alpha": 1.6732, "gamma": 1.0507} | call.attributes


@upgrade("Tile", 6)
@upgrade("Scan", 9)
def _redesigned(call: VersionedCall) -> None:
    raise Inexpressible("its inputs have another meaning now")


@upgrade("Add And Div Equal Greater Less Mul Or Pow Sub Xor", 7)
def _aligned_at_axis(call: VersionedCall) -> None:
    if (axis := call.pop("axis")) is not None and call.get("broadcast"):
        _pad_rank(call, call.rank(0) - axis % call.rank(0))


@upgrade("PRelu", 7)
def _slope_per_channel(call: VersionedCall) -> None:
    if call.rank(1) == 1 and call.operand(1).shape != (1,):
        _pad_rank(call, call.rank(0) - 1)


def _pad_rank(call: VersionedCall, rank: int) -> None:
    if axes := list(range(call.rank(1), rank)):
        call.building()
        call.set_input(1, op.Unsqueeze(call.operand(1), axes))


@upgrade("Upsample", 7)
def _scales(call: VersionedCall) -> None:
    call.attributes["scales"] = [1.0, 1.0, call.pop("height_scale"), call.pop("width_scale")]
    call.attributes["mode"] = call.get("mode").removeprefix("bi")


@upgrade("BatchNormalization", 9)
def _spatial(call: VersionedCall) -> None:
    if not call.pop("spatial"):
        raise Inexpressible("it has statistics for each position")


@upgrade("BatchNormalization", 14)
def _saved_statistics(call: VersionedCall) -> None:
    if call.outputs > 1:
        raise Inexpressible("it returns the statistics of training")


@upgrade("Dropout", 10)
def _boolean_mask(call: VersionedCall) -> tuple[Value, Value] | None:
    if call.outputs == 1:
        return None
    call.building()
    result, mask = op.Dropout(call.operand(0), _outputs=2)
    return result, op.CastLike(mask, result)


@upgrade("Resize", 11)
def _old_resize(call: VersionedCall) -> Value | None:
    """Opset 10 rounds down when it enlarges, and up when it shrinks."""
    x, scales = call.operands()
    call.attributes["coordinate_transformation_mode"] = "asymmetric"
    call.inputs = [x, ir.constant([], DataType.FLOAT), scales]
    if call.get("mode") != "nearest":
        return None
    held = constant_of(scales)
    if call.name == "Upsample" or (held is not None and held.numpy().min() >= 1):
        call.attributes["nearest_mode"] = "floor"
        return None
    call.building()
    x = op.Resize(x, None, op.Min(scales, 1), nearest_mode="ceil", **call.attributes)
    return op.Resize(x, None, op.Max(scales, 1), nearest_mode="floor", **call.attributes)


@upgrade("Resize", 13)
def _omit_empty_inputs(call: VersionedCall) -> None:
    if call.get("coordinate_transformation_mode") == "tf_half_pixel_for_nn":
        raise Inexpressible("the mode tf_half_pixel_for_nn was removed")
    for position in (1, 2):
        if (value := call.input(position)) is not None and value.shape == (0,):
            call.set_input(position, None)


@upgrade("Softmax LogSoftmax Hardmax", 13)
def _flattened_softmax(call: VersionedCall) -> Value | None:
    """Before opset 13, the axis and all those after it counted as one."""
    x, axis = call.operand(0), call.get("axis")
    if axis == -1 or (x.shape is not None and all(dim == 1 for dim in x.shape[axis:][1:])):
        call.attributes["axis"] = axis
        return None
    call.building()
    flat = getattr(op, call.name)(op.Flatten(x, axis=axis), axis=-1)
    return op.Reshape(flat, op.Shape(x), allowzero=1)


@upgrade("RoiAlign", 16)
def _unshifted_regions(call: VersionedCall) -> None:
    call.attributes["coordinate_transformation_mode"] = "output_half_pixel"


@upgrade("Split", 18)
def _counted_split(call: VersionedCall) -> None:
    if call.input(1) is None:
        call.attributes["num_outputs"] = call.outputs


@upgrade("GridSample", 20)
def _modes_for_any_rank(call: VersionedCall) -> None:
    call.attributes["mode"] = call.get("mode").removeprefix("bi")


@upgrade("GroupNormalization", 21)
def _scale_per_channel(call: VersionedCall) -> None:
    call.building()
    repeats = op.Shape(call.operand(0), start=1, end=2) / call.get("num_groups")
    for position in (1, 2):
        repeated = op.Expand(op.Unsqueeze(call.operand(position), [1]), repeats)
        call.set_input(position, op.Reshape(repeated, [-1]))


@upgrade("HammingWindow", 29)
def _old_hamming(call: VersionedCall) -> None:
    call.attributes |= {"alpha": 25 / 46, "beta": 21 / 46}
