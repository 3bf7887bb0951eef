"""What a script's source and annotations say about it, before it is run or built."""

from __future__ import annotations

import ast
import functools
import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping
from typing import Any

from onnxsmith import ir
from onnxsmith.diagnostics import Location, ScriptError
from onnxsmith.language import liveness, runtime, source, trees
from onnxsmith.language.errors import is_ours
from onnxsmith.language.signatures import Signature
from onnxsmith.ops import Opset, OpSignature

_LOCAL = Opset("this", 1)


class ScriptDefinition(ABC):
    """The base of `OnnxFunction`: all that calling a script and building its model need."""

    def __init__(
        self,
        function: Callable[..., object],
        opset: Opset | None = None,
        default_opset: Opset | None = None,
        *,
        is_traced: bool = False,
        is_graph: bool = False,
        **options: Any,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.is_traced = is_traced
        self.options = options
        self.name: str = getattr(function, "__name__", "function").strip("<>")
        self.opset = opset or _LOCAL
        self.default_opset = default_opset or (None if self.opset.domain else self.opset)
        self.signature = Signature(function, _defining_names(), is_traced)
        self.is_callable_by_name = bool(self.opset.domain) and not is_traced and not is_graph
        code = self._code = getattr(function, "__code__", None)
        # Read now: the file may be edited before the function is first used.
        self.source = None if is_traced or code is None else source.source_of(code)
        if self.is_callable_by_name and self.opset.domain != "ai.onnx.ml":
            self.opset.add_function(self)

    @abstractmethod
    def __call__(self, /, *args: object, **keywords: object) -> object: ...

    @functools.cached_property
    def op_signature(self) -> OpSignature:
        return self.signature.for_operator(self.name, self.opset)

    @property
    def domain(self) -> str:
        return self.opset.domain

    @property
    def input_types(self) -> dict[str, ir.Type | None]:
        return {parameter.name: parameter.type for parameter in self.signature.inputs}

    @property
    def location(self) -> Location | None:
        if self._code is None:
            return None
        if self.is_traced or (tree := source.definition(self._code)) is None:
            return Location(self._code.co_filename, self._code.co_firstlineno)
        start = tree.col_offset + len("def ")
        return Location(self._code.co_filename, tree.lineno, start, start + len(tree.name.encode()))

    def rewritten(self, eager: bool = False) -> Callable[..., object]:
        return self.function if self.is_traced else runtime.rewritten(self.function, eager=eager)

    def bind_by_name(self, given: Mapping[str, object]) -> inspect.BoundArguments:
        arguments = inspect.BoundArguments(self.signature.python, dict(given))
        arguments.apply_defaults()
        return arguments

    def named_outputs(
        self, result: object, taken: Container[str] = ()
    ) -> tuple[list[object], list[str]]:
        """The results as a flat list, and their names: those of the variables returned last."""
        tensors = trees.leaves(result)
        if not tensors or any(tensor is None for tensor in tensors):
            message = f"{self.name} returns None where a tensor is needed"
            raise ScriptError("missing-return", message, location=self.location)
        written = list(result) if type(result) is dict else self._returned_names()
        names: list[str] = []
        for position in range(len(tensors)):
            name = written[position] if len(written) == len(tensors) else None
            name = name or (f"return_val{position}" if len(tensors) > 1 else "return_val")
            while name in names or name in taken or name in self.signature.parameters:
                name += "_out"
            names.append(name)
        return tensors, names

    def _returned_names(self) -> list[str | None]:
        tree = source.definition(self._code) if self._code and not self.is_traced else None
        last = tree.body[-1] if tree else None
        while last is not None and (inner := liveness.blocks(last)):
            last = inner[-1][-1]
        value = last.value if isinstance(last, ast.Return) else None
        items = value.elts if isinstance(value, ast.Tuple) else [value]
        return [item.id if isinstance(item, ast.Name) else None for item in items]


def _defining_names() -> Mapping[str, object]:
    """The local variables where a decorator is being applied, which annotations may name."""
    frame = sys._getframe(1)
    while is_ours(frame.f_code) and frame.f_back:
        frame = frame.f_back
    return frame.f_locals
