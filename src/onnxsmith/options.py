"""`Options`: what the user asked to have delivered. It is checked once, and passed whole."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from onnxsmith.diagnostics import RewriteError
from onnxsmith.ops.runtime.providers import check_provider
from onnxsmith.optimizer.dead_work import SKIP_PADDING_SINCE
from onnxsmith.optimizer.pipeline import Pipeline
from onnxsmith.optimizer.rules import GROWTH_LIMIT
from onnxsmith.targets import ONNX, TARGET_NAMES, Target, target_named
from onnxsmith.targets.precisions import (
    ACTIVATIONS,
    bad_option,
    check_precision,
    is_word,
)
from onnxsmith.verifier.tolerance import Tolerance

if TYPE_CHECKING:
    from onnxsmith.verifier.equivalence import Inputs


@dataclass(frozen=True)
class DataFile:
    """A file beside the model, for its weights if they take more than `above_bytes`."""

    name: str
    above_bytes: int
    max_shard_bytes: int | None = None


@dataclass(frozen=True, kw_only=True)
class Options:
    """The fields mean what the arguments of `optimize` and `export` with their names do."""

    target: Target = ONNX
    opset_version: int | None = None
    # Optimizing
    optimize: bool = True
    skip: Collection[str] = ()
    input_shapes: Mapping[str, Sequence[int | None]] | None = None
    outputs: Sequence[str] | None = None
    skip_padding: bool = False
    inline: bool = True
    infer_shapes: bool = True
    growth_limit: int = GROWTH_LIMIT
    limit: int | None = None
    # Verifying
    verify: bool = True
    tolerance: Tolerance = field(default_factory=Tolerance)
    provider: str | None = None
    # Quantizing
    precision: str | None = None
    activations: str | None = None
    calibration: Inputs | None = None  # by the names of the graph's inputs, and no iterator
    first_tokens: Sequence[int] = ()  # of each text that a language model writes to calibrate on
    keep: Collection[str] = ()
    max_drift: float | None = None
    # Saving
    external_data: bool | DataFile | None = None

    def check(self) -> None:
        """Refuse what cannot be had, before any work is done."""
        check_precision(self.precision, self.max_drift)
        self._check_quantizing()
        if not self.optimize and (self.precision or self.target is not ONNX):
            raise bad_option("a target or a precision needs the optimizer")
        if self.skip_padding and not self.optimize:
            raise bad_option("skip_padding needs the optimizer")
        if self.skip_padding and (self.opset_version or SKIP_PADDING_SINCE) < SKIP_PADDING_SINCE:
            raise bad_option(f"skip_padding needs opset {SKIP_PADDING_SINCE} or newer")
        if self.outputs is not None and not isinstance(self.outputs, list | tuple):
            raise bad_option(f"outputs must be a list of names, not {self.outputs!r}")
        if self.precision and not self.inline:
            raise bad_option("a precision cannot be applied to a model that keeps its functions")
        least = self.target.least_opset(self.precision)
        if self.opset_version and self.opset_version < least:
            raise bad_option(f"{self.precision} needs opset {least} or newer, in this target")
        if self.provider is not None:
            if not self.verify:
                raise bad_option("a provider is where the model is verified, and verifying is off")
            check_provider(self.provider)
        if self.skip:
            _check_rule_names(self.skip)

    def _check_quantizing(self) -> None:
        if not isinstance(self.calibration, Iterable | os.PathLike | None):
            raise bad_option(f"calibration must be an iterable of calls, not {self.calibration!r}")
        is_list = isinstance(self.keep, list | tuple | set)
        if not is_list or not all(isinstance(name, str) for name in self.keep):
            raise bad_option(f"keep must be a list of names, not {self.keep!r}")
        if not self.precision and (self.keep or self.calibration is not None):
            raise bad_option("keep and calibration are for a precision, and none is given")
        if self.activations not in (None, *ACTIVATIONS):
            choices = ", ".join(ACTIVATIONS)
            raise bad_option(f"activations must be one of {choices}, not {self.activations!r}")
        if self.activations and self.precision != "int8":
            raise bad_option("activations is for the precision int8")
        if self.activations == "static" and (self.calibration is None or is_word(self.calibration)):
            raise bad_option("static activations need calibration data")

    def in_float(self) -> Options:
        """The same, without the precision and all that goes with it."""
        return replace(
            self, precision=None, activations=None, calibration=None, keep=(), max_drift=None
        )

    @property
    def favors_integer_activations(self) -> bool:
        """Whether int8 rounds activations unless told otherwise. Only a CPU has the kernels."""
        return self.precision == "int8" and self.target.rounds_activations and not self.provider

    def pipeline(self) -> Pipeline:
        """A new optimizer with these options."""
        return Pipeline(
            target_fusions=self.target.fusions,
            opset_version=self.opset_version,
            skip=self.skip,
            input_shapes=self.input_shapes,
            outputs=self.outputs,
            skip_padding=self.skip_padding,
            inline=self.inline,
            infer_shapes=self.infer_shapes,
            growth_limit=self.growth_limit,
            limit=self.limit,
        )


def rule_names() -> list[str]:
    """Every name that `skip` takes."""
    pipelines = [Pipeline(target_fusions=target_named(name).fusions) for name in TARGET_NAMES]
    return list(dict.fromkeys(name for pipeline in pipelines for name in pipeline.rule_names()))


def _check_rule_names(names: Collection[str]) -> None:
    known = rule_names()
    for name in sorted(set(names).difference(known)):
        close = difflib.get_close_matches(name, known, 1)
        fix = f"did you mean {close[0]}?" if close else f"the rules are: {', '.join(known)}"
        raise RewriteError("bad-optimizer-option", f"there is no rule {name!r} to skip", fix=fix)
