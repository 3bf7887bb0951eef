"""Where the tracer asks what the model's Python does with a traced value."""

from __future__ import annotations

import sys
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from onnxsmith.diagnostics import ExportError, Location
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.handlers import Errors, Handlers, possible_errors
from onnxsmith.exporter.capture.python.identity import line_with_identity_of_sizes
from onnxsmith.exporter.capture.python.texts import Texts
from onnxsmith.exporter.capture.reach import named_by_frame
from onnxsmith.exporter.capture.signals import Abort, Restart
from onnxsmith.exporter.capture.symbolic import to_torch
from onnxsmith.exporter.torch_internals import schema_of, torch, untraced
from onnxsmith.exporter.trace.record import Call
from onnxsmith.ir import Origin
from onnxsmith.sizes.scalars import Condition, Truth, opposite

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.tracer import Tracer

_OPERATORS = "torch.fx.experimental.sym_node"  # which has the comparisons of SymInt and SymFloat
_TAKE_CONDITIONS = {"_check", "cond", "while_loop"}


class Watcher:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self.handlers, self._texts = Handlers(), Texts()
        self._met: dict[int, CodeType] = {}
        self._compared: dict[Condition, Origin] = {}
        self.asked: set[Condition] = set()  # that Python took as a plain bool
        self._gave_symbolic_bool = False

    @property
    def comparisons(self) -> dict[Condition, Origin]:
        """Those of sizes that the model's code made, and never branched on."""
        asked = self.asked
        return {c: o for c, o in self._compared.items() if asked.isdisjoint((c, opposite(c)))}

    def meet(self, frame: FrameType) -> None:
        """Take in code that calls torch, since not all of it is found by reading the model."""
        if id(frame.f_code) in self._met:
            return
        shims, is_late = self._tracer.shims, False
        for caller in frames.outwards(frame):
            code = caller.f_code
            if id(code) in self._met or code is self.handlers.outermost:
                break
            self._met[id(code)] = code
            if frames.is_models(caller):
                is_late |= shims.prepare_running(caller)
                shims.prepare_functions(named := named_by_frame(caller))
                self._tracer.branches.watch(named)
                if self._tracer.shape_env.example or "item" in code.co_names:
                    _refuse_identity_of_sizes(code)
        if is_late:
            raise Restart
        self.check_bools()

    def check_bools(self) -> None:
        """Start again if code with an `is` has turned up after a symbolic bool was given out."""
        if self._gave_symbolic_bool and self._tracer.shims.tests_identity:
            self._gave_symbolic_bool = False
            raise Restart

    def compared(self, truth: Truth, frame: FrameType) -> Truth:
        """The result of a comparison, which `frame` has asked a symbolic number for."""
        if isinstance(truth, bool) or frames.module_of(frame) != _OPERATORS:
            return truth
        while frame.f_back and frames.module_of(frame) == _OPERATORS:
            frame = frame.f_back
        if not frames.is_models(frame):
            return truth
        if truth not in self._compared and not self._tracer.shape_env.from_data(truth):
            self._compared[truth] = self._tracer.origin()
        return self.handed_over(truth, frame)

    def handed_over(self, truth: Condition, frame: FrameType) -> Truth:
        """Only a plain bool can be `True`, so a model that has an `is` gets one, by a branch."""
        if not frames.is_models(frame) or not _TAKE_CONDITIONS.isdisjoint(frame.f_code.co_names):
            return truth
        if self._tracer.shims.tests_identity:
            return self._tracer.branches.decide(truth)
        self._gave_symbolic_bool = True
        return truth

    def number_for_text(self, scalar: Any) -> Any:
        """The plain number, or None if its text is only reported."""
        if self._texts.is_only_reported(sys._getframe(1)):
            return None
        return bool(to_torch(scalar)) if isinstance(scalar, Condition) else self._tracer.pin(scalar)

    def is_for_a_report(self) -> bool:
        """Whether the plain number that is asked for goes through `%` into a message."""
        return self._texts.is_only_reported(sys._getframe(1), of_percent=True)

    def tensor_text(self, tensor: torch.Tensor, spec: str | None) -> str | None:
        """The real text, or None if it is only reported."""
        if self._texts.is_only_reported(sys._getframe(1)):
            return None
        if (value := self._tracer.value_of(tensor)) is None:
            message = "a tensor that depends on the inputs is made text, and the model uses that"
            raise self._tracer.error("escaped-tensor", message, "test the tensor itself")
        with untraced():
            return repr(value) if spec is None else format(value, spec)

    def check_call(self, call: Call) -> None:
        if trying := self.handlers.around(sys._getframe(1)):
            self._refuse_caught(trying, possible_errors(call), schema_of(call.operator).name)

    def check_failure(self, error: type[Exception], what: str) -> None:
        self._refuse_caught(self.handlers.around(sys._getframe(1)), (error,), what)

    def _refuse_caught(self, trying: list[FrameType], errors: Errors, what: str) -> None:
        if errors and any(self.handlers.catches(frame, errors) for frame in trying):
            raise self._tracer.error(
                "caught-error",
                f"{what} can fail on other inputs, and the model would catch the error",
                "test with `if` in place of `try`; torch.linalg's `_ex` functions return a status",
            )


def _refuse_identity_of_sizes(code: CodeType) -> None:
    if line := line_with_identity_of_sizes(code):
        message = "`is` compares a dynamic number, which needs it as a plain one"
        location = Location(code.co_filename, line)
        raise Abort(ExportError("frozen-size", message, location=location, fix="use =="))
