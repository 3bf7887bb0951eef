"""Pointing an error at the user's line."""

from __future__ import annotations

import dis
import itertools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, TracebackType

from onnxsmith.diagnostics import BuildError, GraphError, Location, OnnxsmithError, ScriptError
from onnxsmith.ops import Opset
from onnxsmith.ops.frames import current_line

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "onnx", "onnxsmith", "torch"} - {"__main__"}
_MISTAKES = (ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)
_RAISE = dis.opmap["RAISE_VARARGS"]


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_library(names: Mapping[str, object]) -> bool:
    """Whether these are the globals of a module that is surely not the user's."""
    return str(names.get("__name__")).partition(".")[0] in _LIBRARIES


def user_line() -> Location | None:
    frame = sys._getframe(1)
    while is_ours(frame.f_code):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Location(frame.f_code.co_filename, current_line(frame))


def locate(error: OnnxsmithError, otherwise: Location | None = None) -> None:
    """Give an error that has no place that of the user's code which it passed through."""
    found = error.diagnostics[0]
    found.location = found.location or _place(error) or otherwise


@contextmanager
def located(unset_reasons: Mapping[str, str]) -> Iterator[None]:
    """Turn mistakes into `ScriptError`s. `unset_reasons` explains variables that are unset."""
    try:
        yield
    except (BuildError, GraphError) as error:
        found = error.diagnostics[0]
        raise _at(error, error.code, found.message, found.fix) from None
    except OnnxsmithError as error:
        locate(error)
        raise
    except RecursionError as error:
        message = "the script calls itself without end: both sides of a condition are built"
        raise _at(error, "limit-exceeded", message, "write it as a loop") from None
    except _MISTAKES as error:
        if type(error).__module__ != "builtins" or _is_deliberate(error):
            raise
        name = re.search(r"'(\w+)'", str(error)) if isinstance(error, NameError) else None
        if name and name[1] in unset_reasons:
            fix = "give it a value of one type on every path, or before the statement"
            raise _at(
                error, "variable-undefined", f"{name[1]} {unset_reasons[name[1]]}", fix
            ) from None
        if isinstance(error, AttributeError) and isinstance(error.obj, Opset):
            raise _at(error, "bad-operator-call", str(error), None) from None
        if _place(error) is None:
            raise
        raise _at(error, "python-error", f"{type(error).__name__}: {error}", None) from error


@contextmanager
def refusing_raise() -> Iterator[None]:
    """For a block that the model may skip: its `raise` would not wait for the condition."""
    try:
        yield
    except Exception as error:
        if not _is_deliberate(error):
            raise
        message = f"a model cannot raise, and this raises {type(error).__name__} on some inputs"
        raise _at(error, "side-effect", message, "return a flag instead") from error


def _at(cause: Exception, code: str, message: str, fix: str | None) -> BaseException:
    made = ScriptError(code, message, location=_place(cause), fix=fix)
    return made.with_traceback(cause.__traceback__)


def _users_last_step(error: Exception) -> TracebackType | None:
    found, entry = None, error.__traceback__
    while entry is not None:
        found = found if is_library(entry.tb_frame.f_globals) else entry
        entry = entry.tb_next
    return found


def _is_deliberate(error: Exception) -> bool:
    """Whether the user's own `raise` or `assert` raised it."""
    step = None if isinstance(error, OnnxsmithError) else _users_last_step(error)
    return step is not None and step.tb_frame.f_code.co_code[step.tb_lasti] == _RAISE


def _place(error: Exception) -> Location | None:
    """The innermost expression of the user's that was running."""
    if (step := _users_last_step(error)) is None:
        return None
    code, line = step.tb_frame.f_code, step.tb_lineno
    _, last, start, end = next(itertools.islice(code.co_positions(), step.tb_lasti // 2, None))
    return Location(code.co_filename, line, start, end if last == line else None)
