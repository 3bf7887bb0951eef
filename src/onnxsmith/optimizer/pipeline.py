"""The optimizer's stages, in order."""

from __future__ import annotations

import difflib
import importlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import ModuleType

from onnxsmith import diagnostics, ir, ops
from onnxsmith._collector import collector_paused
from onnxsmith.diagnostics import OnnxsmithError, RewriteError
from onnxsmith.ir import Model, PassResult
from onnxsmith.ops.inference.spatial import assuming_windows_fit
from onnxsmith.optimizer import fusions
from onnxsmith.optimizer.constants import declare_constants, lift_constants, merge_duplicate_weights
from onnxsmith.optimizer.dead_code import remove_dead_code, remove_unused_functions
from onnxsmith.optimizer.deployment import check_deployment, least_opset
from onnxsmith.optimizer.duplicates import Duplicates
from onnxsmith.optimizer.inlining import inline
from onnxsmith.optimizer.interface import fix_input_shapes, forget_clashing_sizes, keeping_interface
from onnxsmith.optimizer.rules import FINISHING, GROWTH_LIMIT, simplifying_rules
from onnxsmith.optimizer.rules.common_subexpressions import merge_duplicate_nodes
from onnxsmith.optimizer.shape_arithmetic import recompute_sizes
from onnxsmith.optimizer.workarounds import avoid_miscompiles
from onnxsmith.rewriter import Rewriter, Rule

# These work on a whole graph at once. They are skipped, counted and limited as rules are.
_PASSES = ("merge_duplicate_weights", "recompute_sizes", "share_cache")
_STUMBLES = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError)


@ir.takes_model
def optimize(
    model: Model,
    *,
    skip: Collection[str] = (),
    input_shapes: Mapping[str, Sequence[int | None]] | None = None,
    opset_version: int | None = None,
    target: str = "onnx",
    precision: str | None = None,
    inline: bool = True,
    infer_shapes: bool = True,
    growth_limit: int = GROWTH_LIMIT,
    limit: int | None = None,
) -> Model:
    """Make a model smaller and faster, changing nothing in its results but float rounding.

    `skip` names rules to leave out (see `rule_names`). `input_shapes` gives sizes to dynamic axes,
    by input name, and `opset_version` converts the model, up or down. Functions are kept unless
    `inline`. Without `infer_shapes`, the shapes that the values carry are trusted, as is right for
    a graph fresh from the builder. Folding a node may add `growth_limit` bytes at most. `limit`
    stops after that many rewrites, to find the one at fault.

    With `target="onnxruntime"`, that runtime's own fused operators are used. A `precision` of
    "fp16", "int8" or "int4" does change the results: `verifier.measure_drift` says by how much.
    """
    optimizer = OptimizePass(
        skip=skip,
        input_shapes=input_shapes,
        opset_version=opset_version,
        target=target,
        precision=precision,
        inline=inline,
        infer_shapes=infer_shapes,
        growth_limit=growth_limit,
        limit=limit,
    )
    optimizer.call(model)
    return model


def rule_names() -> list[str]:
    """Every name that `skip` takes."""
    rules = (*simplifying_rules(), *fusions.STANDARD, *FINISHING)
    rules += (*_runtime_fusions().PREPARING, *_runtime_fusions().RULES)
    return [*dict.fromkeys(rule.name for rule in rules), *_PASSES]


@dataclass(kw_only=True, eq=False)
class OptimizePass(ir.Pass):
    """`optimize` as a pass, whose result counts the rewrites by rule.

    After a call, `rewriter` has their `count`, the `last_rule` and its `last_origin`.
    """

    skip: Collection[str] = ()
    input_shapes: Mapping[str, Sequence[int | None]] | None = None
    opset_version: int | None = None
    target: str = "onnx"
    precision: str | None = None
    inline: bool = True
    infer_shapes: bool = True
    growth_limit: int = GROWTH_LIMIT
    limit: int | None = None

    def __post_init__(self) -> None:
        self.skip = _checked_names([self.skip] if isinstance(self.skip, str) else self.skip)
        check_deployment(self.target, self.precision, self.opset_version, inline=self.inline)
        self.simplifying = simplifying_rules(self.growth_limit)
        self.fusing = list(fusions.STANDARD)
        self.finishing = [*self.simplifying, *FINISHING]
        self.for_runtime: list[Rule] = []
        if self.target == "onnxruntime":
            self.fusing += _runtime_fusions().PREPARING
            self.for_runtime += _runtime_fusions().RULES
        self.rewriter = Rewriter([])

    def call(self, model: Model) -> PassResult:
        if model.notes.get("training_info"):
            message = "the model has training steps, which refer to its weights and values by name"
            raise RewriteError("cannot-optimize", message, fix="remove its training_info")
        # The exporter's graphs may hold element types that only `ops.legalize` makes valid.
        self.rewriter = Rewriter([], limit=self.limit, strict=False)
        before = _outline(model)
        if self.input_shapes:
            fix_input_shapes(model.graph, self.input_shapes)
        # Shapes that are not inferred here come from the exporter, and hold on PyTorch's inputs.
        with collector_paused(), assuming_windows_fit(not self.infer_shapes):
            if self.inline and model.functions:
                with diagnostics.stage("inline"):
                    inline(model)
            lift_constants(model)
            with keeping_interface(model.graph, refine=bool(self.input_shapes)):
                try:
                    self._transform(model)
                except OnnxsmithError:
                    raise
                except _STUMBLES as error:
                    raise _failure(error) from error
        if self.precision:
            from onnxsmith.optimizer.precision import reduce_precision

            reduce_precision(model, self.precision, self.target)
        modified = bool(self.rewriter.count or self.precision) or _outline(model) != before
        return PassResult(model, modified, dict(self.rewriter.fired))

    def _transform(self, model: Model) -> None:
        merge_weights = partial(merge_duplicate_weights, model.graph, Duplicates())
        with diagnostics.stage("simplify"):
            _remove_dead_code(model)
            if self.infer_shapes or self.input_shapes:
                if self.for_runtime:
                    _runtime_fusions().read_sums(model.graph)
                ops.infer_shapes(model)
            self._run_pass("merge_duplicate_weights", merge_weights)
            self._run_rules(model, self.simplifying)
        # Once simplified, more arguments are constants, as older opsets need them to be.
        version = self.opset_version or model.opset_imports.get("", 0)
        _convert_opset(model, max(version, least_opset(self.target, None)))
        with diagnostics.stage("fuse"):
            self._run_rules(model, self.fusing)
        with diagnostics.stage("finish"):
            for graph in list(model.graph.all_graphs()):
                recompute = partial(recompute_sizes, graph, model.opset_imports)
                self._run_pass("recompute_sizes", recompute)
            self._run_rules(model, self.finishing)
            if self.for_runtime:
                self._fuse_for_runtime(model)
            _remove_dead_code(model)
            avoid_miscompiles(model)
            self._run_pass("merge_duplicate_weights", merge_weights)
            declare_constants(model.graph)
            forget_clashing_sizes(model.graph)

    def _fuse_for_runtime(self, model: Model) -> None:
        self._run_rules(model, [*self.finishing, *self.for_runtime])
        if self.opset_version not in (None, model.opset_imports.get("")):
            _convert_opset(model, self.opset_version)
            self._run_rules(model, self.finishing)
        self._run_pass("share_cache", partial(_runtime_fusions().share_cache, model))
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


def _runtime_fusions() -> ModuleType:
    """Imported on demand, since most callers have no use for it."""
    return importlib.import_module("onnxsmith.optimizer.runtime_fusions")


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


def _outline(model: Model) -> tuple[object, ...]:
    graph = model.graph
    counts = sum(1 for _ in graph.all_nodes()), len(model.functions), len(graph.initializers)
    return counts, dict(model.opset_imports), [value.type for value in graph.inputs]


def _checked_names(skip: Iterable[str]) -> frozenset[str]:
    names = frozenset(skip)
    known = rule_names() if names else []
    for name in sorted(names.difference(known)):
        close = difflib.get_close_matches(name, known, 1)
        fix = f"did you mean {close[0]}?" if close else f"the rules are: {', '.join(known)}"
        raise RewriteError("bad-optimizer-option", f"there is no rule {name!r} to skip", fix=fix)
    return names
