"""The one path by which a model reaches its user: optimize, verify, quantize, measure, save.

A `Job` says where its graphs come from and what they are compared with. `deliver` keeps the order,
and two promises: the last check runs on the very file that is delivered, and a failure leaves the
destination as it was.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Protocol, TypeAlias

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics import Verification
from onnxsmith.ir import Model
from onnxsmith.options import Options
from onnxsmith.quantize import quantize

if TYPE_CHECKING:
    from onnxsmith.verifier import Drift

Destination: TypeAlias = str | os.PathLike[str] | IO[bytes] | None


class Job(Protocol):
    """One thing to deliver: an export, an optimized model, or a folder of graphs."""

    def optimize(self) -> Sequence[Model]:
        """Make the float graphs. The job keeps them, and `deliver` quantizes them in place."""

    def verify(self, saved: Path | None) -> Verification | None:
        """Raise if the float graphs are wrong. `saved` is their place, if they are staged."""

    def measure(self, floats: Sequence[Model], saved: Path | None) -> Drift:
        """Raise if the graphs, now quantized, have drifted too far from these copies."""

    def stage(self) -> AbstractContextManager[Path | None]:
        """Save the graphs as they now are. They are kept only if the block ends well."""


@dataclass(frozen=True)
class Delivery:
    """What the checks found. `verification` is that of the float graphs."""

    verification: Verification | None = None
    drift: Drift | None = None


class BuildAgain(Exception):
    """Raised by a job's `verify` when it has learned something that belongs in the graphs."""


def deliver(job: Job, options: Options) -> Delivery:
    while True:
        models = job.optimize()
        try:
            if options.precision:
                return _deliver_quantized(job, models, options)
            with job.stage() as saved:
                return Delivery(job.verify(saved) if options.verify else None)
        except BuildAgain:
            continue


def _deliver_quantized(job: Job, models: Sequence[Model], options: Options) -> Delivery:
    verification = job.verify(None) if options.verify else None
    floats = [ir.clone(model) for model in models] if was_compared(verification) else []
    for model in models:
        quantize(model, options)
    with job.stage() as saved:
        return Delivery(verification, job.measure(floats, saved) if floats else None)


def was_compared(verification: Verification | None) -> bool:
    """Whether the model could be run. An inconclusive verdict switches no later check off."""
    return verification is not None and bool(verification.compared)


@contextmanager
def stage_file(model: Model, destination: Destination, options: Options) -> Iterator[Path | None]:
    """`Job.stage` for one model. It gives a file to check, if there is a path and a check."""
    external_data = options.external_data
    if options.verify and isinstance(destination, str | os.PathLike):
        with ExitStack() as stack:
            with diagnostics.stage("save"):
                staging = ir.staged(model, destination, external_data=external_data)
                file = stack.enter_context(staging)
            yield file
        return
    yield None
    if destination is not None:
        with diagnostics.stage("save"):
            ir.save(model, destination, external_data=external_data)
