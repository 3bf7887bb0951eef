"""The jobs that deliver a model that generates. Its graphs are checked together, by decoding."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

from onnxsmith import diagnostics
from onnxsmith.deliver import save_file, was_compared
from onnxsmith.diagnostics import Verification
from onnxsmith.exporter import Program
from onnxsmith.hub.layout import Graphs, data_file, graph_name
from onnxsmith.hub.parts import Part
from onnxsmith.hub.transformers.checkpoints.loading import Checkpoint
from onnxsmith.hub.transformers.decoding.drift import for_generator, text_for_generator
from onnxsmith.hub.transformers.decoding.half_caches import keep_caches_in_half
from onnxsmith.hub.transformers.decoding.verification import verify_decoding
from onnxsmith.ir import Model
from onnxsmith.options import Options
from onnxsmith.targets.precisions import is_word
from onnxsmith.verifier import Drift
from onnxsmith.verifier.drift import Reference
from onnxsmith.verifier.providers import ProviderCheck, report_fallbacks
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Feeds


class Checks(Protocol):
    """What a kind of model is checked and calibrated on."""

    def decode(self, graphs: Graphs, tolerance: Tolerance, provider: str | None) -> Verification:
        """Raise unless the graphs together give the model's logits."""

    def drift_calls(self) -> Sequence[Feeds]:
        """What a precision is measured on."""

    def calibrated(self, options: Options) -> Options:
        """`options` with calls for its calibration."""


@dataclass
class TextChecks:
    """`first` is the part that takes the model's own inputs: its encoder, if it has one."""

    checkpoint: Checkpoint
    first: Part

    def decode(self, graphs: Graphs, tolerance: Tolerance, provider: str | None) -> Verification:
        return verify_decoding(self.checkpoint.model, self.first, graphs, tolerance, provider)

    def drift_calls(self) -> Sequence[Feeds]:
        return [text_for_generator(self.checkpoint, self.first)]

    def calibrated(self, options: Options) -> Options:
        return for_generator(self.checkpoint, self.first, options)


@dataclass
class FloatJob:
    """Exports the parts to `folder`, which `folders.delivering` stages as a whole.

    Unless `is_kept`, the files serve only the checks.
    """

    checks: Checks
    parts: list[Part]
    options: Options
    arguments: Mapping[str, object]
    folder: Path
    is_kept: bool = True
    programs: dict[str, Program] = field(default_factory=dict)

    @property
    def graphs(self) -> Graphs:
        return _graphs(self.parts, self.folder, self.options)

    def optimize(self) -> Sequence[Model]:
        folder = self.folder if self.is_kept or self.options.verify else None
        options = replace(self.options, provider=None)
        for part in self.parts:
            self.programs[part.file] = part.export(folder, options, self.arguments)
        return [program.model for program in self.programs.values()]

    def verify(self, saved: Path | None) -> Verification | None:
        if not all(was_compared(program.verification) for program in self.programs.values()):
            return None
        with diagnostics.stage("verify decoding"):
            return self._decode(None)

    def drift_inputs(self, has_others: bool) -> Sequence[Feeds] | None:
        raise AssertionError("float graphs have no drift")

    def files(self, saved: Path) -> Sequence[Path]:
        return self.graphs.files

    def check_provider(self, floats: Sequence[Model], saved: Path | None) -> ProviderCheck:
        provider = self.options.provider
        assert provider
        with diagnostics.stage(f"verify on {provider}"):
            return _provider_check(provider, self._decode(provider), self.graphs)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        yield self.folder

    def _decode(self, provider: str | None) -> Verification:
        return self.checks.decode(self.graphs, self.options.tolerance, provider)


@dataclass
class QuantizedJob:
    """Gives copies of the graphs of `floats` a precision. `verification` is that of `floats`."""

    floats: FloatJob
    verification: Verification | None
    options: Options
    folder: Path
    programs: dict[str, Program] = field(default_factory=dict)

    @property
    def graphs(self) -> Graphs:
        return _graphs(self.floats.parts, self.folder, self.options)

    def optimize(self) -> Sequence[Model]:
        self.programs.update({file: x.copy() for file, x in self.floats.programs.items()})
        return [program.model for program in self.programs.values()]

    def verify(self, saved: Path | None) -> Verification | None:
        return self.verification

    def drift_inputs(self, has_others: bool) -> Sequence[Feeds] | None:
        """Text that the model wrote itself is easier for it than text by others."""
        has_data = self.options.calibration is not None and not is_word(self.options.calibration)
        if has_others and has_data:
            return []
        return self.floats.checks.drift_calls()

    def files(self, saved: Path) -> Sequence[Path]:
        return self.graphs.files

    def check_provider(self, floats: Sequence[Model], saved: Path | None) -> ProviderCheck:
        provider = self.options.provider
        assert provider
        with diagnostics.stage(f"verify on {provider}"):
            return _provider_check(provider, self._drift(floats, provider), self.graphs)

    @contextmanager
    def stage(self) -> Iterator[Path]:
        self.graphs.decoder.parent.mkdir(exist_ok=True)
        for file, program in self.programs.items():
            keep_caches_in_half(program.model.graph)
            program.check_weights()
            name = graph_name(file, self.options)
            saving = replace(self.options, external_data=data_file(name, self.options))
            save_file(program.model, self.folder / name, saving)
        yield self.folder

    def _drift(self, floats: Sequence[Model], provider: str) -> Drift:
        precision, limit = self.options.precision or "", self.options.max_drift
        reference = Reference(floats, self.drift_inputs(False), self.options.target)
        quantized = [program.model for program in self.programs.values()]
        drift = reference.measure(quantized, self.files(self.folder), precision, limit, provider)
        drift.require_ok()
        return drift


def _graphs(parts: list[Part], folder: Path, options: Options) -> Graphs:
    return Graphs.of([folder / graph_name(part.file, options) for part in parts])


def _provider_check(provider: str, outcome: Verification | Drift, graphs: Graphs) -> ProviderCheck:
    return ProviderCheck(provider, outcome, report_fallbacks(provider, graphs.files))
