"""Giving the model's functions rewritten code, for as long as a capture lasts."""

from __future__ import annotations

import functools
import itertools
import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import TypeAlias

from onnxsmith._collector import referrers
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.language.scopes import is_generated
from onnxsmith.language.source import scoped_code, with_constant

Asker: TypeAlias = tuple[CodeType, dict[str, object]]  # running code, and its globals

_COMPREHENSIONS = {"<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"}
_FRAMES_PER_FRAME = 8  # a rewritten statement calls its block through several of ours


class Rewrites(ExitStack):
    """`runtime` is the module that rewritten code calls. Exiting gives back the old code."""

    def __init__(self, runtime: ModuleType) -> None:
        super().__init__()
        self._runtime = runtime
        self._tried: dict[int, CodeType] = {}
        self._originals: list[tuple[CodeType, CodeType]] = []  # each after its rewritten form
        self._has_raised_the_limit = False
        self.is_enabled = True
        self.is_in_use = False  # some code is rewritten, or a list was given that needs it

    def restart_with(self, askers: Iterable[Asker]) -> None:
        """Rewrite this code and trace again. Returns if none of it can be, or all of it is."""
        if self.is_enabled and sum(self._rewrite(*asker) for asker in askers):
            raise Restart(Reason.REWRITTEN)

    def give_up(self) -> bool:
        """Leave the model's code as it is from now on. Returns whether that is a change."""
        was_in_use, self.is_enabled, self.is_in_use = self.is_in_use, False, False
        self.close()
        return was_in_use

    def _rewrite(self, code: CodeType, namespace: dict[str, object]) -> bool:
        if id(code) in self._tried or is_generated(code, self._runtime):
            return False
        self._tried[id(code)] = code
        original = code
        for inner, plain in self._originals:  # of functions that are nested in this one
            original = with_constant(original, functools.partial(operator.is_, inner), plain)
        if (scoped := scoped_code(original, self._runtime)) is None:
            return False
        self._originals.append((scoped, code))
        if not self._has_raised_the_limit:
            self._has_raised_the_limit = True
            self.callback(sys.setrecursionlimit, sys.getrecursionlimit())
            sys.setrecursionlimit(sys.getrecursionlimit() * _FRAMES_PER_FRAME)
        self.is_in_use = True
        # A nested function is made anew on each call, from a constant of the code around it.
        for function in referrers(namespace):
            if type(function) is not FunctionType:
                continue
            old = function.__code__
            new = scoped if old is code else with_constant(old, lambda x: x is code, scoped)
            if new is not old:
                self.callback(setattr, function, "__code__", old)
                function.__code__ = new
        return True


def askers(frame: FrameType | None, until: CodeType | None = None) -> Iterator[Asker]:
    """The model's running functions, from the innermost on."""
    for each in frames.outwards(frame):
        if each.f_code is until:
            return
        if frames.is_models(each) and each.f_code.co_name not in _COMPREHENSIONS:
            yield each.f_code, each.f_globals


def subscripting(frame: FrameType) -> list[Asker]:
    """The model's innermost function, if it is indexing something or may count a shape."""
    inner = next(filter(frames.is_models, frames.outwards(frame)), None)
    step = inner and frames.running_instruction(inner)
    is_indexing = step and (step.opname.endswith("_SUBSCR") or step.argrepr == "[]")
    is_counting = inner and "numel" in inner.f_code.co_names
    return list(itertools.islice(askers(inner), 1)) if is_indexing or is_counting else []
