"""The graph back end: the one way to make a node."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import DataType, Graph, Value
from onnxsmith.ir.backend import active_backend
from onnxsmith.ops.graph_attributes import with_bodies
from onnxsmith.ops.literals import literal_type
from onnxsmith.ops.node_builder import NodeBuilder
from onnxsmith.ops.opsets import Op
from onnxsmith.ops.schemas import OpSignature, signature

# Newer opsets only gave these more types and attributes.
ONLY_WIDENED = {"CastLike", "If", "Loop", "Size", "Transpose"}


class GraphBuilder(NodeBuilder):
    """Adds nodes to `graph`, at its end or ahead of the node `before`.

    Operators are respelled for the versions in `opset_imports`, to which new domains are added.
    Each output gets its type and shape at once, and each node the current `origin`. An input may
    be a value, an array, a number, a dim, or a list of numbers, dims and one-element values.
    Unless `strict`, an element type that the operator's schema lacks is let through, for
    `ops.legalize` to cast around.
    """

    def subgraph(self, inputs: Sequence[Value] = (), name: str | None = None) -> GraphBuilder:
        graph = Graph(inputs, name=name)
        return GraphBuilder(
            graph, self.opset_imports, origin=self.origin, strict=self.strict, parent=self
        )

    def scratch(self, opset_version: int) -> GraphBuilder:
        return GraphBuilder(Graph(), {"": opset_version}, strict=self.strict)

    def call(
        self,
        operator: Op,
        inputs: list[object],
        attributes: dict[str, object],
        outputs: int | None,
    ) -> Sequence[Value]:
        opset = operator.opset
        known = operator.op_signature
        values = [
            x if x is None or type(x) is Value else self._cast(x, literal_type(known, inputs, i))
            for i, x in enumerate(inputs)
        ]
        version = self.opset_imports.setdefault(opset.domain, opset.version)
        if operator.takes_graphs:
            attributes = with_bodies(self, operator, values, attributes)
        if known is not None:
            _check_call(known, values, attributes, self.strict)
        count = outputs or output_count(known, values, attributes)
        own = known and signature(opset.domain, operator.name, version)
        if own is not known and not _takes_unchanged(own, values, attributes):
            from onnxsmith.ops.adapters import adapt  # most scripts never need it

            return adapt(self, operator, values, attributes, count)
        return self.add_node(opset.domain, operator.name, values, attributes, count).outputs


def current_builder() -> GraphBuilder:
    backend = active_backend.get()
    if not isinstance(backend := getattr(backend, "builder", backend), GraphBuilder):
        raise BuildError("no-builder", "no graph is being built")
    return backend


def output_count(
    known: OpSignature | None, inputs: Sequence[Value | None], attributes: dict[str, object]
) -> int:
    """How many outputs a call has by default: the required ones, or as its arguments imply."""
    if known is None:
        return 1
    for name in ("then_branch", "body"):
        if isinstance(body := attributes.get(name), Graph):
            # A Loop's body first returns whether to go on.
            return len(body.outputs) - 1 if known.name == "Loop" else len(body.outputs)
    if known.name == "Split":
        if isinstance(count := attributes.get("num_outputs"), int) and count:
            return count
        if isinstance(listed := attributes.get("split"), list):
            return len(listed)
        sizes = inputs[1] if len(inputs) > 1 else None
        if sizes is not None and sizes.shape and isinstance(sizes.shape[0], int):
            return sizes.shape[0]
        raise BuildError("bad-operator-call", "Split needs num_outputs, sizes or _outputs")
    return max(1, sum(parameter.required for parameter in known.outputs))


def _takes_unchanged(
    own: OpSignature | None, inputs: list[Value | None], attributes: dict[str, object]
) -> bool:
    """Whether the call needs no adapter, which spares most scripts the time to import them."""
    return (
        own is not None
        and own.name in ONLY_WIDENED
        and attributes.keys() <= own.attributes.keys()
        and all(
            x is None or not x.dtype or x.dtype in own.input(i).dtypes for i, x in enumerate(inputs)
        )
    )


def _check_call(
    known: OpSignature, inputs: list[Value | None], attributes: dict[str, object], strict: bool
) -> None:
    if len(inputs) > len(known.inputs) and not (known.inputs and known.inputs[-1].variadic):
        message = f"{known.name} takes at most {len(known.inputs)} inputs, and got {len(inputs)}"
        raise BuildError("bad-operator-call", message)
    for position, parameter in enumerate(known.inputs):
        if parameter.required and (position >= len(inputs) or inputs[position] is None):
            raise BuildError(
                "bad-operator-call", f"{known.name} needs its input {parameter.name!r}"
            )
    for name, attribute in known.attributes.items():
        if attribute.required and name not in attributes:
            raise BuildError("bad-operator-call", f"{known.name} needs its attribute {name!r}")
    bound: dict[str, DataType] = {}
    for position, value in enumerate(inputs):
        if value is None or value.dtype is None:
            continue
        parameter, dtype = known.input(position), value.dtype
        if strict and dtype not in parameter.dtypes:
            message = f"{known.name} does not take {dtype} for its input {parameter.name!r}"
            raise BuildError("type-mismatch", message)
        if (variable := parameter.type_variable) and bound.setdefault(variable, dtype) != dtype:
            message = (
                f"{known.name} needs inputs of one type, and got {bound[variable]} and {dtype}"
            )
            raise BuildError(
                "type-mismatch", message, fix="convert one with op.Cast or op.CastLike"
            )
