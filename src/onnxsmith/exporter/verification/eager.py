"""Running the user's model in a way that leaves no trace of it."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture.control.higher_order import as_tensor
from onnxsmith.exporter.capture.control.snapshot import Snapshot
from onnxsmith.exporter.capture.session import LOCK
from onnxsmith.exporter.inputs.signature import named_results
from onnxsmith.exporter.tensors import to_numpy
from onnxsmith.exporter.torch_internals import running_plainly, saved_buffers, torch
from onnxsmith.exporter.verification.noise import FixedNoise
from onnxsmith.ir.tensors import Array

# Buffers up to this size are put back even if the trace saw no write, as eager code may differ.
_SMALL = 2**16


@contextmanager
def isolated() -> Iterator[None]:
    """Run torch operators, then put the random generators back."""
    with LOCK, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
        stack.enter_context(torch.random.fork_rng(devices))
        # The fused TransformerEncoder is not the model as written: it zeroes padded positions.
        attention = torch.backends.mha
        stack.callback(attention.set_fastpath_enabled, attention.get_fastpath_enabled())
        attention.set_fastpath_enabled(False)
        stack.enter_context(running_plainly())
        yield


class Eager:
    """The model as a pure function, from the graph's inputs to its outputs."""

    def __init__(self, model: Any, assembly: Assembly, is_random: bool = False) -> None:
        self._noise = FixedNoise(assembly.opset_version) if is_random else None
        self._model, self._signature, self._trace = model, assembly.signature, assembly.trace
        buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
        small = [x for x in buffers if x.numel() <= _SMALL and x.layout == torch.strided]
        with isolated():
            self._snapshot = Snapshot([model])
            at_risk = {id(tensor): tensor for tensor in (*small, *self._trace.written)}
            self._saved = [(x, x.clone()) for x in at_risk.values() if not x.is_meta]

    @contextmanager
    def running(self, mode: Any = None) -> Iterator[None]:
        """Run torch operators under a dispatch `mode`, with the graph's random numbers."""
        with isolated(), self._noise or ExitStack(), mode or ExitStack():
            yield

    def __call__(self, tensors: Sequence[torch.Tensor], mode: Any = None) -> list[Array]:
        """The outputs for these inputs. `mode` is a dispatch mode to run the model under."""
        with isolated():
            inputs = dict(zip(self._trace.inputs, [tensor.detach().clone() for tensor in tensors]))
            args, kwargs = self._signature.call_with(list(inputs.values()))
            buffers = saved_buffers(self._model)
            try:
                with self._noise or ExitStack(), mode or ExitStack():
                    result = self._model(*args, **kwargs)
                outputs = [as_tensor(value) for _, value in named_results(result)]
                now = {id(old): held[key] for held, key, old in buffers}  # forward may rebind one
                outputs += [
                    inputs.get(ref, now.get(id(ref.weight), ref.weight))
                    for ref in self._trace.updates
                ]
                return [to_numpy(output).copy() for output in outputs]
            finally:
                self._restore()

    def _restore(self) -> None:
        self._snapshot.undo()
        for tensor, saved in self._saved:
            if tensor.shape != saved.shape:  # as observers resize theirs
                tensor.resize_(saved.shape).copy_(saved)
            elif not torch.equal(tensor, saved):
                tensor.copy_(saved)
