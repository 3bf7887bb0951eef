"""`optimize`, and the job that delivers a model which is ONNX already."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxsmith import diagnostics, ir, verifier
from onnxsmith.deliver import Destination, check_file_on_provider, deliver, stage_file
from onnxsmith.diagnostics import Level, Verification, VerificationError
from onnxsmith.ir import Model, PassResult
from onnxsmith.optimizer.dead_work import DeadWork, keep_outputs
from onnxsmith.optimizer.interface import fix_input_shapes
from onnxsmith.optimizer.rules import GROWTH_LIMIT
from onnxsmith.options import Options
from onnxsmith.targets import target_named
from onnxsmith.targets.precisions import bad_option
from onnxsmith.verifier.tolerance import Tolerance

if TYPE_CHECKING:
    from onnxsmith.verifier.equivalence import Inputs
    from onnxsmith.verifier.trials import Feeds


@ir.takes_model
def optimize(
    model: Model,
    *,
    skip: Collection[str] = (),
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    opset_version: int | None = None,
    target: str = "onnx",
    outputs: Sequence[str] | None = None,
    skip_padding: bool = False,
    precision: str | None = None,
    activations: str | None = None,
    calibration: Inputs | None = None,
    keep: Collection[str] = (),
    inline: bool = True,
    infer_shapes: bool = True,
    growth_limit: int = GROWTH_LIMIT,
    limit: int | None = None,
    verify: bool = False,
    inputs: Inputs | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    max_drift: float | None = None,
    provider: str | None = None,
) -> Model:
    """Make a model smaller and faster, changing nothing in its results but float rounding.

    `skip` names rules to leave out (see `rule_names`). `input_shapes` gives sizes to dynamic axes,
    by input name, and `opset_version` converts the model, up or down. Functions are kept unless
    `inline`. Without `infer_shapes`, the shapes that the values carry are trusted, as is right for
    a graph fresh from the builder. Folding a node may add `growth_limit` bytes at most. `limit`
    stops after that many rewrites, to find the one at fault.

    With `target="onnxruntime"`, that runtime's own fused operators are used, and work that no
    output reads is skipped. Three options do change the results: `outputs` keeps only the named
    ones, `skip_padding` gives zeros for padding, and `precision` is "fp16", "int8" or "int4".
    For a precision, `calibration` holds typical inputs, in any form that `inputs` takes, `keep`
    names layers to leave in float, and `activations` is "dynamic", "static" or "float".

    With `verify`, the result is compared with the original as `compare` does it, with its `inputs`,
    `rtol` and `atol`, and a precision may drift by `max_drift` at most. If either check fails,
    `model` is left as it was. With a `provider`, such as "webgpu", they run there too.
    """
    optimizer = OptimizePass(
        skip=skip,
        input_shapes=input_shapes,
        opset_version=opset_version,
        target=target,
        outputs=outputs,
        skip_padding=skip_padding,
        precision=precision,
        activations=activations,
        calibration=calibration,
        keep=keep,
        inline=inline,
        infer_shapes=infer_shapes,
        growth_limit=growth_limit,
        limit=limit,
        verify=verify,
        inputs=inputs,
        rtol=rtol,
        atol=atol,
        max_drift=max_drift,
        provider=provider,
    )
    optimizer.call(model)
    return model


class OptimizePass(ir.Pass):
    """`optimize` as a pass, with the same arguments. Its result counts the rewrites by rule.

    After a call, `dead_work` says what is no longer computed.
    """

    def __init__(
        self,
        *,
        target: str = "onnx",
        skip: Collection[str] = (),
        verify: bool = False,
        inputs: Inputs | None = None,
        rtol: float | None = None,
        atol: float | None = None,
        **options: Any,
    ) -> None:
        self.inputs, self.dead_work = inputs, DeadWork()
        if isinstance(options.get("calibration"), Iterator):  # a pass may be called again
            options["calibration"] = list(options["calibration"])
        self.options = Options(
            target=target_named(target),
            skip=frozenset([skip] if isinstance(skip, str) else skip),
            verify=verify,
            tolerance=Tolerance(rtol, atol),
            **options,
        )
        self.options.check()
        for_checks = inputs, rtol, atol, self.options.max_drift
        if not verify and any(option is not None for option in for_checks):
            raise bad_option("inputs, rtol, atol and max_drift need verify=True")

    def call(self, model: Model) -> PassResult:
        if self.options.verify:
            from onnxsmith.ops.runtime.isolation import isolated

            job = OptimizeJob(ir.clone(model), self.options, self.inputs)
            with isolated():  # generated inputs can make a kernel trap
                deliver(job, self.options)
            _take_over(model, job.model)
        else:
            job = OptimizeJob(model, self.options)
            deliver(job, self.options)
        self.dead_work = job.dead_work
        return PassResult(model, job.modified or bool(self.options.precision), job.counts)


@dataclass
class OptimizeJob:
    """Changes `model` in place, and compares it on `inputs` with what it was before."""

    model: Model
    options: Options
    inputs: Inputs | None = None
    destination: Destination = None
    modified: bool = field(default=False, init=False)
    counts: dict[str, int] = field(default_factory=dict, init=False)
    dead_work: DeadWork = field(default_factory=DeadWork, init=False)

    def __post_init__(self) -> None:
        if self.options.verify:
            from onnxsmith.verifier.equivalence import reusable

            self.inputs = reusable(self.inputs)
            self._original = ir.clone(self.model)
            fix_input_shapes(self._original.graph, self.options.input_shapes or {})
            if self.options.outputs is not None:
                keep_outputs(self._original, self.options.outputs)

    def optimize(self) -> Sequence[Model]:
        pipeline = self.options.pipeline()
        with diagnostics.stage("optimize"):
            result = pipeline.call(self.model)
        self.modified, self.counts = result.modified, result.counts
        self.dead_work = pipeline.dead_work
        if self.options.verify and self.dead_work.padding:
            self.dead_work.padding.zero_outputs(self._original)
        return [self.model]

    def verify(self, saved: Path | None) -> Verification:
        with diagnostics.stage("verify"):
            verification = self._compare(ir.load(saved) if saved else self.model)
        if verification.unverified:
            fix = "if it needs particular inputs, give them with --inputs or inputs="
            diagnostics.report(
                "original-not-runnable",
                f"the original could not be run: {verification.unverified}",
                level=Level.WARNING,
                fix=fix if verification.trials else None,  # no inputs help where it fails to load
            )
        if verification.mismatch:
            raise self._mismatch(verification)
        return verification

    def drift_inputs(self, has_others: bool) -> Sequence[Feeds] | None:
        from onnxsmith.verifier.comparison import given_inputs

        if self.inputs is None:
            return None
        return [feeds for _, feeds in given_inputs(self.model, self.inputs)]

    def files(self, saved: Path) -> Sequence[Path]:
        return [saved]

    def check_provider(self, floats: Sequence[Model], saved: Path | None) -> verifier.ProviderCheck:
        return check_file_on_provider(floats[0], saved or self.model, self.inputs, self.options)

    def stage(self) -> AbstractContextManager[Path | None]:
        return stage_file(self.model, self.destination, self.options)

    def _compare(self, candidate: Model) -> Verification:
        tolerance = self.options.tolerance
        return verifier.compare_with_original(self._original, candidate, self.inputs, tolerance)

    def _mismatch(self, verification: Verification) -> VerificationError:
        def is_right(candidate: Model) -> bool:
            return not self._compare(candidate).mismatch

        with diagnostics.stage("find the rule at fault"), diagnostics.muted():
            culprit = verifier.bisect_optimizer(self._original, is_right, self.options.pipeline())
        fix = None
        if culprit and (rule := culprit.rule):
            fix = f"the rule {rule} causes this: add --skip {rule}, or skip=[{rule!r}]"
        message = f"the result differs from the original, and was not kept: {verification}"
        error = VerificationError("models-differ", message, fix=fix)
        error.verification = verification
        return error


def _take_over(model: Model, result: Model) -> None:
    """Give `model` all that optimizing changes."""
    model.graph = result.graph
    model.functions = result.functions
    model.opset_imports = result.opset_imports
    model.ir_version = result.ir_version
