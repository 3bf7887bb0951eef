"""Where in the model the trace is: its line, its module, and the operator that was written."""

from __future__ import annotations

import os
import sys
from contextlib import contextmanager
from types import FrameType

import onnxsmith
from onnxsmith.diagnostics import ExportError, Location
from onnxsmith.exporter.capture.signals import Abort
from onnxsmith.exporter.torch_internals import OpOverload, torch
from onnxsmith.ir import Origin

_LIBRARIES = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, onnxsmith))
_LIBRARIES += (contextmanager.__code__.co_filename, "<eval_with_key>")


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


def users_line() -> Location | None:
    """The innermost running line that is neither torch's nor ours."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno) if frame else None


def abort(code: str, message: str, origin: Origin, fix: str | None = None) -> Abort:
    return Abort(
        ExportError(
            code, message, location=origin.location, module_path=origin.module_path, fix=fix
        )
    )


class Origins:
    def __init__(self, model: object) -> None:
        named = model.named_modules() if isinstance(model, torch.nn.Module) else ()
        self.module_paths = {id(module): path for path, module in named}
        self.modules: list[torch.nn.Module] = []  # that are running, the outermost first
        self.decomposing: list[OpOverload] = []  # likewise
        self.in_script: Origin | None = None  # of the TorchScript node that is running

    def here(self, operator: OpOverload | None = None) -> Origin:
        paths = (self.module_paths.get(id(module)) for module in reversed(self.modules))
        module_path = next((path for path in paths if path is not None), None)
        written = self.decomposing[0] if self.decomposing else operator
        if node := self.in_script:
            module_path = ".".join(filter(None, (module_path, node.module_path)))
            return Origin(node.location or users_line(), module_path or None, written)
        return Origin(users_line(), module_path or None, written)

    def error(self, code: str, message: str, fix: str | None = None) -> Abort:
        return abort(code, message, self.here(), fix)
