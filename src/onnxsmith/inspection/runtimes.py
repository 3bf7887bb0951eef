"""The oldest release of ONNX Runtime that can load a model."""

from __future__ import annotations

import functools
import json
from collections.abc import Iterator
from importlib.resources import files
from typing import NamedTuple

from onnxsmith import ops
from onnxsmith.ir import Model

# The release that first takes each version, from the runtime's page on compatibility.
# Later ones are in runtime_releases.json, which scripts/make_runtime_releases.py measures.
_DOCUMENTED = {
    "IR version": {6: "1.0", 7: "1.3", 8: "1.9", 9: "1.16", 10: "1.18"},
    "ai.onnx opset": {
        11: "1.0",
        12: "1.3",
        13: "1.6",
        14: "1.8",
        15: "1.9",
        16: "1.11",
        17: "1.12",
        18: "1.14",
        19: "1.15",
        20: "1.17",
        21: "1.18",
    },
    "ai.onnx.ml opset": {2: "1.0", 3: "1.12", 4: "1.17"},
}
_FIRST_MEASURED = "1.19"


class Requirement(NamedTuple):
    """`release` is None if no known one will do. A `caveat` says why it may be too early."""

    release: str | None
    reason: str
    caveat: str | None = None

    def __str__(self) -> str:
        if self.release is None:
            return f"no release up to {[*_additions()][-1]} has {self.reason}"
        return f"{self.release} or newer, for {self.reason}" + (
            f"; {self.caveat}" if self.caveat else ""
        )


def oldest_runtime(model: Model) -> Requirement:
    """No older release loads the model on the CPU. Element types are not looked at."""
    added = {feature: release for release, new in _additions().items() for feature in new}
    needs: list[tuple[str, str]] = []
    versions = {f"{domain or 'ai.onnx'} opset": n for domain, n in model.opset_imports.items()}
    for kind, version in (versions | {"IR version": model.ir_version}).items():
        if table := _DOCUMENTED.get(kind):
            feature = f"{kind} {version}"
            release = table.get(max(version, min(table))) or added.get(feature)
            if release is None:
                return Requirement(None, feature)
            needs.append((release, feature))
    features = dict.fromkeys(_features(model))
    needs += [(added[feature], feature) for feature in features if feature in added]
    release, reason = max(needs, key=lambda need: _order(need[0]))
    own = any(feature.startswith("com.microsoft.") for feature in features)
    if own and _order(release) < _order(_FIRST_MEASURED):
        caveat = f"its com.microsoft operators may need up to {_FIRST_MEASURED}"
        return Requirement(release, reason, caveat)
    return Requirement(release, reason)


@functools.cache
def _additions() -> dict[str, list[str]]:
    return json.loads(files(__package__).joinpath("runtime_releases.json").read_text("utf-8"))


def _order(release: str) -> list[int]:
    return [int(part) for part in release.split(".")]


def _features(model: Model) -> Iterator[str]:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if node.domain == "com.microsoft":
                yield (name := f"com.microsoft.{node.op_type}")
                yield f"{name} with input {len(node.inputs) - 1}"
                yield from (f"{name} with {attribute}" for attribute in node.attributes)
            elif not node.domain:
                known = ops.signature("", node.op_type, model.opset_imports.get("", 1))
                if known is not None:
                    yield f"{node.op_type}-{known.since_version}"
