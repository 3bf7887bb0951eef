"""The objects that a script's code refers to, found without running it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from onnxsmith.language.errors import is_library
from onnxsmith.language.source import cells_of, contents
from onnxsmith.ops import Opset


def mentioned(root: object) -> Iterator[object]:
    """`root`, and the objects that its code names, directly or through the functions it names."""
    seen: set[int] = set()
    pending = [root]
    while pending:
        if id(found := pending.pop()) in seen:
            continue
        seen.add(id(found))
        yield found
        if hasattr(type(found), "to_function_proto"):
            pending.append(getattr(found, "function", None))
        elif isinstance(found, MethodType):
            pending.append(found.__func__)
        elif isinstance(found, FunctionType) and not is_library(found.__globals__):
            names = sorted(_names(found.__code__))
            named = [*map(found.__globals__.get, names), *contents(cells_of(found)).values()]
            modules = [vars(each) for each in named if isinstance(each, ModuleType)]
            pending += [*named, *(module.get(name) for module in modules for name in names)]
            pending += [
                Opset("", int(x.removeprefix("opset")))
                for x in names
                if re.fullmatch(r"opset\d+", x)
            ]


def _names(code: CodeType) -> set[str]:
    inner = [_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    return set(code.co_names).union(*inner)
