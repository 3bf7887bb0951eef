"""The dispatch mode that turns each torch call into an entry of the record."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from onnxsmith.exporter.capture.control import runtime
from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.higher_order import HigherOrder
from onnxsmith.exporter.capture.control.iteration import Iteration
from onnxsmith.exporter.capture.control.lists import Lists
from onnxsmith.exporter.capture.control.loops import Loops
from onnxsmith.exporter.capture.control.rewriting import Rewrites
from onnxsmith.exporter.capture.control.statements import Statements
from onnxsmith.exporter.capture.control.value_numbering import with_canonical_sizes
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.keys import SizeKeys
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.mutation import for_each, mutate, pure_form
from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.python.builtin_patches import BuiltinPatches
from onnxsmith.exporter.capture.python.handlers import Handlers
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.shape_prediction import ShapePredictor, needs_opset
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.capture.size_tensors import number_in
from onnxsmith.exporter.capture.specialization import SizeQuestions
from onnxsmith.exporter.capture.views import Views
from onnxsmith.exporter.capture.watching import Watcher
from onnxsmith.exporter.operators import registry
from onnxsmith.exporter.operators.invocation import has_lowering
from onnxsmith.exporter.operators.overrides.custom import call_operator
from onnxsmith.exporter.operators.overrides.sparse import is_sparse, trace_sparse
from onnxsmith.exporter.operators.registry import (
    Decomposition,
    LoweringFunction,
    OperatorKey,
    Unsupported,
)
from onnxsmith.exporter.operators.tracing import OVERRIDES
from onnxsmith.exporter.proxies.numbers import SYMBOLIC, Number, Size
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import (
    DispatchMode,
    HigherOrderOperator,
    OpOverload,
    OpOverloadPacket,
    Tensor,
    decompositions_of,
    schema_of,
    torch,
    untraced,
)
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.exporter.trace.entries import Entry, OnnxNode, OpCall
from onnxsmith.ops import Op
from onnxsmith.sizes.scalars import Truth


class _OverridingMode(torch.overrides.TorchFunctionMode):
    """Its mere presence also turns off the fused fast paths of torch's attention modules."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        self._tracer.watcher.meet(sys._getframe(1))
        if (override := OVERRIDES.get(function)) is None:
            if isinstance(function, OpOverload | OpOverloadPacket):
                return call_operator(self._tracer, function, *args, **(kwargs or {}))
            return function(*args, **kwargs) if kwargs else function(*args)
        return override(self._tracer, function, *args, **(kwargs or {}))


class Tracer(DispatchMode):
    """Joins the parts of a capture, and routes each call to a decomposition or to the record.

    It is the `Listener` of the proxies, and the `Tracing` of operator support.
    """

    def __init__(
        self,
        shape_env: ShapeEnv,
        origins: Origins,
        builtins: BuiltinPatches,
        names: dict[int, str],
        opset_version: int,
        custom: Mapping[OperatorKey, LoweringFunction],
        guards: bool,
    ) -> None:
        super().__init__()
        self.shape_env, self.origins, self.builtins = shape_env, origins, builtins
        self.opset_version, self._custom = opset_version, custom
        self.decomposing = origins.decomposing
        self.handlers = Handlers(origins)
        predictor = ShapePredictor(shape_env, opset_version, custom)
        self.recorder = Recorder(shape_env, origins, self.handlers, predictor, self._guard_data)
        self.memory = Memory(self.recorder, names)
        self.guards = DataGuards(self.recorder, self.memory, guards)
        self.rewrites = builtins.enter_context(Rewrites(runtime))
        self.branches = Branches(self.recorder, self.memory, self.guards, builtins, self.rewrites)
        self.loops = Loops(self.recorder, self.memory, self.guards, self.branches)
        self.lists = Lists(self.recorder, self.branches, self.loops, self.overriding)
        iteration = Iteration(origins, self.branches, self.lists, self.loops)
        self.statements = Statements(origins, self.memory, self.branches, self.loops, iteration)
        # What stopped the first way of tracing the model, if a lesser one is being tried.
        self.first_failure: tuple[BaseException, list[Entry]] | None = None
        self.sizes = SizeQuestions(self.recorder, self.branches, builtins)
        self.watcher = Watcher(
            self.recorder, self.memory, self.branches, self.sizes, builtins, self.handlers
        )
        self.keys = SizeKeys(shape_env, origins, self.sizes)
        self.uses_autograd = False
        self._views = Views(self.recorder, self.memory)
        self._higher_order = HigherOrder(
            self.recorder, self.memory, self.guards, self.branches, self.loops
        )
        self._routes: dict[OpOverload, tuple[Decomposition | None, bool]] = {}

    def start_over(self) -> None:
        """Forget the last run, but not what it learnt."""
        self.memory.undo(0, born_before=1)
        self.memory.possible_aliases.start_over()
        self.recorder.log.clear()
        self.recorder.failure = None
        self.shape_env.start_over()
        self.guards.checks.clear()
        self.branches.lists.start_over()
        self.memory.lost_gradient = False

    def fall_back(self, error: BaseException) -> None:
        """Trace again in a way that asks less of the model. Returns if there is none left."""
        if self.loops.require_trips():
            self.branches.forget_failed_joins()
            raise Restart(Reason.REQUIRED_TRIP) from None
        if self.rewrites.is_in_use:
            self.first_failure = self.first_failure or (error, list(self.recorder.log))
        if self.branches.keep_numbers_plain():
            raise Restart(Reason.PLAIN_NUMBERS) from None
        if self.rewrites.give_up():
            raise Restart(Reason.ORIGINAL_CODE) from None

    def join_later(self) -> None:
        self.branches.join_later()

    def require_autograd(self) -> None:
        if not self.uses_autograd:
            self.uses_autograd = True
            raise Restart(Reason.AUTOGRAD)

    def call_module(
        self, module: torch.nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object:
        self.builtins.prepare(type(module))
        self.watcher.check_bools()
        return self.branches.call_module(module, args, kwargs)

    def overriding(self) -> AbstractContextManager[object]:
        return _OverridingMode(self)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self, self.overriding():
            yield

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        try:
            return self.dispatch(operator, args, kwargs or {})
        except Exception as error:
            if (
                (rejection := self.recorder.rejections.get(error))
                and rejection.by_size
                and not self.decomposing
            ):
                self.recorder.failure = self.origins.here()
            raise

    def dispatch(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Any:
        if isinstance(operator, HigherOrderOperator):
            with self.tracing():
                return self._higher_order.trace(operator.name(), args, kwargs)
        if operator.namespace == "profiler":
            with untraced():
                return operator(*args, **kwargs)
        if any(map(is_sparse, args)):
            return trace_sparse(self, operator, args, kwargs)
        if operator not in self._routes:
            is_custom = registry.find(self._custom, operator)
            own = None if is_custom else registry.find(registry.DECOMPOSITIONS, operator)
            if own is None and schema_of(operator).name.startswith("_foreach_"):
                own = partial(for_each, operator)
            self._routes[operator] = own, has_lowering(operator, self._custom)
        own, lowered = self._routes[operator]
        if own and (result := self._decomposed(operator, own, args, kwargs)) is not NotImplemented:
            return result
        schema = schema_of(operator)
        if schema.writes and (pure := pure_form(operator)):
            return mutate(
                self.dispatch,
                self.memory,
                self.branches,
                self.origins,
                operator,
                pure,
                args,
                kwargs,
            )
        if not schema.writes and not schema.returns:
            return None  # an assertion
        return self._record(operator, args, kwargs, lowered)

    def _record(
        self,
        operator: OpOverload,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        lowered: bool,
    ) -> object:
        """Record the call as it is if it can be lowered, and else as torch decomposes it."""
        schema = schema_of(operator)
        tensors: list[Traced] = []
        recorded = (
            self._freeze(args, tensors),
            {k: self._freeze((v,), tensors)[0] for k, v in kwargs.items()},
        )
        prediction = (
            self.recorder.predict(operator, *recorded) if lowered and not schema.writes else None
        )
        if prediction and prediction.unknown and not any(x is not None for x in prediction.aliases):
            recorded = with_canonical_sizes(self.recorder, recorded[0]), recorded[1]
            prediction = self.recorder.predict(operator, *recorded)
        if prediction is None or prediction.refusal:
            calls = len(self.recorder.log)
            result, failure = self._by_torch(operator, args, kwargs)
            # If torch's way is refused too, the opset that the lowering needs is the better advice.
            is_too_low = prediction is not None and needs_opset(prediction.refusal)
            is_no_better = is_too_low and any(call.refusal for call in self.recorder.log[calls:])
            if result is not NotImplemented and not is_no_better:
                return result
            if schema.writes:
                raise self.error(
                    "unsupported-write", f"{operator} writes in a way that cannot be traced"
                )
            prediction = prediction or self.recorder.predict(operator, *recorded)
            if failure and not lowered:
                prediction = replace(
                    prediction, refusal=Unsupported(f"it has no lowering, and {failure}")
                )
        call = self.recorder.add_call(operator, *recorded, prediction)
        return self._views.results(call, prediction, tensors)

    def error(self, code: str, message: str, fix: str | None = None) -> BaseException:
        return self.origins.error(code, message, fix)

    def require(self, truth: Truth, reason: str) -> None:
        self.recorder.require(truth, reason, self.origins.here(), Cause.TORCH)

    def number_in(self, tensor: Tensor) -> Number:
        return number_in(self.memory.read(tensor), self.shape_env, self.memory.constants)

    def hand_over(self, number: Number) -> Number:
        return self.watcher.hand_over(number)

    def tensor_text(self, tensor: Tensor, spec: str | None) -> str | None:
        return self.watcher.tensor_text(tensor, spec)

    def contiguous(self, tensor: Tensor) -> Tensor:
        return self._views.contiguous(tensor)

    def scan(
        self, step: Callable[..., object], initial: Sequence[Tensor], scanned: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        with self.tracing():
            return self._higher_order.scan(step, initial, scanned)

    def onnx_node(
        self,
        operator: Op,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, object],
        metadata: Mapping[str, str],
        results: Sequence[tuple[torch.dtype, Sequence[Size]]],
    ) -> list[Tensor]:
        values = dict(zip(attributes, self._freeze(attributes.values(), [])))
        refs = self._freeze(inputs, [])
        node = OnnxNode(operator, refs, values, dict(metadata), origin=self.origins.here())
        metas = [
            self.recorder.record.meta(dtype, self._freeze(shape, [])) for dtype, shape in results
        ]
        self.shape_env.path.draws += 1  # for all that is known, the operator is random
        return [self.memory.wrap(ref) for ref in self.recorder.add(node, metas)]

    def _guard_data(self, truth: Truth, reason: str) -> None:
        self.guards.add(truth, reason)

    def _freeze(self, args: Iterable[object], tensors: list[Traced]) -> tuple[Any, ...]:
        """Arguments as the record keeps them. The tensors among them are added to `tensors`."""
        frozen = []
        for item in args:
            if isinstance(item, torch.Tensor):
                tensors.append(traced := self.memory.stand_in(item))
                item = self.memory.read(traced)
            elif isinstance(item, list | tuple):
                item = self._freeze(item, tensors)
            elif isinstance(item, SYMBOLIC):
                item = self.sizes.on_path(item.node.scalar)
            frozen.append(item)
        return tuple(frozen)

    def _decomposed(
        self,
        operator: OpOverload,
        function: Decomposition,
        args: tuple[object, ...],
        kwargs: dict[str, Any],
    ) -> object:
        self.decomposing.append(operator)
        try:
            with self.tracing():
                return function(*args, **kwargs)
        finally:
            self.decomposing.pop()

    def _by_torch(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, Any]
    ) -> tuple[object, str]:
        """The result of one of torch's decompositions, or NotImplemented and what went wrong."""
        failure = ""
        for function in decompositions_of(operator) if operator not in self.decomposing else ():
            specialized, calls = len(self.shape_env.specialized), len(self.recorder.log)
            try:
                result = self._decomposed(operator, function, args, kwargs)
            except Exception as error:
                failure = f"its decomposition fails: {str(error).splitlines()[:1]}"
            else:
                circular = any(
                    isinstance(c, OpCall) and c.refusal and c.operator is operator
                    for c in self.recorder.log[calls:]
                )
                if result is not NotImplemented and not circular:
                    return result, ""
            del self.shape_env.specialized[specialized:]
        return NotImplemented, failure
