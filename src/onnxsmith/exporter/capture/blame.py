"""Whether an exception that ended a trace is the model's own, or came from tracing it."""

from __future__ import annotations

import traceback

from onnxsmith.diagnostics import ExportError, Location, shorten
from onnxsmith.exporter.capture.control.snapshot import Snapshot
from onnxsmith.exporter.capture.origins import is_users
from onnxsmith.exporter.capture.python.randomness import PythonDraws, TorchDraws
from onnxsmith.exporter.inputs.signature import Signature, TorchModel
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.torch_internals import (
    DispatchMode,
    OpOverload,
    Tensor,
    exporting,
    schema_of,
    torch,
    with_autograd,
)


def forward_failed(
    error: BaseException, model: TorchModel, signature: Signature, uses_autograd: bool
) -> ExportError:
    """Call it once the tracer's patches are gone, since it runs the model for real."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if is_users(x.filename)]
    text = f"{type(error).__name__}: {error}"
    own = _error_in_pytorch(model, signature, uses_autograd)
    if own is None:
        message = f"PyTorch runs the example, but tracing the model raised {text}"
        fix = "if this line is right for every input, onnxsmith cannot trace it: please report that"
    elif type(own) is type(error):
        message, fix = f"the model raised {text}", "check that the model runs on the example"
    else:
        message = f"tracing raised {text}; PyTorch fails too, with {type(own).__name__}: {own}"
        fix = "check that the model runs on the example"
    location = Location(frames[-1].filename, frames[-1].lineno or 0) if frames else None
    return ExportError("forward-failed", shorten(message, 400), location=location, fix=fix)


def _error_in_pytorch(
    model: TorchModel, signature: Signature, uses_autograd: bool
) -> Exception | None:
    snapshot, writes = Snapshot([model]), _UndoableWrites()
    with exporting(), PythonDraws().installed(), TorchDraws():
        args, kwargs = signature.call_with([x.example.detach().clone() for x in signature.inputs])
        try:
            with writes, with_autograd(uses_autograd):
                model(*args, **kwargs)
        except Exception as error:
            return error
        finally:
            writes.undo()
            snapshot.undo()
    return None


class _UndoableWrites(DispatchMode):
    """Keeps a copy of each tensor that is written to, as the trace ended before it saw them all."""

    def __init__(self) -> None:
        super().__init__()
        self._saved: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_dispatch__(
        self,
        operator: OpOverload,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if not isinstance(operator, OpOverload):
            return self.call_higher_order(operator, args, kwargs)
        formals = schema_of(operator).arguments
        given = dict(zip((formal.name for formal in formals), args)) | kwargs
        # The schemas of the norms do not say that they write to their statistics.
        written = [given.get(x.name) for x in formals if x.written or x.name.startswith("running_")]
        for tensor in flatten(written):
            if isinstance(tensor, torch.Tensor) and id(tensor) not in self._saved:
                self._saved[id(tensor)] = tensor, tensor.detach().clone()
        return operator(*args, **kwargs)

    def undo(self) -> None:
        for tensor, saved in reversed(self._saved.values()):
            if tensor.shape != saved.shape:
                tensor.resize_(saved.shape)
            tensor.copy_(saved)
