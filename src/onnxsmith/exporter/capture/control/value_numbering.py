"""Whether two traces compute the same thing for the sizes that meet a condition."""

from __future__ import annotations

from collections.abc import Hashable, Iterable

from onnxsmith.exporter.capture.control.rearranging import reassembled
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.capture.stand_ins import accepts
from onnxsmith.exporter.nesting import flatten, walk
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import OpOverloadPacket, schema_of
from onnxsmith.exporter.trace.entries import (
    Entry,
    If,
    Item,
    Loop,
    OnnxNode,
    OpCall,
    Parameters,
    Ref,
)
from onnxsmith.exporter.trace.record import Record, key_of
from onnxsmith.ir import Dim, SymbolicDim, dims
from onnxsmith.ir.dims import Symbol
from onnxsmith.sizes import scalars, solver
from onnxsmith.sizes.numbering import Numbering
from onnxsmith.sizes.scalars import Computed, Condition, Formula, Scalar, Varying

# These keep the order of the elements, so only their last sizes matter.
_RESHAPES = {
    aten.view,
    aten.reshape,
    aten._unsafe_view,
    aten.flatten,
    aten.unflatten,
    aten.squeeze,
    aten.unsqueeze,
    aten.alias,
    aten.detach,
    aten.contiguous,
    aten.clone,
    aten.to,
    aten._to_copy,
}
# These change nothing if they change no size.
_RESIZES = {aten.slice, aten.narrow, aten.expand, aten.expand_as, aten.repeat, aten.broadcast_to}
_NEUTRAL = {aten.add: 0, aten.sub: 0, aten.mul: 1, aten.div: 1}
_MOVES = {aten.pad, aten.constant_pad_nd, aten.roll}


def with_canonical_sizes(recorder: Recorder, args: tuple[object, ...]) -> tuple[object, ...]:
    """The arguments, with one form for sizes that are always equal, as n - n//2 and (n + 1)//2."""
    shape_env = recorder.shape_env
    numbering = Numbering([], shape_env.hints, lambda truth: solver.solve([truth], shape_env.hints))

    def canonical(size: Dim) -> Dim:
        if isinstance(size, int) or shape_env.from_data(size):
            return size
        return numbering.dim(size)

    def rewritten(item: object) -> object:
        if type(item) is not Ref or (sizes := walk(canonical, item.meta.dims)) == item.meta.dims:
            return item
        return recorder.with_meta(item, shape_env.record.meta(item.meta.dtype, sizes))

    return walk(rewritten, args)


def _takes_indices(call: OpCall) -> bool:
    formals = schema_of(call.operator).arguments
    return any(each.name in ("index", "indices") and "Tensor" in each.type for each in formals)


class ValueNumbers:
    """Value numbering: two tensors get one number if they are equal in all of `cases`."""

    def __init__(self, record: Record, cases: Numbering, calls: Iterable[Entry]) -> None:
        self._record, self._cases = record, cases
        self._symbols: dict[Hashable, Symbol] = {}  # the first that came from data of each number
        self._numbers: dict[Ref, Hashable] = {}
        self._computed: set[Ref] = set()  # whose number tells its sizes too
        self._by_expression: dict[object, int] = {}
        for call in sorted(set(calls), key=lambda call: call.serial):
            for ref in filter(None, call.outputs):
                self._numbers[ref] = self._simplified(call, ref) or self._general(call, ref)

    def of(self, item: object) -> Hashable:
        if type(item) is Ref:
            sizes = self._sizes(item)
            return (
                ("empty", item.meta.dtype, sizes)
                if 0 in sizes
                else (self._numbers.get(item, item), sizes)
            )
        return (
            self._cases.scalar(self._renamed(item))
            if isinstance(item, SymbolicDim | Formula | Condition)
            else item
        )

    def runs_on_empty(self, shape_env: ShapeEnv, calls: Iterable[Entry]) -> bool:
        """Whether the calls take the empty tensors that they get here, as indexing does not."""

        def is_risky(call: OpCall) -> bool:
            given = [x for x in flatten(call.args) if type(x) is Ref]
            indices = [x for x in given if not x.meta.dtype.is_floating_point]
            filled = (0 not in self._sizes(x) for x in (*indices, *call.outputs) if x)
            return any(0 in self._sizes(x) for x in given) and any(filled)

        risky = [c for c in set(calls) if isinstance(c, OpCall) and is_risky(c)]
        if any(_takes_indices(call) for call in risky):  # torch overlooks some that are too large
            return False
        case = next(self._cases.cases(), {}) if risky else {}
        return all(accepts(shape_env, call, shape_env.hints.with_(case)) for call in risky)

    def _renamed(self, scalar: Varying) -> Scalar:
        """The scalar, with one symbol for the numbers that the sides take from equal tensors."""
        names: dict[Symbol, Dim] = {}
        for symbol in scalars.leaves(scalar):
            if not isinstance(symbol, Symbol):
                continue
            if isinstance(symbol, Computed) and isinstance(symbol.formula, Item):
                key: Hashable = self.of(symbol.formula.ref)
            elif (source := self._record.definitions.get(symbol)) and source in self._computed:
                key = self._numbers[source], source.meta.dims.index(symbol.dim)
            else:
                continue
            names[symbol] = self._symbols.setdefault(key, symbol).dim
        if not names or isinstance(scalar, Formula):
            return scalar
        if isinstance(scalar, Condition):
            return scalars.substitute(scalar, names)
        return dims.substitute(scalar, names)

    def _sizes(self, ref: Ref) -> tuple[Hashable, ...]:
        return tuple(map(self.of, ref.meta.dims))

    def _general(self, call: Entry, ref: Ref) -> Hashable:
        if call.is_random or isinstance(call, Parameters):
            return ref
        self._computed.add(ref)
        key = ref.index, self._expression(call)
        return "call", self._by_expression.setdefault(key, len(self._by_expression))

    def _expression(self, call: Entry) -> object:
        if isinstance(call, OnnxNode):
            names = call.operator, tuple(call.attributes), tuple(call.metadata.items())
            return names, key_of(walk(self.of, (call.inputs, *call.attributes.values())))
        if not isinstance(call, OpCall):
            parameters = call.parameters if isinstance(call, Loop) else None
            return type(call), parameters, key_of(walk(self.of, call.operands))
        args = call.args
        if call.operator is aten.scaled_dot_product_attention.default:
            args += (None, 0.0, False)[len(args) - 3 :]
            if self.of(dims.maximum(args[1].meta.dims[-2], 1)) == 1:
                args = (*args[:5], False)  # with one key, causality hides nothing
        return call.operator, key_of(walk(self.of, (args, *sorted(call.kwargs.items()))))

    def _simplified(self, call: Entry, ref: Ref) -> Hashable:
        """The number of the argument whose elements the call merely passes on, if there is one."""
        if isinstance(call, If):
            source: object
            taken = self.of(call.condition)
            source = call.side(taken).results[ref.index] if isinstance(taken, bool) else None
        elif not isinstance(call, OpCall):
            source = None
        else:
            source = self._passed_on(call.operator.overloadpacket, call, ref)
        if type(source) is not Ref or source.meta.dtype != ref.meta.dtype:
            return None
        return self._numbers.get(source, source)

    def _passed_on(self, family: OpOverloadPacket, call: OpCall, ref: Ref) -> object:
        first, *rest = call.args or (None,)
        if family in _RESHAPES:
            return first
        if family in (aten.cat, aten.concat):
            filled = [part for part in first if 0 not in self._sizes(part)]
            return (
                filled[0]
                if len(filled) == 1
                else reassembled(ref, self._numbers, self.of, _RESHAPES)
            )
        if family in _RESIZES:
            return first if self._sizes(first) == self._sizes(ref) else None
        if family in _MOVES:
            return first if all(self.of(amount) == 0 for amount in rest[0]) else None
        if family in _NEUTRAL and len(rest) == 1 and not call.kwargs and type(rest[0]) is not Ref:
            return first if self.of(rest[0]) == _NEUTRAL[family] else None
        return None
