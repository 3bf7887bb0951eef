"""Pointing an error at the user's line."""

from __future__ import annotations

import itertools
import os
import re
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import CodeType
from typing import Any

from onnxsmith.diagnostics import BuildError, GraphError, Location, ScriptError
from onnxsmith.ops import Opset
from onnxsmith.ops.frames import current_line

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "onnx", "onnxsmith", "torch"} - {"__main__"}


def is_ours(code: CodeType) -> bool:
    return code.co_filename.startswith(_PACKAGE)


def is_library(names: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module that is surely not the user's."""
    return str(names.get("__name__")).partition(".")[0] in _LIBRARIES


def user_line() -> Location | None:
    frame = sys._getframe(1)
    while is_ours(frame.f_code):
        if frame.f_back is None:
            return None
        frame = frame.f_back
    return Location(frame.f_code.co_filename, current_line(frame))


@contextmanager
def located(lost: Mapping[str, str]) -> Iterator[None]:
    """Turn mistakes into `ScriptError`s. `lost` says why control flow left a variable unset."""
    try:
        yield
    except ScriptError as error:
        error.diagnostics[0].location = error.diagnostics[0].location or _place(error)
        raise
    except (BuildError, GraphError) as error:
        found = error.diagnostics[0]
        raise _at(error, error.code, found.message, found.fix) from None
    except NameError as error:
        name = re.search(r"'(\w+)'", str(error))
        if name is None or name[1] not in lost:
            raise
        fix = "give it a value of one type on every path, or before the statement"
        raise _at(error, "variable-undefined", f"{name[1]} {lost[name[1]]}", fix) from None
    except RecursionError as error:
        message = "the script calls itself without end: both sides of a condition are built"
        raise _at(error, "limit-exceeded", message, "write it as a loop") from None
    except AttributeError as error:
        if not isinstance(error.obj, Opset):
            raise
        raise _at(error, "bad-operator-call", str(error), None) from None


def _at(cause: Exception, code: str, message: str, fix: str | None) -> BaseException:
    made = ScriptError(code, message, location=_place(cause), fix=fix)
    return made.with_traceback(cause.__traceback__)


def _place(error: Exception) -> Location | None:
    """The innermost expression of the user's that was running."""
    place, entry = None, error.__traceback__
    for frame, line in traceback.walk_tb(entry):
        assert entry is not None
        code = frame.f_code
        if not is_library(frame.f_globals):
            _, last, start, end = next(
                itertools.islice(code.co_positions(), entry.tb_lasti // 2, None)
            )
            place = Location(code.co_filename, line, start, end if last == line else None)
        entry = entry.tb_next
    return place
