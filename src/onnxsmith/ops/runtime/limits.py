"""How much time and memory an isolated model may take."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

from onnxsmith.diagnostics import OnnxsmithError

TIME_VARIABLE = "ONNXSMITH_MAX_SECONDS"
MEMORY_VARIABLE = "ONNXSMITH_MAX_GIGABYTES"

_BASE_SECONDS = 20
_SECONDS_PER_MODEL_BYTE = 1e-6
_SECONDS_PER_INPUT_BYTE = 1e-5
_SHARE_OF_FREE_MEMORY = 0.75
# Outputs are copied to the caller, who compares two sets of them in float64.
OUTPUT_SHARE_OF_MEMORY = 1 / 16


def seconds_allowed(model_bytes: int, input_bytes: int) -> float:
    """The time for one load or one run."""
    for_size = model_bytes * _SECONDS_PER_MODEL_BYTE + input_bytes * _SECONDS_PER_INPUT_BYTE
    return _setting(TIME_VARIABLE) or _BASE_SECONDS + for_size


def bytes_allowed() -> float:
    """The memory for all isolated models together. Only Linux says how much is free."""
    if gigabytes := _setting(MEMORY_VARIABLE):
        return gigabytes * 1e9
    free = _kernel_figure("/proc/meminfo", "MemAvailable")
    return free * _SHARE_OF_FREE_MEMORY if free else math.inf


def bytes_used(process_id: int) -> int:
    """A process's own memory, without mapped files, or 0 if the system does not tell."""
    status = f"/proc/{process_id}/status"
    return _kernel_figure(status, "RssAnon") or _kernel_figure(status, "VmRSS")


def out_of_time(action: str, seconds: float) -> OnnxsmithError:
    return OnnxsmithError(
        "runtime-limit",
        f"ONNX Runtime did not {action} the model within {seconds:.3g} s: a Loop may never end",
        fix=f"if it is only slow, set {TIME_VARIABLE} to a longer time",
    )


def out_of_memory(what: str, limit: float) -> OnnxsmithError:
    return OnnxsmithError(
        "runtime-limit",
        f"{what} more than {limit / 1e9:.2g} GB of memory",
        fix=f"use smaller inputs, or raise {MEMORY_VARIABLE}",
    )


def _setting(variable: str) -> float | None:
    if not (text := os.environ.get(variable)):
        return None
    if not re.fullmatch(r"\d+(\.\d+)?|inf", text) or not float(text):
        message = f"{variable} must be a positive number or inf, not {text!r}"
        raise OnnxsmithError("runtime-limit", message)
    return float(text)


def _kernel_figure(file: str, name: str) -> int:
    try:
        found = re.search(rf"{name}:\s*(\d+) kB", Path(file).read_text(errors="replace"))
    except OSError:
        return 0
    return int(found[1]) * 1024 if found else 0
