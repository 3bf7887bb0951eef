"""A model that a front end has loaded, and how its parts become verified graphs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from onnxsmith import diagnostics
from onnxsmith.deliver import Delivery, was_compared
from onnxsmith.diagnostics import Verification, VerificationError
from onnxsmith.exporter import Program
from onnxsmith.hub.layout import graph_name
from onnxsmith.hub.parts import Part, Tensors
from onnxsmith.options import Options
from onnxsmith.verifier.trials import warn_if_inconclusive


class Variant(NamedTuple):
    """The graphs of one precision, by their part's name, and what their checks found."""

    options: Options
    programs: dict[str, Program]
    delivery: Delivery


def concluded(verification: Verification, code: str, fix: str) -> Verification:
    """Record an end-to-end check. A mismatch raises `code`, and a doubt warns with `fix`."""
    diagnostics.record_verification(verification)
    warn_if_inconclusive(verification, fix)
    if verification.mismatch:
        error = VerificationError(code, str(verification))
        error.verification = verification
        raise error
    return verification


class Pretrained(ABC):
    task: str
    parts: list[Part]

    @abstractmethod
    def write_companions(self, folder: Path) -> None:
        """Save what belongs beside the graphs, such as configs and tokenizers."""

    @abstractmethod
    def finish(self, folder: Path, programs: Mapping[str, Program], options: Options) -> None:
        """Add what consumers need to know about the graphs, given by their paths in `folder`."""

    def check(self, graphs: Mapping[str, Path], options: Options) -> Verification | None:
        """Run the float graphs together, and raise unless they give the library's own result.

        Each has been compared with its part already, which is enough for a model of one part.
        """
        return None

    def with_data(self, part: Part, options: Options) -> tuple[Options, list[Tensors]]:
        """`options` with calls to calibrate the part on, and further calls to check it on."""
        return options, []

    def export(
        self, folder: Path, variants: Sequence[Options], arguments: Mapping[str, object]
    ) -> Iterator[Variant]:
        """Write the graphs for each of the `variants`, which differ in their precision.

        `arguments` are those of `onnxsmith.export` that the options lack.
        """
        for variant in variants:
            programs = {
                x.file: self._export_part(x, folder, variant, arguments) for x in self.parts
            }
            first = programs[self.parts[0].file]
            delivery = Delivery(None, first.drift, first.provider_check)
            were_compared = all(was_compared(x.verification) for x in programs.values())
            if were_compared and len(programs) > 1 and not variant.precision:
                graphs = {file: folder / graph_name(file, variant) for file in programs}
                with diagnostics.stage("verify end to end"):
                    delivery = replace(delivery, verification=self.check(graphs, variant))
            yield Variant(variant, programs, delivery)

    def _export_part(
        self, part: Part, folder: Path, options: Options, arguments: Mapping[str, object]
    ) -> Program:
        options, checks = self.with_data(part, options)
        return part.export(folder, options, {"verify_inputs": checks, **arguments})
