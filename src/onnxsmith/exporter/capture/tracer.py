"""The dispatch mode that turns each torch call into an entry of the record."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import Any

import onnxsmith
from onnxsmith.diagnostics import ExportError, Location, OnnxsmithError
from onnxsmith.exporter.capture import aliasing
from onnxsmith.exporter.capture.control import higher_order
from onnxsmith.exporter.capture.control.branching import Branches
from onnxsmith.exporter.capture.control.equivalence import in_one_spelling
from onnxsmith.exporter.capture.data_guards import DataGuards
from onnxsmith.exporter.capture.mutation import for_each, mutate, pure_form
from onnxsmith.exporter.capture.overrides import Overrides
from onnxsmith.exporter.capture.python.watching import Watcher
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.shape_prediction import Prediction, ShapePredictor, needs_opset
from onnxsmith.exporter.capture.shims import Shims
from onnxsmith.exporter.capture.signals import Abort, Restart
from onnxsmith.exporter.capture.strides import exact_strides
from onnxsmith.exporter.capture.symbolic import SYMBOLIC, to_torch
from onnxsmith.exporter.capture.tensors import SAME_ORDER, Memory, Step, Traced, owner
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators import registry
from onnxsmith.exporter.operators.invocation import has_lowering
from onnxsmith.exporter.operators.registry import Unsupported, aten
from onnxsmith.exporter.torch_internals import (
    DispatchMode,
    HigherOrderOperator,
    decompositions_of,
    schema_of,
    torch,
    untraced,
)
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.exporter.trace.interpreter import Interpreter
from onnxsmith.exporter.trace.record import (
    Call,
    Control,
    Meta,
    Ref,
    contiguous_strides,
    draws,
    key_of,
)
from onnxsmith.ir import Dim, Origin, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Condition, Truth, Varying

_LIBRARIES = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, onnxsmith))
_LIBRARIES += (contextmanager.__code__.co_filename, "<eval_with_key>")
# These give a view where the strides allow it, and else a copy.
_RESHAPING = {aten.reshape, aten.reshape_as, aten.flatten, aten.ravel}
_FEW = 16  # values of a number, for each of which the model may be traced


def is_users(file: str) -> bool:
    return not file.startswith(_LIBRARIES)


class Tracer(DispatchMode):
    def __init__(
        self,
        shape_env: ShapeEnv,
        shims: Shims,
        names: dict[int, str],
        opset_version: int,
        custom: dict[Any, Callable[..., Any]],
        guards: bool,
    ) -> None:
        super().__init__()
        self.shape_env, self.record, self.shims = shape_env, shape_env.record, shims
        self.log: list[Call] = []  # the calls of this run, in order, repeated ones too
        self.memory = Memory(self.record, self.apply, self.log, names)
        self.branches = Branches(self)
        self.watcher = Watcher(self)
        self.constants = Interpreter(self.record)  # computes what only weights decide
        self.guards = DataGuards(self.memory, self.record, self.control, guards)
        self._predictor = ShapePredictor(shape_env, opset_version, custom)
        self.opset_version, self._custom = opset_version, custom
        self._predictions: dict[Any, Prediction] = {}
        self._routes: dict[Any, tuple[Any, bool]] = {}
        self.decomposing: list[Any] = []
        self.failure: Origin | None = None  # of a call that fails at these sizes, if not at others
        self._skipped: list[Condition] = []  # what torch has just asked, and been told is not so
        self._unskippable: set[Condition] = set()
        self._split: dict[Any, tuple[list[Condition], int]] = {}  # a number's value on a path

    def start_over(self) -> None:
        """Forget the last run, but not what it learnt."""
        self.log.clear()
        self.shape_env.start_over()
        self.guards.checks.clear()
        self.memory.possible_aliases.start_over()
        self.failure = None

    @contextmanager
    def tracing(self) -> Iterator[None]:
        with self, Overrides(self):
            yield

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            return self.dispatch(operator, args, kwargs or {})
        except Exception as error:
            if getattr(error, "by_size", False) and not self.decomposing:
                self.failure = self.origin()
            raise

    def dispatch(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if isinstance(operator, HigherOrderOperator):
            return higher_order.trace(self, operator.name(), args, kwargs)
        if operator.namespace == "profiler":
            with untraced():
                return operator(*args, **kwargs)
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
        if schema.writes and pure_form(operator):
            return mutate(self, operator, args, kwargs)
        if not schema.writes and not schema.returns:
            return None  # an assertion
        tensors: list[Traced] = []
        recorded = (
            self.freeze(args, tensors),
            {k: self.freeze((v,), tensors)[0] for k, v in kwargs.items()},
        )
        prediction = self._predict(operator, *recorded) if lowered and not schema.writes else None
        if prediction and prediction.unknown and not any(x is not None for x in prediction.aliases):
            recorded = in_one_spelling(self.memory, self.shape_env, recorded[0]), recorded[1]
            prediction = self._predict(operator, *recorded)
        if prediction is None or prediction.refusal:
            calls = len(self.log)
            result, failure = self._by_torch(operator, args, kwargs)
            # If torch's way is refused too, the opset that the lowering needs is the better advice.
            is_too_low = prediction is not None and needs_opset(prediction.refusal)
            is_no_better = is_too_low and any(call.refusal for call in self.log[calls:])
            if result is not NotImplemented and not is_no_better:
                return result
            if schema.writes:
                raise self.error(
                    "unsupported-write", f"{operator} writes in a way that cannot be traced"
                )
            prediction = prediction or self._predict(operator, *recorded)
            if failure and not lowered:
                prediction = replace(
                    prediction, refusal=Unsupported(f"it has no lowering, and {failure}")
                )
        return self._results(self._call(operator, *recorded, prediction), prediction, tensors)

    def apply(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        """Record a call on refs."""
        return self._call(operator, args, kwargs, self._predict(operator, args, kwargs))

    def control(
        self, operator: Control, args: tuple[Any, ...], metas: list[Meta]
    ) -> tuple[Any, ...]:
        """Record a call that is not torch's, and return its results."""
        key = operator, key_of(args), tuple(metas), self.shape_env.path.draws
        call = self.record.calls.get(key) or self.record.add(
            key, operator, args, {}, metas, self.origin()
        )
        self.log.append(call)
        return call.outputs

    def freeze(self, args: Any, tensors: list[Traced]) -> tuple[Any, ...]:
        """Arguments as the record keeps them. The tensors among them are added to `tensors`."""
        frozen = []
        for item in args:
            if isinstance(item, torch.Tensor):
                tensors.append(traced := self.memory.stand_in(item))
                item = self.memory.read(traced)
            elif isinstance(item, list | tuple):
                item = self.freeze(item, tensors)
            elif isinstance(item, SYMBOLIC):
                item = self.on_path(item.node.scalar)
            frozen.append(item)
        return tuple(frozen)

    def value_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real value of a tensor that no input reaches."""
        if not (ref := self.memory.read(tensor)).constant:
            return None
        with untraced():
            value = self.constants.value(ref)
            return None if value.is_meta else value

    def pin(self, scalar: Any) -> Any:
        """Python needs a plain number. If the size can vary, the export will fail at its end."""
        shape_env = self.shape_env
        shape_env.examined.update(scalars.free_symbols(scalar))
        if isinstance(fixed := shape_env.numbering(about=scalar).scalar(scalar), int | float):
            return fixed
        if self.shims.repair(sys._getframe(1), for_number=True):
            raise Restart
        if shape_env.from_data(scalar):
            raise self.error(
                "frozen-size",
                "a number that depends on tensor data is needed as a plain Python number",
                fix="keep it a tensor or the result of .item(); for a loop, use torch.while_loop",
            )
        if isinstance(number := self.split(scalar), int):
            return number
        self.shape_env.pins.append((scalar, self.origin()))
        return shape_env.hint(scalar)

    def split(self, scalar: Any) -> Any:
        """A dim that has only a few values on this path is made plain, with a branch for each."""
        shape_env = self.shape_env
        if not isinstance(scalar, SymbolicDim) or shape_env.from_data(scalar) or shape_env.pins:
            return scalar
        if (values := shape_env.numbering(about=scalar).values(scalar, _FEW)) is None:
            return scalar
        for value in sorted(values, reverse=True):
            if to_torch(scalars.is_zero(scalar - value)):
                self._split[scalar] = list(shape_env.path.sides), value
                return value
        return scalar

    def on_path(self, scalar: Any) -> Any:
        """The scalar, or its value if `split` has given it one on this path."""
        if not self._split or scalar not in self._split:
            return scalar
        path, value = self._split[scalar]
        return value if self.shape_env.path.sides[: len(path)] == path else scalar

    def operands(self, operands: list[Any]) -> list[Any]:
        """What arithmetic on symbolic numbers is to work with."""
        if len(operands) == 2:  # two axes with one name cancel here, and leave no other mark
            first, second = map(dims.symbols_of, operands)
            self.shape_env.examined.update(symbol for symbol in first if symbol in second)
        return [self.on_path(operand) for operand in operands]

    def require(self, truth: Truth, reason: str, origin: Origin, cause: Cause) -> None:
        """Make it an input check that `truth` holds here."""
        if cause is Cause.TORCH and truth is not True:
            self.watcher.check_failure(RuntimeError, "one of torch's checks")
        if (on_data := self.shape_env.require(truth, reason, origin, cause)) is not True:
            self.guards.add(on_data, reason)

    def answer(self, condition: Condition, default: bool) -> bool:
        """Torch asks about a special case, and can do without it or else will `expect` more."""
        if condition in self._unskippable:
            return self.branches.decide(condition)
        self._skipped.append(condition)
        return default

    def expect(self, condition: Condition) -> bool:
        """Torch, or the model through `torch._check`, insists on a condition."""
        shape_env = self.shape_env
        skipped, self._skipped = self._skipped, []
        symbols = set(scalars.leaves(condition))
        doubts = {c for c in skipped if _is_equation(c) and symbols.issuperset(scalars.leaves(c))}
        if doubts and not shape_env.is_impossible(scalars.opposite(condition)):
            self._unskippable |= doubts  # as in broadcasting: equal sizes, unless one is 1
            raise Restart
        certain = shape_env.on_example() and not shape_env.from_data(condition)
        if not shape_env.hint(condition) and (certain or shape_env.is_impossible(condition)):
            return False
        self.require(condition, "PyTorch checks this", self.origin(), Cause.TORCH)
        return True

    def origin(self, operator: Any = None) -> Origin:
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        location = frame and Location(frame.f_code.co_filename, frame.f_lineno)
        return Origin(location, self.branches.module_path(), next(iter(self.decomposing), operator))

    def error(self, code: str, message: str, fix: str | None = None) -> BaseException:
        origin = self.origin()
        error = ExportError(
            code, message, location=origin.location, module_path=origin.module_path, fix=fix
        )
        return Abort(error)

    def _predict(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Prediction:
        key = operator, _metas(key_of((args, *kwargs.items())))
        if key not in self._predictions:
            with untraced():
                self._predictions[key] = self._predictor.predict(operator, args, kwargs)
        return self._predictions[key]

    def _call(
        self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any], prediction: Prediction
    ) -> Call:
        self._skipped.clear()
        random = draws(operator, args, kwargs)
        self.shape_env.path.draws += random
        key = operator, key_of((args, *kwargs.items())), random and self.shape_env.path.draws
        if (call := self.record.calls.get(key)) is None:
            constant = not random and all(
                item.constant if type(item) is Ref else not isinstance(item, Varying)
                for item in flatten([args, kwargs])
            )
            metas, symbols = self._renamed(prediction)
            call = self.record.add(
                key,
                operator,
                args,
                kwargs,
                metas,
                self.origin(operator),
                constant=constant,
                new_symbols=symbols,
            )
            call.refusal = prediction.refusal
        self.watcher.check_call(call)
        # Once a size has been made a plain number, it only seems to have to equal that number.
        for left, right, or_one in prediction.equalities:
            self.shape_env.equate(left, right, call.origin, or_one=or_one)
        for gap, reason in prediction.requirements:
            self.require(scalars.is_nonnegative(gap), reason, call.origin, Cause.EXPORT)
        self.log.append(call)
        return call

    def _renamed(self, prediction: Prediction) -> tuple[list[Any], list[Symbol]]:
        """The results' metas, with this call's own symbols for sizes that depend on data."""
        if not prediction.unknown:
            return prediction.metas, []
        new = {old: Symbol() for old in prediction.unknown}
        self.shape_env.hints.update({new[old]: self.shape_env.hints[old] for old in new})
        values = {old: symbol.dim for old, symbol in new.items()}
        metas = [
            meta
            and self.record.meta(
                meta.dtype, *walk(lambda d: dims.substitute(d, values), (meta.dims, meta.strides))
            )
            for meta in prediction.metas
        ]
        return metas, list(new.values())

    def _results(self, call: Call, prediction: Prediction, tensors: list[Traced]) -> Any:
        def result(index: int) -> Any:
            if (ref := call.outputs[index]) is None:
                return None
            alias = prediction.aliases[index]
            if call.operator.overloadpacket in _RESHAPING and not tensors[0].is_static:
                return self._reshaped(call, ref, tensors[0])
            if alias is not None:
                return self._view(call, ref, tensors[alias])
            tensor = self.memory.wrap(ref)
            if (call.refusal or prediction.unknown) and (
                value := self.value_of(tensor)
            ) is not None:
                return self.memory.literal(value)
            return tensor

        if isinstance(call.refusal, OnnxsmithError) and call.refusal.code == "size-not-static":
            size = call.refusal.node
            if not self.shape_env.from_data(size):
                self.shape_env.pins.append((size, call.origin))
        results = walk(result, prediction.layout, list)
        return tuple(results) if schema_of(call.operator).returns > 1 else results

    def _view(self, call: Call, ref: Ref, source: Traced) -> Traced:
        args = walk(lambda item: ... if item is source.ref else item, call.args)
        return self.memory.view(ref, source, Step(call.operator, args, call.kwargs, ref.index))

    def _reshaped(self, call: Call, ref: Ref, source: Traced) -> Traced:
        can_view = partial(aliasing.view_strides, source.ref.meta.dims, wanted=ref.meta.dims)
        shares = self.shares_memory(
            source, lambda strides, ask: can_view(strides, ask=ask) is not None
        )
        if shares:
            return self._view(call, ref, source)
        dense = self.record.meta(ref.meta.dtype, ref.meta.dims)
        is_dense = shares is None or ref.meta is dense
        copy = self.memory.wrap(ref if is_dense else self.memory.with_meta(ref, dense))
        return copy if shares is False else self.perhaps_a_view(copy, source)

    def shares_memory(
        self,
        source: Traced,
        test: Callable[[list[Dim], aliasing.Ask], bool],
    ) -> bool | None:
        """Whether the source's strides pass a test. None if that is left until it matters."""
        if all(step.operator.overloadpacket in SAME_ORDER for step in source.steps):
            root = owner(source).ref.meta
            if root.strides == contiguous_strides(root.dims):
                return True
        if self.origin().location not in self.memory.possible_aliases.exact_lines:
            return None

        def ask(truth: Truth) -> bool:
            return bool(to_torch(truth))

        strides = exact_strides(source, self.memory, self.shape_env, ask)
        return test(strides, aliasing.is_proved) or test(strides, ask)

    def perhaps_a_view(self, copy: Traced, source: Traced) -> Traced:
        self.memory.possible_aliases.link(owner(source), copy, self.origin().location)
        return copy

    def _decomposed(self, operator: Any, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.decomposing.append(operator)
        try:
            with self.tracing():
                return function(*args, **kwargs)
        finally:
            self.decomposing.pop()

    def _by_torch(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, str]:
        """The result of one of torch's decompositions, or NotImplemented and what went wrong."""
        failure = ""
        for function in decompositions_of(operator) if operator not in self.decomposing else ():
            pins, calls = len(self.shape_env.pins), len(self.log)
            try:
                result = self._decomposed(operator, function, args, kwargs)
            except Exception as error:
                failure = f"its decomposition fails: {str(error).splitlines()[:1]}"
            else:
                circular = any(c.refusal and c.operator is operator for c in self.log[calls:])
                if result is not NotImplemented and not circular:
                    return result, ""
            del self.shape_env.pins[pins:]
        return NotImplemented, failure


def _is_equation(condition: Condition) -> bool:
    return isinstance(condition, scalars.Comparison) and condition.relation == "=="


def _metas(key: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple([x.meta if type(x) is Ref else _metas(x) if type(x) is tuple else x for x in key])
