"""torch.cond, while_loop, scan and map. Their bodies are traced in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.loops import Flag, Loops
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.proxies.tensors import as_tensor
from onnxsmith.exporter.torch_internals import Tensor, pytree, torch
from onnxsmith.exporter.trace.entries import Loop, Meta, Parameters, Ref, Region, Scan

Body: TypeAlias = Callable[..., object]
Result = TypeVar("Result")


class HigherOrder:
    def __init__(
        self,
        recorder: Recorder,
        memory: Memory,
        guards: DataGuards,
        branches: Branches,
        loops: Loops,
    ) -> None:
        self._recorder, self._record, self._origins = recorder, recorder.record, recorder.origins
        self._memory, self._guards, self._branches = memory, guards, branches
        self._loops = loops

    def trace(self, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        tracers: dict[str, Body] = {
            "cond": self._cond,
            "while_loop": self._while_loop,
            "scan": self.scan,
            "map_impl": lambda body, scanned, extra: self.scan(body, (), scanned, extra),
            "wrap_with_set_grad_enabled": lambda enabled, run, *args: run(*args),
            "wrap_with_autocast": _with_autocast,
        }
        if name not in tracers:
            message = f"the higher-order operator {name} has no ONNX form"
            raise self._origins.error("unsupported-operator", message)
        kwargs = {key: value for key, value in kwargs.items() if key != "mutated_arg_indices"}
        return tracers[name](*args, **kwargs)

    def scan(
        self,
        combine: Body,
        starts: Sequence[object],
        scanned: Sequence[Tensor],
        additional_inputs: Sequence[object] = (),
    ) -> tuple[Tensor, ...]:
        from onnxsmith.exporter.capture.control.loop_tracing import pinned_among

        def step(*parameters: Tensor) -> list[object]:
            return pytree.tree_leaves(combine(*parameters, *additional_inputs))

        wholes, initial = self._refs(scanned), self._refs(starts)
        rows = [self._record.meta(ref.meta.dtype, ref.meta.dims[1:]) for ref in wholes]
        start = len(self._recorder.log)
        body = self._body(initial, rows, step)
        members = frozenset(self._recorder.log[start:])
        length = wholes[0].meta.dims[0]
        stacks = [
            self._record.meta(ref.meta.dtype, (length, *ref.meta.dims))
            for ref in body.results[len(initial) :]
        ]
        pinned, origin = pinned_among(members, is_entered=True), self._origins.here()
        scan = Scan(initial, body, wholes, origin=origin, members=members, pinned=pinned)
        return self._add(scan, stacks)

    def _cond(
        self, test: object, then: Body, otherwise: Body, operands: Sequence[object]
    ) -> object:
        return self._joined(lambda: then(*operands) if test else otherwise(*operands))

    def _while_loop(
        self, test: Body, advance: Body, starts: Sequence[object], extra: Sequence[object]
    ) -> tuple[object, ...]:
        def holds(values: Sequence[object]) -> Flag:
            going = test(*values, *extra)
            return going.bool().item() if isinstance(going, Tensor) else going  # type: ignore[return-value]

        def trip(index: Size, variables: dict[str, object]) -> tuple[Flag, dict[str, object]]:
            following = pytree.tree_leaves(advance(*variables.values(), *extra))
            if len(following) != len(starts):
                raise ValueError(
                    "the body of a while_loop must return as many values as it is given"
                )
            return holds(following), dict(zip(variables, following))

        variables = {f"carried_inputs[{number}]": start for number, start in enumerate(starts)}
        ended = self._loops.run(trip, variables, condition=holds(starts), roots=[test, advance])
        return tuple(x.clone() if isinstance(x, Tensor) else x for x in ended.values())

    def _body(
        self, initial: Sequence[Ref], rows: Sequence[Meta], step: Callable[..., list[object]]
    ) -> Region:
        """Trace one trip. `step` gives the next carried values first."""
        memory, carried = self._memory, self._dense(initial)
        self._recorder.shape_env.path.draws += 1  # so that no two loops share their parameters
        metas = [self._record.meta(torch.int64, ()), *carried, *rows]
        index, *given = self._recorder.add(Parameters(origin=self._origins.here()), metas)
        writes, born = len(memory.journal), memory.now()
        with self._guards.apart() as attach:
            made = [*map(as_tensor, self._joined(lambda: step(*map(memory.wrap, given))))]
            guarded = len(initial) or len(
                made
            )  # a carried value, if there is one, keeps them alive
            made[:guarded] = attach(made[:guarded])
        results = self._refs(made)
        written = (tensor for tensor, _ in memory.journal[writes:])
        if any(tensor.born < born and tensor is not self._guards.token for tensor in written):
            message = "the body of a loop writes to a tensor from outside it"
            raise self._origins.error("unsupported-write", message)
        for old, new in zip(carried, results[: len(carried)], strict=True):
            if (old.dtype, old.dims) != (new.meta.dtype, new.meta.dims):
                message = f"a value that the loop carries changes from {old} to {new.meta}"
                fix = "carry a tensor of fixed size, and a length"
                raise self._origins.error("branch-mismatch", message, fix)
        assert isinstance(index.producer, Parameters)
        return Region(results, index.producer)

    def _add(self, loop: Loop, stacks: list[Meta]) -> tuple[Tensor, ...]:
        results = self._recorder.add(loop, [*self._dense(loop.initial), *stacks])
        return tuple(map(self._memory.wrap, results))

    def _joined(self, run: Callable[[], Result]) -> Result:
        """The result of `run`, whose own branches are all joined, in tensors of its own."""

        def fresh(value: object) -> Tensor | None:
            return None if value is None else self._memory.wrap(self._memory.read(as_tensor(value)))

        return self._branches.explore(lambda: pytree.tree_map(fresh, run()))

    def _refs(self, values: Sequence[object]) -> tuple[Ref, ...]:
        return tuple(self._memory.read(as_tensor(value)) for value in values)

    def _dense(self, refs: Sequence[Ref]) -> list[Meta]:
        return [self._record.meta(ref.meta.dtype, ref.meta.dims) for ref in refs]


def _with_autocast(
    device: str, dtype: torch.dtype, enabled: bool, cache: bool | None, run: Body, *args: object
) -> object:
    with torch.autocast(device, dtype, enabled, cache):
        return run(*args)
