"""How far a model of lower precision is from its float original, in the terms of its task."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import OnnxsmithError, VerificationError
from onnxsmith.diagnostics.diagnostic import printable
from onnxsmith.ir import Model, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.targets import ONNX, Target
from onnxsmith.targets.precisions import check_precision
from onnxsmith.verifier.comparison import GENERATED_SETS, given_inputs
from onnxsmith.verifier.decoding import needs_stepper, score_tokens, vocabulary_size
from onnxsmith.verifier.equivalence import Inputs
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.randomness import is_random, random_outputs, with_fixed_noise
from onnxsmith.verifier.trials import Feeds

# The defaults of `max_drift`: in nats for a language model, and else as a share of an output.
KL_LIMITS = {"fp16": 0.01, "int8": 0.05, "int4": 0.75}
ERROR_LIMITS = {"fp16": 0.02, "int8": 0.1, "int4": 0.5}
_LABEL_NAMES = ("logit", "prob")
_ENOUGH_ROWS = 16
_TOKENS_AT_ONCE = 16  # their temporaries stay in the processor's cache


@dataclass
class Drift:
    """A language model has a `kl` and a `top1`. Any other has an `error`, and with it the `top1`
    agreement of its labels or the mean `cosine` of its vectors, where it has such an output.

    `weight_bytes` are the float model's and the new one's. `widened` names the layers that were
    kept wider, to stay within the `limit`.
    """

    precision: str
    limit: float
    basis: str
    weight_bytes: tuple[int, int]
    kl: float | None = None
    top1: float | None = None
    error: float | None = None
    cosine: float | None = None
    widened: list[str] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        figure = self.error if self.kl is None else self.kl
        return self.limit == math.inf or (figure is not None and figure <= self.limit)

    def allowed_share(self) -> float:
        """The share of the present `Meter.harm` that the limit allows."""
        return (self.limit / self.error) ** 2 if self.error else self.limit / (self.kl or 1)

    def require_ok(self) -> None:
        if self.ok:
            return
        message = f"the {self.precision} model is too far from the float one: {self.measures()}"
        if self.widened:
            message += f", even with {len(self.widened)} of its layers kept wider"
        fix = "give calibration data, choose a higher precision, or raise max_drift (--max-drift)"
        raise VerificationError("drift-too-large", message, fix=fix)

    def __str__(self) -> str:
        sizes = " -> ".join(f"{size / 1e6:.4g}" for size in self.weight_bytes)
        line = f"{self.precision}: {sizes} MB, {self.measures()}"
        return f"{line}\nkept wider: {printable(', '.join(self.widened))}" if self.widened else line

    def measures(self) -> str:
        limit = f"(limit {self.limit:g})"
        if self.kl is not None:
            figures = f"KL divergence {self.kl:.2g} {limit} and top-1 agreement {self.top1:.1%}"
        else:
            figures = f"relative error {self.error:.2g} {limit}"
            if self.top1 is not None:
                figures += f" and label agreement {self.top1:.1%}"
            if self.cosine is not None:
                figures += f" and mean cosine {self.cosine:.4f}"
        return f"{figures} on {self.basis}"


@dataclass
class Meter:
    """Adds up how the outputs of two models differ. A language model's only one is its logits.

    `labels` and `vectors` are the positions of outputs that hold those along their last axis.
    """

    is_language: bool
    labels: int | None = None
    vectors: int | None = None
    count: int = 0  # tokens, or else inputs
    divergences: list[Array] = field(default_factory=list)
    agreements: list[Array] = field(default_factory=list)
    cosines: list[Array] = field(default_factory=list)
    squares: dict[int, Array] = field(default_factory=dict)  # of errors and values, by output

    @np.errstate(all="ignore")
    def add(self, theirs: Sequence[Array], ours: Sequence[Array]) -> None:
        if self.is_language:
            self._add_tokens(*(x[0].reshape(-1, x[0].shape[-1]) for x in (theirs, ours)))
            return
        self.count += len(theirs[0]) if getattr(theirs[0], "ndim", 0) > 1 else 1
        for position, (a, b) in enumerate(zip(theirs, ours)):
            self.squares[position] = self.squares.get(position, 0) + _squares(a, b)
            if position == self.labels and a.shape == b.shape:
                self.agreements.append(np.ravel(a.argmax(-1) == b.argmax(-1)))
            if position == self.vectors and a.shape == b.shape:
                a, b = a.astype(float), b.astype(float)
                lengths = np.linalg.norm(a, axis=-1) * np.linalg.norm(b, axis=-1)
                self.cosines.append((np.vecdot(a, b) / lengths)[lengths > 0])

    def figure(self) -> float:
        """What `max_drift` limits."""
        if self.is_language:
            return max(float(np.concatenate(self.divergences).mean()), 0.0)
        shares = [a / max(b, np.finfo(float).tiny) for a, b in self.squares.values()]
        return float(np.sqrt(np.max(shares, initial=0)))

    def top1(self) -> float | None:
        return _mean(self.agreements)

    def harm(self) -> float:
        """The figure in a form in which independent errors add up."""
        figure = self.figure() if self.is_language else self.figure() ** 2
        return figure if math.isfinite(figure) else 1e30

    def _add_tokens(self, theirs: Array, ours: Array) -> None:
        self.count += len(theirs)
        self.agreements.append(theirs.argmax(-1) == ours.argmax(-1))
        for start in range(0, len(theirs), _TOKENS_AT_ONCE):
            part = slice(start, start + _TOKENS_AT_ONCE)
            self.divergences.append(_divergence(theirs[part], ours[part]))


class Reference:
    """The results of float `models` on `calls`, or on generated inputs, to compare others with.

    Two models are an encoder and its decoder. `source` says in a few words what the calls are.
    """

    def __init__(
        self,
        models: Sequence[Model],
        calls: Sequence[Feeds] | None,
        target: Target = ONNX,
        source: str = "",
    ) -> None:
        self._models, self._target = [with_fixed_noise(model) for model in models], target
        self._source = ", generated" if calls is None else source
        outputs = models[-1].graph.outputs
        if random := random_outputs(self._models[-1]):
            raise _unmeasurable(f"the output {outputs[min(random)].name!r} is random", None)
        self._is_language = vocabulary_size(models[-1]) is not None
        self._is_language |= any(needs_stepper(models, call) for call in calls or ())
        sessions = [target.open_session(model) for model in self._models]
        self.calls: list[Feeds] = []
        self._results: list[Sequence[Array]] = []
        generated = (feeds for _, feeds in generate_inputs(models[0]))
        for call in generated if calls is None else calls:
            try:
                self._results.append(self._run(sessions, call))
            except OnnxsmithError:
                if calls is not None:
                    raise
                continue  # the original may refuse generated inputs
            self.calls.append(call)
            if calls is None and len(self.calls) == GENERATED_SETS:
                break
        if not self.calls:
            raise _unmeasurable("there are no inputs that the model accepts")

    def is_scant(self) -> bool:
        """Whether the first output has too few rows for a share of them to mean much."""
        shapes = [getattr(results[0], "shape", ()) for results in self._results]
        rows = (math.prod(shape[:-1] if self._is_language else shape[:-1][:1]) for shape in shapes)
        return sum(rows) < _ENOUGH_ROWS

    def compare(
        self,
        candidates: Sequence[Model | os.PathLike[str]],
        most_calls: int | None = None,
        provider: str | None = None,
    ) -> Meter:
        fixed = (with_fixed_noise(x) if isinstance(x, Model) else x for x in candidates)
        sessions = [self._target.open_session(model, provider) for model in fixed]
        outputs = self._models[-1].graph.outputs
        meter = Meter(self._is_language, labels := _labels(outputs))
        meter.vectors = _vectors(outputs) if labels is None else None
        for call, results in itertools.islice(zip(self.calls, self._results), most_calls):
            meter.add(results, self._run(sessions, call))
        return meter

    def measure(
        self,
        candidates: Sequence[Model],
        files: Sequence[os.PathLike[str]] | None,
        precision: str,
        max_drift: float | None,
        provider: str | None = None,
    ) -> Drift:
        """The drift of `candidates`, which are run from their `files` if they are saved."""
        runnable = candidates if not files or any(map(is_random, candidates)) else files
        meter = self.compare(runnable, provider=provider)
        if meter.squares and not any(sums.any() for sums in meter.squares.values()):
            raise _unmeasurable("the outputs hold no finite value but 0")
        unit = "token" if meter.is_language else "input"
        basis = f"{meter.count} {unit}{'s' if meter.count != 1 else ''}{self._source}"
        basis += f", with {provider}" if provider else ""
        default = (KL_LIMITS if meter.is_language else ERROR_LIMITS)[precision]
        sizes = weight_bytes(*self._models), weight_bytes(*candidates)
        drift = Drift(precision, default if max_drift is None else max_drift, basis, sizes)
        drift.top1, drift.cosine = meter.top1(), _mean(meter.cosines)
        if meter.is_language:
            drift.kl = meter.figure()
        else:
            drift.error = meter.figure()
        return drift

    def _run(self, sessions: Sequence[ops.Session], call: Feeds) -> Sequence[Array]:
        if needs_stepper(self._models, call):
            return [score_tokens(sessions, call)]
        results = sessions[0].run(call)
        return [results[sessions[0].output_names.index("logits")]] if self._is_language else results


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
    calls = None if inputs is None else [feeds for _, feeds in given_inputs(reference, inputs)]
    files = [candidate_file] if candidate_file else None
    with diagnostics.stage("measure drift"):
        floats = Reference([reference], calls, target)
        drift = floats.measure([candidate], files, precision, max_drift, provider)
    drift.require_ok()
    return drift


def weight_bytes(*models: Model) -> int:
    return sum(ir.summarize(model)["weight_bytes"] for model in models)


def _labels(outputs: Sequence[Value]) -> int | None:
    """Which output scores classes: one that is named so, or that a last linear layer makes."""
    for position, value in enumerate(outputs):
        node = value.producer()
        is_named = any(word in (value.name or "") for word in _LABEL_NAMES) and value.rank in (2, 3)
        is_last = node and node.op_type in ("Gemm", "LogSoftmax", "Softmax") and value.rank == 2
        if _is_wide(value) and (is_named or (is_last and len(outputs) == 1)):
            return position
    return None


def _vectors(outputs: Sequence[Value]) -> int | None:
    """Which output holds embeddings: one for each input, or else one for each token."""
    ranked = (i for rank in (2, 3) for i, x in enumerate(outputs) if x.rank == rank and _is_wide(x))
    return next(ranked, None)


def _is_wide(value: Value) -> bool:
    size = value.shape[-1] if value.shape else None
    return (
        isinstance(size, int) and size > 1 and bool(value.dtype and value.dtype.is_floating_point())
    )


def _mean(parts: Sequence[Array]) -> float | None:
    return float(np.concatenate(parts).mean()) if any(part.size for part in parts) else None


def _unmeasurable(reason: str, fix: str | None = "give inputs of your own") -> VerificationError:
    return VerificationError("cannot-compare", f"the drift cannot be measured: {reason}", fix=fix)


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
