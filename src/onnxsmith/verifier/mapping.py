"""Running a model file without reading its weights into memory."""

from __future__ import annotations

import secrets
from pathlib import Path
from typing import Any

from onnx import TensorProto

from onnxsmith import ops
from onnxsmith.ir import wire
from onnxsmith.ir.mapped import MappedFile

_MAPPED_FROM = 1 << 20


def mapped_session(path: Path) -> ops.Session:
    """A session of the file at `path`, whose folder must be writable.

    ONNX Runtime copies embedded weights twice, but maps external ones. So it is given a copy of
    the file in which each large matrix is external data, at its place in the file itself.
    """
    data = MappedFile(path).view()

    def refer(start: int, end: int, fields: list[wire.Field]) -> list[Any]:
        for field in fields:
            if field.number == wire.RAW_DATA and field.end - field.start >= _MAPPED_FROM:
                rest = b"".join([data[start : field.tag], data[field.end : end]])
                tensor = TensorProto.FromString(rest)
                tensor.data_location = TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=path.name)
                tensor.external_data.add(key="offset", value=str(field.start))
                tensor.external_data.add(key="length", value=str(field.end - field.start))
                if len(tensor.dims) > 1:
                    return [memoryview(tensor.SerializeToString())]
        return [data[start:end]]

    outline = path.with_name(f"{secrets.token_hex(8)}.onnx")
    try:
        outline.write_bytes(b"".join(wire.edit_tensors(data, refer)))
        return ops.Session(outline)
    finally:
        outline.unlink(missing_ok=True)
