"""Answering what Python and torch ask about symbolic numbers.

A bool is a branch. A number with few values is a branch for each. Any other number that must be
plain is specialized to the example's value, and the trace is then refused or made with fewer axes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable

import numpy as np

from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.rewriting import subscripting
from onnxsmith.exporter.capture.python.builtin_patches import BuiltinPatches
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.proxies.numbers import from_torch, to_torch
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.tensors import Array
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Scalar, Truth

_FEW = 16  # values of a number, for each of which the model may be traced
_BEYOND_MEMORY = 1 << 48  # no tensor has an axis this long


class SizeQuestions:
    def __init__(self, recorder: Recorder, branches: Branches, builtins: BuiltinPatches) -> None:
        self._recorder, self._branches, self._builtins = recorder, branches, builtins
        self._shape_env, self._origins = recorder.shape_env, recorder.origins
        self.formulas = recorder.record.formulas
        self._unskippable: set[Condition] = set()
        self._split: dict[Scalar, tuple[list[Condition], int]] = {}  # a number's value on a path

    def decide(self, condition: Condition) -> bool:
        return self._branches.decide(condition)

    def divisor(self, dim: SymbolicDim) -> Dim:
        is_models_branch = self._shape_env.path.sides and not self._origins.decomposing
        return self.split(dim) if is_models_branch else dim

    def limit(self, number: Dim, largest: int) -> None:
        """Make it an input check that a number stays small enough for the graph's arithmetic."""
        fits = self.formulas.compare("ge", largest, number)
        if not self._shape_env.from_data(fits) and _fails_only_beyond_memory(fits):
            return  # as for a logarithm of a size
        reason = "a Python int would outgrow the graph's 64 bits"
        is_certain = self._shape_env.on_example() and not self._shape_env.from_data(fits)
        if is_certain and not self._shape_env.hint(fits):
            raise self._origins.error("unsupported-type", reason, "make the axis static")
        self._recorder.require(fits, reason, self._origins.here(), Cause.EXPORT)

    def specialize(self, scalar: Scalar) -> float:
        """Python needs a plain number. If the size can vary, the export will fail at its end."""
        shape_env = self._shape_env
        shape_env.examined.update(scalars.free_symbols(scalar))
        if isinstance(fixed := shape_env.numbering(about=scalar).scalar(scalar), int | float):
            return fixed
        if self._builtins.patch_asker(sys._getframe(1), for_number=True):
            raise Restart(Reason.PATCHED_BUILTIN)
        is_few = isinstance(scalar, SymbolicDim) and self._values(scalar) is not None
        if not is_few:  # rewritten code can index a list by it
            self._branches.rewrites.restart_with(subscripting(sys._getframe(1)))
        if shape_env.from_data(scalar):
            raise self._origins.error(
                "frozen-size",
                "a number that depends on tensor data is needed as a plain Python number",
                fix="keep it a tensor or the result of .item()",
            )
        if isinstance(scalar, SymbolicDim) and isinstance(number := self.split(scalar), int):
            return number
        self._shape_env.specialized.append((scalar, self._origins.here()))
        return shape_env.hint(scalar)

    def split(self, scalar: SymbolicDim) -> Dim:
        """A dim that has only a few values on this path is made plain, with a branch for each."""
        shape_env = self._shape_env
        for value in sorted(self._values(scalar) or (), reverse=True):
            if to_torch(scalars.is_zero(scalar - value)):
                self._split[scalar] = list(shape_env.path.sides), value
                return value
        return scalar

    def _values(self, scalar: SymbolicDim) -> Iterable[int] | None:
        if self._shape_env.from_data(scalar) or self._shape_env.specialized:
            return None
        return self._shape_env.numbering(about=scalar).values(scalar, _FEW)

    def on_path(self, scalar: Scalar) -> Scalar:
        """The scalar, or its value if `split` has given it one on this path."""
        if not self._split or scalar not in self._split:
            return scalar
        path, value = self._split[scalar]
        return value if self._shape_env.path.sides[: len(path)] == path else scalar

    def as_array(self, size: torch.SymInt) -> Callable[..., Array]:
        """`__array__`, for a size that `split` has made plain. To NumPy, any other is an object."""
        if not isinstance(number := self.on_path(from_torch(size)), int):
            raise AttributeError("__array__")
        return lambda dtype=None, copy=None: np.array(number, dtype)

    def operands(self, operands: list[Scalar]) -> list[Scalar]:
        """What arithmetic on symbolic numbers is to work with."""
        if len(operands) == 2:  # two axes with one name cancel here, and leave no other mark
            first, second = map(dims.symbols_of, operands)
            self._shape_env.examined.update(symbol for symbol in first if symbol in second)
        return [self.on_path(operand) for operand in operands]

    def answer(self, condition: Condition, default: bool) -> bool:
        """Torch asks about a special case, and can do without it or else will `expect` more."""
        if condition in self._unskippable:
            return self.decide(condition)
        self._shape_env.skipped.append(condition)
        return default

    def expect(self, condition: Condition) -> bool:
        """Torch, or the model through `torch._check`, insists on a condition."""
        shape_env = self._shape_env
        skipped, self._shape_env.skipped = self._shape_env.skipped, []
        symbols = set(scalars.leaves(condition))
        doubts = {c for c in skipped if _is_equation(c) and symbols.issuperset(scalars.leaves(c))}
        if doubts and not shape_env.is_impossible(scalars.opposite(condition)):
            self._unskippable |= doubts  # as in broadcasting: equal sizes, unless one is 1
            raise Restart(Reason.SPECIAL_CASE)
        certain = shape_env.on_example() and not shape_env.from_data(condition)
        if not shape_env.hint(condition) and (certain or shape_env.is_impossible(condition)):
            if not shape_env.is_impossible(condition):  # torch raises here, and not at other sizes
                for error in (RuntimeError, IndexError):
                    self._recorder.handlers.check_failure(error, "one of torch's checks")
            return False
        self._recorder.require(condition, "PyTorch checks this", self._origins.here(), Cause.TORCH)
        return True


def _fails_only_beyond_memory(truth: Truth) -> bool:
    breach = scalars.negation(truth)
    if not isinstance(breach, scalars.Comparison):
        return False
    least = -dims.constant_term(breach.gap)
    return least >= _BEYOND_MEMORY and type(dims.atom_of(breach.gap + least)) is dims.Symbol


def _is_equation(condition: Condition) -> bool:
    return isinstance(condition, scalars.Comparison) and condition.relation == "=="
