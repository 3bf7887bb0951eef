"""Adding entries to the record, each with its predicted results and what it requires."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.python.handlers import Handlers
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.shape_prediction import Prediction, ShapePredictor
from onnxsmith.exporter.capture.stand_ins import Rejection
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.torch_internals import OpOverload, untraced
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.exporter.trace.entries import Entry, Guard, Meta, OnnxNode, OpCall, Ref, draws
from onnxsmith.exporter.trace.interpreter import aten
from onnxsmith.exporter.trace.record import key_of
from onnxsmith.ir import Origin, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars
from onnxsmith.sizes.scalars import Truth, Varying


class Recorder:
    """`guard_data` is given each requirement that the sizes of the inputs cannot settle."""

    def __init__(
        self,
        shape_env: ShapeEnv,
        origins: Origins,
        handlers: Handlers,
        predictor: ShapePredictor,
        guard_data: Callable[[Truth, str], None],
    ) -> None:
        self.shape_env, self.record, self.origins = shape_env, shape_env.record, origins
        self.handlers, self._predictor, self._guard_data = handlers, predictor, guard_data
        self._predictions: dict[Hashable, Prediction] = {}
        self.log: list[Entry] = []  # the entries of this run, in order, repeated ones too
        self.rejections: dict[BaseException, Rejection] = {}  # by the error that torch raised
        self.failure: Origin | None = None  # of a call that fails at these sizes, if not at others

    def apply(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> OpCall:
        """Record a call on refs."""
        return self.add_call(operator, args, kwargs, self.predict(operator, args, kwargs))

    def add(self, entry: Entry, metas: Sequence[Meta]) -> tuple[Ref, ...]:
        """Record an entry that is no call of torch, and return its results."""
        if isinstance(entry, OnnxNode):
            content: Hashable = (
                entry.operator,
                repr((entry.attributes, entry.metadata)),
                entry.inputs,
            )
        else:
            content = key_of(entry.operands), entry.text if isinstance(entry, Guard) else None
        key = type(entry), content, tuple(metas), self.shape_env.path.draws
        self.log.append(kept := self.record.add(key, entry, metas))
        return kept.results

    def with_meta(self, ref: Ref, meta: Meta) -> Ref:
        """The same elements, with other strides or another form of their sizes."""
        alias = OpCall(aten.alias.default, (ref,), {}, origin=Origin())
        kept = self.record.add(("layout", ref, meta), alias, [meta], constant=ref.constant)
        self.log.append(kept)
        return kept.results[0]

    def predict(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Prediction:
        """Raises torch's own error, as the model would get it, if torch rejects the call."""
        key = operator, _metas(key_of((args, *kwargs.items())))
        if key not in self._predictions:
            try:
                with untraced():
                    self._predictions[key] = self._predictor.predict(operator, args, kwargs)
            except Rejection as rejection:
                self.rejections[rejection.error] = rejection
                raise rejection.error from None
        return self._predictions[key]

    def add_call(
        self,
        operator: OpOverload,
        args: tuple[object, ...],
        kwargs: dict[str, object],
        prediction: Prediction,
    ) -> OpCall:
        shape_env = self.shape_env
        shape_env.skipped.clear()
        is_random = draws(operator, args, kwargs)
        shape_env.path.draws += is_random
        key = operator, key_of((args, *kwargs.items())), is_random and shape_env.path.draws
        if not isinstance(call := self.record.entries.get(key), OpCall):
            origin = self.origins.here(operator)
            call = OpCall(operator, args, kwargs, origin=origin, refusal=prediction.refusal)
            constant = not is_random and all(
                item.constant if type(item) is Ref else not isinstance(item, Varying)
                for item in flatten(call.operands)
            )
            metas, symbols = self._renamed(prediction)
            self.record.add(key, call, metas, constant=constant, new_symbols=symbols)
        self.handlers.check_call(call)
        for left, right, or_one in prediction.equalities:
            shape_env.equate(left, right, call.origin, or_one=or_one)
        for gap, reason in prediction.requirements:
            self.require(scalars.is_nonnegative(gap), reason, call.origin, Cause.EXPORT)
        self.log.append(call)
        return call

    def require(self, truth: Truth, reason: str, origin: Origin, cause: Cause) -> None:
        """Make it an input check that `truth` holds here."""
        if cause is Cause.TORCH and truth is not True:
            self.handlers.check_failure(RuntimeError, "one of torch's checks")
        if (on_data := self.shape_env.require(truth, reason, origin, cause)) is not True:
            self._guard_data(on_data, reason)

    def _renamed(self, prediction: Prediction) -> tuple[list[Meta | None], list[Symbol]]:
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


def _metas(key: tuple[object, ...]) -> tuple[object, ...]:
    return tuple([x.meta if type(x) is Ref else _metas(x) if type(x) is tuple else x for x in key])
