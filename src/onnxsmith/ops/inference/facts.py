"""Equalities between sizes that an operator relies on. The tracer listens for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from onnxsmith.ir import Dim, dims


class Equality(NamedTuple):
    left: Dim
    right: Dim
    or_one: bool  # from broadcasting, where either side may be 1 instead


_heard: ContextVar[list[Equality] | None] = ContextVar("equalities", default=None)


@contextmanager
def listening() -> Iterator[list[Equality]]:
    heard: list[Equality] = []
    token = _heard.set(heard)
    try:
        yield heard
    finally:
        _heard.reset(token)


def unify(left: Dim, right: Dim) -> Dim:
    """Of two sizes that must be equal for the operator to run, the better known one."""
    _tell(left, right, False)
    unknown = getattr(left, "anonymous", False) and not getattr(right, "anonymous", False)
    return right if isinstance(right, int) or unknown else left


def broadcast(left: Dim, right: Dim) -> Dim:
    if left != 1 and right != 1:
        _tell(left, right, True)
    return dims.broadcast(left, right)


def _tell(left: Dim, right: Dim, or_one: bool) -> None:
    if left != right and (heard := _heard.get()) is not None:
        heard.append(Equality(left, right, or_one))
