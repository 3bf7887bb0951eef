"""Reading model files."""

from __future__ import annotations

import functools
import secrets
from contextlib import suppress
from os import PathLike
from pathlib import Path

import onnx
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import TensorProto

from onnxsmith.diagnostics import GraphError, ModelFileError, record_subject
from onnxsmith.ir.graph import Model
from onnxsmith.ir.io import wire
from onnxsmith.ir.io.deserialize import Reader
from onnxsmith.ir.io.identify import not_a_model
from onnxsmith.ir.io.mapped import DataFolder, MappedFile, Region, unreadable
from onnxsmith.ir.io.stored import StoredTensor
from onnxsmith.ir.io.text import parse_proto, text_format_of

# The data files of each model with external data that this process has loaded. An optimized copy
# may refer to none of them, and saving it must still spare them.
LOADED_DATA_FILES: dict[Path, set[Path]] = {}
_ATTEMPTS = 10


def load(path: str | PathLike[str]) -> Model:
    """Read a model. Its weights are mapped, and none is read until it is asked for."""
    path = Path(path)
    record_subject(path)
    for _ in range(_ATTEMPTS):
        reader = _open(path)
        model = _read(reader, path)
        if not reader.folder.is_needed():
            return model
        # A save replaces the model before its data. So if the model stayed, the data is its own.
        if not reader.file.is_replaced():
            LOADED_DATA_FILES[reader.file.path] = reader.folder.found()
            return model
    raise ModelFileError("file-access", f"cannot read {path}: another program keeps replacing it")


def data_files(path: Path) -> set[Path]:
    """The real paths of the external data of `path`, which may be any file or none."""
    try:
        reader = _open(path)
    except ModelFileError:
        return set()
    with suppress(ModelFileError, DecodeError):
        if text_format_of(path) or b"location" in reader.without_payloads():
            _read(reader, path)
    return reader.folder.found()


def _open(path: Path) -> _FileReader:
    try:
        return _FileReader(MappedFile(path))
    except OSError as error:
        raise unreadable(path, error) from None


def _read(reader: _FileReader, path: Path) -> Model:
    try:
        form = text_format_of(path) if reader.data else None  # an empty file is named as such
        proto = reader.text(form) if form else reader.skeleton()
        # A file that is cut between two fields still parses, and the opsets come last.
        if not proto.HasField("graph") or not (proto.opset_import or 0 < proto.ir_version < 3):
            foreign = len(UnknownFieldSet(proto)) > 0
            raise (DecodeError if foreign else wire.TruncatedError)("it lacks a graph or opsets")
        return reader.model(proto)
    except OSError as error:
        raise unreadable(path, error) from None
    except (DecodeError, UnicodeDecodeError) as error:
        if form:
            raise ModelFileError(
                "not-a-model", f"{path} is not a model in {form}: {error}"
            ) from None
        truncated = isinstance(error, wire.TruncatedError)
        raise not_a_model(path, reader.data, str(error), truncated) from None
    except GraphError as error:
        raise ModelFileError(error.code, f"{path}: {error.diagnostics[0].message}") from None


class _FileReader(Reader):
    """Leaves the large payloads in the file, by making them external data of its own."""

    def __init__(self, file: MappedFile) -> None:
        self.folder = DataFolder(file.path.parent, file.path)
        super().__init__(self.folder)
        self.file = file
        self.data = file.view()
        self._key = secrets.token_hex(8)  # no file can name it
        self._regions: list[Region] = []

    def text(self, form: str) -> onnx.ModelProto:
        return parse_proto(str(self.data, "utf-8-sig"), form)

    def without_payloads(self) -> bytes:
        return b"".join(wire.edit_tensors(self.data, self._cut))

    def skeleton(self) -> onnx.ModelProto:
        data = self.without_payloads()
        proto = onnx.ModelProto.FromString(data)
        try:
            _strict_model_class().FromString(data)
        except DecodeError:
            _escape_invalid_text(proto)
        return proto

    def _cut(self, start: int, end: int, fields: list[wire.Field]) -> list[memoryview]:
        data = self.data
        if len(fields) == 1 and (field := fields[0]).number in _PAYLOADS:
            rest = TensorProto.FromString(
                b"".join([data[start : field.tag], data[field.end : end]])
            )
            typed_alike = field.number == wire.RAW_DATA or rest.data_type in _PAYLOADS[field.number]
            alone = not (rest.float_data or rest.double_data or rest.HasField("raw_data"))
            if typed_alike and alone and rest.data_location != TensorProto.EXTERNAL:
                rest.data_location = TensorProto.EXTERNAL
                rest.external_data.add(key=self._key, value=str(len(self._regions)))
                self._regions.append(Region(self.file, field.start, field.end - field.start))
                return [memoryview(rest.SerializeToString())]
        return [data[start:end]]

    def locate(self, tensor: StoredTensor, entries: dict[str, str]) -> Region | None:
        if self._key in entries:
            return self._regions[int(entries[self._key])]
        return super().locate(tensor, entries)

    def tensor(self, proto: TensorProto) -> StoredTensor:
        tensor = super().tensor(proto)
        tensor.check()
        return tensor


@functools.cache
def _strict_model_class() -> type[Message]:
    """`ModelProto` under proto3's rules, by which a string that is not UTF-8 fails to parse."""
    schema = descriptor_pb2.FileDescriptorProto.FromString(
        onnx.ModelProto.DESCRIPTOR.file.serialized_pb
    )
    schema.syntax = "proto3"
    return message_factory.GetMessages([schema])[onnx.ModelProto.DESCRIPTOR.full_name]


def _escape_invalid_text(message: Message) -> None:
    """Protobuf hands such a string over as bytes, and would refuse to write it again."""

    def escaped(text: str | bytes) -> str:
        return text if isinstance(text, str) else text.decode(errors="backslashreplace")

    for field, held in message.ListFields():
        if field.type == field.TYPE_MESSAGE:
            for inner in [held] if isinstance(held, Message) else held:
                _escape_invalid_text(inner)
        elif field.type == field.TYPE_STRING and isinstance(held, str | bytes):
            setattr(message, field.name, escaped(held))
        elif field.type == field.TYPE_STRING:
            held[:] = map(escaped, held[:])


# Packed `float_data` and `double_data` have the same bytes as `raw_data`.
_PAYLOADS = {
    wire.RAW_DATA: (),
    TensorProto.FLOAT_DATA_FIELD_NUMBER: (TensorProto.FLOAT, TensorProto.COMPLEX64),
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: (TensorProto.DOUBLE, TensorProto.COMPLEX128),
}
