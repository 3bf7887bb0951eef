"""Writing model files, so that the destination is a whole model at every moment."""

from __future__ import annotations

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import IO

import onnx

from onnxsmith.diagnostics import Level, ModelFileError, report
from onnxsmith.ir.graph import Model
from onnxsmith.ir.io.data_users import data_in_use, other_user, require_not_loaded_data
from onnxsmith.ir.io.layout import Layout
from onnxsmith.ir.io.staging import clear_abandoned_folders, commit, staging_folder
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
    model = as_model(source)
    path = path.absolute()
    form = text_format_of(path)
    stream = os.path.exists(path) and not os.path.isfile(path)  # such as a pipe or /dev/null
    if os.path.isdir(path):
        raise ModelFileError("file-access", f"cannot write {path}: it is a folder")
    if (form or stream) and (external_data or max_shard_bytes):
        raise ModelFileError("bad-external-data", f"{path} cannot have external data")
    require_not_loaded_data(path)
    layout = Layout(model)
    pieces = None if external_data or max_shard_bytes else layout.model_file([])
    names: list[str] = []
    if pieces is None and external_data is not False and not (form or stream):
        layout.move_out(max_shard_bytes)
        names = _free_data_names(path, external_data, len(layout.shards))
        pieces = layout.model_file(names)
    if pieces is None:
        raise _too_large("save it as an .onnx file with external data")

    def write_model(data_names: list[str], file: Path) -> None:
        if (renamed := layout.model_file(data_names)) is None:
            raise _too_large(None)
        _write_file(renamed, file, like=path)

    with ExitStack() as stack:
        with writing(path):
            if stream:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            else:
                clear_abandoned_folders(path.parent)
                folder = stack.enter_context(staging_folder(path.parent))
            made = folder / path.name
            trial = made.with_suffix(".onnx") if form else made
            for name, shard in zip(names, layout.shards):
                old = path.with_name(name)
                _write_file(shard, folder / name, like=old if os.path.isfile(old) else path)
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
                commit(made, path, names, write_model)


def _free_data_names(path: Path, external_data: bool | str | None, count: int) -> list[str]:
    """The names for `count` data files. The customary ones give way if another model uses them."""
    wanted = names = _shard_names(path, external_data, count)
    first_user = user = other_user(map(path.with_name, names), path)
    if user and isinstance(external_data, str):
        raise data_in_use(names[0], user)
    number = 0
    while user:
        number += 1
        names = _shard_names(path, f"{path.name}.{number}.data", count)
        user = other_user(map(path.with_name, names), path)
    if first_user:
        message = f"the weights go to {names[0]}, since {wanted[0]} holds those of {first_user}"
        report("data-in-use", message, level=Level.WARNING)
    return names


def _shard_names(path: Path, external_data: bool | str | None, count: int) -> list[str]:
    name = external_data if isinstance(external_data, str) else f"{path.name}.data"
    if PureWindowsPath(name).name != name or name.lower() in (path.name.lower(), "", ".."):
        message = f"external data needs a plain file name other than the model's, not {name!r}"
        raise ModelFileError("bad-external-data", message)
    if name.endswith(".onnx_data"):  # transformers.js's name, and its way to number the files
        return [f"{name}_{i}" if i else name for i in range(count)]
    return [name] if count == 1 else [f"{name}-{i + 1:05}-of-{count:05}" for i in range(count)]


def _write_file(pieces: list[Piece], path: Path, like: Path) -> None:
    """Write a file with the permissions and the group of `like`, if there is such a file."""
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
        if hasattr(os, "chown"):
            with suppress(OSError):  # only a member may give a file to a group
                os.chown(path, -1, like.stat().st_gid)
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
