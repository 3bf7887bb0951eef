"""Whether a file that is right on the CPU is right on another provider, and runs there whole."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import Level, Verification, VerificationError
from onnxsmith.ir import Model, Node, Value
from onnxsmith.verifier.comparison import compare
from onnxsmith.verifier.drift import Drift, measure_drift
from onnxsmith.verifier.equivalence import Inputs
from onnxsmith.verifier.tolerance import Tolerance

# Providers pick kernels by size. WebGPU has another for attention from 32 queries on.
LONG_AXIS = 40
_SMALLEST_WEIGHT = 1024


@dataclass(frozen=True)
class ProviderCheck:
    """`outcome` is a `Drift` for a model with a precision. `fallbacks` counts, by operator, the
    nodes that work on activations or weights and that the provider leaves to the CPU."""

    provider: str
    outcome: Verification | Drift
    fallbacks: Counter[str]

    def __str__(self) -> str:
        if isinstance(self.outcome, Drift):
            outcome = f"{self.outcome.precision}: {self.outcome.measures()}"
        else:
            outcome = f"{self.outcome}, with {self.provider}"
        return (
            f"{outcome}; left to the CPU: {_listed(self.fallbacks)}" if self.fallbacks else outcome
        )


def check_on_provider(
    provider: str,
    floats: Model,
    delivered: Model | Path,
    inputs: Inputs | None,
    *,
    tolerance: Tolerance,
    precision: str | None,
    max_drift: float | None,
) -> ProviderCheck:
    """Raise unless `delivered` gives on the provider what `floats` gives on the CPU."""
    outcome: Verification | Drift
    with diagnostics.stage(f"verify on {provider}"), _as_file(delivered) as file:
        if precision:
            outcome = measure_drift(
                floats,
                ir.load(file),
                precision,
                inputs,
                max_drift=max_drift,
                candidate_file=file,
                provider=provider,
            )
        else:
            run = functools.partial(
                compare, floats, file, rtol=tolerance.rtol, atol=tolerance.atol, provider=provider
            )
            outcome = run(inputs)
            with diagnostics.muted():
                outcome.trials += run(None, sizes=_long_axes(floats)).compared
            require_agreement(provider, outcome)
        return ProviderCheck(provider, outcome, report_fallbacks(provider, [file]))


def _long_axes(model: Model) -> dict[str, int]:
    """A size for each named axis but the batch."""
    shapes = [x.shape for x in model.graph.inputs if x.shape and x.default is None]
    later = {str(dim) for shape in shapes for dim in shape[1:] if dim is not None}
    names = later - {str(shape[0]) for shape in shapes}
    return dict.fromkeys(filter(str.isidentifier, names), LONG_AXIS)


def require_agreement(provider: str, verification: Verification) -> None:
    if verification.mismatch:
        message = f"the model is right on the CPU, and not on {provider}: {verification}"
        fix = "try another target or opset, or a newer release of the provider"
        error = VerificationError("provider-differs", message, fix=fix)
        error.verification = verification
        raise error


def report_fallbacks(provider: str, files: Iterable[Path]) -> Counter[str]:
    """Warn of the nodes whose tensors must leave the device. Sizes and ids belong on the CPU."""
    fallbacks: Counter[str] = Counter()
    for file in files:
        light = _light_nodes(ir.load(file))
        for name, operator in ops.Session(file, optimize=True, provider=provider).cpu_nodes:
            if (name, operator) not in light and not operator.startswith("Memcpy"):
                fallbacks[operator] += 1
    if fallbacks:
        message = f"{provider} leaves these nodes to the CPU: {_listed(fallbacks)}"
        diagnostics.report("provider-fallback", message, level=Level.WARNING)
    return fallbacks


def _light_nodes(model: Model) -> set[tuple[str, str]]:
    """The name and operator of each node that reads no weight and no activation."""
    ops.infer_shapes(model)
    heavy = {x for x in model.graph.inputs if x.dtype is None or x.dtype.is_floating_point()}
    kinds: dict[bool, set[tuple[str, str]]] = {True: set(), False: set()}
    for node in model.graph.all_nodes():
        is_heavy = _reads_any(node, heavy)
        kinds[is_heavy].add((node.name or "", node.op_type))
        if is_heavy:
            inner = (graph.inputs for graph in node.subgraphs)
            heavy.update(node.outputs, itertools.chain.from_iterable(inner))
    return kinds[False] - kinds[True]


def _reads_any(node: Node, heavy: set[Value]) -> bool:
    if node.op_type in ("Shape", "Size"):
        return False
    return bool(node.subgraphs) or any(
        x in heavy or (x.const_value is not None and x.const_value.size >= _SMALLEST_WEIGHT)
        for x in node.inputs
        if x is not None
    )


def _listed(counts: Counter[str]) -> str:
    return ", ".join(f"{times} {name}" for name, times in counts.most_common())


@contextmanager
def _as_file(model: Model | Path) -> Iterator[Path]:
    if isinstance(model, Path):
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="onnxsmith-") as folder:
        ir.save(model, file := Path(folder, "model.onnx"))
        yield file
