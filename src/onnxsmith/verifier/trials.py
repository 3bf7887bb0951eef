"""Running a candidate on the inputs that a reference has answered."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from onnxsmith.diagnostics import (
    Difference,
    OnnxsmithError,
    Trial,
    Verification,
    format_value,
    shorten,
)
from onnxsmith.verifier.tolerance import Tolerance, coarsened, difference

Feeds: TypeAlias = Mapping[str, Any]
Runner: TypeAlias = Callable[[dict[str, Any]], Sequence[Any]]


@dataclass
class Expected:
    """What a reference answers to `feeds`.

    `variants` gives the outputs of runs that round differently. `random` maps the position of each
    random output to whether its sizes are random too.
    """

    label: str
    feeds: Feeds
    outputs: Sequence[Any]
    names: Sequence[str]
    variants: Callable[[], Sequence[Sequence[Any]]] = tuple
    tolerance: Tolerance = field(default_factory=Tolerance)
    random: Mapping[int, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.variants = functools.cache(self.variants)

    def check(
        self, candidate: Runner, fatal: tuple[type[Exception], ...] = (MemoryError,)
    ) -> Trial:
        """An exception from `candidate` fails the trial, unless it is `fatal` to the whole work."""
        try:
            got = candidate(dict(self.feeds))
        except fatal:
            raise
        except Exception as error:
            return Trial(self.label, failure=f"the model fails to run: {reason(error)}")
        if len(got) != len(self.outputs):
            return Trial(self.label, failure=f"{len(got)} outputs, not {len(self.outputs)}")
        return Trial(self.label, tuple(self.difference(*pair) for pair in enumerate(got)))

    def difference(self, position: int, got: Any) -> Difference:
        name, want = self.names[position], self.outputs[position]
        if position in self.random:
            want, got = (_outline(value, self.random[position]) for value in (want, got))
            found = difference(name, want, got, self.tolerance)
            shown = format_value(self.outputs[position])
            return replace(found, type=shown, note="random: type and shape only")

        def variants() -> list[Any]:
            return [run[position] for run in self.variants() if len(run) == len(self.outputs)]

        return difference(name, want, got, self.tolerance, variants)


def _outline(value: Any, rank_only: bool) -> Any:
    if isinstance(value, list):
        return [_outline(item, rank_only) for item in value]
    value = np.asarray(value)
    return np.zeros([0] * value.ndim if rank_only else value.shape, value.dtype)


def reason(error: BaseException) -> str:
    """An exception in one line."""
    if isinstance(error, OnnxsmithError):
        return shorten(error.diagnostics[0].message, 300)
    return format_value(error)


def expect(
    label: str, feeds: Feeds, reference: Runner, names: Sequence[str] = (), **options: Any
) -> Expected:
    """Run `reference`. Its sensitivity is how far it moves when its float inputs are rounded."""

    def variants() -> list[Sequence[Any]]:
        runs = []
        for up in (False, True):
            arrays = {k: coarsened(v, up) for k, v in feeds.items() if isinstance(v, np.ndarray)}
            with suppress(Exception):
                runs.append(reference({**feeds, **arrays}))
        return runs

    outputs = reference(dict(feeds))
    names = names or [str(position) for position in range(len(outputs))]
    return Expected(label, feeds, outputs, names, variants, **options)


def verify(
    reference: Runner,
    candidate: Runner,
    inputs: Iterable[Feeds],
    *,
    rtol: float | None = None,
    atol: float | None = None,
) -> Verification:
    """Compare two functions, each from a dict of arrays to a list of arrays.

    An input set that `reference` rejects is skipped and counted.
    """
    labelled = ((f"input set {number}", feeds) for number, feeds in enumerate(inputs))
    ask = functools.partial(expect, reference=reference, tolerance=Tolerance(rtol, atol))
    return run_trials(labelled, ask, candidate)[0]


def run_trials(
    inputs: Iterable[tuple[str, Feeds]],
    ask: Callable[[str, Feeds], Expected],
    candidate: Runner,
    enough: int | None = None,
) -> tuple[Verification, Expected | None]:
    """Check each input set until `enough` are compared. Also returns the first that differs."""
    verification, failed = Verification(), None
    for label, feeds in inputs:
        try:
            expected = ask(label, feeds)
        except Exception as error:
            verification.trials.append(Trial(label, skipped=f"rejected: {reason(error)}"))
            continue
        verification.trials.append(trial := expected.check(candidate))
        failed = failed or (None if trial.ok else expected)
        if len(verification.compared) == enough:
            break
    if not verification.compared:
        first = next((trial.skipped for trial in verification.trials), "missing")
        verification.unverified = f"every input set is {first}"
    return verification, failed
