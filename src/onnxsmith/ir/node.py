"""Values and nodes, which know each other."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxsmith.diagnostics import BuildError, GraphError, Location
from onnxsmith.ir.attributes import RefAttr, constant_attribute
from onnxsmith.ir.backend import Operand
from onnxsmith.ir.dims import Dim
from onnxsmith.ir.dtypes import DataType
from onnxsmith.ir.tensors import Tensor, tensor
from onnxsmith.ir.types import Shape, TensorType, Type

if TYPE_CHECKING:
    from onnxsmith.ir.graph import Graph


class Origin(NamedTuple):
    """Why a node exists. It is kept raw, and never written to a file."""

    location: Location | None = None
    module_path: str | None = None
    op: object = None  # the aten operator
    rule: str | None = None


class Annotated:
    """A doc string and metadata. Few entities have any, so the dict is made on first use."""

    __slots__ = ("_notes",)
    _notes: dict[str, Any] | None

    @property
    def notes(self) -> dict[str, Any]:
        """The doc string, the metadata, and rare fields of the file that the IR only carries."""
        if self._notes is None:
            self._notes = {}
        return self._notes

    @property
    def doc_string(self) -> str:
        return self._notes.get("doc_string", "") if self._notes else ""

    @doc_string.setter
    def doc_string(self, text: str) -> None:
        self.notes["doc_string"] = text

    @property
    def metadata_props(self) -> dict[str, str]:
        return self.notes.setdefault("metadata_props", {})

    @property
    def meta(self) -> dict[str, object]:
        """A place for what a pass wants to remember. It is never saved."""
        return self.notes.setdefault("meta", {})


class Value(Operand, Annotated):
    """A graph input, a node output or a constant.

    The name is only a label: saving makes names unique. A constant has a `const_value` and no
    producer, and any graph may use it; saving turns it into an initializer. A Constant node's
    output has a `const_value` too. An input that callers may leave out has a `default` instead,
    and is no constant. `symbolic` holds the elements of a small integer tensor of rank 0 or 1,
    such as a shape, where they are known as dims.
    """

    __slots__ = (
        "_const_value",
        "_container",
        "_output_of",
        "_producer",
        "_uses",
        "default",
        "dtype",
        "name",
        "shape",
        "symbolic",
    )

    def __init__(
        self,
        name: str | None = None,
        dtype: DataType | None = None,
        shape: Shape | None = None,
        const_value: Tensor | None = None,
    ) -> None:
        self.name = name
        self.dtype = dtype
        self.shape = shape
        self._const_value = const_value
        self.default: Tensor | None = None
        self.symbolic: tuple[Dim, ...] | None = None
        self._container: Type | None = None
        self._producer: Node | None = None
        self._uses: dict[tuple[Node, int], None] = {}
        self._output_of: tuple[Graph, ...] = ()
        self._notes = None

    @property
    def const_value(self) -> Tensor | None:
        """What a constant or the output of a Constant node holds."""
        node = self._producer
        if node is not None and node.op_type == "Constant" and not node.domain:
            return node._held()
        return self._const_value

    @const_value.setter
    def const_value(self, held: Tensor | None) -> None:
        node = self._producer
        if held is not None and node is not None and node.op_type == "Constant" and not node.domain:
            node.attributes = {"value": held}
        elif held is not None and self.default is not None:
            message = f"the input {self.name!r} has a default, and is no constant"
            raise GraphError("invalid-edit", message, fix="assign to its `default`")
        else:
            self._const_value = held

    @property
    def type(self) -> Type | None:
        """The whole type. `dtype` and `shape` are None unless it is a dense tensor's."""
        if self._container is not None or (self.dtype is None and self.shape is None):
            return self._container
        return TensorType(self.dtype, self.shape)

    @type.setter
    def type(self, new: Type | None) -> None:
        if isinstance(new, TensorType):
            self.dtype = new.dtype
            self.shape = new.shape
            self._container = None
        else:
            self.dtype = None
            self.shape = None
            self._container = new

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    def producer(self) -> Node | None:
        return self._producer

    def index(self) -> int | None:
        """The position among the producer's outputs."""
        return None if self._producer is None else self._producer.outputs.index(self)

    def uses(self) -> list[tuple[Node, int]]:
        """Each node that reads this value, in subgraphs too, with the input's position."""
        return list(self._uses)

    def consumers(self) -> list[Node]:
        return list(dict.fromkeys(node for node, _ in self._uses))

    def use_count(self) -> int:
        """How often the value is read, by nodes or as a graph's output."""
        return len(self._uses) + len(self._output_of)

    def is_graph_input(self) -> bool:
        """Whether the value has to be given: no node makes it, and it is no constant."""
        return self._producer is None and self._const_value is None

    def is_initializer(self) -> bool:
        """Whether saving writes it as one: a constant, or an input that has a default."""
        return self._producer is None and (self._const_value or self.default) is not None

    def is_graph_output(self) -> bool:
        return bool(self._output_of)

    def replace_all_uses_with(self, new: Value) -> None:
        """Make every reader take `new`. A graph output keeps its name, by Identity if need be."""
        if new is self:
            return
        for node, position in self.uses():
            if node is not new._producer:
                node.replace_input_with(position, new)
        for graph in dict.fromkeys(self._output_of):
            graph._replace_output(self, new)

    def __bool__(self) -> bool:
        raise BuildError(
            "value-as-condition",
            "a graph value has no truth value while the graph is being built",
            fix="use op.Where, or write the branch in a @script function",
        )

    def __repr__(self) -> str:
        return f"%{self.name or f'<{id(self):x}>'}: {self.type or '?'}"


def constant(data: object, dtype: DataType | None = None, name: str | None = None) -> Value:
    """A constant value from a tensor, an array or Python values."""
    held = tensor(data, dtype)
    return Value(name, held.dtype, held.shape, held)


class Node(Annotated):
    """One call of an operator or function. An omitted optional input is None.

    An omitted optional output is a value named "". `attributes` is a dict of plain values; set a
    graph-valued one through `set_attribute`, which tells the graph its owner.
    """

    __slots__ = (
        "_next",
        "_previous",
        "attributes",
        "domain",
        "graph",
        "inputs",
        "name",
        "op_type",
        "origin",
        "outputs",
        "overload",
        "subgraphs",
    )
    _next: Node
    _previous: Node

    def __init__(
        self,
        domain: str,
        op_type: str,
        inputs: Iterable[Value | None] = (),
        attributes: dict[str, Any] | None = None,
        *,
        num_outputs: int = 1,
        outputs: Sequence[Value] | None = None,
        overload: str = "",
        name: str | None = None,
        origin: Origin | None = None,
    ) -> None:
        self.domain = "" if domain == "ai.onnx" else domain
        self.op_type = op_type
        self.overload = overload
        self.name = name
        self.origin = origin
        self._notes = None
        self.graph: Graph | None = None
        self.inputs: tuple[Value | None, ...] = tuple(inputs)
        for position, value in enumerate(self.inputs):
            if value is not None:
                value._uses[self, position] = None
        made = [Value() for _ in range(num_outputs)] if outputs is None else outputs
        self.outputs: tuple[Value, ...] = tuple(made)
        for output in made:
            output._producer = self
        self.attributes: dict[str, Any] = attributes or {}
        self.subgraphs: tuple[Graph, ...] = ()
        if attributes:
            self._adopt_subgraphs()

    def op_identifier(self) -> tuple[str, str, str]:
        return self.domain, self.op_type, self.overload

    def input(self, position: int) -> Value | None:
        """The input at `position`, or None if it is omitted."""
        return self.inputs[position] if position < len(self.inputs) else None

    def replace_input_with(self, position: int, value: Value | None) -> None:
        inputs = list(self.inputs)
        if (old := inputs[position]) is not None:
            del old._uses[self, position]
        if value is not None:
            value._uses[self, position] = None
        inputs[position] = value
        self.inputs = tuple(inputs)

    def set_inputs(self, inputs: Iterable[Value | None]) -> None:
        new = tuple(inputs)
        for position, value in enumerate(self.inputs):
            if value is not None:
                del value._uses[self, position]
        self.inputs = new
        for position, value in enumerate(new):
            if value is not None:
                value._uses[self, position] = None

    def add_output(self, value: Value) -> None:
        value._producer = self
        self.outputs += (value,)

    def set_attribute(self, name: str, value: object) -> None:
        self.attributes[name] = value
        self._adopt_subgraphs()

    def has_references(self) -> bool:
        """Whether an attribute is up to the caller of the function that the node is in."""
        return RefAttr in map(type, self.attributes.values())

    def predecessors(self) -> list[Node]:
        producers = (value._producer for value in self.inputs if value is not None)
        return [node for node in dict.fromkeys(producers) if node is not None]

    def successors(self) -> list[Node]:
        return list(dict.fromkeys(node for value in self.outputs for node, _ in value._uses))

    def is_used(self) -> bool:
        for value in self.outputs:  # noqa: SIM110 (a generator takes three times as long)
            if value._uses or value._output_of:
                return True
        return False

    def _held(self) -> Tensor | None:
        """A Constant node's tensor, which is the same object for as long as the attribute is."""
        if isinstance(held := self.attributes.get("value"), Tensor):
            return held
        if "sparse_value" in self.attributes:  # no node takes it as an initializer
            return None
        then = self.notes.get("held")
        now = [(k, tuple(x) if isinstance(x, list) else (x,)) for k, x in self.attributes.items()]
        key = [(name, [*map(id, items)]) for name, items in now]
        if then is None or then[0] != key:  # `now` keeps alive the objects that the key stands for
            then = self.notes["held"] = key, constant_attribute(self.attributes), now
        return then[1]

    def _adopt_subgraphs(self) -> None:
        found: list[Graph] = []
        for value in self.attributes.values():
            items = value if type(value) is list else (value,)
            if items and isinstance(items[0], Body):
                found += items
        for graph in found:
            graph.owner = self
        self.subgraphs = tuple(found)

    def __repr__(self) -> str:
        inputs = ", ".join("None" if v is None else f"%{v.name or '?'}" for v in self.inputs)
        name = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        return f"{', '.join(map(repr, self.outputs))} = {name}({inputs})"


class Body(Annotated):
    """The base of `Graph`, by which a node knows its graph-valued attributes."""

    __slots__ = ("owner",)
    owner: Node | None
