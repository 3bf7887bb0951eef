"""Making the results of a call: views of its arguments, or tensors with memory of their own."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.exporter.capture import aliasing
from onnxsmith.exporter.capture.memory import Memory
from onnxsmith.exporter.capture.origins import users_line
from onnxsmith.exporter.capture.recorder import Recorder
from onnxsmith.exporter.capture.shape_prediction import Prediction
from onnxsmith.exporter.capture.strides import exact_strides
from onnxsmith.exporter.nesting import walk
from onnxsmith.exporter.proxies.numbers import to_torch
from onnxsmith.exporter.proxies.tensors import SAME_ORDER, Step, Traced, owner
from onnxsmith.exporter.torch_internals import Tensor, schema_of, torch
from onnxsmith.exporter.trace.entries import OpCall, Ref
from onnxsmith.exporter.trace.interpreter import aten
from onnxsmith.exporter.trace.record import contiguous_strides
from onnxsmith.ir import Dim
from onnxsmith.sizes.scalars import Truth

# These give a view where the strides allow it, and else a copy.
_RESHAPING = {aten.reshape, aten.reshape_as, aten.flatten, aten.ravel}


class Views:
    def __init__(self, recorder: Recorder, memory: Memory) -> None:
        self._recorder, self._memory, self._shape_env = recorder, memory, recorder.shape_env

    def contiguous(self, tensor: Tensor) -> Tensor:
        source = self._memory.stand_in(tensor)
        shares = self._shares_memory(source, partial(aliasing.is_contiguous, source.ref.meta.dims))
        if shares:
            return tensor
        copy = self._memory.stand_in(tensor.clone(memory_format=torch.contiguous_format))
        return copy if shares is False else self._perhaps_a_view(copy, source)

    def results(self, call: OpCall, prediction: Prediction, tensors: list[Traced]) -> object:
        def result(index: int) -> Traced | None:
            if (ref := call.outputs[index]) is None:
                return None
            alias = prediction.aliases[index]
            if call.operator.overloadpacket in _RESHAPING and not tensors[0].is_static:
                return self._reshaped(call, ref, tensors[0])
            if alias is not None:
                return self._view(call, ref, tensors[alias])
            tensor = self._memory.wrap(ref)
            if (call.refusal or prediction.unknown) and (
                value := self._memory.value_of(tensor)
            ) is not None:
                return self._memory.literal(value)
            return tensor

        if isinstance(call.refusal, OnnxsmithError) and call.refusal.code == "size-not-static":
            size = call.refusal.node
            if not self._shape_env.from_data(size):
                self._shape_env.specialized.append((size, call.origin))
        results = walk(result, prediction.layout, list)
        return tuple(results) if schema_of(call.operator).returns > 1 else results

    def _view(self, call: OpCall, ref: Ref, source: Traced) -> Traced:
        args = walk(lambda item: ... if item is source.ref else item, call.args)
        return self._memory.view(ref, source, Step(call.operator, args, call.kwargs, ref.index))

    def _reshaped(self, call: OpCall, ref: Ref, source: Traced) -> Traced:
        can_view = partial(aliasing.view_strides, source.ref.meta.dims, wanted=ref.meta.dims)
        shares = self._shares_memory(
            source, lambda strides, ask: can_view(strides, ask=ask) is not None
        )
        if shares:
            return self._view(call, ref, source)
        dense = self._recorder.record.meta(ref.meta.dtype, ref.meta.dims)
        is_dense = shares is None or ref.meta is dense
        copy = self._memory.wrap(ref if is_dense else self._recorder.with_meta(ref, dense))
        return copy if shares is False else self._perhaps_a_view(copy, source)

    def _shares_memory(
        self,
        source: Traced,
        test: Callable[[list[Dim], aliasing.Ask], bool],
    ) -> bool | None:
        """Whether the source's strides pass a test. None if that is left until it matters."""
        if all(step.operator.overloadpacket in SAME_ORDER for step in source.steps):
            root = owner(source).ref.meta
            if root.strides == contiguous_strides(root.dims):
                return True
        if users_line() not in self._memory.possible_aliases.exact:
            return None

        def ask(truth: Truth) -> bool:
            return bool(to_torch(truth))

        strides = exact_strides(source, self._memory, self._shape_env, ask)
        return test(strides, aliasing.is_proved) or test(strides, ask)

    def _perhaps_a_view(self, copy: Traced, source: Traced) -> Traced:
        self._memory.possible_aliases.link(owner(source), copy, users_line())
        return copy
