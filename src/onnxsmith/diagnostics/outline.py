"""A model as a report shows it, in plain data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple


class Table(NamedTuple):
    headers: tuple[str, ...]
    rows: Sequence[Sequence[str]]


class Operand(NamedTuple):
    """A value that a step reads or makes. `step` is the number of the step that makes it."""

    name: str
    type: str
    step: int | None = None


class Step(NamedTuple):
    number: int
    operator: str
    attributes: str
    inputs: list[Operand]
    outputs: list[Operand]


@dataclass
class Module:
    """Steps and submodules, in running order. The totals include those of the submodules."""

    name: str
    items: list[Step | Module] = field(default_factory=list)
    nodes: int = 0
    weight_bytes: int = 0


class Outline(NamedTuple):
    name: str
    tables: list[Table]
    root: Module
