"""Writing model files, so that the destination is a whole model at every moment."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import IO

import onnx

from onnxsmith.diagnostics import ModelFileError
from onnxsmith.ir.deserialize import from_proto
from onnxsmith.ir.graph import Model
from onnxsmith.ir.layout import Layout, too_large
from onnxsmith.ir.streaming import Piece, write_pieces


def save(
    model: Model | onnx.ModelProto,
    destination: str | PathLike[str] | IO[bytes],
    *,
    external_data: bool | str | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Write a model to a path or a binary file, streaming its weights.

    The weights go to `<name>.data` if `external_data` is true or names another file, if
    `max_shard_bytes` asks for several such files, or by default if one file cannot hold them.
    """
    if isinstance(destination, str | PathLike):
        with staged(
            model, destination, external_data=external_data, max_shard_bytes=max_shard_bytes
        ):
            return
    if external_data or max_shard_bytes:
        raise ModelFileError("bad-external-data", "external data needs a path to save to")
    if (pieces := _layout(model).model_file([])) is None:
        raise too_large("save to a path, so that the weights can go beside it")
    write_pieces(pieces, destination)


@contextmanager
def staged(
    model: Model | onnx.ModelProto,
    path: str | PathLike[str],
    *,
    external_data: bool | str | None = None,
    max_shard_bytes: int | None = None,
) -> Iterator[Path]:
    """Save a model under a temporary name, to try it. It moves to `path` if the block ends well."""
    path, layout = Path(path), _layout(model)
    wanted = external_data or max_shard_bytes
    pieces = None if wanted else layout.model_file([])
    names: list[str] = []
    if pieces is None and external_data is not False:
        layout.move_out(max_shard_bytes)
        names = _shard_names(path, external_data, len(layout.shards))
        pieces = layout.model_file(names)
    if pieces is None:
        raise too_large("leave external_data at its default" if external_data is False else None)
    with _writing(path):
        folder = Path(tempfile.mkdtemp(".tmp", ".onnxsmith-", path.parent))
    try:
        with _writing(path):
            for name, shard in zip(names, layout.shards):
                _write_file(shard, folder / name)
            _write_file(pieces, folder / path.name)
        yield folder / path.name
        with _writing(path):
            _commit(layout, folder, path, names)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _layout(model: Model | onnx.ModelProto) -> Layout:
    return Layout(model if isinstance(model, Model) else from_proto(model))


def _shard_names(path: Path, external_data: bool | str | None, count: int) -> list[str]:
    name = external_data if isinstance(external_data, str) else f"{path.name}.data"
    return [name] if count == 1 else [f"{name}-{i + 1:05}-of-{count:05}" for i in range(count)]


def _write_file(pieces: list[Piece], path: Path) -> None:
    with path.open("wb") as file:
        write_pieces(pieces, file)


def _commit(layout: Layout, folder: Path, path: Path, names: list[str]) -> None:
    for name in names:
        os.replace(folder / name, path.with_name(name))
    os.replace(folder / path.name, path)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror or error}"
        raise ModelFileError("file-access", message) from None
