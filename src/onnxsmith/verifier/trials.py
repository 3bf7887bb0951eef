"""Running a candidate on the inputs that a reference has answered."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from onnxsmith import diagnostics
from onnxsmith.diagnostics import (
    Difference,
    Level,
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

    `variants` gives the outputs of runs that round differently. `tolerances` has those that are
    not `tolerance`, by position. `random` maps the position of each output whose random numbers
    the candidate does not share to whether its sizes are random too.
    """

    label: str
    feeds: Feeds
    outputs: Sequence[Any]
    names: Sequence[str]
    variants: Callable[[], Sequence[Sequence[object]]] = tuple
    tolerance: Tolerance = field(default_factory=Tolerance)
    tolerances: Mapping[int, Tolerance] = field(default_factory=dict)
    random: Mapping[int, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.variants = functools.cache(self.variants)

    def check(
        self,
        candidate: Runner,
        fatal: tuple[type[Exception], ...] = (),
        inside: Inside | None = None,
    ) -> Trial:
        """An exception from `candidate` fails the trial, unless it is `fatal` to the whole work.

        Where the outputs alone do not settle it, the values `inside` both models are compared.
        """
        try:
            got = candidate(dict(self.feeds))
        except fatal:
            raise
        except Exception as error:
            return Trial(self.label, failure=f"the model fails to run: {reason(error)}")
        if len(got) != len(self.outputs):
            return Trial(self.label, failure=f"{len(got)} outputs, not {len(self.outputs)}")
        return self._settle(got, inside) if inside and not self.random else self.compare(got)

    def compare(self, got: Sequence[object]) -> Trial:
        return Trial(self.label, tuple(self.difference(*pair) for pair in enumerate(got)))

    def _settle(self, got: Sequence[object], inside: Inside) -> Trial:
        if (trial := replace(self, variants=tuple).compare(got)).agrees:
            return trial
        at_choices = self._compare_inside(got, inside(self, Cut.CHOICES))
        if at_choices and at_choices.agrees:
            return at_choices
        # Each operator may be nearly right in a model that is wrong, so only a doubt goes on.
        if (trial := self.compare(got)).agrees or not trial.ok:
            return trial
        return self._compare_inside(got, inside(self, Cut.EVERYWHERE)) or at_choices or trial

    def _compare_inside(self, got: Sequence[object], probed: Probed | None) -> Trial | None:
        """The verdict on `got` from a run that shows inner values, if that run has one."""
        if probed is None:
            return None
        if fault := fault_inside(probed):
            return fault
        steered, shown = probed
        # The values that were shown speak for the real run only if it ends as theirs did.
        if steered.compare(shown).doubt or not (trial := steered.compare(got)).agrees:
            return None
        note, pairs = "compared in steps", zip(trial.outputs, self.names)
        return Trial(self.label, tuple(replace(d, name=name, note=note) for d, name in pairs))

    def difference(self, position: int, got: object) -> Difference:
        name, want = self.names[position], self.outputs[position]
        tolerance = self.tolerances.get(position, self.tolerance)
        if position in self.random:
            want, got = (_zeros_like(value, self.random[position]) for value in (want, got))
            found = difference(name, want, got, tolerance)
            shown = format_value(self.outputs[position])
            return replace(found, type=shown, doubt="is random, so only its shape was compared")

        def variants() -> list[object]:
            return [run[position] for run in self.variants() if len(run) == len(self.outputs)]

        return difference(name, want, got, tolerance, variants)


class Cut(enum.Enum):
    """Where the reference goes on from the candidate's value, once that is compared with its own.

    Both then meet a tie or a threshold with the very same numbers, and rounding cannot build up.
    """

    CHOICES = "at the floats that a sort, a comparison or a rounding reads"
    EVERYWHERE = "at every float"


# The outputs and then the values at the cuts: from the steered reference, and from the candidate.
Probed: TypeAlias = tuple[Expected, Sequence[Any]]
Inside: TypeAlias = Callable[[Expected, Cut], Probed | None]


def fault_inside(probed: Probed | None) -> Trial | None:
    """A failed trial that names the first value to be wrong, if one is."""
    if probed is None:
        return None
    steered, shown = probed
    wrong = next((found for found in steered.compare(shown).outputs if not found.ok), None)
    if wrong is None:
        return None
    return Trial(steered.label, (wrong,), failure=f"{wrong.name} {wrong.problem}")


def _zeros_like(value: object, rank_only: bool) -> object:
    if isinstance(value, list):
        return [_zeros_like(item, rank_only) for item in value]
    array = np.asarray(value)
    return np.zeros([0] * array.ndim if rank_only else array.shape, array.dtype)


def reason(error: BaseException) -> str:
    """An exception in one line."""
    if isinstance(error, OnnxsmithError):
        return shorten(error.diagnostics[0].message, 300)
    return format_value(error)


def is_hang_or_crash(error: BaseException) -> bool:
    """Whether the runtime's process had to be ended, or died. A mere refusal is neither."""
    if not isinstance(error, OnnxsmithError):
        return False
    return error.code == "runtime-limit" or reason(error).startswith("ONNX Runtime crashed")


def expect(
    label: str,
    feeds: Feeds,
    reference: Runner,
    names: Sequence[str] = (),
    alike: Sequence[Runner] = (),
    **options: Any,
) -> Expected:
    """Run `reference`. Its sensitivity is how far it moves when its float inputs are rounded."""

    def variants() -> list[Sequence[object]]:
        runs = []
        for up in (False, True):
            arrays = {k: coarsened(v, up) for k, v in feeds.items() if isinstance(v, np.ndarray)}
            with suppress(Exception):
                runs.append(reference({**feeds, **arrays}))
        for run in alike:
            with suppress(Exception):
                runs.append(run(dict(feeds)))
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
    inside: Inside | None = None,
    always_empty: Container[int] = (),
) -> tuple[Verification, Expected | None]:
    """Check each input set until `enough` are compared. Also returns the first that differs.

    The outputs at the positions `always_empty` have no values to compare, whatever the inputs.
    """
    verification, failed = Verification(), None
    hang_or_crash: Exception | None = None
    tell = diagnostics.progress()
    for label, feeds in inputs:
        tell(label)
        try:
            expected = ask(label, feeds)
        except Exception as error:
            if hang_or_crash is None and is_hang_or_crash(error):
                hang_or_crash = error
            verification.trials.append(Trial(label, skipped=f"rejected: {reason(error)}"))
            continue
        verification.trials.append(trial := expected.check(candidate, inside=inside))
        failed = failed or (None if trial.ok else expected)
        verification.gaps = [
            f"output {found[0].name!r} had no finite value to compare"
            for position, found in enumerate(zip(*(t.outputs for t in verification.compared)))
            if position not in always_empty and all(each.is_vacuous for each in found)
        ]
        if enough and len(verification.compared) >= enough and (failed or not verification.gaps):
            break
    # Other generated inputs can stand in for such a set, but none can for a given one.
    if hang_or_crash and (enough is None or not verification.compared):
        raise hang_or_crash
    if not verification.compared:
        first = next((trial.skipped for trial in verification.trials), "missing")
        verification.unverified = f"every input set is {first}"
    return verification, failed


def warn_if_inconclusive(verification: Verification, fix: str) -> None:
    if why := verification.inconclusive:
        message = f"nothing was shown to be wrong, but {why}"
        diagnostics.report("inconclusive", message, level=Level.WARNING, fix=fix)
