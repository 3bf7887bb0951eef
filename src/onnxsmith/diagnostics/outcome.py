"""The numbers that a verification leaves behind, as plain data for callers and reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Difference:
    """How far one value is from its reference. `problem` says what is wrong, if anything is."""

    name: str
    type: str
    max_abs: float = 0.0
    # The largest error as a share of the reference's largest magnitude.
    max_rel: float = 0.0
    problem: str | None = None
    # How the values were compared, where that is not the plain test.
    note: str | None = None
    # Why the values show neither that it is right nor that it is wrong.
    doubt: str | None = None
    # Whether the reference has no finite element, so that agreeing with it says little.
    is_vacuous: bool = False
    # Between the two as flat vectors of their finite elements.
    cosine: float | None = None
    # The share of rows with the same argmax on the last axis, or for integers of equal elements.
    label_agreement: float | None = None

    @property
    def ok(self) -> bool:
        return self.problem is None


@dataclass(frozen=True)
class Trial:
    """One set of inputs: the difference in each output, or why the set was skipped."""

    label: str
    outputs: tuple[Difference, ...] = ()
    skipped: str | None = None
    # What went wrong other than in an output, such as the model failing to run.
    failure: str | None = None

    @property
    def problem(self) -> str | None:
        wrong = (f"output {d.name!r} {d.problem}" for d in self.outputs if not d.ok)
        return self.failure or next(wrong, None)

    @property
    def ok(self) -> bool:
        return self.problem is None

    @property
    def doubt(self) -> str | None:
        return next((f"output {d.name!r} {d.doubt}" for d in self.outputs if d.doubt), None)

    @property
    def agrees(self) -> bool:
        return self.ok and self.doubt is None


@dataclass
class Verification:
    """Every trial that was run. It is true if values were compared, and all of them agree."""

    trials: list[Trial] = field(default_factory=list)
    # Why nothing could be checked.
    unverified: str | None = None
    # The parts of the model that no trial has said anything about.
    gaps: list[str] = field(default_factory=list)
    # How the model was run, where that is not how its users run it.
    notes: list[str] = field(default_factory=list)
    # On a mismatch: the difference at each inner value in running order, and the first to matter.
    layers: list[Difference] = field(default_factory=list)
    first_difference: Difference | None = None
    # A folder with the least model and inputs that show the mismatch.
    reproducer: Path | None = None

    @property
    def compared(self) -> list[Trial]:
        return [trial for trial in self.trials if trial.skipped is None]

    @property
    def mismatch(self) -> Trial | None:
        return next((trial for trial in self.trials if not trial.ok), None)

    @property
    def inconclusive(self) -> str | None:
        """Why the model is not verified, although nothing was shown to differ."""
        doubts = [f"on {trial.label}, {trial.doubt}" for trial in self.trials if trial.doubt]
        return None if self.mismatch else next(iter(self.gaps + doubts), None)

    @property
    def ok(self) -> bool:
        return bool(self.compared) and self.mismatch is None and self.inconclusive is None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if trial := self.mismatch:
            return f"mismatch on {trial.label}: {trial.problem}"
        if not (compared := self.compared):
            return f"unverified: {self.unverified}"
        if self.inconclusive:
            return f"inconclusive: {self.inconclusive}"
        worst = max((d.max_abs for trial in compared for d in trial.outputs), default=0.0)
        skipped = len(self.trials) - len(compared)
        notes = {d.note for trial in compared for d in trial.outputs if d.note}
        return (
            f"verified on {len(compared)} input set{'s' * (len(compared) > 1)}"
            f"{f' ({skipped} skipped)' if skipped else ''}, largest error {worst:.2g}"
            + "".join(f" ({note})" for note in [*sorted(notes), *self.notes])
        )


@dataclass(frozen=True)
class DriftRecord:
    """What a lower precision changed. A layer's `max_rel` is the relative error of its input."""

    summary: str
    layers: list[Difference]
