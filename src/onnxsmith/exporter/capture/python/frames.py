"""Reading the model's running code: its frames, instructions and source."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import itertools
import linecache
import sys
from collections.abc import Iterator
from types import CodeType, FrameType

from onnxsmith.exporter.capture.python.call_graph import is_model_code

Span = tuple[tuple[int, int], tuple[int, int]]

# The packages whose frames lie between the model's code and a question about a size.
TRACING_PACKAGES = (
    "onnxsmith.exporter.capture.",
    "onnxsmith.exporter.proxies.",
    "onnxsmith.exporter.operators.",
)
# The lowest bit of their argument is a flag.
_WITH_A_FLAG = ("LOAD_GLOBAL", "LOAD_ATTR") if sys.version_info >= (3, 12) else ("LOAD_GLOBAL",)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def is_models(frame: FrameType) -> bool:
    return is_model_code(module_of(frame))


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def offsets_of(code: CodeType, opname: str) -> Iterator[int]:
    """Where an instruction occurs. Disassembling all that a model reaches would be too slow."""
    opcodes, index = code.co_code[::2], -1
    while (index := opcodes.find(dis.opmap[opname], index + 1)) >= 0:
        yield 2 * index


def running_instruction(frame: FrameType) -> dis.Instruction:
    """A call may leave the frame at one of the cache entries that follow its instruction."""
    steps = dis.get_instructions(frame.f_code)
    return [step for step in steps if step.offset <= frame.f_lasti][-1]


def names_at(code: CodeType, opname: str) -> list[str]:
    """The name that each occurrence of an instruction loads or stores."""
    raw, names = code.co_code, []
    for offset in offsets_of(code, opname):
        is_extended = offset > 0 and raw[offset - 2] == dis.EXTENDED_ARG
        argument = raw[offset + 1] | (raw[offset - 1] << 8 if is_extended else 0)
        names.append(code.co_names[argument >> 1 if opname in _WITH_A_FLAG else argument])
    return names


def variable(frame: FrameType, name: str) -> object:
    scopes = (frame.f_locals, frame.f_globals, frame.f_builtins)
    return next((scope[name] for scope in scopes if name in scope), None)


def attribute(owner: object, name: str) -> object:
    """Looked up without running any of the model's code."""
    return inspect.getattr_static(owner, name, None)


def span_of(positions: tuple[int | None, ...] | None) -> Span:
    line, end_line, column, end_column = (number or 0 for number in positions or (0, 0, 0, 0))
    return (line, column), (end_line, end_column)


def running_span(frame: FrameType) -> Span:
    return span_of(next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)))


class Source:
    """The syntax tree of a file, which is empty if the file cannot be read."""

    def __init__(self, text: str) -> None:
        try:
            self.nodes = list(ast.walk(ast.parse(text)))
        except SyntaxError:
            self.nodes = []
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    def expression_at(self, span: Span) -> ast.AST | None:
        """The outermost expression that has this span, or else the innermost one around it."""
        found = None
        for node in self.nodes:
            if isinstance(node, ast.expr | ast.AugAssign):
                own = span_of((node.lineno, node.end_lineno, node.col_offset, node.end_col_offset))
                if own == span:
                    return node
                if own[0] <= span[0] and span[1] <= own[1]:
                    found = node
        return found

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def function_around(self, node: ast.AST) -> ast.AST:
        kinds = ast.FunctionDef | ast.Lambda | ast.Module
        return next(each for each in self.ancestors(node) if isinstance(each, kinds))


_parsed = functools.lru_cache(16)(Source)


def source_of(code: CodeType) -> Source:
    return _parsed("".join(linecache.getlines(code.co_filename)))
