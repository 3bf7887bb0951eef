"""The optimizer's stages, in order."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from onnxsmith import diagnostics, ir, ops, optimizer
from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import OnnxsmithError, RewriteError
from onnxsmith.ir import Graph, Model, PassResult
from onnxsmith.ops.inference.spatial import assuming_windows_fit
from onnxsmith.optimizer import fusions
from onnxsmith.optimizer.branches import merge_branch_tails
from onnxsmith.optimizer.constants import declare_constants, lift_constants, merge_duplicate_weights
from onnxsmith.optimizer.dead_code import remove_dead_code, remove_unused_functions
from onnxsmith.optimizer.dead_work import SKIP_PADDING_SINCE, DeadWork, keep_outputs
from onnxsmith.optimizer.duplicates import Duplicates
from onnxsmith.optimizer.interface import fix_input_shapes, forget_clashing_sizes, keeping_interface
from onnxsmith.optimizer.rules import FINISHING, GROWTH_LIMIT, simplifying_rules
from onnxsmith.optimizer.rules.common_subexpressions import merge_duplicate_nodes
from onnxsmith.optimizer.rules.linear import fuse_gemm
from onnxsmith.optimizer.shape_arithmetic import recompute_sizes
from onnxsmith.optimizer.workarounds import avoid_miscompiles
from onnxsmith.optimizer.workarounds.residuals import keep_residuals_apart
from onnxsmith.rewriter import Rewriter, Rule

# These work on a whole graph at once. They are skipped, counted and limited as rules are.
_PASSES = (
    "merge_duplicate_weights",
    "recompute_sizes",
    "push_slices",
    "pack_tokens",
    "merge_branch_tails",
)
# These are only skipped.
_STEPS = ("attend_by_sequence", "keep_residuals_apart")
# What a rule raises on a node that breaks its schema.
_RULE_ERRORS = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class TargetFusions:
    """What a target adds to the standard pipeline."""

    # The model is raised to this opset, whose standard operators the rules start from.
    opset: int = 0
    # These see the shapes that came with the graph.
    before_inference: Sequence[Callable[[Graph], object]] = ()
    # These run with the standard fusions.
    preparing: Sequence[Rule] = ()
    # Whether rows and tokens that no output reads are left out.
    skips_dead_work: bool = False
    # These build the target's own operators.
    rules: Sequence[Rule] = ()
    # These come last, by name. Each says whether it changed the model.
    passes: Mapping[str, Callable[[Model], bool]] = field(default_factory=dict)


@dataclass(kw_only=True, eq=False)
class Pipeline(ir.Pass):
    """The optimizer. `onnxsmith.optimize` explains the options. The result counts the rewrites.

    After a call, `rewriter` has their `count`, the `last_rule` and its `last_origin`, and
    `dead_work` says what is no longer computed.
    """

    target_fusions: TargetFusions = field(default_factory=TargetFusions)
    opset_version: int | None = None
    skip: Collection[str] = ()
    input_shapes: Mapping[str, Sequence[int | None]] | None = None
    outputs: Sequence[str] | None = None
    skip_padding: bool = False
    inline: bool = True
    infer_shapes: bool = True
    growth_limit: int = GROWTH_LIMIT
    limit: int | None = None

    def __post_init__(self) -> None:
        self.simplifying = simplifying_rules(self.growth_limit)
        self.fusing = [*fusions.STANDARD, *self.target_fusions.preparing]
        self.finishing = [*self.simplifying, *FINISHING]
        self.rewriter = Rewriter([])
        self.dead_work = DeadWork()

    def rules(self) -> list[Rule]:
        return [*self.simplifying, *self.fusing, *FINISHING, *self.target_fusions.rules]

    def rule_names(self) -> list[str]:
        """The names that `skip` can leave out."""
        passes = [*_PASSES, *_STEPS, *self.target_fusions.passes]
        return [*(rule.name for rule in self.rules()), *passes]

    def call(self, model: Model) -> PassResult:
        if model.notes.get("training_info"):
            message = "the model has training steps, which refer to its weights and values by name"
            raise RewriteError("cannot-optimize", message, fix="remove its training_info")
        # The exporter's graphs may hold element types that only `ops.legalize` makes valid.
        self.rewriter = Rewriter([], limit=self.limit, strict=False)
        self.dead_work = DeadWork()
        before = _fingerprint(model)
        if self.outputs is not None:
            keep_outputs(model, self.outputs)
        if self.input_shapes:
            fix_input_shapes(model.graph, self.input_shapes)
        # Shapes that are not inferred here come from the exporter, and hold on PyTorch's inputs.
        with collector_paused(), assuming_windows_fit(not self.infer_shapes):
            if self.inline and model.functions:
                with diagnostics.stage("inline"):
                    optimizer.inline(model)
            lift_constants(model)
            with keeping_interface(model.graph, refine=bool(self.input_shapes)):
                try:
                    self._transform(model)
                except OnnxsmithError:
                    raise
                except _RULE_ERRORS as error:
                    raise _failure(error) from error
        modified = bool(self.rewriter.count) or _fingerprint(model) != before
        return PassResult(model, modified, dict(self.rewriter.fired))

    def _transform(self, model: Model) -> None:
        merge_weights = partial(merge_duplicate_weights, model.graph, Duplicates())
        with diagnostics.stage("simplify"):
            _remove_dead_code(model)
            if self.infer_shapes or self.input_shapes:
                for prepare in self.target_fusions.before_inference:
                    prepare(model.graph)
                ops.infer_shapes(model)
            self._run_pass("merge_duplicate_weights", merge_weights)
            self._run_rules(model, self.simplifying)
        # Once simplified, more arguments are constants, as older opsets need them to be.
        version = self.opset_version or model.opset_imports.get("", 0)
        least = SKIP_PADDING_SINCE if self.skip_padding else 0
        _convert_opset(model, max(version, least, self.target_fusions.opset))
        with diagnostics.stage("fuse"):
            self._run_rules(model, self.fusing)
        with diagnostics.stage("finish"):
            for graph in list(model.graph.all_graphs()):
                recompute = partial(recompute_sizes, graph, model.opset_imports)
                self._run_pass("recompute_sizes", recompute)
            self._run_rules(model, self.finishing)
            if self.target_fusions.skips_dead_work or self.skip_padding:
                self._skip_dead_work(model)
            if self.target_fusions.rules:
                self._fuse_for_target(model)
            _remove_dead_code(model)
            self._run_pass("merge_branch_tails", partial(merge_branch_tails, model))
            avoid_miscompiles(model)
            self._run_pass("merge_duplicate_weights", merge_weights)
            declare_constants(model.graph)
            forget_clashing_sizes(model.graph)
            if "keep_residuals_apart" not in self.skip:
                keep_residuals_apart(model, may_add_nodes=bool(self.target_fusions.rules))

    def _skip_dead_work(self, model: Model) -> None:
        if self.skip_padding:
            self.dead_work.zero_padding(model)
        self._run_pass("push_slices", partial(self.dead_work.push_slices, model))
        by_sequence = "attend_by_sequence" not in self.skip
        pack = partial(self.dead_work.pack_tokens, model, by_sequence=by_sequence)
        self._run_pass("pack_tokens", pack)

    def _fuse_for_target(self, model: Model) -> None:
        # Packed layers stay MatMul and Add, as they were, for the rules and quantizers that follow.
        finishing = [rule for rule in self.finishing if rule is not fuse_gemm]
        self._run_rules(model, [*finishing, *self.target_fusions.rules])
        if self.opset_version not in (None, model.opset_imports.get("")):
            _convert_opset(model, self.opset_version)
            self._run_rules(model, finishing)
        for name, change in self.target_fusions.passes.items():
            self._run_pass(name, partial(change, model))
        self._run_rules(model, [merge_duplicate_nodes])

    @diagnostics.recorded
    def _run_rules(self, model: Model, rules: Iterable[Rule]) -> None:
        self.rewriter.rules = [rule for rule in rules if rule.name not in self.skip]
        self.rewriter.run(model)

    @diagnostics.recorded
    def _run_pass(self, name: str, change: Callable[[], bool]) -> None:
        rewriter = self.rewriter
        allowed = self.limit is None or rewriter.count < self.limit
        if allowed and name not in self.skip and change():
            rewriter.tally(name)


def _convert_opset(model: Model, version: int) -> None:
    if version != model.opset_imports.get("", 0):
        with diagnostics.stage("convert opset"):
            ops.convert_opset(model, version)


def _remove_dead_code(model: Model) -> None:
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        remove_dead_code(graph)
    remove_unused_functions(model)


def _failure(error: Exception) -> RewriteError:
    """Rules take each node to be as its schema says, and stumble over one that is not."""
    place = " ".join(getattr(error, "__notes__", ()))
    return RewriteError(
        "cannot-optimize",
        f"optimizing failed {place}: {type(error).__name__}: {error}",
        fix="check the model with onnx.checker; if it is valid, skip that rule and report this",
    )


def _fingerprint(model: Model) -> tuple[object, ...]:
    graph = model.graph
    counts = sum(1 for _ in graph.all_nodes()), len(model.functions), len(graph.initializers)
    interface = [value.type for value in graph.inputs], [value.name for value in graph.outputs]
    return counts, dict(model.opset_imports), interface
