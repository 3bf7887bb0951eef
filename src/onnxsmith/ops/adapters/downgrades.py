"""Steps from an operator's newer spelling to the one before.

Attributes left at their defaults, and element types, need no step.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np

from onnxsmith import ir
from onnxsmith.ir import DataType, Value, dims
from onnxsmith.ir.attributes import constant_attribute
from onnxsmith.ops.adapters.versioned_call import Inexpressible, VersionedCall, downgrade
from onnxsmith.ops.inference.layout import may_copy
from onnxsmith.ops.inference.linear import REDUCTIONS
from onnxsmith.ops.inference.rules import Dims, elements, known_sizes
from onnxsmith.ops.inference.spatial import windows
from onnxsmith.ops.opsets import op


def _only(name: str, choices: str, call: VersionedCall) -> None:
    if (value := call.get(name)) not in choices.split():
        raise Inexpressible(f"its {name} is {value!r}")


downgrade("ScatterElements ScatterND", 29)(partial(_only, "reduction", "none add mul max min"))
downgrade("ScatterElements ScatterND", 18)(partial(_only, "reduction", "none add mul"))


@downgrade("GatherND ScatterND", 29)
def _long_indices(call: VersionedCall) -> None:
    if call.operand(1).dtype != DataType.INT64:
        call.set_input(1, op.Cast(call.operand(1), to=DataType.INT64))


@downgrade("Gemm", 29)
def _matrix_gemm(call: VersionedCall) -> Value | None:
    if call.attributes.get("beta") == 0:
        call.set_input(2, None)
    a = call.operand(0)
    b = call.operand(1)
    c = call.input(2)
    if a.rank == 2:
        return None
    if call.get("transA") and (rank := call.rank()) > 1:
        a = op.Transpose(a, perm=[*range(rank - 2), rank - 1, rank - 2])
    result = _scaled(a @ (op.Transpose(b, perm=[1, 0]) if call.get("transB") else b), call, "alpha")
    return result if c is None else result + _scaled(c, call, "beta")


def _scaled(x: Value, call: VersionedCall, name: str) -> Value:
    return x if (factor := call.get(name)) == 1 else x * factor


@downgrade("HammingWindow", 29)
def _fixed_coefficients(call: VersionedCall) -> None:
    given = call.pop("alpha"), call.pop("beta")
    if not np.array_equal(np.array(given, np.float32), np.array([25 / 46, 21 / 46], np.float32)):
        raise Inexpressible("its coefficients are not 25/46 and 21/46")


@downgrade("Mod", 28)
def _floored_float_mod(call: VersionedCall) -> Value | None:
    a, b = call.operands()
    if a.dtype is None or not a.dtype.is_floating_point() or call.get("fmod"):
        return None
    rest = op.Mod(a, b, fmod=1)
    result = op.Where(op.Sign(rest) * b < 0, rest + b, rest)
    return op.Abs(result) * op.Sign(b)  # a zero takes the divisor's sign too


@downgrade("BitShift", 28)
def _signed_shift(call: VersionedCall) -> Value | None:
    x, count = call.operands()
    if x.dtype is None or not x.dtype.is_signed():
        return None
    direction = call.get("direction")
    wide = partial(op.Cast, to=DataType.UINT64)
    # A negative number shifts right as its complement, -1 - x, does.
    flipped = op.Cast(x < 0, to=DataType.INT64) if direction == "RIGHT" else None

    def flip(y: Value) -> Value:
        return y if flipped is None else y * (1 - 2 * flipped) - flipped

    count = wide(count)
    shifted = op.BitShift(wide(flip(op.Cast(x, to=DataType.INT64))), count, direction=direction)
    kept = op.Cast(shifted * wide(count < x.dtype.bitwidth), to=DataType.INT64)
    return op.Cast(flip(kept), to=x.dtype)


@downgrade("MeanVarianceNormalization", 29)
def _without_epsilon(call: VersionedCall) -> None:
    raise Inexpressible("older runtimes leave out its epsilon")


@downgrade("MaxPool AveragePool", 22)
def _last_window(call: VersionedCall) -> None:
    """Older shape inference counts a window that starts in the padding; no runtime computes it."""
    if not call.attributes.get("ceil_mode") or call.get("auto_pad") != "NOTSET":
        return
    x, kernel = call.operand(0), call.get("kernel_shape")
    sizes = x.shape[2:] if x.shape else [None] * len(kernel)
    axes = list(windows(call.get, kernel))
    if not any(_overcounted(size, *window) for size, window in zip(sizes, axes)):
        return
    extents, strides, before, after = (list(column) for column in zip(*axes))
    # With these pads at the end, rounding down counts the same windows.
    floored = [min(pad + s - 1, extent - 1) for pad, s, extent in zip(after, strides, extents)]
    if any(pad >= size for pad, size in zip(floored, kernel)):  # the runtime refuses such pads
        trimmed = [min(pad, extent - s) for pad, s, extent in zip(after, strides, extents)]
        if min(trimmed) >= 0 and not call.get("count_include_pad"):
            call.attributes["pads"] = before + trimmed
        return
    if call.pop("count_include_pad") and any(before + after):
        call.set_input(0, op.Pad(x, [0, 0, *before, 0, 0, *after]))
        before, floored = [0] * len(kernel), [pad - own for pad, own in zip(floored, after)]
    call.attributes |= {"ceil_mode": 0, "pads": before + floored}


def _overcounted(
    size: dims.Dim | None, extent: dims.Dim, stride: int, before: int, after: int
) -> bool:
    if not isinstance(size, int):
        return after + stride > dims.static(extent)
    last_start = dims.ceildiv(size + before + after - extent, stride) * stride
    return dims.static(last_start) >= size + before


@downgrade("QuantizeLinear", 21)
def _type_from_zero_point(call: VersionedCall) -> None:
    if (code := call.pop("output_dtype")) and call.input(2) is None:
        zero = ir.constant(0, DataType(code))
        scale = call.operand(1)
        call.set_input(2, zero if scale.shape == () else op.Expand(zero, op.Shape(scale)))


@downgrade("DequantizeLinear", 23)
def _type_from_scale(call: VersionedCall) -> None:
    if call.attributes.get("output_dtype") == call.operand(1).dtype:
        call.attributes.pop("output_dtype", None)


@downgrade("QuantizeLinear DequantizeLinear", 13)
def _one_scale(call: VersionedCall) -> None:
    if call.operand(1).shape not in ((), (1,)):
        raise Inexpressible("it has a scale for each channel")
    call.attributes.pop("axis", None)


@downgrade("GridSample", 20)
def _image_modes(call: VersionedCall) -> None:
    if {call.operand(0).rank, call.operand(1).rank} - {None} != {4}:
        raise Inexpressible("its input is not known to have four axes")
    if (mode := call.pop("mode")) != "linear":
        call.attributes["mode"] = "bicubic" if mode == "cubic" else mode


@downgrade("AveragePool", 19)
@downgrade("LpPool", 18)
@downgrade("MaxPool", 10)
def _undilated(call: VersionedCall) -> None:
    if any(dilation != 1 for dilation in call.pop("dilations") or ()):
        raise Inexpressible("it has dilations")


@downgrade("Pad", 19)
def _wrapped(call: VersionedCall) -> Value | None:
    if call.get("mode") != "wrap":
        return None
    x, pads = call.operand(0), op.Identity(call.operand(1))
    axes, known = call.constant(3) or range(call.rank()), elements(call.operand(1))
    for index, axis in enumerate(axes):
        if known is None or known[index :: len(axes)] != (0, 0):
            before, after = op.Gather(pads, index), op.Gather(pads, index + len(axes))
            # Negative pads crop first, and what is left wraps around.
            start, size = op.Max(-before, 0), op.Gather(op.Shape(x), axis)
            period = size - start - op.Max(-after, 0)
            positions = op.Range(-op.Max(before, 0), period + op.Max(after, 0), 1)
            x = op.Gather(x, op.Mod(positions, period) + start, axis=axis)
    return op.Identity(x)


@downgrade("Pad", 18)
def _pad_every_axis(call: VersionedCall) -> None:
    if call.input(3) is not None:
        axes, rank = call.constant(3) or [], call.rank()
        places = [axis % rank + offset for offset in (0, rank) for axis in axes]
        call.set_input(1, _scattered(call.operand(1), places, [0] * 2 * rank))
        call.set_input(3, None)


def _scattered(value: Value, places: list[int], rest: Sequence[dims.Dim | None]) -> Value:
    """The vector `rest`, with the elements of `value` at `places`."""
    if value.const_value is None:
        return op.ScatterElements(rest, places, value)
    full = np.array(rest, value.const_value.dtype.numpy())
    full[places] = value.const_value.numpy()
    return ir.constant(full)


@downgrade("Resize", 19)
def _asymmetric_only(call: VersionedCall) -> None:
    if call.get("coordinate_transformation_mode") == "half_pixel_symmetric":
        raise Inexpressible("it uses half_pixel_symmetric")


@downgrade("Resize", 18)
def _resize_every_axis(call: VersionedCall) -> None:
    if not (listed := call.pop("axes")):
        return
    x = call.operand(0)
    roi = call.input(1)
    sizes = call.input(3)
    rank = call.rank()
    axes = [axis % rank for axis in listed]
    if roi is not None and roi.shape != (0,):
        ends = [axis + rank for axis in axes]
        call.set_input(1, _scattered(roi, axes + ends, [0] * rank + [1] * rank))
    if sizes is None:
        call.set_input(2, _scattered(call.operand(2), axes, [1] * rank))
    elif all(isinstance(dim, int) or axis in axes for axis, dim in enumerate(call.shape())):
        kept = [0 if axis in axes else dim for axis, dim in enumerate(call.shape())]
        call.set_input(3, _scattered(sizes, axes, kept))
    else:
        call.set_input(3, op.ScatterElements(op.Shape(x), axes, sizes))


@downgrade("Resize", 13)
def _empty_inputs(call: VersionedCall) -> None:
    for position in (1, 2):
        if call.input(position) is None:
            call.set_input(position, ir.constant([], DataType.FLOAT))


@downgrade("Resize", 11)
def _plain_resize(call: VersionedCall) -> None:
    _only("coordinate_transformation_mode", "asymmetric", call)
    _only("mode", "nearest linear", call)
    if call.input(3) is not None:
        raise Inexpressible("it takes sizes")
    if (mode := call.get("mode")) == "nearest":
        _only("nearest_mode", "floor", call)
        if min(call.constant(2) or [0]) < 1:
            raise Inexpressible("it shrinks")
    call.inputs, call.attributes = [call.operand(0), call.operand(2)], {"mode": mode}


@downgrade("Split", 18)
def _explicit_sizes(call: VersionedCall) -> None:
    if call.attributes.pop("num_outputs", None) is None:
        return
    x, axis, count = call.operand(0), call.get("axis"), call.outputs
    size = x.shape[axis] if x.shape else None
    if size is not None and size % count == 0:
        return
    if isinstance(size, int):
        chunk = (size + count - 1) // count
        last = size - chunk * (count - 1)
    else:
        length = op.Gather(op.Shape(x), [axis])
        chunk = (length + count - 1) / count
        last = length - chunk * (count - 1)
    call.set_input(1, [chunk] * (count - 1) + [last])


@downgrade("RoiAlign", 16)
def _shifted_regions(call: VersionedCall) -> None:
    # Shifting the boxes would not do: the older form also widens small ones to a pixel.
    _only("coordinate_transformation_mode", "output_half_pixel", call)
    del call.attributes["coordinate_transformation_mode"]


@downgrade("Shape", 15)
def _part_of_shape(call: VersionedCall) -> Value | None:
    start, end = call.pop("start"), call.pop("end")
    if start == 0 and end is None:
        return None
    return op.Slice(
        op.Shape(call.operand(0)), [start], [dims.INT64_MAX if end is None else end], [0]
    )


@downgrade("Identity", 14)
def _tensors_only(call: VersionedCall) -> None:
    if not isinstance(call.operand(0).type, ir.TensorType | None):
        raise Inexpressible("its input is no tensor")


@downgrade("RNN GRU LSTM", 14)
def _time_first(call: VersionedCall) -> list[Value] | None:
    if not call.pop("layout"):
        return None
    inputs = [
        op.Transpose(x, perm=[1, 0, 2]) if position in (0, 5, 6) and x is not None else x
        for position, x in enumerate(call.inputs)
    ]
    steps, *last = call.building().call(
        getattr(op, call.name), [*inputs], call.attributes, call.outputs
    )
    return [
        op.Transpose(steps, perm=[2, 0, 1, 3]),
        *(op.Transpose(x, perm=[1, 0, 2]) for x in last),
    ]


@downgrade("Reshape", 14)
def _literal_zeros(call: VersionedCall) -> Value | None:
    if not call.pop("allowzero"):
        return None
    x, target = call.operands()
    source = known_sizes(x.shape)
    sizes = elements(target)
    if sizes is not None and -1 in sizes:  # it cannot stand beside a zero
        return op.Reshape(x, target)
    if source is not None:
        if dims.equal(dims.product(source), 0) is False:
            return op.Reshape(x, target)
        if sizes is not None and all(_copy_is_harmless(d, source, a) for a, d in enumerate(sizes)):
            return op.Reshape(x, target)
    # A zero copies the input's size on that axis, so first give the input zeros just there.
    ones = op.Cast(op.Cast(target, to=DataType.BOOL), to=DataType.INT64)
    flat = op.Reshape(x, op.Concat(ones * 0 + 1, [-1], axis=0))
    return op.Reshape(op.Expand(flat, op.Concat(ones, [1], axis=0)), target)


def _copy_is_harmless(dim: dims.Dim, source: Dims, axis: int) -> bool:
    if dims.equal(dim, 0) is False:
        return True
    return axis < len(source) and (
        source[axis] == 0 if dim == 0 else not may_copy(dim, source, axis)
    )


@downgrade("Softmax LogSoftmax Hardmax", 13)
def _last_axis(call: VersionedCall) -> Value | None:
    x, axis = call.operand(0), call.get("axis")
    if axis == -1 or axis == call.rank() - 1:
        call.attributes["axis"] = axis
        return None
    perm = list(range(call.rank()))
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return op.Transpose(getattr(op, call.name)(op.Transpose(x, perm=perm), axis=-1), perm=perm)


@downgrade("ArgMax ArgMin", 12)
def _last_index(call: VersionedCall) -> Value | None:
    if not call.pop("select_last_index"):
        return None
    x, axis = call.operand(0), call.get("axis")
    backwards = op.Slice(x, [-1], [-dims.INT64_MAX], [axis], [-1])
    return op.Gather(op.Shape(x), axis) - 1 - getattr(op, call.name)(backwards, **call.attributes)


@downgrade("Constant", 12)
def _tensor_attribute(call: VersionedCall) -> None:
    if not call.attributes.keys() & {"value", "sparse_value"}:
        call.attributes = {"value": constant_attribute({k: call.get(k) for k in call.attributes})}


@downgrade("Gemm", 11)
def _required_bias(call: VersionedCall) -> None:
    if call.input(2) is None:
        call.set_input(2, ir.constant([0], call.dtype()))


@downgrade("TopK", 11)
def _always_sorted(call: VersionedCall) -> None:
    call.attributes.pop("sorted", None)


@downgrade("ArgMax ArgMin Compress Concat Flatten Gather Hardmax LogSoftmax Softmax Split", 11)
@downgrade(f"Slice Squeeze Unsqueeze {REDUCTIONS}", 11)
def _axes_from_the_front(call: VersionedCall) -> None:
    if (axis := call.get("axis")) is not None and axis < 0:
        call.attributes["axis"] = axis + call.rank()
    axes = call.constant(3) if call.name == "Slice" else call.get("axes")
    if axes and min(axes) < 0:
        rank = call.rank()
        if call.name == "Unsqueeze":  # its axes are those of the result
            rank += len(axes)
        axes = [axis % rank for axis in axes]
        if call.name == "Slice":
            call.set_input(3, ir.constant(axes, call.dtype(3)))
        else:
            call.attributes["axes"] = axes


@downgrade("Scan", 9)
def _batched(call: VersionedCall) -> None:
    raise Inexpressible("the older form has a batch axis")


@downgrade("Max Mean Min Sum", 8)
def _equal_shapes(call: VersionedCall) -> None:
    first = call.operand(0).shape
    if first is None or None in first or any(x.shape != first for x in call.operands()):
        raise Inexpressible("it may broadcast")
