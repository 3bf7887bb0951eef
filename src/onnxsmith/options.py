"""`Options`: what the user asked to have delivered. It is checked once, and passed whole."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from onnxsmith.diagnostics import RewriteError
from onnxsmith.ops.runtime.providers import check_provider
from onnxsmith.optimizer.dead_work import SKIP_PADDING_SINCE
from onnxsmith.optimizer.pipeline import Pipeline
from onnxsmith.optimizer.rules import GROWTH_LIMIT
from onnxsmith.targets import ONNX, TARGETS, Target
from onnxsmith.targets.precisions import bad_option, check_precision
from onnxsmith.verifier.tolerance import Tolerance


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
    max_drift: float | None = None
    # Saving
    external_data: bool | DataFile | None = None

    def check(self) -> None:
        """Refuse what cannot be had, before any work is done."""
        check_precision(self.precision, self.max_drift)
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
            message = f"{self.precision} needs opset {least} or newer, or the target onnxruntime"
            raise bad_option(message)
        if self.provider is not None:
            if not self.verify:
                raise bad_option("a provider is where the model is verified, and verifying is off")
            check_provider(self.provider)
        if self.skip:
            _check_rule_names(self.skip)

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
    pipelines = [Pipeline(target_fusions=target.fusions) for target in TARGETS.values()]
    return list(dict.fromkeys(name for pipeline in pipelines for name in pipeline.rule_names()))


def _check_rule_names(names: Collection[str]) -> None:
    known = rule_names()
    for name in sorted(set(names).difference(known)):
        close = difflib.get_close_matches(name, known, 1)
        fix = f"did you mean {close[0]}?" if close else f"the rules are: {', '.join(known)}"
        raise RewriteError("bad-optimizer-option", f"there is no rule {name!r} to skip", fix=fix)
