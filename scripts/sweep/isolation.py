"""A forked process for each architecture, so that a crash, a hang or its memory ends only that."""

from __future__ import annotations

import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from .results import Result, Status

# It works in a folder. It yields what dying would mean before each stage, and last its result.
Trial = Callable[[Path], Iterator[Result]]


def isolated(
    trial: Trial, seconds: int, gigabytes: float, kept: Path | None = None, verbose: bool = False
) -> Result:
    """The trial's files are deleted, unless a folder is named where they are `kept`."""

    def child(pipe: Connection, folder: Path) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        resource.setrlimit(resource.RLIMIT_DATA, (int(gigabytes * 2**30),) * 2)
        for stream in () if verbose else (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        for result in trial(folder):
            pipe.send(result)

    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    result = Result(Status.BROKEN, "starting")
    with tempfile.TemporaryDirectory() as folder, reader:
        process = context.Process(target=child, args=(writer, Path(folder)))
        process.start()
        writer.close()
        with suppress(EOFError):
            while True:
                result = reader.recv()
        process.join()
        if kept:
            shutil.copytree(folder, kept, dirs_exist_ok=True)
    if process.exitcode == 0:
        return result
    ending = "timed out" if process.exitcode == -signal.SIGALRM else "crashed"
    return Result(result.status, f"{ending} while {result.cause}")
