"""Running the user's model in a way that leaves no trace of it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture.control.snapshot import Snapshot
from onnxsmith.exporter.capture.python.randomness import PythonDraws, TorchDraws
from onnxsmith.exporter.capture.session import LOCK
from onnxsmith.exporter.inputs.signature import TorchModel, named_results
from onnxsmith.exporter.proxies.tensors import as_tensor
from onnxsmith.exporter.tensors import to_numpy
from onnxsmith.exporter.torch_internals import (
    DispatchMode,
    running_plainly,
    saved_buffers,
    torch,
    with_autograd,
)
from onnxsmith.exporter.verification.noise import FixedNoise
from onnxsmith.ir.tensors import Array

# Buffers up to this size are put back even if the trace saw no write, as eager code may differ.
_SMALL = 2**16


@contextmanager
def isolated() -> Iterator[None]:
    """Run the model's code without a change to the process's random streams or flags."""
    with LOCK, PythonDraws().installed(), running_plainly():
        yield


class Eager:
    """The model as a pure function, from the graph's inputs to its outputs."""

    def __init__(self, model: TorchModel, assembly: Assembly, is_random: bool = False) -> None:
        self._noise: DispatchMode | None = FixedNoise(assembly.opset_version) if is_random else None
        if not is_random and any(call.is_random for call in assembly.trace.record.entries.values()):
            self._noise = TorchDraws()  # for draws that reach no output
        self._model, self._assembly = model, assembly
        self._signature, self._trace = assembly.signature, assembly.whole_trace
        buffers = model.buffers() if isinstance(model, torch.nn.Module) else ()
        small = [x for x in buffers if x.numel() <= _SMALL and x.layout == torch.strided]
        with isolated():
            self._snapshot = Snapshot([model])
            at_risk = {id(tensor): tensor for tensor in (*small, *self._trace.written)}
            self._saved = [(x, x.clone()) for x in at_risk.values() if not x.is_meta]

    @contextmanager
    def running(self, mode: DispatchMode | None = None) -> Iterator[None]:
        """Run torch operators under a dispatch `mode`, with the graph's random numbers."""
        with isolated(), self._noise or ExitStack(), mode or ExitStack():
            yield

    def __call__(
        self, tensors: Sequence[torch.Tensor], mode: DispatchMode | None = None
    ) -> list[Array]:
        """The outputs for these inputs. `mode` is a dispatch mode to run the model under."""
        with isolated():
            inputs = dict(zip(self._trace.inputs, [tensor.detach().clone() for tensor in tensors]))
            args, kwargs = self._signature.call_with(list(inputs.values()))
            buffers = saved_buffers(self._model)
            autograd = with_autograd(self._trace.uses_autograd)
            try:
                with self._noise or ExitStack(), mode or ExitStack(), autograd:
                    result = self._model(*args, **kwargs)
                outputs = [as_tensor(value) for _, value in named_results(result)]
                now = {id(old): held[key] for held, key, old in buffers}  # forward may rebind one
                outputs += [
                    as_tensor(inputs.get(ref, now.get(id(ref.weight), ref.weight)))
                    for ref in self._trace.updates
                ]
                if self._assembly.options.outputs is not None:
                    outputs = [outputs[position] for position in self._assembly.kept]
                return self.zero_padding(tensors, [to_numpy(output).copy() for output in outputs])
            finally:
                self._restore()

    def zero_padding(self, tensors: Sequence[torch.Tensor], outputs: list[Array]) -> list[Array]:
        """The outputs with the zeros that `skip_padding` promises, if it was given."""
        if (padding := self._assembly.dead_work.padding) is None:
            return outputs
        mask = dict(zip((ref.name for ref in self._trace.inputs), tensors))[padding.mask]
        zeroed = [output.copy() for output in outputs]
        for name, output in zip(self._assembly.kept_names, zeroed):
            if name in padding.outputs:
                output[to_numpy(mask) == padding.value] = 0
        return zeroed

    def _restore(self) -> None:
        self._snapshot.undo()
        for tensor, saved in self._saved:
            if tensor.shape != saved.shape:  # as observers resize theirs
                tensor.resize_(saved.shape).copy_(saved)
            elif not torch.equal(tensor, saved):
                tensor.copy_(saved)
