"""From a trace to a finished model: inputs, weights, names, optimization and metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from onnxsmith import diagnostics, ir, ops
from onnxsmith._version import __version__
from onnxsmith.exporter.arguments import Translations
from onnxsmith.exporter.functions import outline_modules
from onnxsmith.exporter.guards import add_size_guards
from onnxsmith.exporter.inputs.axes import Axes
from onnxsmith.exporter.inputs.dynamic_shapes import Declared, unknown_name
from onnxsmith.exporter.inputs.signature import Signature, bad_call, unique_names
from onnxsmith.exporter.tensors import TorchTensor
from onnxsmith.exporter.ties import axes_relied_on
from onnxsmith.exporter.trace.entries import Ref
from onnxsmith.exporter.trace.result import Trace
from onnxsmith.exporter.translation import Translation, edge_type
from onnxsmith.ir import Graph, Model, SymbolicDim, Value
from onnxsmith.ops.guards import CHECKS_KEY
from onnxsmith.optimizer.dead_code import remove_dead_code
from onnxsmith.optimizer.dead_work import DeadWork, keep_outputs, positions_of
from onnxsmith.optimizer.pipeline import Pipeline
from onnxsmith.optimizer.workarounds import avoid_miscompiles
from onnxsmith.options import Options
from onnxsmith.quantize import quantize
from onnxsmith.sizes.printing import format_scalar


@dataclass
class Assembly:
    """All that it takes to build the model again, as other weights or a search for a fault need."""

    trace: Trace
    signature: Signature
    axes: Axes
    options: Options
    name: str = "main"
    output_names: Sequence[str] = ()
    output_labels: Declared = field(default_factory=dict)
    custom: Translations = field(default_factory=dict)
    custom_opsets: Mapping[str, int] = field(default_factory=dict)
    weight_names: Mapping[str, str] = field(default_factory=dict)  # in the file, by the model's own
    export_params: bool = True
    keep_initializers_as_inputs: bool = False
    input_checks: bool = True
    functions: Mapping[str, str] = field(default_factory=dict)  # class names by module path
    weights: dict[Ref, ir.Tensor] = field(default_factory=dict)
    dead_work: DeadWork = field(default_factory=DeadWork, init=False)  # of the last build

    def __post_init__(self) -> None:
        if len(self.output_names) > len(self.trace.results):
            count = len(self.trace.results)
            raise bad_call(f"output_names has {len(self.output_names)} names for {count} outputs")
        if not self.trace.results:
            raise bad_call("the model returns no tensor")
        for ref in self.trace.weights:
            self._tensor(ref)
        # `trace` is cut down to the results at the positions `kept`.
        whole = self.whole_trace = self.trace
        defaults = [*whole.output_names, *(f"{ref.name}_updated" for ref in whole.updates)]
        taken = (ref.name or "" for ref in whole.inputs)
        self._names = unique_names(self.output_names, defaults, "output_names", taken)
        self.kept = list(range(len(self._names)))
        if (names := self.options.outputs) is not None:
            self.kept = positions_of(names, self._names)
            results = [whole.results[position] for position in self.kept]
            self.trace = replace(whole, outputs=results, output_names=list(names), updates={})

    @property
    def kept_names(self) -> list[str]:
        return [self._names[position] for position in self.kept]

    @property
    def opset_version(self) -> int:
        assert self.options.opset_version is not None
        return self.options.opset_version

    def build(self) -> Model:
        with diagnostics.stage("translate"):
            model = self.translate()
        _count_operators("operators before", model)
        if self.options.optimize:
            pipeline = self.pipeline()
            with diagnostics.stage("optimize"):
                pipeline.call(model)
            self.dead_work = pipeline.dead_work
        if self.input_checks:
            self._add_guards(model)
        self.finish(model)
        quantize(model, self.options)
        outline_modules(model, self.functions)
        _count_operators("operators after", model)
        return model

    def pipeline(self) -> Pipeline:
        """The optimizer for a translated graph. It has no functions yet, and its shapes hold."""
        return replace(self.options, outputs=None, inline=True, infer_shapes=False).pipeline()

    def translate(self) -> Model:
        """The model as the lowerings make it."""
        trace, names, graph = self.whole_trace, self._names, Graph(name=self.name)
        sources = {ref: self._input(ref, graph) for ref in trace.inputs}

        def weight(ref: Ref) -> Value:
            is_offered = not self.export_params or self.keep_initializers_as_inputs
            if not (is_offered and ref.name and ref not in trace.weights_read):
                stored = ir.constant(self._tensor(ref), name=self.name_in_file(ref))
                if stored.dtype == (wanted := edge_type(ref.meta).dtype):
                    return stored
                with ops.GraphBuilder(graph, {"": self.opset_version}):
                    return ops.op.Cast(stored, to=wanted)
            name = self.name_in_file(ref)
            if name in (*names, *(given.name for given in trace.inputs)):
                raise bad_call(f"{name!r} names a weight, and also an input or an output")
            value = self._input(ref, graph)
            value.name = name
            value.default = self._tensor(ref) if self.export_params else None
            return value

        translation = Translation(trace, sources, weight, self.custom)
        translation.build(graph, opsets := {"": self.opset_version, **self.custom_opsets}, names)
        if self.custom_opsets:
            for unused in self.custom_opsets.keys() - {node.domain for node in graph.all_nodes()}:
                del opsets[unused]
        model = Model(
            graph, opset_imports=opsets, producer_name="onnxsmith", producer_version=__version__
        )
        if self.options.outputs is not None:
            keep_outputs(model, self.options.outputs)
            remove_dead_code(graph)
        return model

    def finish(self, model: Model) -> None:
        """Make a translated model, optimized or not, valid and ready to run."""
        self.options.target.legalize(model)
        avoid_miscompiles(model)
        model.ir_version = ops.ir_version_for(model.opset_imports)
        self._label_outputs(model.graph)
        reasons = {format_scalar(check.condition): check.reason for check in self.trace.checks}
        if reasons := reasons | self.trace.data_checks:
            checks = [{"condition": text, "reason": reason} for text, reason in reasons.items()]
            model.metadata_props[CHECKS_KEY] = json.dumps(checks)

    def _add_guards(self, model: Model) -> None:
        inputs = model.graph.inputs[: len(self.trace.inputs)]
        relied_on = axes_relied_on(self.trace, model.graph)
        add_size_guards(model, inputs, self.trace.checks, relied_on, self.axes.example)

    def named_weights(self) -> Mapping[str, Ref]:
        return {ref.name: ref for ref in self.trace.weights if ref.name}

    def name_in_file(self, weight: Ref) -> str | None:
        return self.weight_names.get(weight.name or "", weight.name)

    def _tensor(self, ref: Ref) -> ir.Tensor:
        if ref not in self.weights:
            assert ref.weight is not None
            # A weight that is streamed from a file says itself what is to be stored.
            own = getattr(ref.weight, "onnx_weight", None)
            self.weights[ref] = own() if own else TorchTensor(ref.weight, ref.name)
        return self.weights[ref]

    def _input(self, ref: Ref, graph: Graph) -> Value:
        graph.inputs.append(value := Value(ref.name))
        value.type = edge_type(ref.meta)
        return value

    def _label_outputs(self, graph: Graph) -> None:
        """A label goes on a dynamic axis, unless it would claim the size of an input's axis."""
        outputs = {value.name: value for value in graph.outputs}
        inputs = {symbol.name for symbol in self.axes.example}
        taken: dict[str, SymbolicDim] = {}
        for name, labels in self.output_labels.items():
            if name not in self._names:
                raise unknown_name(name, self.signature)
            if name not in outputs:
                continue
            shape = list(outputs[name].shape or ())
            for axis, label in labels.items():
                dim = shape[axis] if -len(shape) <= axis < len(shape) else None
                if not isinstance(label, str) or label in inputs:
                    continue
                if isinstance(dim, SymbolicDim) and taken.setdefault(label, dim) == dim:
                    shape[axis] = ir.dims.symbol(label)
            outputs[name].shape = tuple(shape)


def _count_operators(group: str, model: Model) -> None:
    for node in model.graph.all_nodes():
        diagnostics.count(group, node.op_type)
