"""Emitting any ONNX node from inside `forward`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxsmith.exporter.inputs.signature import bad_call
from onnxsmith.exporter.operators.registry import decomposes
from onnxsmith.exporter.operators.tracing import active_tracer
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.tensors import TORCH_TYPES, evaluate_node
from onnxsmith.exporter.torch_internals import Tensor, torch
from onnxsmith.ir import DataType
from onnxsmith.ops import NEWEST_RUNNABLE, Opset


def symbolic(
    domain_op: str,
    /,
    inputs: Sequence[Tensor | None],
    attrs: Mapping[str, object] | None = None,
    *,
    dtype: torch.dtype | int,
    shape: Sequence[Size],
    version: int | None = None,
    metadata_props: Mapping[str, str] | None = None,
) -> Tensor:
    """The result of the ONNX operator "Name" or "domain::Name", of the given dtype and shape.

    In an export this adds the node. Elsewhere ONNX Runtime computes it.
    """
    return symbolic_multi_out(
        domain_op,
        inputs,
        attrs,
        dtypes=[dtype],
        shapes=[shape],
        version=version,
        metadata_props=metadata_props,
    )[0]


def symbolic_multi_out(
    domain_op: str,
    /,
    inputs: Sequence[Tensor | None],
    attrs: Mapping[str, object] | None = None,
    *,
    dtypes: Sequence[torch.dtype | int],
    shapes: Sequence[Sequence[Size]],
    version: int | None = None,
    metadata_props: Mapping[str, str] | None = None,
) -> list[Tensor]:
    """As `symbolic`, for an operator with several results."""
    domain, _, name = domain_op.rpartition("::")
    tracer, attributes = active_tracer.get(), dict(attrs or {})
    standard = tracer.opset_version if tracer else NEWEST_RUNNABLE
    opset = Opset(domain, version or (1 if domain else standard))
    if not domain and name not in opset:
        raise bad_call(f"opset {opset.version} has no operator {name!r}", 'write "domain::Name"')
    if len(dtypes) != len(shapes):
        raise bad_call(f"{name} is given {len(dtypes)} dtypes and {len(shapes)} shapes")
    if tracer is None:
        return evaluate_node(getattr(opset, name), inputs, attributes, len(dtypes))
    torch_types = [TORCH_TYPES[DataType(x)] if isinstance(x, int) else x for x in dtypes]
    results = list(zip(torch_types, shapes))
    return tracer.onnx_node(getattr(opset, name), inputs, attributes, metadata_props or {}, results)


@decomposes("onnx_symbolic::_symbolic")
def _torch_symbolic(
    inputs: Sequence[Tensor | None], name: str, dtype: int, *, shape: Sequence[Size], **encoded: Any
) -> Tensor:
    return _torch_symbolic_multi_out(inputs, name, [dtype], shapes=[shape], **encoded)[0]


@decomposes("onnx_symbolic::_symbolic_multi_out")
def _torch_symbolic_multi_out(
    inputs: Sequence[Tensor | None],
    name: str,
    dtypes: Sequence[int],
    *,
    shapes: Sequence[Sequence[Size]],
    **encoded: Any,
) -> list[Tensor]:
    """`torch.onnx.ops.symbolic` passes attributes as ranges of one list for each element type."""
    pools = {"i": encoded["attr_ints"], "f": encoded["attr_floats"], "s": encoded["attr_strs"]}
    attributes = {
        key: pools[kind[0]][start:end] if len(kind) > 1 else pools[kind][start]
        for key, kind, (start, end) in zip(
            encoded["attr_keys"], encoded["attr_types"], encoded["attr_pos"]
        )
    }
    return symbolic_multi_out(
        f"{encoded.get('domain', '')}::{name}",
        inputs,
        attributes,
        dtypes=dtypes,
        shapes=shapes,
        version=encoded.get("version"),
        metadata_props=dict(zip(encoded["metadata_props_keys"], encoded["metadata_props_values"])),
    )
