"""One capture from start to end: the patches, the runs, and what they conclude."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from onnxsmith.diagnostics import ExportError, Location, OnnxsmithError, report
from onnxsmith.exporter.capture import repetition
from onnxsmith.exporter.capture.blame import forward_failed
from onnxsmith.exporter.capture.checks import simplified
from onnxsmith.exporter.capture.control import runtime
from onnxsmith.exporter.capture.control.python_state import GeneratorState
from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.python.builtin_patches import BuiltinPatches
from onnxsmith.exporter.capture.python.randomness import PythonDraws
from onnxsmith.exporter.capture.shape_env import ShapeEnv, bound_check
from onnxsmith.exporter.capture.signals import Abort, Reason, Restart
from onnxsmith.exporter.capture.torchscript import interpreting
from onnxsmith.exporter.capture.tracer import Tracer
from onnxsmith.exporter.capture.updates import lasting_updates
from onnxsmith.exporter.inputs.axes import Axes
from onnxsmith.exporter.inputs.signature import Signature, TorchModel, named_results
from onnxsmith.exporter.operators.overrides.functions import attention
from onnxsmith.exporter.operators.overrides.vision import loopless_batched_nms
from onnxsmith.exporter.operators.registry import LoweringFunction, OperatorKey
from onnxsmith.exporter.operators.tracing import active_tracer
from onnxsmith.exporter.proxies.listener import active_listener
from onnxsmith.exporter.proxies.tensors import Traced, as_tensor
from onnxsmith.exporter.torch_internals import (
    exporting,
    patched,
    saved_buffers,
    torch,
    with_autograd,
)
from onnxsmith.exporter.trace.entries import Entry, Ref
from onnxsmith.exporter.trace.record import Record
from onnxsmith.exporter.trace.refusals import refuse_unsupported
from onnxsmith.exporter.trace.result import Trace
from onnxsmith.ir import Dim, Origin
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.sizes.scalars import Scalar, free_symbols

# The patches are process-wide. Eager runs of a model take this lock too, to stay clear of them.
LOCK = threading.RLock()


MOST_RESTARTS = 1000  # far more than any model is known to need


class _ForwardFailed(Exception):
    """The run ended with this exception's cause, and it is not yet known who is to blame."""


def capture(
    model: TorchModel,
    signature: Signature,
    axes: Axes,
    opset_version: int,
    custom: Mapping[OperatorKey, LoweringFunction],
    guards: bool = True,
) -> Trace:
    """Trace the model, again after each `Restart`.

    This ends with a trace, with an error that no restart can mend, or at `MOST_RESTARTS`.
    """
    restarts = Counter[Reason]()
    with LOCK, ExitStack() as patches:
        tracer = None
        while restarts.total() < MOST_RESTARTS:
            if tracer is None:
                shape_env = ShapeEnv(Record(), axes.example, axes.unnamed, axes.bounds)
                shape_env.checks = {bound: bound_check(bound) for bound in axes.built_in_bounds}
                builtins, draws = patches.enter_context(BuiltinPatches()), PythonDraws()
                patches.enter_context(draws.installed())
                names = _weight_names(model)
                tracer = Tracer(
                    shape_env, Origins(model), builtins, names, opset_version, custom, guards
                )
                patches.enter_context(interpreting(tracer))
                inputs = _input_refs(shape_env.record, signature, axes)
            try:
                trace = _attempt(tracer, model, signature, axes, inputs)
            except Restart as restart:
                restarts[restart.reason] += 1
                if restart.reason is Reason.LEARNT_AXES:  # all that was recorded has the old sizes
                    patches.close()
                    tracer = None
                continue
            except _ForwardFailed as failure:
                patches.close()
                error = failure.__cause__ or failure
                raise forward_failed(error, model, signature, tracer.uses_autograd) from error
            patches.close()
            refuse_unsupported(trace.calls)
            _refuse_unrepeatable(model, signature, axes, trace, tracer, draws.location)
            trace.checks = simplified(shape_env.checks.values(), axes.example)
            _report_assumptions(shape_env, trace)
            return trace
    ((reason, count),) = restarts.most_common(1)
    raise ExportError(
        "forward-failed",
        f"tracing started again {MOST_RESTARTS} times without an end, "
        f"{count} of them because {reason.value}",
        fix="look for classes or functions that forward makes anew on each call",
    )


def _input_refs(record: Record, signature: Signature, axes: Axes) -> list[Ref]:
    pairs = zip(signature.inputs, axes.dims)
    return [Ref(record.meta(item.example.dtype, sizes), name=item.name) for item, sizes in pairs]


def _attempt(
    tracer: Tracer, model: TorchModel, signature: Signature, axes: Axes, inputs: list[Ref]
) -> Trace:
    """One run of the model. Raises `Restart` if another would do better."""
    try:
        return _checked_trace(tracer, model, signature, axes, inputs)
    except ExportError as error:
        if tracer.shape_env.specialized and tracer.rewrites.is_in_use:
            tracer.fall_back(error)
        # These say only that the original code has a loop, and not why that was refused.
        if tracer.first_failure and error.code in ("frozen-size", "too-many-branches"):
            _raise_explained(*tracer.first_failure)
        raise


def _checked_trace(
    tracer: Tracer, model: TorchModel, signature: Signature, axes: Axes, inputs: list[Ref]
) -> Trace:
    try:
        with _patches(tracer):
            trace = _trace(tracer, model, signature, inputs)
    except (ExportError, _ForwardFailed):
        _check_axes(tracer.shape_env, axes)  # which may be to blame
        raise
    if not tracer.shape_env.specialized and not tracer.shape_env.equalities:
        tracer.shape_env.equate_fixed_axes()
    _check_axes(tracer.shape_env, axes)
    return trace


def _check_axes(shape_env: ShapeEnv, axes: Axes) -> None:
    """Raise unless the run has kept each axis as dynamic as it was declared."""
    automatic: dict[Symbol, tuple[Dim, Origin]] = {
        symbol: (axes.example[symbol], origin)
        for scalar, origin in shape_env.specialized
        for symbol in free_symbols(scalar)
        if symbol in axes.automatic
    }
    if shape_env.equalities:
        axes.learn(shape_env.equalities, "the model accepts nothing else")
        raise Restart(Reason.LEARNT_AXES)
    if automatic:
        axes.learn(automatic, "Python needs it as a plain number")
        raise Restart(Reason.LEARNT_AXES)
    if shape_env.specialized:
        raise _frozen(*shape_env.specialized[0], shape_env) from None


def _trace(tracer: Tracer, model: TorchModel, signature: Signature, inputs: list[Ref]) -> Trace:
    memory, shape_env, record = tracer.memory, tracer.shape_env, tracer.shape_env.record
    tracer.start_over()
    tracer.builtins.prepare(type(model) if isinstance(model, torch.nn.Module) else model)
    tracer.handlers.outermost = sys._getframe().f_code
    buffers = saved_buffers(model)
    tensors = [memory.wrap(ref) for ref in inputs]

    def run() -> list[tuple[str, Traced]]:
        args, kwargs = signature.call_with(tensors)
        with with_autograd(tracer.uses_autograd):
            results = named_results(model(*args, **kwargs))
        tracer.keys.check_memos()
        returned = [(name, memory.wrap(memory.read(as_tensor(value)))) for name, value in results]
        for held, key, old in buffers:
            if (rebound := held.get(key)) is None or rebound is old:
                continue
            new = memory.read(rebound)
            if (new.meta.dtype, new.meta.dims) == (old.dtype, old.shape) and new.weight is not old:
                memory.write(old, new)  # `self.total = self.total + x` is state, like `+=`
        for tensor in (*tensors, *memory.weights.values()):  # the caller sees writes to these
            memory.read(tensor)
        return returned

    try:
        with tracer.tracing():
            results = tracer.branches.explore(run, [model])
    except (Abort, Exception) as error:
        tracer.fall_back(error)
        _raise_explained(error, tracer.recorder.log)
    outputs = [memory.read(tensor) for _, tensor in results]
    finals = {ref: memory.read(tensor) for ref, tensor in zip(inputs, tensors)}
    finals |= {old: t.ref for t, old in memory.journal if old.weight is not None and old.name}
    updates = lasting_updates(finals, model, record, outputs)
    with tracer.tracing():
        guarded = tracer.guards.attach([*map(memory.wrap, outputs)])
    outputs = [memory.read(tensor) for tensor in guarded]
    # A literal has a value too, but each call makes it anew.
    written = [tensor.weight for tensor, _ in memory.journal if tensor.weight is not None]
    written = list({id(weight): weight for weight in written}.values())
    memory.undo(0, born_before=1)
    return Trace(
        record=record,
        inputs=inputs,
        outputs=outputs,
        output_names=[name for name, _ in results],
        updates=updates,
        weights=[tensor.ref for tensor in memory.weights.values()],
        weights_read=memory.constants.weights_read,
        written=written,
        checks=[],
        data_checks=tracer.guards.checks,
        comparisons=tracer.watcher.comparisons,
        examined=shape_env.examined,
        branches=shape_env.branches,
        uses_autograd=tracer.uses_autograd,
    )


def _refuse_unrepeatable(
    model: TorchModel,
    signature: Signature,
    axes: Axes,
    trace: Trace,
    tracer: Tracer,
    drawn_at: Location | None,
) -> None:
    snapshot, codes = tracer.branches.snapshot, tracer.builtins.codes
    carried = [ref.weight for ref in trace.updates if ref.weight is not None]
    uncarried = [x for x in trace.written if not any(x is each for each in carried)]
    may_draw = (
        drawn_at is not None
        or any(isinstance(container, GeneratorState) for container, _ in snapshot.changed)
        or any(not repetition.ENTROPY.isdisjoint(code.co_names) for code in codes)
    )
    may_remember = snapshot.changed or uncarried or not snapshot.is_whole
    is_dataless = any(ref.weight is not None and ref.weight.is_meta for ref in trace.weights)
    if not (may_draw or may_remember) or is_dataless:
        return
    calls = repetition.Repetition(model, signature, trace.written, carried, trace.uses_autograd)
    names = snapshot.names_of_changed(uncarried)
    if may_draw and calls.depends_on_draws():
        location = drawn_at or repetition.line_naming(names | repetition.ENTROPY, codes)
        raise repetition.random_result(location)
    if may_remember and calls.depends_on_history(axes):
        raise repetition.hidden_state(
            model, names, repetition.line_naming(names or {"next"}, codes)
        )


@contextmanager
def _patches(tracer: Tracer) -> Iterator[None]:
    plain_call = torch.nn.Module.__call__

    def call(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
        if active_tracer.get() is not tracer:  # another thread
            return plain_call(module, *args, **kwargs)
        return tracer.call_module(module, args, kwargs)

    functional = torch.nn.functional
    wrapped = attention(functional.scaled_dot_product_attention)
    with ExitStack() as stack:
        stack.callback(active_tracer.reset, active_tracer.set(tracer))
        stack.callback(active_listener.reset, active_listener.set(tracer))
        stack.callback(runtime.active.reset, runtime.active.set(tracer.statements))
        stack.enter_context(exporting())
        stack.enter_context(patched(torch.nn.Module, "__call__", call))
        stack.enter_context(patched(functional, "scaled_dot_product_attention", wrapped))
        stack.enter_context(tracer.keys.installed())
        stack.enter_context(patched(torch.SymInt, "__array__", property(tracer.sizes.as_array)))
        stack.enter_context(loopless_batched_nms())
        yield


def _weight_names(model: TorchModel) -> dict[int, str]:
    if not isinstance(model, torch.nn.Module):
        return {}
    return {
        id(tensor): name for name, tensor in (*model.named_buffers(), *model.named_parameters())
    }


def _raise_explained(error: BaseException, calls: list[Entry]) -> NoReturn:
    if isinstance(error, Abort):
        raise error.error from None
    if isinstance(error, OnnxsmithError):
        raise error
    refuse_unsupported(dict.fromkeys(calls))  # the likelier cause
    raise _ForwardFailed from error


def _frozen(scalar: Scalar, origin: Origin, shape_env: ShapeEnv) -> ExportError:
    value = shape_env.hint(scalar)
    return ExportError(
        "frozen-size",
        f"the dynamic size {format_scalar(scalar)} is needed as a plain number, "
        f"which would freeze it at {value}",
        location=origin.location,
        module_path=origin.module_path,
        fix="use tensor operators, or make the axis static or Dim.AUTO, or "
        "bound it with Dim(max=...) so that this number has at most 16 values",
    )


def _report_assumptions(shape_env: ShapeEnv, trace: Trace) -> None:
    for (left, right), origin in shape_env.broadcasts.items():
        if all(getattr(dim, "atom", None) in shape_env.example for dim in (left, right)):
            message = f"the axes {left} and {right} must be equal, unless one of them is 1"
            report(
                "axes-equal",
                message,
                location=origin.location,
                fix="give them one name",
            )
    for check in trace.checks:
        if check.condition in shape_env.bounds:  # the user has said so
            continue
        message = f"inputs must have {format_scalar(check.condition)} ({check.reason})"
        report("input-check", message, location=check.location)
    for condition, reason in trace.data_checks.items():
        report("input-check", f"inputs must have {condition} ({reason})")
