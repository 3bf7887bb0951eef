"""An export, as a job for `deliver`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path

from onnxsmith import verifier
from onnxsmith._collector import collector_paused
from onnxsmith.deliver import Destination, check_file_on_provider, deliver, stage_file
from onnxsmith.diagnostics import Diagnostic, Verification
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.inputs.signature import ExampleCall, TorchModel, call_of
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.trace.checks import Cause
from onnxsmith.ir import Model
from onnxsmith.ir.tensors import Array
from onnxsmith.options import Options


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

    def measure(self, floats: Sequence[Model], saved: Path | None) -> verifier.Drift:
        assert self.options.precision
        return verifier.measure_drift(
            floats[0],
            self.program.model,
            self.options.precision,
            self._feeds(),
            max_drift=self.options.max_drift,
            candidate_file=saved,
            target=self.options.target,
        )

    def check_provider(self, floats: Sequence[Model], saved: Path | None) -> verifier.ProviderCheck:
        delivered = saved or self.program.model
        return check_file_on_provider(floats[0], delivered, self._feeds(), self.options)

    def _feeds(self) -> list[dict[str, Array]]:
        signature = self.assembly.signature
        example = [item.example for item in signature.inputs]
        others = [signature.tensors_of(*call_of(call)) for call in self.calls]
        return [self.program.feeds(tensors) for tensors in (example, *others)]

    def stage(self) -> AbstractContextManager[Path | None]:
        if self.destination is not None:
            self.program.check_weights()
        return stage_file(self.program.model, self.destination, self.options)
