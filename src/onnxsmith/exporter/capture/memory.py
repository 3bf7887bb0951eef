"""What views and writes do to traced tensors. A write makes a new value of the root."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterable

from onnxsmith.exporter.capture import weights
from onnxsmith.exporter.capture.aliasing import PossibleAliases
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.signals import Reason, Restart
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.proxies.numbers import Size, to_torch
from onnxsmith.exporter.proxies.tensors import SAME_ORDER, Step, Traced, owner
from onnxsmith.exporter.torch_internals import (
    OpOverload,
    adopt_sizes,
    make_dataless,
    torch,
    untraced,
    version_of,
)
from onnxsmith.exporter.trace.entries import Meta, Ref
from onnxsmith.exporter.trace.interpreter import Interpreter
from onnxsmith.ir import dims

# The views that are known to show no element twice, unlike `expand` and `unfold`.
_ONE_TO_ONE = {*SAME_ORDER, aten.view_as_complex, aten.view_as_real, aten.real, aten.imag}
_ONE_TO_ONE |= {aten.transpose, aten.t, aten.permute, aten.conj, aten._conj, aten.diagonal}
_ONE_TO_ONE |= {aten.slice, aten.select, aten.narrow, aten.unbind, aten.split, aten.chunk}


class Memory:
    """Which value each traced tensor has now. `names` has the name of each weight, by its id."""

    def __init__(self, recorder: Recorder, names: dict[int, str]) -> None:
        self._recorder, self._record, self._names = recorder, recorder.record, names
        self.constants = Interpreter(self._record)  # computes what only weights decide
        self._clock = itertools.count(1)
        self._geometry: dict[Meta, tuple[list[Size], list[Size]]] = {}
        self._by_identity: dict[int, tuple[torch.Tensor, Traced]] = {}
        self.weights: dict[Hashable, Traced] = {}
        self._literals: dict[Hashable, Ref] = {}
        self.journal: list[tuple[Traced, Ref]] = []  # each write, with the value that it replaced
        self.possible_aliases = PossibleAliases()
        self._written_weights: dict[int, torch.Tensor] = {}
        self._bases: list[torch.Tensor] = []  # whose parts are traced as views of them
        self.lost_gradient = False  # a tensor no longer has the value that autograd saw it get

    def now(self) -> int:
        return next(self._clock)

    def wrap(self, ref: Ref) -> Traced:
        meta = ref.meta
        if meta not in self._geometry:
            self._geometry[meta] = [*map(to_torch, meta.dims)], [*map(to_torch, meta.strides)]
        tensor = make_dataless(Traced, *self._geometry[meta], meta.dtype)
        tensor.ref, tensor.born = ref, next(self._clock)
        return tensor

    def view(self, ref: Ref, source: Traced, step: Step) -> Traced:
        tensor = self.wrap(ref)
        tensor.root, tensor.steps = owner(source), (*source.steps, step)
        tensor.seen = tensor.root.ref
        return tensor

    def become(self, tensor: Traced, other: Traced) -> None:
        self.lost_gradient |= tensor.requires_grad
        adopt_sizes(tensor, other)
        tensor.ref, tensor.root = other.ref, other.root
        tensor.steps, tensor.seen = other.steps, other.seen

    def stand_in(self, tensor: torch.Tensor) -> Traced:
        """A real tensor gets one stand-in, so that writes never reach the model."""
        if type(tensor) is Traced:
            return tensor
        if id(tensor) not in self._by_identity:
            if tensor.layout != torch.strided:
                message = f"the model uses a tensor of layout {tensor.layout}"
                raise self._recorder.origins.error(
                    "unsupported-type", message, "call .to_dense() on it"
                )
            with untraced():
                base = next((each for each in self._bases if weights.covers(each, tensor)), tensor)
            made = self._weight(tensor) if base is tensor else self._part_of(base, tensor)
            self._by_identity[id(tensor)] = tensor, made
        return self._by_identity[id(tensor)][1]

    def _weight(self, tensor: torch.Tensor) -> Traced:
        with untraced():
            address = not tensor.is_meta and tensor.data_ptr()  # a wrapper subclass has none
            place = (address, version_of(tensor)) if address else id(tensor)
            key = place, (meta := self._meta_of(tensor))
        if key not in self.weights:
            self._share_memory(tensor, self._written_weights.values())
            name = self._names.get(id(tensor))
            self.weights[key] = self.wrap(Ref(meta, weight=tensor, name=name, constant=True))
            self.weights[key].born, self.weights[key].weight = 0, tensor
        return self.weights[key]

    def _part_of(self, base: torch.Tensor, tensor: torch.Tensor) -> Traced:
        if base.dtype != tensor.dtype:
            message = "forward writes to memory that tensors of two dtypes share"
            raise self._recorder.origins.error("unsupported-write", message)
        with untraced():
            offset = (tensor.data_ptr() - base.data_ptr()) // tensor.element_size()
            layout = tuple(tensor.shape), tensor.stride()
        view = self.stand_in(base)
        for step in (
            Step(aten.reshape.default, (..., (-1,)), {}, 0),
            Step(aten.slice.Tensor, (..., 0, offset), {}, 0),
            Step(aten.as_strided.default, (..., *layout), {}, 0),
        ):
            view = self.view(self._take(step, self.read(view)), view, step)
        view.born = 0
        return view

    def _share_memory(self, tensor: torch.Tensor, others: Iterable[torch.Tensor]) -> None:
        """Weights are traced apart. If a write shows that to matter, make them views of one."""
        with untraced():
            shared = [x for x in others if x is not tensor and weights.overlap(x, tensor)]
            if not shared:
                return
            self._bases.insert(0, weights.common_base([tensor, *shared]))
        self.undo(0, born_before=1)
        for table in (self.weights, self._by_identity, self._written_weights):
            table.clear()
        raise Restart(Reason.SHARED_WEIGHTS)

    def literal(self, tensor: torch.Tensor) -> Traced:
        """A tensor that forward made from Python data. Equal ones share a ref, but no memory."""
        with untraced():
            copy = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
            meta = self._meta_of(copy)
            key = meta, copy.reshape(-1).view(torch.uint8).numpy().tobytes()
        return self.wrap(self._literals.setdefault(key, Ref(meta, weight=copy, constant=True)))

    def read(self, tensor: torch.Tensor) -> Ref:
        traced = self.stand_in(tensor)
        if self.possible_aliases.stale:
            self.possible_aliases.on_read(owner(traced))
        if traced.root is not None and traced.seen is not owner(traced).ref:
            traced.seen = owner(traced).ref
            traced.ref = self.views_leading_to(traced)[-1]
        return traced.ref

    def value_of(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The real value of a tensor that no input reaches."""
        if not (ref := self.read(tensor)).constant:
            return None
        with untraced():
            value = self.constants.value(ref)
            return None if value.is_meta else value

    def write(self, tensor: torch.Tensor, value: Ref) -> None:
        traced = self.stand_in(tensor)
        root = owner(traced)
        self.possible_aliases.on_write(root)
        if root.weight is not None and id(root.weight) not in self._written_weights:
            known = [each.weight for each in self.weights.values() if each.weight is not None]
            self._share_memory(root.weight, known)
            self._written_weights[id(root.weight)] = root.weight
        steps, sources = traced.steps, self.views_leading_to(traced)
        repeating = (i for i, x in enumerate(steps) if x.operator.overloadpacket not in _ONE_TO_ONE)
        if (first := next(repeating, None)) is not None:
            # An element can be there twice, and its unwritten copy must not come back too.
            value = self._scattered(steps[first:], sources[first], value)
            steps = steps[:first]
        for step, source in reversed(list(zip(steps, sources))):
            value = self._written_back(step, source, value)
        if value.meta is not root.ref.meta:  # the memory keeps its layout
            value = self._recorder.with_meta(value, root.ref.meta)
        self.journal.append((root, root.ref))
        root.ref = value

    def undo(self, length: int, born_before: float) -> dict[int, tuple[Traced, Ref]]:
        """Take back the later writes to older tensors. Returns each with the value that it had."""
        written: dict[int, tuple[Traced, Ref]] = {}
        for tensor, old in reversed(self.journal[length:]):
            if tensor.born < born_before:
                written.setdefault(id(tensor), (tensor, tensor.ref))
                tensor.ref = old
        del self.journal[length:]
        return dict(reversed(written.items()))

    def _meta_of(self, tensor: torch.Tensor) -> Meta:
        return self._record.meta(tensor.dtype, tuple(tensor.shape), tensor.stride())

    def views_leading_to(self, tensor: Traced) -> list[Ref]:
        refs = [owner(tensor).ref]
        for step in tensor.steps:
            refs.append(self._take(step, refs[-1]))
        return refs

    def _take(self, step: Step, source: Ref) -> Ref:
        args = step.arguments_for(source)
        view = self._recorder.apply(step.operator, args, step.kwargs).outputs[step.position]
        assert view is not None
        return view

    def _one(self, operator: OpOverload, *args: object) -> Ref:
        return self._recorder.apply(operator, args, {}).results[0]

    def _written_back(self, step: Step, source: Ref, value: Ref) -> Ref:
        """`source`, with `value` in the part that `step` views."""
        family, sizes, args = step.operator.overloadpacket, source.meta.dims, step.args[1:]
        if family is aten.view_as_complex:
            return self._one(aten.view_as_real.default, value)
        if family is aten.view_as_real:
            parts = [self._one(aten.select.int, value, -1, index) for index in (0, 1)]
            return self._one(aten.complex.default, *parts)
        if family is aten.real and source.meta.dtype.is_complex:
            return self._one(aten.complex.default, value, self._one(aten.imag.default, source))
        if family is aten.imag:
            return self._one(aten.complex.default, self._one(aten.real.default, source), value)
        self._require_one_dtype(source, value)
        if family in SAME_ORDER:
            return self._one(aten.reshape.default, value, sizes)
        if family in (aten.transpose, aten.t, aten.conj, aten._conj):
            return self._one(step.operator, value, *args)
        if family in (aten.slice, aten.select):
            inverse = aten.slice_scatter if family is aten.slice else aten.select_scatter
            return self._one(inverse.default, source, value, *args)
        return self._scattered([step], source, value)

    def _require_one_dtype(self, source: Ref, value: Ref) -> None:
        if value.meta.dtype != source.meta.dtype:
            raise self._recorder.origins.error(
                "unsupported-write", "a write goes through a view of another dtype"
            )

    def _scattered(self, steps: Iterable[Step], source: Ref, value: Ref) -> Ref:
        """For any views: take the same ones of the elements' numbers, and scatter to those."""
        self._require_one_dtype(source, value)
        sizes = source.meta.dims
        numbers = self._one(aten.arange.default, dims.product(sizes))
        places = self._one(aten.reshape.default, numbers, sizes)
        for step in steps:
            places = self._take(step, places)
        flat = [self._one(aten.reshape.default, ref, (-1,)) for ref in (source, places, value)]
        return self._one(
            aten.reshape.default, self._one(aten.scatter.src, flat[0], 0, *flat[1:]), sizes
        )
