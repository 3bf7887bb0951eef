"""torch.cond, while_loop, scan and map. Their bodies are traced in place."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.torch_internals import pytree, torch
from onnxsmith.exporter.trace.record import Control, Meta, Ref

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.tracer import Tracer


def trace(tracer: Tracer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if name not in _TRACERS:
        raise tracer.error(
            "unsupported-operator", f"the higher-order operator {name} has no ONNX form"
        )
    kwargs = {key: value for key, value in kwargs.items() if key != "mutated_arg_indices"}
    with tracer.tracing():
        return _TRACERS[name](tracer, *args, **kwargs)


def as_tensor(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    kinds = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt)}
    dtype = next((d for d, kind in kinds.items() if isinstance(value, kind)), torch.float32)
    return torch.scalar_tensor(value, dtype=dtype)


def _body(tracer: Tracer, run: Callable[[], Any]) -> Any:
    """The result of `run`, whose own branches are all joined, in tensors of its own."""
    memory = tracer.memory

    def fresh(value: Any) -> Any:
        return value if value is None else memory.wrap(memory.read(as_tensor(value)))

    return tracer.branches.explore(lambda: pytree.tree_map(fresh, run()))


def _cond(tracer: Tracer, test: Any, then: Any, otherwise: Any, operands: Sequence[Any]) -> Any:
    return _body(tracer, lambda: then(*operands) if test else otherwise(*operands))


def _loop(
    tracer: Tracer,
    kind: Control,
    starts: Sequence[Any],
    control: Any,
    rows: Sequence[Meta],
    step: Callable[..., tuple[Sequence[Any], Any]],
) -> tuple[Any, ...]:
    """Record a loop. `step` gives the next values, and the rest of the arguments of `kind`."""
    memory, record = tracer.memory, tracer.record

    first = tracer.freeze([[as_tensor(start) for start in starts], control], [])
    metas = [record.meta(ref.meta.dtype, ref.meta.dims) for ref in first[0]]
    tracer.shape_env.path.draws += 1
    parameters = tracer.control(Control.PARAMETERS, (), [*metas, *rows])
    writes, born = len(memory.journal), memory.now()
    with tracer.guards.apart() as attach:
        following, rest = _body(tracer, lambda: step(*map(memory.wrap, parameters)))
        following, rest = (attach(following), rest) if following else (following, attach(rest))
    last = tracer.freeze((following, rest), [])
    if any(t.born < born and t is not tracer.guards.token for t, _ in memory.journal[writes:]):
        raise tracer.error(
            "unsupported-write", "the body of a loop writes to a tensor from outside it"
        )
    for old, new in zip(metas, last[0], strict=True):
        if (old.dtype, old.dims) != (new.meta.dtype, new.meta.dims):
            message = f"a value that the loop carries changes from {old} to {new.meta}"
            raise tracer.error(
                "branch-mismatch", message, "carry a tensor of fixed size, and a length"
            )
    if kind is Control.SCAN:
        length = first[1][0].meta.dims[0]
        metas += [record.meta(ref.meta.dtype, (length, *ref.meta.dims)) for ref in last[1]]
    return tuple(map(memory.wrap, tracer.control(kind, (*first, parameters, *last), metas)))


def _while_loop(tracer: Tracer, test: Any, body: Any, starts: Any, extra: Any) -> Any:
    def unpacked(values: Sequence[Any]) -> list[Any]:
        return [
            v if isinstance(s, torch.Tensor) else as_tensor(v).item()
            for v, s in zip(values, starts)
        ]

    def step(*carried: Any) -> Any:
        following = pytree.tree_leaves(body(*unpacked(carried), *extra))
        return following, test(*following, *extra)

    going = _body(tracer, lambda: test(*starts, *extra))
    return tuple(unpacked(_loop(tracer, Control.WHILE, starts, going, (), step)))


def _scan(
    tracer: Tracer, combine: Any, starts: Any, scanned: Any, additional_inputs: Any = ()
) -> Any:
    def step(*parameters: Any) -> Any:
        results = pytree.tree_leaves(combine(*parameters, *additional_inputs))
        return results[: len(starts)], results[len(starts) :]

    refs: list[Ref] = flatten(tracer.freeze(scanned, []))
    rows = [tracer.record.meta(ref.meta.dtype, ref.meta.dims[1:]) for ref in refs]
    return _loop(tracer, Control.SCAN, starts, scanned, rows, step)


def _with_autocast(
    tracer: Tracer, device: str, dtype: Any, enabled: bool, cache: Any, run: Any, *args: Any
) -> Any:
    with torch.autocast(device, dtype, enabled, cache):
        return run(*args)


_TRACERS: dict[str, Callable[..., Any]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": lambda tracer, body, scanned, extra: _scan(tracer, body, (), scanned, extra),
    "wrap_with_set_grad_enabled": lambda tracer, enabled, run, *args: run(*args),
    "wrap_with_autocast": _with_autocast,
}
