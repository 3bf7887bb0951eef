"""Adding nodes and constants to a graph: the part of the builder that adapters are written on."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from onnxsmith import ir
from onnxsmith.ir import DataType, Graph, Node, Origin, SymbolicDim, Value
from onnxsmith.ir.backend import Comparable, Operand
from onnxsmith.ops.backend import Backend
from onnxsmith.ops.inference import infer_node
from onnxsmith.ops.literals import exact_type, literal_tensor
from onnxsmith.ops.opsets import Op, op
from onnxsmith.ops.size_tensors import SizeTensors

_PLAIN = {int, float, bool, SymbolicDim, Value}


class NodeBuilder(Backend):
    """The base of `GraphBuilder`, which describes its arguments and adds operator calls."""

    def __init__(
        self,
        graph: Graph,
        opset_imports: dict[str, int],
        *,
        before: Node | None = None,
        origin: Origin | None = None,
        strict: bool = True,
        parent: NodeBuilder | None = None,
    ) -> None:
        self.graph = graph
        self.opset_imports = opset_imports
        self.before = before
        self.origin = origin
        self.strict = strict
        self.sizes: SizeTensors = SizeTensors(parent.sizes if parent else None)
        self._constants: dict[tuple[str, DataType | None], Value] = (
            parent._constants if parent else {}
        )
        for value in graph.inputs:
            self.sizes.learn(value)

    @property
    def opset_version(self) -> int:
        return self.opset_imports[""]

    @abstractmethod
    def call(
        self, operator: Op, inputs: list[object], attributes: dict[str, object], outputs: int | None
    ) -> Sequence[Value]:
        """Add the nodes that compute the call in this builder's opset."""

    @abstractmethod
    def subgraph(self, inputs: Sequence[Value] = (), name: str | None = None) -> NodeBuilder:
        """A builder for a new graph attribute, whose nodes may read this graph's values."""

    @abstractmethod
    def scratch(self, opset_version: int) -> NodeBuilder:
        """A builder for a graph that is thrown away, to try a call in another opset."""

    def add_node(
        self,
        domain: str,
        op_type: str,
        inputs: Sequence[Value | None],
        attributes: dict[str, object],
        outputs: int = 1,
    ) -> Node:
        """Add a node exactly as given, with no literals, checks or adaptation."""
        node = Node(domain, op_type, inputs, attributes, num_outputs=outputs, origin=self.origin)
        self.insert(node)
        infer_node(node, self.opset_imports)
        for value in node.outputs:
            for dim in value.shape or ():
                if type(dim) is SymbolicDim and dim.anonymous:
                    self.sizes.learn(value)
                    break
        return node

    def insert(self, node: Node) -> None:
        if self.before is None:
            self.graph.append(node)
        else:
            self.graph.insert_before(self.before, node)

    def literal(self, data: object, dtype: DataType | None = None) -> Value:
        """`data` as a value of type `dtype`, or of its natural type."""
        if isinstance(data, Value):
            return data
        if isinstance(data, Comparable):
            return self.literal(data._stand_in(), dtype)
        items = data if isinstance(data, list | tuple) else (data,)
        kinds = set(map(type, items))
        if not kinds <= _PLAIN and any(issubclass(kind, Comparable) for kind in kinds):
            parts = [self.literal(x) if isinstance(x, Comparable) else x for x in items]
            return self.literal(parts, dtype)
        if kinds & {Value, SymbolicDim}:
            with self:
                if isinstance(data, SymbolicDim):
                    made = self.sizes.scalar(data)
                else:
                    made = self._joined(items, kinds, dtype)
                return made if dtype in (None, made.dtype) else op.Cast(made, to=dtype)
        if not kinds <= {int, float, bool} or len(items) > 16:
            return ir.constant(literal_tensor(data, dtype))
        key = repr(data), dtype  # the text tells 0.0 from -0.0 and 1 from True
        if key not in self._constants:
            self._constants[key] = ir.constant(literal_tensor(data, dtype))
        return self._constants[key]

    def _joined(self, items: Sequence[object], kinds: set[type], dtype: DataType | None) -> Value:
        """A vector of items, some of which are known only at run time."""
        if kinds <= {int, SymbolicDim}:
            return self.sizes.vector([x for x in items if isinstance(x, int | SymbolicDim)])
        pieces: list[object] = []
        for item in items:
            if isinstance(item, Value):
                pieces.append(item if item.rank == 1 else op.Reshape(item, [-1]))
            else:
                pieces.append([item])
        if Value not in kinds:
            pieces = [self.literal(piece, dtype or DataType.FLOAT) for piece in pieces]
        return op.Concat(*pieces, axis=0)

    def _cast(self, data: object, like: DataType | Operand) -> Value:
        if isinstance(like, DataType):
            return self.literal(data, like)
        if isinstance(data, Comparable):
            return self.literal(data)
        return op.CastLike(self.literal(data, exact_type(data)), like)
