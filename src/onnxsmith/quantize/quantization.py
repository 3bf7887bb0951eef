"""The quantization of a job's graphs: planned once, and built as often as a drift budget needs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from contextlib import suppress

from onnxsmith import diagnostics, ir, ops
from onnxsmith.diagnostics import Level, OnnxsmithError
from onnxsmith.ir import Model
from onnxsmith.optimizer.constants import declare_constants, used_constants
from onnxsmith.optimizer.dead_code import remove_dead_code
from onnxsmith.options import Options
from onnxsmith.quantize.calibration import Data, graph_inputs, own_data
from onnxsmith.quantize.choices import Choices, has_cache
from onnxsmith.quantize.copies import Copy
from onnxsmith.quantize.half import HalfPlan
from onnxsmith.quantize.integers import IntegerPlan
from onnxsmith.quantize.layers import Layer, find_layers
from onnxsmith.targets.precisions import INTEGER_BITS
from onnxsmith.verifier.trials import Feeds


class Quantization:
    """`floats` are copies of `models` as they were. `data` is the user's, if any was given.

    Without it, `examples` show where the outliers of activations are. They may be mere noise, so
    no range is fixed by them.
    """

    def __init__(
        self,
        models: Sequence[Model],
        data: Data | None,
        options: Options,
        examples: Sequence[Feeds] = (),
    ) -> None:
        self._models, self._options = models, options
        self._examples = examples if options.calibration is None and len(models) == 1 else ()
        self.floats = [ir.clone(model) for model in models]
        self.data = data or own_data(self.floats, options)
        with diagnostics.stage(f"convert to {options.precision}"):
            calls = graph_inputs(self.floats, self.data.fitted, options.target)
            self._plans = [self._plan(*pair) for pair in zip(self.floats, calls)]
        self.layers = [layer for plan in self._plans for layer in plan.layers]

    def copies(self, widened: Collection[Layer] = (), floats: Collection[Layer] = ()) -> list[Copy]:
        copies = [plan.build(widened, floats) for plan in self._plans]
        for graph in (copy.model.graph for copy in copies):
            remove_dead_code(graph)
            declare_constants(graph)
        return copies

    def build(self, widened: Collection[Layer] = (), floats: Collection[Layer] = ()) -> list[Model]:
        """Quantized models, in which some layers may be one step wider, or stay in float."""
        return [copy.model for copy in self.copies(widened, floats)]

    def apply(self, widened: Collection[Layer] = ()) -> None:
        """Quantize the models that were given, in place."""
        for model, built in zip(self._models, self.build(widened)):
            model.graph, model.functions = built.graph, built.functions
            model.opset_imports, model.ir_version = built.opset_imports, built.ir_version
        if not widened and _weights(self._models) == _weights(self.floats):
            message = f"the model has no weight that can be stored as {self._options.precision}"
            diagnostics.report("precision-unchanged", message, level=Level.WARNING)

    def _plan(self, model: Model, calls: Sequence[Feeds]) -> IntegerPlan | HalfPlan:
        options = self._options
        choices = Choices(model, options, has_data=bool(calls), generates=len(self.floats) > 1)
        least = options.target.least_opset(options.precision)
        if not options.opset_version and not choices.rounds_inputs:
            least = max(least, options.target.opset_for_blocks(options.precision))
        if model.opset_imports.get("", least) < least:
            ops.convert_opset(model, least)
        layers, kept = list[Layer](), list[Layer]()
        for layer in find_layers(model):
            (kept if any(map(layer.is_named, options.keep)) else layers).append(layer)
        if options.precision in INTEGER_BITS:
            if choices.rounds_inputs and not calls and self._examples and not has_cache(model):
                with suppress(OnnxsmithError):  # the model may not run here
                    return IntegerPlan(model, layers, self._examples, choices, options)
            return IntegerPlan(model, layers, calls, choices, options)
        return HalfPlan(model, layers, kept)


def _weights(models: Sequence[Model]) -> set[int]:
    return {id(value.const_value) for model in models for value in used_constants(model.graph)}
