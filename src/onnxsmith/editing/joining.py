"""Building one graph from several, a part at a time."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxsmith import ir, ops
from onnxsmith._version import __version__
from onnxsmith.editing import guards, interface
from onnxsmith.editing.interface import Renames, symbol_of
from onnxsmith.editing.sources import refusal, unknown
from onnxsmith.ir import Graph, Model, Shape, TensorType, Value, dims
from onnxsmith.ir.names import Numbering, name_values
from onnxsmith.optimizer.inlining import inline


class Port(NamedTuple):
    """An output of one of the parts."""

    part: int
    position: int


class Junction:
    """`wiring` has, for each part's inputs, the port or the name of the input that feeds it."""

    def __init__(self, opset_imports: dict[str, int]) -> None:
        self.model = Model(
            Graph(name="merged"),
            opset_imports=opset_imports,
            ir_version=ops.ir_version_for(opset_imports),
            producer_name="onnxsmith",
            producer_version=__version__,
        )
        self.wiring: list[dict[str, Port | str]] = []
        self.values: dict[Port, Value] = {}
        self.names: dict[Port, str] = {}
        self.ends: list[Port] = []
        self._declared: dict[Port, Shape | None] = {}
        self._axes, self._interface = Numbering(), Numbering()
        self._checked: list[tuple[Value, int, int]] = []

    def add(self, source: Model, links: Mapping[str, Port]) -> None:
        """Add a model, whose inputs read the `links`, or else the merged inputs of their names."""
        part = self._converted(source)
        graph, number = self.model.graph, len(self.wiring)
        shared = {value.name: value for value in graph.inputs if value.default is None}
        given: dict[Value, Value] = {}
        for value in part.graph.inputs:
            if port := links.get(value.name or ""):
                given[value] = self.values[port]
            elif value.name in shared and value.default is None:
                given[value] = shared[value.name]
        axes: Renames = {}
        for value, actual in given.items():
            self._fit(value, actual, axes)
        self._name_axes(part, axes)
        guards.respell_checks(part, _plain_names(axes))

        cloner = ir.Cloner(given)
        for value in part.graph.inputs:
            if value not in given:
                graph.inputs.append(made := cloner.define(value))
                made.name = self._interface.fresh(value.name or "input")
                if made.shape:
                    made.shape = interface.renamed(value.shape, axes)
        fed = {value.name or "": cloner.value(value).name for value in part.graph.inputs}
        self.wiring.append(fed | dict(links))
        graph.extend(cloner.nodes(part.graph.nodes()))
        for position, (value, own) in enumerate(zip(part.graph.outputs, source.graph.outputs)):
            port = Port(number, position)
            self.values[port], self.names[port] = cloner.value(value), own.name or ""
            self._declared[port] = interface.renamed(own.shape, axes)
        self._adopt_header(part)
        ops.infer_shapes(self.model)

    def finish(self, keep: Sequence[str]) -> Model:
        """Return what no part reads, and the outputs named in `keep`."""
        graph = self.model.graph
        for name in keep:
            if name not in self.names.values():
                raise unknown(name, "output", self.names.values())
        read = {port for wires in self.wiring for port in wires.values()}
        self.ends = [port for port, name in self.names.items() if port not in read or name in keep]
        for port in self.ends:
            output = graph.add_output(self.values[port], self._interface.fresh(self.names[port]))
            interface.declare_output(output, self._declared[port])
        guards.attach(self.model, [guards.size_guard(self.model, *each) for each in self._checked])
        interface.tidy(self.model)
        name_values(graph)
        return self.model

    def _converted(self, source: Model) -> Model:
        part = ir.clone(source)
        imports = self.model.opset_imports
        if part.functions:  # two parts may each have their own function of one name
            inline(part)
        ops.convert_opset(part, imports[""])
        for node in part.graph.all_nodes():
            own = part.opset_imports.get(node.domain, 1)
            if (wanted := imports.setdefault(node.domain, own)) != own:
                known = ops.signature(node.domain, node.op_type, own)
                if known is None or known is not ops.signature(node.domain, node.op_type, wanted):
                    raise refusal(
                        f"{node.op_type} is of {node.domain} version {own}, "
                        f"and cannot be converted to another model's version {wanted}"
                    )
        return ops.infer_shapes(part)

    def _fit(self, value: Value, actual: Value, axes: Renames) -> None:
        """The runtime no longer checks this input's type, so that is done here or by a guard."""
        mismatch = f"the input {value.name!r} is {value.type}, and would get {actual.type}"
        if actual.type is None:
            return
        if type(value.type) is not type(actual.type):
            raise refusal(mismatch)
        if actual.dtype and value.dtype != actual.dtype:
            raise refusal(mismatch, "change one of the types first, with `edit`")
        if not isinstance(value.type, TensorType) or value.shape is None:
            return
        if actual.rank not in (None, value.rank):
            raise refusal(mismatch)
        for axis, wanted in enumerate(value.shape):
            size = None if actual.shape is None else actual.shape[axis]
            if symbol := symbol_of(wanted):
                if size is not None:
                    axes.setdefault(symbol, size)
            elif dims.equal(wanted, size) is False:
                raise refusal(mismatch)
            elif isinstance(wanted, int) and wanted != size:
                if (own := symbol_of(size)) and size in self._input_axes():
                    interface.rename_axes(self.model.graph, {own: wanted})
                    ops.infer_shapes(self.model)
                else:
                    self._checked.append((actual, axis, wanted))

    def _input_axes(self) -> set[ir.Dim | None]:
        return {dim for value in self.model.graph.inputs for dim in value.shape or ()}

    def _name_axes(self, part: Model, axes: Renames) -> None:
        """Two parts may use one name for unrelated axes, which the runtime would take for equal."""
        known = self._input_axes()
        shapes = (value.shape or () for value in (*part.graph.inputs, *part.graph.outputs))
        for symbol in dict.fromkeys(
            s for shape in shapes for d in shape for s in dims.symbols_of(d)
        ):
            size = axes.get(symbol)
            if not (isinstance(size, int) or (size is not None and size in known)):
                axes[symbol] = dims.symbol(
                    "" if symbol.anonymous else self._axes.fresh(symbol.name)
                )

    def _adopt_header(self, part: Model) -> None:
        model = self.model
        model.ir_version = max(model.ir_version, part.ir_version)
        checks = guards.checks_of(model) + guards.checks_of(part)
        for key, text in part.metadata_props.items():
            model.metadata_props.setdefault(key, text)
        guards.set_checks(model, checks)


def _plain_names(axes: Renames) -> dict[str, str]:
    pairs = ((old, symbol_of(new)) for old, new in axes.items() if not old.anonymous)
    return {old.name: new.name for old, new in pairs if new and not new.anonymous}
