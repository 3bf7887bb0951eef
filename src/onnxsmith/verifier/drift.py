"""How far a model of lower precision is from its float original, and what it gains."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import OnnxsmithError, VerificationError
from onnxsmith.ir import Model
from onnxsmith.ir.tensors import Array
from onnxsmith.targets import ONNX, Target
from onnxsmith.targets.precisions import check_precision
from onnxsmith.verifier.comparison import GENERATED_SETS, given_inputs
from onnxsmith.verifier.equivalence import Inputs
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.randomness import is_random, random_outputs, with_fixed_noise
from onnxsmith.verifier.trials import Feeds

Given = TypeVar("Given")

# The defaults of `max_drift`: in nats for a language model, and else as a share of an output.
KL_LIMITS = {"fp16": 0.01, "int8": 0.05, "int4": 0.75}
ERROR_LIMITS = {"fp16": 0.02, "int8": 0.1, "int4": 0.5}
_FEWEST_TOKENS = 256  # in a vocabulary; fewer logits are those of classes


@dataclass
class Drift:
    """`kl` and `top1` are for language models, and `error` for others. `weight_bytes` are the
    float model's and the new one's."""

    precision: str
    limit: float
    basis: str
    weight_bytes: tuple[int, int]
    kl: float | None = None
    top1: float | None = None
    error: float | None = None

    @property
    def ok(self) -> bool:
        figure = self.error if self.kl is None else self.kl
        return self.limit == math.inf or (figure is not None and figure <= self.limit)

    def __str__(self) -> str:
        sizes = " -> ".join(f"{size / 1e6:.4g}" for size in self.weight_bytes)
        return f"{self.precision}: {sizes} MB, {self.measures()}"

    def measures(self) -> str:
        if self.kl is None:
            return f"relative error {self.error:.2g} (limit {self.limit:g}) on {self.basis}"
        return (
            f"KL divergence {self.kl:.2g} (limit {self.limit:g}) and "
            f"top-1 agreement {self.top1:.1%} on {self.basis}"
        )


@dataclass
class Meter:
    """Runs a float model and its quantized form side by side, and adds up how they differ."""

    is_language: bool
    count: int = 0
    divergences: list[Array] = field(default_factory=list)
    agreements: list[Array] = field(default_factory=list)
    squares: dict[int, Array] = field(default_factory=dict)  # of errors and values, by output

    def add(self, runs: Sequence[Callable[[Given], Sequence[Array]]], given: Given) -> None:
        """Both `runs` take `given`. For a language model, their first output is its logits."""
        theirs, ours = (run(given) for run in runs)
        self.count += 1
        with np.errstate(all="ignore"):
            if self.is_language:
                self.divergences.append(_divergence(theirs[0], ours[0]).ravel())
                self.agreements.append(np.ravel(theirs[0].argmax(-1) == ours[0].argmax(-1)))
                return
            for position, pair in enumerate(zip(theirs, ours)):
                self.squares[position] = self.squares.get(position, 0) + _squares(*pair)

    def verdict(
        self, precision: str, max_drift: float | None, sizes: tuple[int, int], basis: str
    ) -> Drift:
        """The drift, if it is within the limit."""
        limits = KL_LIMITS if self.is_language else ERROR_LIMITS
        limit = limits[precision] if max_drift is None else max_drift
        drift = Drift(precision, limit, basis, sizes)
        if self.is_language:
            drift.kl = max(float(np.concatenate(self.divergences).mean()), 0.0)
            drift.top1 = float(np.concatenate(self.agreements).mean())
        else:
            shares = [a / max(b, np.finfo(float).tiny) for a, b in self.squares.values()]
            drift.error = float(np.sqrt(np.max(shares, initial=0)))
        if not drift.ok:
            raise VerificationError(
                "drift-too-large",
                f"the {precision} model is too far from the float one: {drift.measures()}",
                fix="choose a higher precision, or raise max_drift (--max-drift)",
            )
        return drift


def measure_drift(
    reference: Model,
    candidate: Model,
    precision: str,
    inputs: Inputs | None = None,
    *,
    max_drift: float | None = None,
    candidate_file: os.PathLike[str] | None = None,
    target: Target = ONNX,
    provider: str | None = None,
) -> Drift:
    """Raise if `candidate`, of that `precision`, drifts from `reference` by over `max_drift`.

    `inputs` are as for `compare`. `candidate_file` says where the candidate is saved already,
    and `provider` where it is to run.
    """
    check_precision(precision, max_drift)
    with diagnostics.stage("measure drift"):
        theirs = with_fixed_noise(reference)
        ours = with_fixed_noise(candidate) if is_random(candidate) else candidate_file or candidate
        sessions = [target.open_session(theirs), target.open_session(ours, provider)]
        logits, random = _token_logits(reference), random_outputs(theirs)
        if random:
            name = reference.graph.outputs[min(random)].name
            message = f"the drift cannot be measured: the output {name!r} is random"
            raise VerificationError("cannot-compare", message)
        chosen = range(len(reference.graph.outputs)) if logits is None else [logits]
        meter = Meter(logits is not None)
        runs = [_choosing(session, chosen) for session in sessions]
        given = generate_inputs(reference) if inputs is None else given_inputs(reference, inputs)
        # The original may refuse generated inputs.
        usable = (feeds for _, feeds in given if _accepts(sessions[0], feeds, inputs is not None))
        for feeds in itertools.islice(usable, GENERATED_SETS if inputs is None else None):
            meter.add(runs, feeds)
    if not (count := meter.count):
        message = "the drift cannot be measured: there are no inputs that the model accepts"
        raise VerificationError("cannot-compare", message, fix="give inputs of your own")
    if meter.squares and not any(sums.any() for sums in meter.squares.values()):
        message = "the drift cannot be measured: the outputs hold no finite value but 0"
        raise VerificationError("cannot-compare", message, fix="give inputs of your own")
    kind = "generated input set" if inputs is None else "input set"
    basis = f"{count} {kind}s" if count > 1 else f"1 {kind}"
    basis += f", with {provider}" if provider else ""
    return meter.verdict(
        precision, max_drift, (weight_bytes(reference), weight_bytes(candidate)), basis
    )


def weight_bytes(*models: Model) -> int:
    return sum(ir.summarize(model)["weight_bytes"] for model in models)


def _token_logits(model: Model) -> int | None:
    """Which output scores the tokens of a vocabulary at each position, if one does."""
    for position, value in enumerate(model.graph.outputs):
        size = value.shape[2] if value.shape and len(value.shape) == 3 else None
        if value.name == "logits" and isinstance(size, int) and size >= _FEWEST_TOKENS:
            return position
    return None


def _choosing(session: ops.Session, positions: Iterable[int]) -> Callable[[Feeds], list[Array]]:
    return lambda feeds: list(map(session.run(feeds).__getitem__, positions))


def _accepts(session: ops.Session, feeds: Feeds, must: bool) -> bool:
    try:
        session.run(feeds)
    except OnnxsmithError:
        if must:
            raise
        return False
    return True


def _divergence(theirs: Array, ours: Array) -> Array:
    p, q = _log_softmax(theirs), _log_softmax(ours)
    return np.where(p == -np.inf, 0, np.exp(p) * (p - q)).sum(-1)


def _log_softmax(logits: Array) -> Array:
    shifted = logits.astype(np.float32) - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def _squares(theirs: object, ours: object) -> Array:
    """The sums of squared errors and of squared values. What is no float is right or wrong."""
    if isinstance(theirs, list) and isinstance(ours, list) and len(theirs) == len(ours):
        return sum(map(_squares, theirs, ours), np.zeros(2))
    if not isinstance(theirs, np.ndarray):
        return np.array([theirs != ours, 1.0])
    if not isinstance(ours, np.ndarray) or theirs.shape != ours.shape:
        return np.full(2, _squares(theirs, theirs)[1] or 1.0)  # all of it is wrong
    if not ir.DataType.from_numpy(theirs.dtype).is_floating_point():
        return np.array([np.sum(theirs != ours), theirs.size], float)
    a, b = theirs.astype(float), ours.astype(float)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.array([np.square((a - b)[~same]).sum(), np.square(a[np.isfinite(a)]).sum()])
