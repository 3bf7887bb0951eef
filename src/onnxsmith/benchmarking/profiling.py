"""Where a model's time goes, by the runtime's own profiler."""

from __future__ import annotations

import json
import re
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from onnxsmith.benchmarking.workloads import Workload
from onnxsmith.ir import Model

NO_MODULE = "(no module)"
_RUNS = 3


class Profile(NamedTuple):
    """Seconds for one pass over the inputs. The operators are those that the runtime really ran."""

    by_operator: dict[str, float]
    by_module: dict[str, float]


class Kernel(NamedTuple):
    """One run of one node. Times are in microseconds."""

    node: str
    operator: str
    start: int
    duration: int


def profile(workload: Workload, threads: int) -> Profile:
    with tempfile.TemporaryDirectory() as folder:
        session = workload.open(threads, Path(folder, "profile"))
        for _ in range(_RUNS):
            workload.run(session)
        events = json.loads(Path(session.end_profiling()).read_bytes(), strict=False)
    warming = [event for event in events if event["name"] == "model_run"][len(workload.calls) - 1]
    kernels = [
        Kernel(event["name"].removesuffix("_kernel_time"), name, event["ts"], event["dur"])
        for event in events
        if (name := event["args"].get("op_name")) and event["ts"] >= warming["ts"] + warming["dur"]
    ]
    modules = _modules(workload.model)
    by_operator: Counter[str] = Counter()
    by_module: Counter[str] = Counter()
    for kernel, microseconds in own_times(kernels).items():
        by_operator[kernel.operator] += microseconds
        by_module[_module_of(kernel.node, modules)] += microseconds
    return Profile(_in_seconds(by_operator), _in_seconds(by_module))


def own_times(kernels: Iterable[Kernel]) -> dict[Kernel, int]:
    """The time of each, less that of the nodes inside it, if it is an If or a Loop."""
    times: dict[Kernel, int] = {}
    enclosing: list[Kernel] = []
    for kernel in sorted(kernels, key=lambda each: (each.start, -each.duration)):
        while enclosing and kernel.start >= enclosing[-1].start + enclosing[-1].duration:
            enclosing.pop()
        if enclosing:
            times[enclosing[-1]] = max(times[enclosing[-1]] - kernel.duration, 0)
        times[kernel] = kernel.duration
        if kernel.operator in ("If", "Loop", "Scan"):
            enclosing.append(kernel)
    return times


def _in_seconds(totals: Counter[str]) -> dict[str, float]:
    return {name: total / _RUNS / 1e6 for name, total in totals.most_common()}


def _modules(model: Model) -> dict[str, str]:
    """The module for the name of each node and value, from node names such as "fc.0/MatMul".

    The layers of a stack count as one module, with * for their number.
    """
    modules = {}
    for node in model.graph.all_nodes():
        if path := (node.name or "").rpartition("/")[0].strip("/"):
            module = re.sub(r"(?<=\.)\d+\b", "*", path.replace("/", "."))
            names = (node.name, *(value.name for value in node.outputs))
            modules.update({name: module for name in names if name})
    return modules


def _module_of(name: str, modules: Mapping[str, str]) -> str:
    """The runtime names most fused nodes by adding to the name of a node or of a value."""
    name = name.removeprefix("fused ")
    while name and name not in modules:
        name = name[: max(name.rfind("/"), name.rfind("_"), 0)]
    return modules.get(name, NO_MODULE)
