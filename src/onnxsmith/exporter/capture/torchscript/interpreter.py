"""Running the statements of a TorchScript graph while the model is traced."""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeAlias, cast

from onnxsmith.exporter.capture.torchscript import numbers
from onnxsmith.exporter.capture.torchscript.graphs import Block, Name, Statement, block_of, reads_of
from onnxsmith.exporter.capture.torchscript.numbers import Operation
from onnxsmith.exporter.capture.torchscript.objects import Instance, Mirror
from onnxsmith.exporter.capture.torchscript.operations import operation_of, refuse
from onnxsmith.exporter.capture.torchscript.primitives import primitive_of
from onnxsmith.exporter.capture.tracer import Tracer
from onnxsmith.exporter.inputs.signature import script_parameters
from onnxsmith.exporter.torch_internals import inlined, script_method, torch

Values: TypeAlias = dict[Name, object]
Script: TypeAlias = torch.ScriptMethod | torch.ScriptFunction


class Interpreter:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer, self._branches, self._origins = tracer, tracer.branches, tracer.origins
        self.mirror = Mirror()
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
            return self.mirror.outward(self._call_method(script.name, owner, *given))
        program = self._program(script, script, lambda: script.graph)
        return self.mirror.outward(self._run_program(program, *given))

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
            results = self._run_block(program, {}, args)
        return results[0] if len(results) == 1 else tuple(results)

    @contextmanager
    def _keeping_origin(self) -> Iterator[None]:
        outer = self._origins.in_script
        try:
            yield
        finally:
            self._origins.in_script = outer

    def _run_block(self, block: Block, values: Values, args: Sequence[object] = ()) -> list[object]:
        values.update(zip(block.inputs, args, strict=True))
        self._run_range(block, 0, len(block.statements), values)
        return [values[name] for name in block.outputs]

    def _run_range(
        self, block: Block, start: int, stop: int, values: Values, is_span: bool = False
    ) -> None:
        """An `If` joins where it ends, or else where its span does and only tensors are left."""
        while start < stop:
            statement, end = block.statements[start], start + 1
            if statement.kind != "prim::If":
                self._run(statement, values)
            elif (span := min(block.span(start), stop)) > end and not (is_span and span == stop):
                run = functools.partial(self._run_range, block, start, span, values, True)
                self._scope(block, start, end := span, values, run)
            elif statement.gives_flags:  # as after `a and b`, or an early return
                self._run(statement, values)
            else:
                run = functools.partial(self._run, statement, values)
                self._scope(block, start, end, values, run)
            start = end

    def _scope(
        self, block: Block, start: int, stop: int, values: Values, run: Callable[[], None]
    ) -> None:
        live = block.live_after(start, stop)

        had_grad = torch.is_grad_enabled()

        def results() -> tuple[object, ...]:
            if torch.is_grad_enabled() != had_grad:  # another side has left a `with` by raising
                torch.set_grad_enabled(had_grad)
            run()
            return tuple(values[name] for name in live)

        def state() -> Iterator[object]:
            yield from (values[name] for name in reads_of(block.statements[start:stop]))

        key = block.statements[start], stop
        values.update(zip(live, self._branches.run_scope(key, results, state())))

    def _run(self, statement: Statement, values: Values) -> None:
        args = [values[name] for name in statement.inputs]
        self._origins.in_script = statement.origin
        if statement.kind == "prim::If":
            results = self._run_block(statement.blocks[0 if args[0] else 1], values)
        elif statement.kind == "prim::Loop":
            results = self._run_loop(statement, args, values)
        else:
            statement.operation = statement.operation or self._operation_of(statement.node)
            result = statement.operation(*args)
            results = [result] if len(statement.outputs) == 1 else cast(list[object], result or [])
        values.update(zip(statement.outputs, results, strict=True))

    def _run_loop(self, statement: Statement, args: list[object], values: Values) -> list[object]:
        (body,), (most, going, *carried) = statement.blocks, args
        trip = 0
        while going and trip < numbers.plain(most):
            going, *carried = self._run_block(body, values, [trip, *carried])
            trip += 1
        return carried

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
