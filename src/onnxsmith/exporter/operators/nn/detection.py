"""torchvision's operators on boxes and regions."""

from __future__ import annotations

from onnxsmith.exporter.operators.registry import Float, Scalar, Unsupported, lowers
from onnxsmith.exporter.operators.support.axes import concatenated, narrowed, unsqueezed, with_shape
from onnxsmith.exporter.operators.support.dtypes import cast
from onnxsmith.exporter.operators.support.shapes import shape
from onnxsmith.exporter.operators.support.spatial import sizes_attribute
from onnxsmith.ir import DataType, Dim, Value, dims
from onnxsmith.ops import op


@lowers("torchvision::nms")
def nms(boxes: Value, scores: Value, threshold: Scalar) -> Value:
    if isinstance(threshold, float) and threshold < 0:
        raise Unsupported("its threshold is negative")
    # A box that is inside out overlaps nothing, where ONNX would turn it the right way.
    starts, ends = narrowed(boxes, 1, 0, 2), narrowed(boxes, 1, 2, 2)
    boxes = concatenated([starts, op.Max(starts, ends)], 1)
    kept = op.NonMaxSuppression(
        unsqueezed(cast(boxes, DataType.FLOAT), [0]),
        unsqueezed(cast(scores, DataType.FLOAT), [0, 1]),
        [shape(scores)[0]],
        op.Min(unsqueezed(cast(threshold, DataType.FLOAT), [0]), 1),
    )
    return op.Gather(kept, 2, axis=1)


def _scaled(regions: Value, scale: Float) -> tuple[Value, float]:
    """An attribute cannot hold a scale that the graph computes, so the boxes take it."""
    if not isinstance(scale, Value):
        return regions, scale
    boxes = narrowed(regions, 1, 1, 4) * cast(scale, regions.dtype)
    return concatenated([narrowed(regions, 1, 0, 1), boxes], 1), 1.0


@lowers("torchvision::roi_align")
def roi_align(
    x: Value, regions: Value, scale: Float, height: Dim, width: Dim, samples: int, aligned: bool
) -> Value:
    regions, scale = _scaled(regions, scale)
    return op.RoiAlign(
        x,
        narrowed(regions, 1, 1, 4),
        cast(op.Gather(regions, 0, axis=1), DataType.INT64),
        coordinate_transformation_mode="half_pixel" if aligned else "output_half_pixel",
        output_height=dims.static(height),
        output_width=dims.static(width),
        sampling_ratio=max(samples, 0),
        spatial_scale=scale,
    )


@lowers("torchvision::roi_pool")
def roi_pool(x: Value, regions: Value, scale: Float, height: Dim, width: Dim) -> tuple[Value, None]:
    regions, scale = _scaled(regions, scale)
    sizes = [dims.static(height), dims.static(width)]
    pooled = op.MaxRoiPool(x, regions, pooled_shape=sizes, spatial_scale=scale)
    return with_shape(pooled, [shape(regions)[0], shape(x)[1], *sizes]), None


@lowers("torchvision::deform_conv2d")
def deform_conv2d(
    x: Value,
    weight: Value,
    offset: Value,
    mask: Value,
    bias: Value,
    stride_h: Dim,
    stride_w: Dim,
    pad_h: Dim,
    pad_w: Dim,
    dilation_h: Dim,
    dilation_w: Dim,
    groups: Dim,
    offset_groups: Dim,
    use_mask: bool,
) -> Value:
    convolved = op.DeformConv(
        x,
        weight,
        offset,
        bias,
        mask if use_mask else None,
        strides=sizes_attribute([stride_h, stride_w]),
        pads=sizes_attribute([pad_h, pad_w, pad_h, pad_w]),
        dilations=sizes_attribute([dilation_h, dilation_w]),
        group=dims.static(groups),
        offset_group=dims.static(offset_groups),
    )
    return with_shape(convolved, [shape(x)[0], shape(weight)[0], *shape(offset)[2:]])
