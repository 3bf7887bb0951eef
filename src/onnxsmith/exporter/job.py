"""An export, as a job for `deliver`."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from onnxsmith._collector import collector_paused
from onnxsmith.deliver import Destination, check_file_on_provider, deliver, stage_file
from onnxsmith.diagnostics import Diagnostic, Verification
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.inputs.signature import ExampleCall, Signature, TorchModel, call_of
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.tensors import to_numpy
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.ir import Model
from onnxsmith.options import Options

if TYPE_CHECKING:
    from onnxsmith.verifier import ProviderCheck
    from onnxsmith.verifier.trials import Feeds


def feeds_of(signature: Signature, calls: Iterable[ExampleCall]) -> list[Feeds]:
    """Calls by the graph's input names. They are copied, as a loader may reuse its memory."""
    feeds: list[Feeds] = []
    for call in [calls] if isinstance(calls, Mapping | torch.Tensor) else calls:
        tensors = signature.tensors_of(*call_of(call))
        arrays = (np.array(to_numpy(x) if isinstance(x, torch.Tensor) else x) for x in tensors)
        feeds.append({item.name: array for item, array in zip(signature.inputs, arrays)})
    return feeds


@dataclass
class ExportJob:
    """Builds what `assembly` traced, and compares it with `model` on the example and on `calls`."""

    model: TorchModel
    assembly: Assembly
    options: Options
    calls: Sequence[ExampleCall]
    destination: Destination
    artifacts_dir: str | os.PathLike[str] | None
    diagnostics: list[Diagnostic]
    _is_built: bool = field(default=False, init=False)

    def run(self) -> Program:
        # The assembly builds the float graph, and `deliver` quantizes it once it is verified.
        self.assembly.options = replace(self.options, precision=None)
        delivery = deliver(self, self.options)
        if self.options.precision:
            self.program.note_quantized(self.options.precision)
        self.program.drift = delivery.drift
        self.program.provider_check = delivery.provider_check
        if delivery.drift:  # so that other weights get the same layers in float
            kept = [*self.options.keep, *delivery.drift.widened]
            self.assembly.options = replace(self.assembly.options, keep=kept)
        return self.program

    def optimize(self) -> Sequence[Model]:
        with collector_paused():
            self.program = Program(self.assembly)
        self.program.diagnostics = self.diagnostics
        checks = self.assembly.trace.checks
        if not self._is_built and any(check.cause is Cause.MODEL for check in checks):
            from onnxsmith.exporter.verification.claims import confirm_checks

            confirm_checks(self.model, self.assembly, self.program.model.graph)
        self._is_built = True
        return [self.program.model]

    def verify(self, saved: Path | None) -> Verification | None:
        from onnxsmith.exporter.verification import verify_program

        tolerance = self.options.tolerance
        verify_program(self.program, self.model, self.calls, self.artifacts_dir, tolerance, saved)
        return self.program.verification

    def drift_inputs(self, has_others: bool) -> Sequence[Feeds] | None:
        signature = self.assembly.signature
        example = [] if has_others else [[item.example for item in signature.inputs]]
        others = [signature.tensors_of(*call_of(call)) for call in self.calls]
        return [self.program.feeds(tensors) for tensors in (*example, *others)]

    def files(self, saved: Path) -> Sequence[Path]:
        return [saved]

    def check_provider(self, floats: Sequence[Model], saved: Path | None) -> ProviderCheck:
        delivered = saved or self.program.model
        return check_file_on_provider(floats[0], delivered, self.drift_inputs(False), self.options)

    def stage(self) -> AbstractContextManager[Path | None]:
        if self.destination is not None:
            self.program.check_weights()
        return stage_file(self.program.model, self.destination, self.options)
