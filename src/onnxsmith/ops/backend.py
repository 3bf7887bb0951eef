"""What the graph, pattern and eager back ends have in common."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextvars import Token
from typing import Any, Self

from onnxsmith.ir.backend import active_backend
from onnxsmith.ops.opsets import Op
from onnxsmith.ops.python_operators import apply_operator


class Backend(ABC):
    """Inside `with backend:`, operator calls come here."""

    _tokens: tuple[Token[Backend | None], ...] = ()

    @abstractmethod
    def call(
        self,
        operator: Op,
        inputs: list[object],
        attributes: dict[str, object],
        outputs: int | None,
    ) -> Sequence[object]:
        """Handle a call. Inputs are as the caller wrote them, literals included."""

    def operator(self, name: str, *operands: object) -> Any:
        """Handle a Python operator, named as in the `operator` module."""
        with self:
            return apply_operator(name, *operands)

    def __enter__(self) -> Self:
        self._tokens += (active_backend.set(self),)
        return self

    def __exit__(self, *exception: object) -> None:
        *rest, token = self._tokens
        self._tokens = tuple(rest)
        active_backend.reset(token)
