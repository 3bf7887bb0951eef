"""Keeping ONNX Runtime in a worker process, so that no graph can hang or kill this one.

A kernel can trap, as on `INT64_MIN / -1`, or fill the memory, and nothing inside a process can
stop that. This module imports no large library, so that the worker can start early.
"""

from __future__ import annotations

import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ops.runtime import limits

_WATCH_SECONDS = 0.05
_MAX_MEMORY_FAILURES = 2
_CAUSES = {
    "SIGFPE": "an integer Div or Mod divides by zero, or the lowest integer by -1",
    "SIGKILL": "the system ended it, most likely for lack of memory",
}


class SessionSpec(NamedTuple):
    """What it takes to load a session, in any process. `key` is unique to the session."""

    key: int
    source: bytes | str
    optimize: bool
    threads: int
    in_order: bool
    provider: str | None = None


class Interface(NamedTuple):
    """The type and the sizes of each input, as the runtime gives them, and the outputs' names."""

    inputs: dict[str, tuple[str, list[int | str | None]]]
    output_names: list[str]
    # With a provider: the name and the operator of each node that it leaves to the CPU.
    cpu_nodes: tuple[tuple[str, str], ...] = ()


class Request(NamedTuple):
    """Load the session `spec`, or run the loaded session `key` on `feeds`."""

    key: int
    spec: SessionSpec | None
    feeds: Mapping[str, object] | None
    released: list[int]
    max_output_bytes: float


class Worker:
    """One process that holds every session. After a crash, the next call starts another."""

    def __init__(self) -> None:
        limits.seconds_allowed(0, 0)  # refuses a bad setting before any work is done
        self._max_bytes = limits.bytes_allowed()
        self._lock = threading.Lock()
        self._messenger = ThreadPoolExecutor(1)
        self._released: list[int] = []
        # A verifier tries many inputs. A model that broke a limit fails at once on the rest.
        self._too_slow: dict[bytes | str, float] = {}
        self._filled_memory: Counter[bytes | str] = Counter()
        self._start()

    def load(self, spec: SessionSpec, model_bytes: int) -> Interface:
        with self._lock:
            return self._load(spec, model_bytes)

    def run(self, spec: SessionSpec, model_bytes: int, feeds: Mapping[str, object]) -> list[object]:
        with self._lock:
            if spec.source in self._too_slow:
                raise limits.out_of_time("run", self._too_slow[spec.source])
            if self._filled_memory[spec.source] >= _MAX_MEMORY_FAILURES:
                raise limits.out_of_memory("to run the model takes", self._max_bytes)
            if spec.key not in self._loaded:
                self._load(spec, model_bytes)
            seconds = limits.seconds_allowed(model_bytes, array_bytes(list(feeds.values())))
            return self._call(spec, dict(feeds), seconds)

    def release(self, key: int) -> None:
        """Let a session go, with the next call. The collector may call this at any moment."""
        self._released.append(key)

    def close(self) -> None:
        self._stop()
        self._messenger.shutdown()

    def _load(self, spec: SessionSpec, model_bytes: int) -> Interface:
        if self._process.returncode is not None:
            self._start()
        interface = self._call(spec, None, limits.seconds_allowed(model_bytes, 0))
        self._loaded.add(spec.key)
        return interface

    def _start(self) -> None:
        self._loaded: set[int] = set()
        self._is_ready = False
        # With -P, the worker imports from our own path, and not from the working folder.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "onnxsmith.ops.runtime.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # Ctrl-C is for this process, which then stops the worker
        )

    def _stop(self) -> None:
        self._loaded.clear()
        self._process.kill()
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()

    def _call(self, spec: SessionSpec, feeds: Mapping[str, object] | None, seconds: float) -> Any:
        action = "load" if feeds is None else "run"
        released = [self._released.pop() for _ in range(len(self._released))]
        max_output_bytes = self._max_bytes * limits.OUTPUT_SHARE_OF_MEMORY
        to_load = spec if feeds is None else None
        request = Request(spec.key, to_load, feeds, released, max_output_bytes)
        try:
            if not self._is_ready:  # its imports do not count as the model's time
                self._is_ready = self._receive() is True
            exchange = self._messenger.submit(self._exchange, request)
            deadline = time.monotonic() + seconds
            while not wait([exchange], _WATCH_SECONDS).done:
                if limits.bytes_used(self._process.pid) > self._max_bytes:
                    self._filled_memory[spec.source] += 1
                    raise limits.out_of_memory(f"to {action} the model takes", self._max_bytes)
                if time.monotonic() > deadline:
                    self._too_slow[spec.source] = seconds
                    raise limits.out_of_time(action, seconds)
            reply = exchange.result()
        except (EOFError, OSError, pickle.UnpicklingError):
            status = self._process.wait()
            self._stop()
            raise _crashed(action, status) from None
        except BaseException:
            self._stop()
            raise
        if isinstance(reply, OnnxsmithError):
            raise reply
        return reply

    def _exchange(self, request: Request) -> object:
        assert self._process.stdin is not None
        pickle.dump(request, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()
        return self._receive()

    def _receive(self) -> object:
        assert self._process.stdout is not None
        return pickle.load(self._process.stdout)


_workers: list[Worker] = []


def current_worker() -> Worker | None:
    return _workers[-1] if _workers else None


@contextmanager
def isolated() -> Iterator[None]:
    """Inside the block, every `Session` loads and runs in a worker, under the `limits`."""
    _workers.append(worker := Worker())
    try:
        yield
    finally:
        _workers.remove(worker)
        worker.close()


def array_bytes(data: object) -> int:
    """The size of an array, or of a list of them."""
    return sum(map(array_bytes, data)) if isinstance(data, list) else getattr(data, "nbytes", 0)


def _crashed(action: str, status: int) -> OnnxsmithError:
    names = {-number: number.name for number in signal.Signals}
    name = names.get(status, f"exit status {status}")
    cause = f": {_CAUSES[name]}" if name in _CAUSES else ""
    message = f"ONNX Runtime crashed with {name} when it was to {action} the model{cause}"
    return OnnxsmithError("runtime-failed", message)
