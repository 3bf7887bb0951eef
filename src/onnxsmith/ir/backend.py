"""The active back end, which decides whether `op.Add(x, 1)` and `x + 1` build, match or compute."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from onnxsmith.diagnostics import BuildError

# An `onnxsmith.ops.Backend`, or None outside every builder.
active_backend: ContextVar[Any] = ContextVar("active_backend", default=None)


def _operator(name: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operand, *others: object) -> Any:
        operands = (*others, self) if reflected else (self, *others)
        return self._backend().operator(name, *operands)

    return method


class Operand:
    """Gives a tensor-like object Python's operators. `==` stays identity: use `op.Equal`."""

    __slots__ = ()
    __array_ufunc__ = None  # so that `array + value` comes here

    def _backend(self) -> Any:
        if (backend := active_backend.get()) is None:
            raise BuildError("no-builder", "an operator was used on a value outside every builder")
        return backend

    __add__ = _operator("add")
    __radd__ = _operator("add", True)
    __sub__ = _operator("sub")
    __rsub__ = _operator("sub", True)
    __mul__ = _operator("mul")
    __rmul__ = _operator("mul", True)
    __truediv__ = _operator("truediv")
    __rtruediv__ = _operator("truediv", True)
    __floordiv__ = _operator("floordiv")
    __rfloordiv__ = _operator("floordiv", True)
    __mod__ = _operator("mod")
    __rmod__ = _operator("mod", True)
    __pow__ = _operator("pow")
    __rpow__ = _operator("pow", True)
    __matmul__ = _operator("matmul")
    __rmatmul__ = _operator("matmul", True)
    __and__ = _operator("and")
    __rand__ = _operator("and", True)
    __or__ = _operator("or")
    __ror__ = _operator("or", True)
    __xor__ = _operator("xor")
    __rxor__ = _operator("xor", True)
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
    __lshift__ = _operator("lshift")
    __rlshift__ = _operator("lshift", True)
    __rshift__ = _operator("rshift")
    __rrshift__ = _operator("rshift", True)
    __pos__ = _operator("pos")
    __neg__ = _operator("neg")
    __abs__ = _operator("abs")
    __invert__ = _operator("invert")
    __getitem__ = _operator("getitem")
    __iter__ = None  # without this, Python would iterate through __getitem__ for ever


class Comparable(Operand):
    """A tensor as scripts see it, whose `==` and `!=` compare elements."""

    __slots__ = ()
    __eq__, __ne__ = _operator("eq"), _operator("ne")
    __hash__ = object.__hash__

    def _stand_in(self) -> Any:
        """The value or array that a graph builder takes in this tensor's place."""
        raise NotImplementedError
