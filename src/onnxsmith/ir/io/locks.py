"""Lock files. The system releases a lock when its process ends, however it ends."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl

_RETRY_SECONDS = 0.005


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[bool]:
    """Hold the lock `path`, a file that exists only meanwhile. Gives whether the lock is held.

    It is not held if the file system has no locks, or if another has it and `wait` is false.
    """
    while True:
        descriptor = _open(path)
        try:
            _lock(descriptor)
            # The last holder deletes the file, and a lock on a deleted file excludes nobody.
            if held := os.path.samestat(os.fstat(descriptor), os.stat(path)):
                break
        except (BlockingIOError, PermissionError, FileNotFoundError):
            pass
        except OSError:  # no locks here
            held = False
            break
        os.close(descriptor)
        if not wait:
            yield False
            return
        time.sleep(_RETRY_SECONDS)
    try:
        yield held
    finally:
        if sys.platform == "win32":  # which deletes a file only if nobody has it open
            os.close(descriptor)
        if held or wait:
            with suppress(OSError):
                path.unlink()
        if sys.platform != "win32":
            os.close(descriptor)


def _open(path: Path) -> int:
    flags = os.O_CREAT | getattr(os, "O_NOFOLLOW", 0)
    try:
        return os.open(path, flags | os.O_RDWR, 0o666)
    except PermissionError:  # another user's file, in a shared folder
        return os.open(path, flags | os.O_RDONLY, 0o666)


def _lock(descriptor: int) -> None:
    if sys.platform == "win32":
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
