"""Putting a model in eval or training mode for the length of an export."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxsmith.exporter.capture.control.snapshot import Snapshot
from onnxsmith.exporter.capture.python.call_graph import functions_reached
from onnxsmith.exporter.capture.session import LOCK
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.result import Trace

Module = torch.nn.Module


@contextmanager
def in_mode(model: object, training: bool | None) -> Iterator[None]:
    """With None, the modes stay. The lock keeps another export from changing them meanwhile."""
    with LOCK:
        roots = [] if training is None else _outermost_modules(model)
        parts = [part for root in roots for part in root.modules() if hasattr(part, "training")]
        frozen = [
            part for root in roots for part in root.modules() if not hasattr(part, "training")
        ]
        before = [(part, part.training) for part in parts]
        try:
            for root in roots:
                _train(root, bool(training))
            yield
        finally:
            for part, mode in before:  # parents first; `train` may have more to undo than a flag
                if part.training != mode:
                    _train(part, mode)
            for part, mode in before:
                if part.training != mode:
                    part.training = mode
            for part in frozen:  # TorchScript takes the mode out of a module that it freezes
                vars(part).pop("training", None)


def keep_merged_weights(model: object, trace: Trace) -> None:
    """Copy the weights that `train` will change unseen, as adapters do that merge for eval."""
    modules = [part for root in _outermost_modules(model) for part in root.modules()]
    merging = {kind for kind in set(map(type, modules)) if _train_writes_data(kind)}
    at_risk = {id(x) for part in modules if type(part) in merging for x in part.parameters()}
    for ref in trace.weights:
        if ref.weight is not None and id(ref.weight) in at_risk:
            ref.weight = ref.weight.detach().clone()


def _train_writes_data(kind: type[Module]) -> bool:
    if kind.train is Module.train:
        return False
    methods = [kind.train, *(getattr(kind, n, None) for n in kind.train.__code__.co_names)]
    return any("data" in names for m in methods for _, names in functions_reached(m, set()))


def _train(module: Module, mode: bool) -> None:
    with suppress(NotImplementedError):  # the module of an ExportedProgram has its mode built in
        module.train(mode)


def _outermost_modules(model: object) -> list[Module]:
    """The model, or the modules that a function reaches."""
    found = [model] if isinstance(model, Module) else Snapshot([model]).reached(Module)
    inner = {id(part) for module in found for part in module.modules() if part is not module}
    return [module for module in found if id(module) not in inner]
