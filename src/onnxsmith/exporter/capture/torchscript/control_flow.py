"""Running a graph's blocks: each `If` joins where it ends, and loops are recorded."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeAlias, cast

from onnxsmith.exporter.capture.control.carrying import UNSET
from onnxsmith.exporter.capture.control.loops import Body, Flag
from onnxsmith.exporter.capture.control.sides import Live
from onnxsmith.exporter.capture.control.statements import MOST_UNROLLED
from onnxsmith.exporter.capture.signals import Abort, Reason, Restart
from onnxsmith.exporter.capture.torchscript.graphs import Block, Name, Statement, reads_of
from onnxsmith.exporter.capture.tracer import Tracer
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.ir.dims import INT64_MAX

Values: TypeAlias = dict[Name, object]
Execute: TypeAlias = Callable[[Statement, list[object]], Sequence[object]]

_GOING = "whether to go on"


class ControlFlow:
    """`execute` gives the results of any other statement."""

    def __init__(self, tracer: Tracer, execute: Execute) -> None:
        self._tracer, self._branches, self._execute = tracer, tracer.branches, execute
        self._rolled: set[Statement] = set()  # static loops that may be left early
        self._unrolled: set[Statement] = set()  # those of them that cannot be recorded

    def run_block(self, block: Block, values: Values, args: Iterable[object] = ()) -> list[object]:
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
                self._join(block, start, end := span, values, run)
            elif statement.gives_flags:  # as after `a and b`, or an early return
                self._run(statement, values)
            else:
                run = functools.partial(self._run, statement, values)
                self._join(block, start, end, values, run)
            start = end

    def _run(self, statement: Statement, values: Values) -> None:
        args = [values[name] for name in statement.inputs]
        self._tracer.origins.in_script = statement.origin
        if statement.kind == "prim::If":
            results: Sequence[object] = self.run_block(statement.blocks[not args[0]], values)
        elif statement.kind == "prim::Loop":
            results = self._run_loop(statement, args, values)
        else:
            results = self._execute(statement, args)
        values.update(zip(statement.outputs, results, strict=True))

    def _join(
        self, block: Block, start: int, stop: int, values: Values, run: Callable[[], None]
    ) -> None:
        """Run these statements, the first of which is an `If`, as a scope."""
        first, names = block.statements[start], block.live_after(start, stop)

        def way() -> Live:
            run()
            return _live({name: values[name] for name in names})

        def state() -> Iterable[object]:
            yield from (values[name] for name in reads_of(block.statements[start:stop]))

        # Once a few symbolic conditions have been branches, the others are expected to be.
        is_symbolic = isinstance(values[first.inputs[0]], torch.SymBool)
        kind = block if is_symbolic else first, stop - start > 1
        after = self._scope((kind, id(first)), way, state())
        values.update({name: after.get(name, UNSET) for name in names})

    def _scope(
        self, key: tuple[Hashable, int], way: Callable[[], Live], state: Iterable[object]
    ) -> Live:
        had_grad = torch.is_grad_enabled()

        def run() -> Live:
            if torch.is_grad_enabled() != had_grad:  # another way has left a `with` by raising
                torch.set_grad_enabled(had_grad)
            return way()

        rewrites = self._tracer.rewrites
        rewrites.is_in_use = rewrites.is_enabled  # as in rewritten code, lists may be folded
        return self._branches.run_scope(key, run, state)

    def _run_loop(self, loop: Statement, args: list[object], values: Values) -> list[object]:
        (block,), most, going = loop.blocks, cast(Size, args[0]), cast(Flag, args[1])
        names, roots = block.inputs[1:], [values[name] for name in block.reads]

        def trip(index: Size, variables: Mapping[str, object]) -> tuple[Flag, Live]:
            carried = [variables.get(name, UNSET) for name in names]
            flag, *results = self.run_block(block, values, [index, *carried])
            self._tracer.origins.in_script = loop.origin
            return cast(Flag, flag), _live(dict(zip(names, results)))

        variables: Mapping[str, object] = _live(dict(zip(names, args[2:])))
        if self._tracer.lists.varies(most):
            variables = self._recorded(loop, trip, variables, roots, 0, most, going)
        else:
            variables = self._unroll(loop, trip, variables, roots, int(most), going)
        return [variables.get(name, UNSET) for name in names]

    def _unroll(
        self,
        loop: Statement,
        trip: Body,
        variables: Mapping[str, object],
        roots: list[object],
        most: int,
        going: Flag,
    ) -> Mapping[str, object]:
        """Run at most so many trips. What is left is recorded, if it is long and may end early."""

        def way(index: int, going: Flag, before: Mapping[str, object]) -> Live:
            going, after = trip(index, dict(before)) if going else (False, before)
            return _live({**after, _GOING: going})

        for index in range(most):
            if going is False:
                break
            is_open = isinstance(going, torch.SymBool) or loop in self._rolled
            if is_open and most - index > MOST_UNROLLED and loop not in self._unrolled:
                if index == 1 and loop not in self._rolled:  # so that no trip is there twice
                    self._rolled.add(loop)
                    self._branches.run_again()
                return self._recorded(loop, trip, variables, roots, index, most, going)
            run = functools.partial(way, index, going, variables)
            after = dict(self._scope((loop, 0), run, [*roots, *variables.values()]))
            going, variables = cast(Flag, after.pop(_GOING)), after
        return variables

    def _recorded(
        self,
        loop: Statement,
        trip: Body,
        variables: Mapping[str, object],
        roots: list[object],
        first: int,
        most: Size,
        going: Flag,
    ) -> Mapping[str, object]:
        """The trips from the `first` on, as one loop of the record."""
        is_while = type(most) is int and most == INT64_MAX
        try:
            return self._tracer.loops.run(
                lambda index, given: trip(first + index, given),
                variables,
                trip_count=None if is_while else most - first,
                condition=going,
                roots=roots,
                key=loop,
            )
        except (Abort, Exception):
            if is_while or type(most) is not int:
                raise
            self._unrolled.add(loop)
            raise Restart(Reason.UNROLLED_LOOP) from None


def _live(variables: Mapping[str, object]) -> Live:
    """What TorchScript leaves unset is never read. It can test any bool while that is symbolic."""
    known = {name: value for name, value in variables.items() if value is not UNSET}
    return Live(known, variables)
