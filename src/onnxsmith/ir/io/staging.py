"""The temporary files of a save: making them, moving them into place, and clearing stale ones."""

from __future__ import annotations

import os
import re
import secrets
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from onnxsmith.ir.io.data_users import data_in_use, other_user
from onnxsmith.ir.io.locks import locked

_COMMIT_LOCK = ".onnxsmith.lock"
_STAGING_LOCK = re.compile(r"\.onnxsmith-[0-9a-f]{16}\.lock")


@contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A private folder in `parent`. A lock beside it tells other saves that it is in use."""
    lock = parent / f".onnxsmith-{secrets.token_hex(8)}.lock"
    folder = lock.with_suffix(".tmp")
    with locked(lock):
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def clear_abandoned_folders(parent: Path) -> None:
    """Delete the staging folders whose writers were killed."""
    for name in filter(_STAGING_LOCK.fullmatch, _names_in(parent)):
        with suppress(OSError), locked(parent / name, wait=False) as abandoned:
            if abandoned:
                shutil.rmtree((parent / name).with_suffix(".tmp"), ignore_errors=True)


def commit(
    staged: Path, path: Path, names: list[str], write_model: Callable[[list[str], Path], None]
) -> None:
    """Move a staged model and its data files `names` into place, one writer at a time.

    `write_model(data_names, file)` writes the same model with other names for its data.
    """
    with locked(path.with_name(_COMMIT_LOCK)) as alone:
        if user := other_user(map(path.with_name, names), path):  # it came while we wrote
            raise data_in_use(names[0], user)
        if names and os.path.lexists(path):
            _replace_through_bridge(staged, path, names, write_model)
        else:
            for name in names:
                os.replace(staged.with_name(name), path.with_name(name))
            os.replace(staged, path)
        if alone:
            _clear_abandoned_spares(path, keep=names)


def _replace_through_bridge(
    staged: Path, path: Path, names: list[str], write_model: Callable[[list[str], Path], None]
) -> None:
    """Replace a model and its data, so that `path` is a whole model after each step.

    Data that is in use cannot be replaced, as the old graph would then read the new weights. So a
    bridge goes first: the new model, with its data under spare names that nothing uses. That frees
    the customary names, and the real model follows.
    """
    token = secrets.token_hex(4)
    spares = [f"{_spare_prefix(path)}{token}-{index}.data" for index in range(len(names))]
    bridge = staged.with_name(f"{token}.onnx")
    write_model(spares, bridge)
    try:
        for name, spare in zip(names, spares):
            os.replace(staged.with_name(name), path.with_name(spare))
        os.replace(bridge, path)
        for name in names:
            path.with_name(name).unlink(missing_ok=True)
        for name, spare in zip(names, spares):
            try:
                os.link(path.with_name(spare), path.with_name(name))
            except OSError:  # a file system without hard links
                shutil.copy(path.with_name(spare), staged.with_name(name))
                os.replace(staged.with_name(name), path.with_name(name))
        os.replace(staged, path)
    finally:
        bridge_is_in_place = staged.exists() and not bridge.exists()
        if not bridge_is_in_place:
            for spare in spares:
                path.with_name(spare).unlink(missing_ok=True)


def _spare_prefix(path: Path) -> str:
    """Spares are named after their model, so that a save never clears those of another."""
    return f"onnxsmith-{zlib.crc32(os.fsencode(path.name)):08x}-"


def _clear_abandoned_spares(path: Path, keep: list[str]) -> None:
    is_spare = re.compile(_spare_prefix(path) + r"[0-9a-f]{8}-\d+\.data").fullmatch
    for name in filter(is_spare, _names_in(path.parent)):
        if name not in keep and not other_user([path.with_name(name)], path):
            with suppress(OSError):
                path.with_name(name).unlink()


def _names_in(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:  # a folder may be writable and not readable
        return []
