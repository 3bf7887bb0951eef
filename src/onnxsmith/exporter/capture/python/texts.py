"""Whether text that the model makes of a traced number is only reported, or may steer it."""

from __future__ import annotations

import ast
import dis
import inspect
import re
import sys
from types import CodeType, FrameType, FunctionType

from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.capture.python.frames import Source

_REPORTING_MODULES = {"logging", "warnings", "traceback", "loguru"}
_REPORTER = re.compile(
    r"p?print|warn(ing)?(_\w+)?|(debug|info)(_once)?|error|exception|critical|log"
    r"|_assert|_check(_\w+)?|record_function|range_push|\w*(Error|Exception|Warning)"
)
_STREAMS = ("stdout.write", "stderr.write", "tqdm.write")
_TYPE_TESTS = ("callable", "isinstance")  # they answer alike for every text
_KEEPS_TEXT = {
    "str",
    "repr",
    "format",
    "join",
    "list",
    "tuple",
    "map",
    "dedent",
    "indent",
    "pformat",
    "strip",
    "lstrip",
    "rstrip",
    "ljust",
    "rjust",
    "center",
    "replace",
    "upper",
    "lower",
}
_HOLDS_TEXT = (
    ast.JoinedStr,
    ast.FormattedValue,
    ast.BinOp,
    ast.Tuple,
    ast.List,
    ast.Dict,
    ast.Starred,
    ast.ListComp,
    ast.GeneratorExp,
    ast.keyword,
)
# Frames that hand their text to their caller.
_CONVERTERS = {"__repr__", "__str__", "__format__", "__int__", "__index__", "__float__"}
_INLINE = {"<listcomp>", "<genexpr>"}
_PLUMBING = (*frames.TRACING_PACKAGES, "torch.overrides")


class Texts:
    def __init__(self) -> None:
        self._verdicts: dict[tuple[CodeType, int], tuple[bool, bool]] = {}

    def is_only_reported(self, frame: FrameType, *, of_percent: bool = False) -> bool:
        """Whether the text that is being made goes only to an error, a log or the screen.

        With `of_percent`, a plain number is asked for, and it must be `%` that wants it.
        """
        for caller in frames.outwards(frame):
            module, name = frames.module_of(caller), caller.f_code.co_name
            package = module.partition(".")[0]
            if package in _REPORTING_MODULES:
                return True
            if module.startswith(_PLUMBING) or name in _CONVERTERS:
                continue
            if of_percent and not _is_at_percent(caller):
                return False
            of_percent = False
            if not frames.is_models(caller):
                if package in sys.stdlib_module_names:
                    continue
                return True  # one of torch's messages
            if (key := (caller.f_code, caller.f_lasti)) not in self._verdicts:
                self._verdicts[key] = _judged(caller)
            is_harmless, is_returned = self._verdicts[key]
            if not is_harmless or not (is_returned or name in _INLINE):
                return is_harmless
        return False


def _is_at_percent(frame: FrameType) -> bool:
    steps = dis.get_instructions(frame.f_code)
    return any(step.offset == frame.f_lasti and step.argrepr == "%" for step in steps)


def _judged(frame: FrameType) -> tuple[bool, bool]:
    """Whether this frame does no more with the text than report or return it, and which."""
    source = frames.source_of(frame.f_code)
    if (node := source.expression_at(frames.running_span(frame))) is None:
        return _is_inside_report(frame), False
    if isinstance(node, ast.Call) and _reports(node):
        return True, False
    flow = _Flow(source, frame)
    return flow.is_harmless(node), flow.is_returned


def _is_inside_report(frame: FrameType) -> bool:
    """For code without source: whether an instruction around this one raises or reports."""
    start, end = frames.running_span(frame)
    steps = [(s, *frames.span_of(s.positions)) for s in dis.get_instructions(frame.f_code)]
    around = [(step, first) for step, first, last in steps if first <= start and end <= last]
    calls = {first for step, first in around if step.opname.startswith("CALL")}
    callees = (str(s.argval) for s, first, _ in steps if first in calls and s.opcode in dis.hasname)
    raises = any(step.opname == "RAISE_VARARGS" for step, _ in around)
    return raises or any(map(_REPORTER.fullmatch, callees))


def _callee(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _reports(call: ast.Call) -> bool:
    return bool(_REPORTER.fullmatch(_callee(call))) or ast.unparse(call.func).endswith(_STREAMS)


class _Flow:
    """Follows text through a function: its expressions, its variables and the helpers it calls."""

    def __init__(self, source: Source, frame: FrameType | None) -> None:
        self._source, self._frame = source, frame
        self._followed: set[tuple[ast.AST, str]] = set()
        self.is_returned = False

    def is_harmless(self, node: ast.AST) -> bool:
        if isinstance(node, ast.AugAssign):
            return self._is_stored_harmlessly(node.target)
        match parent := self._source.parents[node]:
            case ast.Raise() | ast.Expr():
                return True
            case ast.Assert():
                return node is parent.msg
            case ast.Return() | ast.Lambda():
                self.is_returned = True
                return True
            case ast.Assign():
                return all(map(self._is_stored_harmlessly, parent.targets))
            case ast.AugAssign() | ast.AnnAssign():
                return self._is_stored_harmlessly(parent.target)
            case ast.IfExp():
                return node is not parent.test and self.is_harmless(parent)
            case ast.Attribute():
                return parent.attr == "append" or (
                    parent.attr in _KEEPS_TEXT and self.is_harmless(parent)
                )
            case ast.Call():
                return self._is_passed_harmlessly(node, parent)
            case ast.If():  # as in `if problems: raise ...`
                return isinstance(node, ast.Name)
        return isinstance(parent, _HOLDS_TEXT) and self.is_harmless(parent)

    def _is_stored_harmlessly(self, target: ast.AST) -> bool:
        return isinstance(target, ast.Name) and self.is_read_harmlessly(
            self._source.function_around(target), target.id
        )

    def is_read_harmlessly(self, function: ast.AST, name: str) -> bool:
        if (function, name) in self._followed:
            return True
        self._followed.add((function, name))
        for node in ast.walk(function):
            if isinstance(node, ast.Global | ast.Nonlocal) and name in node.names:
                return False
            is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
            if is_read and getattr(node, "id", None) == name and not self.is_harmless(node):
                return False
        return True

    def _is_passed_harmlessly(self, node: ast.AST, call: ast.Call) -> bool:
        if _reports(call) or ast.unparse(call.func) in _TYPE_TESTS:
            return True
        if _callee(call) in _KEEPS_TEXT:
            return self.is_harmless(call)
        if isinstance(call.func, ast.Attribute) and call.func.attr == "append":
            return self._is_own_list(call.func.value) and self._is_stored_harmlessly(
                call.func.value
            )
        helper = self._value_of(call.func)
        if not isinstance(helper, FunctionType):
            return False
        code = inspect.unwrap(helper).__code__
        source = frames.source_of(code)
        for function in source.nodes:
            if isinstance(function, ast.FunctionDef) and code.co_firstlineno in (
                function.lineno,
                *(each.lineno for each in function.decorator_list),
            ):
                flow = _Flow(source, None)
                names = _receivers(function, call, node)
                is_harmless = all(flow.is_read_harmlessly(function, name) for name in names)
                return is_harmless and (not flow.is_returned or self.is_harmless(call))
        return False

    def _is_own_list(self, target: ast.AST) -> bool:
        return any(
            isinstance(node, ast.Assign)
            and isinstance(node.value, ast.List)
            and ast.unparse(node.targets[0]) == ast.unparse(target)
            for node in ast.walk(self._source.function_around(target))
        )

    def _value_of(self, node: ast.AST) -> object:
        if isinstance(node, ast.Attribute):
            return frames.attribute(self._value_of(node.value), node.attr)
        if isinstance(node, ast.Name) and self._frame:
            return frames.variable(self._frame, node.id)
        return None


def _receivers(function: ast.FunctionDef, call: ast.Call, argument: ast.AST) -> list[str]:
    """The parameter that an argument goes to, or all of them if that is not plain to see."""
    every = [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]
    if isinstance(argument, ast.keyword):
        return [argument.arg] if argument.arg in every else every
    positional = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
    if isinstance(call.func, ast.Attribute) and positional[:1] == ["self"]:
        del positional[0]
    if any(isinstance(each, ast.Starred) for each in call.args):
        return every
    return [name for name, each in zip(positional, call.args) if each is argument] or every
