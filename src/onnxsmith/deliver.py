"""The one path by which a model reaches its user: optimize, verify, quantize, measure, save.

A `Job` says where its graphs come from and what they are compared with. `deliver` keeps the order,
and two promises: the last check runs on the very file that is delivered, and a failure leaves the
destination as it was.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol, TypeAlias

from onnxsmith import diagnostics, ir, verifier
from onnxsmith.diagnostics import Verification, VerificationError
from onnxsmith.ir import Model
from onnxsmith.options import DataFile, Options

if TYPE_CHECKING:
    from onnxsmith.quantize.layers import Layer
    from onnxsmith.quantize.quantization import Quantization
    from onnxsmith.verifier import Drift, ProviderCheck
    from onnxsmith.verifier.equivalence import Inputs
    from onnxsmith.verifier.trials import Feeds

Destination: TypeAlias = str | os.PathLike[str] | IO[bytes] | None


class Job(Protocol):
    """One thing to deliver: an export, an optimized model, or a folder of graphs."""

    def optimize(self) -> Sequence[Model]:
        """Make the float graphs. The job keeps them, and `deliver` quantizes them in place."""

    def verify(self, saved: Path | None) -> Verification | None:
        """Raise if the float graphs are wrong. `saved` is their place, if they are staged."""

    def drift_inputs(self, has_others: bool) -> Sequence[Feeds] | None:
        """Calls to measure the drift on, or None to have some generated.

        If calibration `has_others` to offer, calls that may be mere noise are left out.
        """

    def files(self, saved: Path) -> Sequence[Path]:
        """The file of each graph, where `stage` gave `saved`."""

    def check_provider(self, floats: Sequence[Model], saved: Path | None) -> ProviderCheck:
        """Raise if the graphs as they now are fail the same checks on the chosen provider."""

    def stage(self) -> AbstractContextManager[Path | None]:
        """Save the graphs as they now are. They are kept only if the block ends well."""


@dataclass(frozen=True)
class Delivery:
    """What the checks found. `verification` is that of the float graphs."""

    verification: Verification | None = None
    drift: Drift | None = None
    provider_check: ProviderCheck | None = None


class BuildAgain(Exception):
    """Raised by a job's `verify` when it has learned something that belongs in the graphs."""


def deliver(job: Job, options: Options) -> Delivery:
    while True:
        models = job.optimize()
        for model in models:
            options.target.check_types(model)
        try:
            if options.precision:
                return _deliver_quantized(job, models, options)
            with job.stage() as saved:
                verification = job.verify(saved) if options.verify else None
                floats = models if was_compared(verification) else []
                return Delivery(verification, None, _check_provider(job, floats, saved, options))
        except BuildAgain:
            continue


def _deliver_quantized(job: Job, models: Sequence[Model], options: Options) -> Delivery:
    from onnxsmith.quantize import calibration, layers, quantization  # most jobs never need these

    layers.check_names(options.keep, models)
    data = calibration.given_data(models, options)
    verification = job.verify(None) if options.verify else None
    examples = () if data else job.drift_inputs(has_others=False) or ()
    planned = quantization.Quantization(models, data, options, examples)
    if was_compared(verification):
        return replace(
            _deliver_within_limit(job, planned, models, options), verification=verification
        )
    planned.apply()
    with job.stage() as saved:
        return Delivery(verification, None, _check_provider(job, [], saved, options))


def _deliver_within_limit(
    job: Job, planned: Quantization, models: Sequence[Model], options: Options
) -> Delivery:
    from onnxsmith.quantize import budget, by_layer
    from onnxsmith.verifier.drift import Reference

    held_back, precision = planned.data.held_back, options.precision or ""
    own = job.drift_inputs(has_others=bool(held_back))
    calls = [*held_back, *(own or ())] if held_back else own
    with diagnostics.stage("run in float"):
        source = " not calibrated on" if held_back else ""
        reference = Reference(planned.floats, calls, options.target, source)
    widened: list[Layer] = []
    while True:
        planned.apply(widened)
        try:
            with job.stage() as saved:
                with diagnostics.stage("measure drift"):
                    files = job.files(saved) if saved else None
                    drift = reference.measure(models, files, precision, options.max_drift)
                drift.widened = [layer.name for layer in widened]
                drift.require_ok()
                by_layer.record(planned, widened, reference, drift, options.target)
                return Delivery(None, drift, _check_provider(job, planned.floats, saved, options))
        except VerificationError as error:
            if error.code != "drift-too-large" or drift.ok:  # or else the provider is at fault
                raise
            if not widened and (widened := budget.widen(planned, reference, drift)):
                continue
            by_layer.record(planned, widened, reference, drift, options.target)
            raise


def _check_provider(
    job: Job, floats: Sequence[Model], saved: Path | None, options: Options
) -> ProviderCheck | None:
    if options.provider and not floats:
        message = f"the model was not verified on the CPU, so it was not run on {options.provider}"
        diagnostics.report("unverified", message, level=diagnostics.Level.WARNING)
    return job.check_provider(floats, saved) if options.provider and floats else None


def check_file_on_provider(
    floats: Model, delivered: Model | Path, inputs: Inputs | None, options: Options
) -> ProviderCheck:
    """`Job.check_provider` for one model."""
    assert options.provider
    return verifier.check_on_provider(
        options.provider,
        floats,
        delivered,
        inputs,
        tolerance=options.tolerance,
        precision=options.precision,
        max_drift=options.max_drift,
    )


def was_compared(verification: Verification | None) -> bool:
    """Whether the model could be run. An inconclusive verdict switches no later check off."""
    return verification is not None and bool(verification.compared)


@contextmanager
def stage_file(model: Model, destination: Destination, options: Options) -> Iterator[Path | None]:
    """`Job.stage` for one model. It gives a file to check, if there is a path and a check."""
    if options.verify and isinstance(destination, str | os.PathLike):
        external_data, shard_bytes = _data_files(model, options.external_data)
        with ExitStack() as stack:
            with diagnostics.stage("save"):
                staging = ir.staged(
                    model, destination, external_data=external_data, max_shard_bytes=shard_bytes
                )
                file = stack.enter_context(staging)
            yield file
        return
    yield None
    if destination is not None:
        save_file(model, destination, options)


def save_file(
    model: Model, destination: str | os.PathLike[str] | IO[bytes], options: Options
) -> None:
    external_data, shard_bytes = _data_files(model, options.external_data)
    with diagnostics.stage("save"):
        ir.save(model, destination, external_data=external_data, max_shard_bytes=shard_bytes)


def _data_files(
    model: Model, wanted: bool | DataFile | None
) -> tuple[bool | str | None, int | None]:
    """The arguments `external_data` and `max_shard_bytes` of `ir.save`."""
    if not isinstance(wanted, DataFile):
        return wanted, None
    if ir.summarize(model)["weight_bytes"] <= wanted.above_bytes:
        return False, None
    return wanted.name, wanted.max_shard_bytes
