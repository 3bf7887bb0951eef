"""The worker process of `isolation`: it answers requests from stdin until that closes."""

from __future__ import annotations

import os
import pickle
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import onnxruntime  # noqa: F401 (loaded now, while the caller is still busy)

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ops.runtime import limits
from onnxsmith.ops.runtime.isolation import Request, array_bytes
from onnxsmith.ops.runtime.local_session import LocalSession
from onnxsmith.ops.runtime.openvino_session import OpenVinoSession, open_local_session


def main() -> None:
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what a library prints is no reply
    with suppress(OSError):  # if memory runs out, Linux is to end this process first
        Path("/proc/self/oom_score_adj").write_text("1000")
    requests: SimpleQueue[Request] = SimpleQueue()
    threading.Thread(target=_listen, args=(requests,), daemon=True).start()
    sessions: dict[int, LocalSession | OpenVinoSession] = {}
    reply: object = True  # ready
    while True:
        pickle.dump(reply, replies, pickle.HIGHEST_PROTOCOL)
        replies.flush()
        del reply  # outputs can be large
        try:
            reply = _answer(requests.get(), sessions)
        except OnnxsmithError as error:
            reply = error


def _listen(requests: SimpleQueue[Request]) -> None:
    """Read requests, and end the process when the caller is gone, even in an endless run."""
    try:
        with os.fdopen(os.dup(sys.stdin.fileno()), "rb") as pipe:
            while True:
                requests.put(pickle.load(pipe))
    finally:
        os._exit(1)


def _answer(request: Request, sessions: dict[int, LocalSession | OpenVinoSession]) -> object:
    for key in request.released:
        sessions.pop(key, None)
    if request.spec is not None:
        sessions[request.key] = open_local_session(request.spec)
        return sessions[request.key].interface
    outputs = sessions[request.key].run(request.feeds or {})
    if array_bytes(outputs) > request.max_output_bytes:
        raise limits.out_of_memory("the model's outputs take", request.max_output_bytes)
    return outputs


if __name__ == "__main__":
    main()
