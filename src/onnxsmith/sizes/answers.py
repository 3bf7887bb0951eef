"""The three answers to "can these conditions hold?"."""

from __future__ import annotations

import enum
from typing import TypeAlias

from onnxsmith.ir.dims import Symbol


class Outcome(enum.Enum):
    IMPOSSIBLE = "proved to hold for no sizes"
    UNKNOWN = "neither met nor refuted"


Witness: TypeAlias = dict[Symbol, int]
Answer: TypeAlias = Witness | Outcome
