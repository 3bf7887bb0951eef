"""Calling a TorchScript function or method while the model is traced."""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias, cast

from onnxsmith.exporter.capture.control.sides import Live
from onnxsmith.exporter.capture.torchscript.control_flow import ControlFlow
from onnxsmith.exporter.capture.torchscript.graphs import Block, Statement, block_of
from onnxsmith.exporter.capture.torchscript.numbers import Operation
from onnxsmith.exporter.capture.torchscript.objects import Instance, Mirror
from onnxsmith.exporter.capture.torchscript.operations import operation_of, refuse
from onnxsmith.exporter.capture.torchscript.primitives import primitive_of
from onnxsmith.exporter.capture.tracer import Tracer
from onnxsmith.exporter.inputs.signature import script_parameters
from onnxsmith.exporter.proxies.lists import TracedList
from onnxsmith.exporter.torch_internals import inlined, script_method, torch

Script: TypeAlias = torch.ScriptMethod | torch.ScriptFunction


class Interpreter:
    def __init__(self, tracer: Tracer) -> None:
        self._branches, self._origins = tracer.branches, tracer.origins
        self.mirror = Mirror(self._hand_over)
        self._flow = ControlFlow(tracer, self._execute)
        # A graph owns its nodes, and a script its graph, so each is kept with its statements.
        self._programs: dict[Hashable, tuple[object, torch.Graph, Block]] = {}

    def call(self, script: Script, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Do what calling a scripted function or method from Python does."""
        signature = script_parameters(script)
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        given = [
            self.mirror.inward(value, signature.parameters[name].annotation)
            for name, value in bound.arguments.items()
        ]
        if isinstance(script, torch.ScriptMethod):
            self._branches.watch([owner := self.mirror.module(script.owner)])
            result = self._call_method(script.name, owner, *given)
        else:
            result = self._run_program(self._program(script, script, lambda: script.graph), *given)
        if name := self.mirror.changed_read_only():
            raise refuse(f"a change to {name}, an enum or a container of script objects,")
        return self.mirror.outward(result)

    def _call_method(self, name: str, owner: object, *args: object) -> object:
        if not isinstance(owner, Instance):
            raise refuse(f"the method {name} of a class that is written in C++")

        def graph() -> torch.Graph:
            return script_method(owner.kind, name).graph

        # Classes from two files may have one name.
        key = owner.kind.annotation_str if owner.native is None else hash(owner.native), name
        return self._run_program(self._program(key, owner.kind, graph), owner, *args)

    def _program(self, key: Hashable, source: object, graph: Callable[[], torch.Graph]) -> Block:
        if key not in self._programs or self._programs[key][0] != source:
            self._programs[key] = source, (made := inlined(graph())), block_of(made)
        return self._programs[key][2]

    def _run_program(self, program: Block, *args: object) -> object:
        with self._keeping_origin():
            results = self._flow.run_block(program, {}, args)
        return results[0] if len(results) == 1 else tuple(results)

    @contextmanager
    def _keeping_origin(self) -> Iterator[None]:
        outer = self._origins.in_script
        try:
            yield
        finally:
            self._origins.in_script = outer

    def _execute(self, statement: Statement, args: list[object]) -> Sequence[object]:
        """The results of a statement that is no `If` or `Loop`."""
        statement.operation = statement.operation or self._operation_of(statement.node)
        result = statement.operation(*args)
        results = [result] if len(statement.outputs) == 1 else cast(list[object], result or [])
        return [TracedList(each) if type(each) is list else each for each in results]

    def _hand_over(self, truth: torch.SymBool) -> object:
        return self._branches.with_plain_bools(Live({"result": truth}))["result"]

    def _operation_of(self, node: torch.Node) -> Operation:
        match node.kind():
            case "prim::CallMethod":  # through an interface, as all others are inlined
                return functools.partial(self._call_method, node.s("name"))
            case "prim::fork" | "prim::awaitable":
                subgraph = node.g("Subgraph")
                program = self._program(object(), node, lambda: subgraph)
                return functools.partial(self._run_program, program)
            case "prim::Enter":
                return self._enter
            case "prim::Exit":
                return lambda manager: self._call_method("__exit__", manager, None, None, None)
            case "prim::PythonOp":
                return functools.partial(self._call_python, node)
        return primitive_of(node, self.mirror) or operation_of(node)

    def _enter(self, manager: Instance) -> object:
        settings = manager.attributes
        is_autocast = manager.kind.annotation_str.endswith("autocast_mode.autocast")
        if is_autocast and settings.get("device") == "cpu" and settings.get("_enabled"):
            raise refuse("autocast inside TorchScript")
        return self._call_method("__enter__", manager)

    def _call_python(self, node: torch.Node, *args: object) -> object:
        """A function that is marked `torch.jit.ignore`, or a traced `autograd.Function`."""
        given, fixed = map(self.mirror.outward, args), iter(node.scalar_args())
        arguments = [next(given if each == "d" else fixed) for each in node.cconv()]
        with self._keeping_origin():
            self._origins.in_script = None
            result = node.pyobj()(*arguments)
        if node.outputsSize() != 1:
            return result
        return self.mirror.inward(result, node.output().type())
