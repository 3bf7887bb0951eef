"""Conditions that the inputs must meet for the graph to stand for the model."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from onnxsmith.diagnostics import Location
from onnxsmith.sizes.scalars import Condition


class Cause(enum.Enum):
    MODEL = "the model's own code raises"
    TORCH = "an operator of PyTorch fails"
    EXPORT = "PyTorch may well run, but the graph would not give its result"


@dataclass(frozen=True)
class Check:
    """`cause` says what happens to inputs that break the condition."""

    condition: Condition
    reason: str
    location: Location | None
    cause: Cause
