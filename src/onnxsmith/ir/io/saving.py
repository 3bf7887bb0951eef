"""Writing model files, so that the destination is a whole model at every moment."""

from __future__ import annotations

import errno
import os
import secrets
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import IO

import onnx

from onnxsmith.diagnostics import ModelFileError
from onnxsmith.ir.graph import Model
from onnxsmith.ir.io.layout import Layout
from onnxsmith.ir.io.streaming import Piece, write_pieces
from onnxsmith.ir.io.text import format_model, text_format_of
from onnxsmith.ir.passes import as_model


def save(
    model: Model | onnx.ModelProto,
    destination: str | PathLike[str] | IO[bytes],
    *,
    external_data: bool | str | None = None,
    max_shard_bytes: int | None = None,
) -> None:
    """Write a model to a path or a binary file, streaming its weights.

    The weights go to `<name>.data` if `external_data` is true or names another file, to several
    such files with `max_shard_bytes`, and by default only if one file cannot hold them.
    """
    if isinstance(destination, str | PathLike):
        path = Path(destination)
        with _saving(model, path, external_data, max_shard_bytes, runnable=False):
            return
    if external_data or max_shard_bytes:
        raise ModelFileError("bad-external-data", "external data needs a path to save to")
    if (pieces := Layout(as_model(model)).model_file([])) is None:
        raise _too_large("save to a path, so that the weights can go beside it")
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
    with _saving(model, Path(path), external_data, max_shard_bytes, runnable=True) as trial:
        yield trial


@contextmanager
def _saving(
    source: Model | onnx.ModelProto,
    path: Path,
    external_data: bool | str | None,
    max_shard_bytes: int | None,
    runnable: bool,
) -> Iterator[Path]:
    model, path, form = as_model(source), path.absolute(), text_format_of(path)
    stream = os.path.exists(path) and not os.path.isfile(path)  # such as a pipe or /dev/null
    if os.path.isdir(path):
        raise ModelFileError("file-access", f"cannot write {path}: it is a folder")
    if (form or stream) and (external_data or max_shard_bytes):
        raise ModelFileError("bad-external-data", f"{path} cannot have external data")
    layout = Layout(model)
    pieces = None if external_data or max_shard_bytes else layout.model_file([])
    names: list[str] = []
    if pieces is None and external_data is not False and not (form or stream):
        layout.move_out(max_shard_bytes)
        names = _shard_names(path, external_data, len(layout.shards))
        pieces = layout.model_file(names)
    if pieces is None:
        raise _too_large("save it as an .onnx file with external data")
    with writing(path):
        folder = Path(tempfile.mkdtemp(".tmp", ".onnxsmith-", None if stream else path.parent))
    try:
        made = folder / path.name
        trial = made.with_suffix(".onnx") if form else made
        with writing(path):
            for name, shard in zip(names, layout.shards):
                _write_file(shard, folder / name, like=path)
            if runnable or not form:
                _write_file(pieces, trial, like=path)
            if form:
                _write_file([memoryview(format_model(model, form))], made, like=path)
        yield trial
        with writing(path):
            if stream:
                with made.open("rb") as file, path.open("wb") as target:
                    shutil.copyfileobj(file, target)
            else:
                _commit(made, path, names, layout.model_file)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _commit(
    made: Path, path: Path, names: list[str], model_file: Callable[[list[str]], list[Piece] | None]
) -> None:
    """Move a model and its data files into place.

    Data that is in use cannot be replaced, as the old graph would then read the new weights. So a
    bridge goes first: the new model, with its data under names that nothing uses. That frees the
    customary names, and the real model follows.
    """
    if not (names and os.path.lexists(path)):
        for name in names:
            os.replace(made.with_name(name), path.with_name(name))
        os.replace(made, path)
        return
    token = secrets.token_hex(4)
    spares = [f"onnxsmith-{token}-{index}.data" for index in range(len(names))]
    bridge = made.with_name(f"{token}.onnx")
    if (pieces := model_file(spares)) is None:
        raise _too_large(None)
    _write_file(pieces, bridge, like=path)
    try:
        for name, spare in zip(names, spares):
            os.replace(made.with_name(name), path.with_name(spare))
        os.replace(bridge, path)
        for name in names:
            path.with_name(name).unlink(missing_ok=True)
        for name, spare in zip(names, spares):
            try:
                os.link(path.with_name(spare), path.with_name(name))
            except OSError:  # a file system without hard links
                shutil.copy(path.with_name(spare), made.with_name(name))
                os.replace(made.with_name(name), path.with_name(name))
        os.replace(made, path)
    finally:
        if bridge.exists() or not made.exists():  # the bridge is not the model at `path`
            for spare in spares:
                path.with_name(spare).unlink(missing_ok=True)


def _shard_names(path: Path, external_data: bool | str | None, count: int) -> list[str]:
    name = external_data if isinstance(external_data, str) else f"{path.name}.data"
    if PureWindowsPath(name).name != name or name.lower() in (path.name.lower(), "", ".."):
        message = f"external data needs a plain file name other than the model's, not {name!r}"
        raise ModelFileError("bad-external-data", message)
    return [name] if count == 1 else [f"{name}-{i + 1:05}-of-{count:05}" for i in range(count)]


def _write_file(pieces: list[Piece], path: Path, like: Path) -> None:
    with path.open("wb") as file:
        if hasattr(os, "posix_fallocate"):
            # A full disk shows at once, and writing into reserved space is faster.
            try:
                os.posix_fallocate(file.fileno(), 0, sum(piece.nbytes for piece in pieces))
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                    raise
        write_pieces(pieces, file)
    if os.path.isfile(like):
        with suppress(OSError):  # some file systems have no permissions
            shutil.copymode(like, path)


def _too_large(fix: str | None) -> ModelFileError:
    return ModelFileError("limit-exceeded", "one ONNX file cannot hold 2 GB or more", fix=fix)


@contextmanager
def writing(path: str | PathLike[str]) -> Iterator[None]:
    """Turn a failure to write `path` into an error that names it."""
    try:
        yield
    except OSError as error:
        message = f"cannot write {path}: {error.strerror or error}"
        raise ModelFileError("file-access", message) from None
