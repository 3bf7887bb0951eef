"""Where the tracer asks what the model's Python does with a traced value."""

from __future__ import annotations

import sys
from types import CodeType, FrameType

from onnxsmith.diagnostics import ExportError, Location
from onnxsmith.exporter.capture.control.branching import MOST_PATHS, Branches
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.builtin_patches import BuiltinPatches
from onnxsmith.exporter.capture.python.call_graph import named_by_frame
from onnxsmith.exporter.capture.python.handlers import Handlers
from onnxsmith.exporter.capture.python.identity import line_with_identity_of_sizes
from onnxsmith.exporter.capture.python.lookups import numbers_in_keys
from onnxsmith.exporter.capture.python.texts import Texts
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.signals import Abort, Reason, Restart
from onnxsmith.exporter.capture.specialization import SizeQuestions
from onnxsmith.exporter.proxies.numbers import Number, Size, from_torch, to_torch
from onnxsmith.exporter.torch_internals import insist, torch, untraced
from onnxsmith.ir import Origin, SymbolicDim
from onnxsmith.sizes.scalars import Condition, Scalar, Truth, opposite

_OPERATORS = "torch.fx.experimental.sym_node"  # which has the comparisons of SymInt and SymFloat
_OVERRIDING = ("onnxsmith.exporter.capture.", "onnxsmith.exporter.operators.overrides.")
_TAKE_CONDITIONS = {"_check", "cond", "while_loop"}


class Watcher:
    def __init__(
        self,
        recorder: Recorder,
        memory: Memory,
        branches: Branches,
        sizes: SizeQuestions,
        builtins: BuiltinPatches,
        handlers: Handlers,
    ) -> None:
        self._shape_env, self._origins = recorder.shape_env, recorder.origins
        self._memory, self._branches, self._sizes = memory, branches, sizes
        self._builtins, self._handlers, self._texts = builtins, handlers, Texts()
        self._met: dict[int, CodeType] = {}
        self._compared: dict[Condition, Origin] = {}

    @property
    def comparisons(self) -> dict[Condition, Origin]:
        """Those of sizes that the model's code made, and never branched on."""
        asked = self._branches.asked
        return {c: o for c, o in self._compared.items() if asked.isdisjoint((c, opposite(c)))}

    def meet(self, frame: FrameType) -> None:
        """Take in code that calls torch, since not all of it is found by reading the model."""
        if id(frame.f_code) in self._met:
            return
        builtins, is_late = self._builtins, False
        for caller in frames.outwards(frame):
            code = caller.f_code
            if id(code) in self._met or code is self._handlers.outermost:
                break
            self._met[id(code)] = code
            if frames.is_models(caller):
                is_late |= builtins.prepare_running(caller)
                builtins.prepare_functions(named := named_by_frame(caller))
                self._branches.watch(named)
                if self._shape_env.example or "item" in code.co_names:
                    _refuse_identity_of_sizes(code)
        if is_late:
            raise Restart(Reason.PATCHED_BUILTIN)
        self.check_bools()

    def check_bools(self) -> None:
        """Start again if code with an `is` has turned up after a symbolic bool was given out."""
        if self._branches.gave_symbolic_bool and self._builtins.tests_identity:
            self._branches.gave_symbolic_bool = False
            raise Restart(Reason.PLAIN_BOOLS)

    def compared(self, truth: Truth, frame: FrameType) -> Truth:
        """The result of a comparison, which `frame` has asked a symbolic number for."""
        if isinstance(truth, bool) or frames.module_of(frame) != _OPERATORS:
            return truth
        while frame.f_back and frames.module_of(frame) == _OPERATORS:
            frame = frame.f_back
        if not frames.is_models(frame):
            return truth
        if truth not in self._compared and not self._shape_env.from_data(truth):
            self._compared[truth] = self._origins.here()
        return self._handed_over(truth, frame)

    def hand_over(self, number: Number) -> Number:
        """The result of `item` or `tolist`, for the code that called it."""
        if not isinstance(number, torch.SymBool):
            return number
        callers = frames.outwards(sys._getframe())
        caller = next(f for f in callers if not frames.module_of(f).startswith(_OVERRIDING))
        return to_torch(self._handed_over(from_torch(number), caller))

    def _handed_over(self, truth: Condition, frame: FrameType) -> Truth:
        """Only a plain bool can be `True`, so a model that has an `is` gets one, by a branch."""
        if not frames.is_models(frame) or not _TAKE_CONDITIONS.isdisjoint(frame.f_code.co_names):
            return truth
        if self._builtins.tests_identity:
            return self._branches.decide(truth)
        self._branches.gave_symbolic_bool = True
        return truth

    def number_for_text(self, scalar: Scalar) -> float | None:
        """The plain number, or None if its text is only reported."""
        if self._texts.is_only_reported(sys._getframe(1)):
            return None
        if isinstance(scalar, Condition):
            return bool(to_torch(scalar))
        if isinstance(scalar, SymbolicDim) and (numbers := _numbers_in_keys()):
            return _one_of(to_torch(scalar), numbers)
        return self._sizes.specialize(scalar)

    def plain_number(self, scalar: Scalar) -> float:
        """A number that only goes through `%` into a message need not be specialized."""
        if self._texts.is_only_reported(sys._getframe(1), of_percent=True):
            return self._shape_env.hint(scalar)
        return self._sizes.specialize(scalar)

    def check_failure(self, error: type[Exception], what: str) -> None:
        self._handlers.check_failure(error, what)

    def tensor_text(self, tensor: torch.Tensor, spec: str | None) -> str | None:
        """The real text, or None if it is only reported."""
        if self._texts.is_only_reported(sys._getframe(1)):
            return None
        if (value := self._memory.value_of(tensor)) is None:
            is_integer = not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
            if spec == "" and tensor.ndim == 0 and is_integer and _numbers_in_keys():
                return format(tensor.item())
            message = "a tensor that depends on the inputs is made text, and the model uses that"
            raise self._origins.error("escaped-tensor", message, "test the tensor itself")
        with untraced():
            return repr(value) if spec is None else format(value, spec)


def _numbers_in_keys() -> list[int]:
    """Those that the model's running line can look up, if they are few enough to branch on."""
    frame = next(filter(frames.is_models, frames.outwards(sys._getframe())), None)
    numbers = numbers_in_keys(frame) if frame else []
    return numbers if len(numbers) < MOST_PATHS else []


def _one_of(number: Size, numbers: list[int]) -> int:
    """The plain number, by a tree of branches. Any other would be a KeyError."""
    while len(numbers) > 1:
        middle = len(numbers) // 2
        numbers = numbers[:middle] if number < numbers[middle] else numbers[middle:]
    insist(number == numbers[0], "a key is found")
    return numbers[0]


def _refuse_identity_of_sizes(code: CodeType) -> None:
    if line := line_with_identity_of_sizes(code):
        message = "`is` compares a dynamic number, which needs it as a plain one"
        location = Location(code.co_filename, line)
        raise Abort(ExportError("frozen-size", message, location=location, fix="use =="))
