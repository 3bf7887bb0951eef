"""Building a model statement by statement, with no decorator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import onnx

from onnxsmith import ir, ops
from onnxsmith._version import __version__
from onnxsmith.diagnostics import OnnxsmithError, ScriptError
from onnxsmith.ir import Graph, Origin, Value
from onnxsmith.language import types
from onnxsmith.language.calls import prune
from onnxsmith.language.errors import locate
from onnxsmith.language.runtime import rewritten
from onnxsmith.language.tracer import Build, Tensor, Tracer
from onnxsmith.ops import GraphBuilder, Op, Opset, op
from onnxsmith.ops.inference import facts
from onnxsmith.ops.inference.control import assign, map_sizes

DEFAULT_OPSET = 20
_LOWEST_IR_VERSION = 10
_MODEL_FIELDS = ("producer_name", "producer_version", "domain", "model_version", "doc_string")


class ModelBuilder(Tracer):
    """Inside `with builder:`, operators and scripts add their nodes to one graph."""

    def __init__(self, opset: Opset | int = DEFAULT_OPSET, name: str = "main") -> None:
        version = opset.version if isinstance(opset, Opset) else opset
        if version not in range(1, ops.NEWEST_OPSET + 1):
            message = f"the opset must be from 1 to {ops.NEWEST_OPSET}, not {version!r}"
            raise ScriptError("bad-signature", message)
        super().__init__(
            GraphBuilder(Graph(name=name), {"": version}), Build(rewritten, functions={})
        )
        self._is_subgraph = False

    def __exit__(self, *exception: object) -> None:
        super().__exit__(*exception)
        if isinstance(error := exception[1], OnnxsmithError):
            locate(error)

    @property
    def graph(self) -> Graph:
        return self.builder.graph

    @property
    def is_open(self) -> bool:
        return not self._is_subgraph or super().is_open

    def call(
        self,
        operator: Op,
        inputs: Sequence[object],
        attributes: Mapping[str, object],
        outputs: int | None,
    ) -> Sequence[Tensor]:
        if operator.takes_graphs:
            return super().call(operator, inputs, attributes, outputs)
        with self._checking_sizes(must_be_equal=operator.name in ("Gemm", "MatMul")):
            return super().call(operator, inputs, attributes, outputs)

    def operator(self, name: str, *operands: object) -> Tensor:
        with self._checking_sizes(must_be_equal=name == "matmul"):
            return super().operator(name, *operands)

    def input(self, name: str, type: object = None, *, default: object = None) -> Tensor:
        """Add an input of a type such as `FLOAT["n", 3]`. One with a `default` may be left out."""
        self._require_free(name)
        self.graph.inputs.append(value := Value(name))
        assign(value, types.ir_type(type))
        if default is not None:
            value.default = self.as_result(default, value.dtype).const_value
            assert value.default is not None
            value.type = value.type or ir.TensorType(value.default.dtype, value.default.shape)
        self.builder.sizes.learn(value)
        return Tensor(self, value)

    def initializer(self, name: str, data: object) -> Tensor:
        """Add a named constant. Inside a scope, the name gets the scope's prefix."""
        path = self.builder.origin and self.builder.origin.module_path
        value = ir.constant(data, name=f"{path}.{name}" if path else name)
        self.graph.initializers.append(value)
        return Tensor(self, value)

    def output(self, tensor: object, name: str | None = None, type: object = None) -> None:
        """Add an output. Its type is inferred unless it is given."""
        if name is not None:
            self._require_free(name)
        value = self.as_result(tensor)
        declared = types.ir_type(type)
        if isinstance(declared, ir.OptionalType) and not isinstance(
            value.type, ir.OptionalType | None
        ):
            value = self.builder.call(op.Optional, [value], {}, None)[0]
        value = self.graph.add_output(value, name)
        if type in types.TENSOR_TYPES.values() and value.shape:  # FLOAT, written for FLOAT[...]
            declared = map_sizes(declared, None)
        if types.conflict(declared, value.type):
            message = f"the output {value.name!r} is {value.type}, but is declared as {declared}"
            raise ScriptError("type-mismatch", message)
        if isinstance(declared, ir.TensorType) and declared.shape is None:
            value.dtype = declared.dtype
        elif declared is not None:
            value.type = declared

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        """Name the nodes and initializers made inside the block after `name` and outer scopes."""
        outer = self.builder.origin or Origin()
        path = f"{outer.module_path}.{name}" if outer.module_path else name
        self.builder.origin = outer._replace(module_path=path)
        try:
            yield
        finally:
            self.builder.origin = outer

    def subgraph(self, name: str = "body") -> ModelBuilder:
        """A builder whose `graph` serves as a graph attribute, and may read this one's tensors."""
        made = ModelBuilder()
        made.builder = self.builder.subgraph(name=name)
        made.build = self.build
        made._is_subgraph = True
        return made

    def to_model(
        self,
        *,
        ir_version: int | None = None,
        metadata_props: Mapping[str, str] | None = None,
        **fields: Any,
    ) -> ir.Model:
        """The model, with the functions that it calls. `fields` are those of `ModelProto`."""
        if unknown := sorted(fields.keys() - {*_MODEL_FIELDS, "functions"}):
            raise ScriptError("bad-signature", f"a model has no option {unknown[0]!r}")
        graph = ir.clone(self.graph)
        prune(graph)
        extra = [ir.from_proto(x) for x in fields.pop("functions", ())]
        functions = _called(graph, [*filter(None, (self.build.functions or {}).values()), *extra])
        graphs = [graph, *(function.graph for function in functions)]
        used = {"", *(node.domain for each in graphs for node in each.all_nodes())}
        imports = {k: v for function in functions for k, v in function.opset_imports.items()}
        imports = {k: v for k, v in (imports | self.builder.opset_imports).items() if k in used}
        model = ir.Model(
            graph,
            opset_imports=imports,
            ir_version=ir_version or max(_LOWEST_IR_VERSION, ops.ir_version_for(imports)),
            functions=map(ir.clone, functions),
            producer_name="onnxsmith",
            producer_version="" if "producer_name" in fields else __version__,
        )
        for field, value in fields.items():
            setattr(model, field, value)
        model.metadata_props.update(metadata_props or {})
        return model

    def to_model_proto(self, **options: Any) -> onnx.ModelProto:
        return ir.to_proto(self.to_model(**options))

    @contextmanager
    def _checking_sizes(self, must_be_equal: bool) -> Iterator[None]:
        """Refuse static sizes that do not broadcast. A subgraph may have them, and never run."""
        with facts.listening() as heard:
            yield
        if self._is_subgraph or self.builder.opset_version < 7:  # which broadcasts otherwise
            return
        for left, right, broadcast in heard:
            if type(left) is type(right) is int and (broadcast or must_be_equal):
                message = f"the operands' shapes do not fit: a size of {left} meets one of {right}"
                raise ScriptError("type-mismatch", message)

    def _require_free(self, name: str) -> None:
        if any(value.name == name for value in (*self.graph.inputs, *self.graph.outputs)):
            raise ScriptError("bad-signature", f"there is an input or output {name!r} already")


def _called(graph: Graph, functions: list[ir.Function]) -> list[ir.Function]:
    """The functions that the graph reaches, each after those that it calls."""
    waiting = {function.identifier(): function for function in functions}
    found: list[ir.Function] = []

    def visit(caller: Graph) -> None:
        for node in caller.all_nodes():
            if function := waiting.pop(node.op_identifier(), None):
                visit(function.graph)
                found.append(function)

    visit(graph)
    return found
