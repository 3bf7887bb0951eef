"""Casting around the element types that an operator's schema or its CPU kernel lacks."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics import BuildError, Level
from onnxsmith.ir import DataType, Graph, Model, Node, Value, takes_model
from onnxsmith.ops.adapters.respell import expand
from onnxsmith.ops.adapters.versioned_call import Inexpressible, VersionedCall
from onnxsmith.ops.builder import GraphBuilder
from onnxsmith.ops.conversion import replace_node
from onnxsmith.ops.inference.rules import MAX_ELEMENTS, constant_of
from onnxsmith.ops.kernels import opset_advice
from onnxsmith.ops.legalization.accuracy import keep_accuracy
from onnxsmith.ops.legalization.dtype_expansions import DTYPE_EXPANSIONS
from onnxsmith.ops.legalization.retyping import TYPE_ATTRIBUTES, Retyping, allows, retyping
from onnxsmith.ops.opsets import op
from onnxsmith.ops.schemas import NEWEST_OPSET, OpSignature, signature


@takes_model
def legalize(model: Model, *, exact: bool = False, must_load: bool = False) -> Model:
    """Make each node valid ONNX that ONNX Runtime's CPU provider can run, by casting around it.

    The narrowest type that holds every value is used. An integer is never narrowed: that is an
    error. A float64 is narrowed with a warning, and an operator that runs only in an older opset
    is a warning too; with `must_load`, both are errors. With `exact`, all these nodes stay as they
    are. Values must have their element types already.

    Where a kernel's error would show, as a sigmoid's does under a logarithm, an exact form
    replaces it. Inputs are taken to be finite unless `exact`.
    """
    keep_accuracy(model.graph, model.opset_imports, () if exact else model.graph.inputs)
    owners: list[Model | ir.Function] = [model, *model.functions.values()]
    warned: set[str] = set()
    for owner in owners:
        if "" in owner.opset_imports:
            _Legalizer(owner.opset_imports, exact, must_load, warned).run(owner.graph)
    return model


class _Legalizer:
    def __init__(
        self, opset_imports: dict[str, int], exact: bool, must_load: bool, warned: set[str]
    ) -> None:
        self.opset_imports = opset_imports
        self.exact = exact
        self.must_load = must_load
        self.warned = warned
        self.version = opset_imports[""]
        self.casts: dict[tuple[Value, DataType], Value] = {}

    def run(self, graph: Graph) -> None:
        pending = graph.nodes()[::-1]
        while pending:
            node = pending.pop()
            for subgraph in node.subgraphs:
                _Legalizer(self.opset_imports, self.exact, self.must_load, self.warned).run(
                    subgraph
                )
            known = None if node.domain else signature("", node.op_type, self.version)
            if known is not None and node.outputs:
                dtypes = tuple([None if x is None else x.dtype for x in node.inputs])
                reduction = node.attributes.get("reduction")
                if plan := retyping(known, self.version, dtypes, node.outputs[0].dtype, reduction):
                    pending += self.replace(node, known, plan)[::-1]

    def replace(self, node: Node, known: OpSignature, plan: Retyping) -> list[Node]:
        """Replace the node, and return those of the new ones that may need the same."""
        builder = self.builder(node)
        if (results := self.expanded(node, builder, plan)) is not None:
            added = builder.graph.nodes()
            replace_node(node, builder.graph, results)
            return added
        builder.graph.discard()
        if not plan.possible or (self.exact and not plan.exact):
            self.give_up(node, known)
            return []
        if not plan.exact:
            self.report_narrowing(node, plan)
        with self.builder(node) as builder:
            results = self.retyped(node, known, builder, plan)
        replace_node(node, builder.graph, results)
        return []

    def report_narrowing(self, node: Node, plan: Retyping) -> None:
        location = node.origin and node.origin.location
        if integers := [dtype for dtype in plan.lost if dtype.is_integer()]:
            name = integers[0].name.lower()
            message = f"ONNX Runtime has no {name} kernel for {node.op_type}, nor an exact stand-in"
            fix = "cast its inputs to a float type, if that holds their values"
            raise BuildError("no-kernel", message, location=location, fix=fix, node=node)
        if self.must_load and DataType.DOUBLE in (x.dtype for x in node.inputs if x is not None):
            message = f"ONNX Runtime has no float64 kernel for {node.op_type}"
            fix = "cast its inputs to float32, if that keeps enough digits"
            raise BuildError("no-kernel", message, location=location, fix=fix, node=node)
        self.warn(
            node,
            "precision-lowered",
            f"is computed in {plan.inputs[0] if plan.inputs else plan.output}",
        )

    def warn(self, node: Node, code: str, text: str, fix: str | None = None) -> None:
        """Warn at the first node that has this operator and element type."""
        message = f"{node.op_type} of {node.outputs[0].dtype} {text}"
        if message not in self.warned:
            self.warned.add(message)
            location = node.origin and node.origin.location
            diagnostics.report(code, message, level=Level.WARNING, location=location, fix=fix)

    def builder(self, node: Node) -> GraphBuilder:
        return GraphBuilder(Graph(), self.opset_imports, origin=node.origin, strict=False)

    def expanded(self, node: Node, builder: GraphBuilder, plan: Retyping) -> Sequence[Value] | None:
        inputs, count = list(node.inputs), len(node.outputs)
        call = VersionedCall(
            node.op_type, inputs, dict(node.attributes), count, self.version, builder
        )
        try:
            with builder:
                built = (
                    DTYPE_EXPANSIONS[node.op_type](call)
                    if node.op_type in DTYPE_EXPANSIONS
                    else None
                )
            if built is None and plan.expand:
                built = expand(call)
        except (Inexpressible, BuildError):  # a body may be written for one type only
            return None
        return [built] if isinstance(built, Value) else built

    def retyped(
        self, node: Node, known: OpSignature, builder: GraphBuilder, plan: Retyping
    ) -> list[Value]:
        inputs = [self.cast(x, dtype) for x, dtype in zip(node.inputs, plan.inputs)]
        attributes = dict(node.attributes)
        if plan.output and node.op_type == "ConstantOfShape":
            attributes["value"] = ir.tensor(attributes["value"], plan.output)
        elif plan.output:
            (name,) = TYPE_ATTRIBUTES & known.attributes.keys()
            attributes[name] = int(plan.output)
        made = builder.add_node("", node.op_type, inputs, attributes, len(node.outputs))
        made.name = node.name
        results = []
        for old, new in zip(node.outputs, made.outputs):
            new.shape = old.shape
            if old.name == "":
                new.name = ""
            elif old.dtype and old.dtype != new.dtype:
                if old.dtype.is_integer() and new.dtype and new.dtype.is_floating_point():
                    new = op.Cast(new, to=DataType.INT64)  # only integer casts wrap around
                new = new if new.dtype == old.dtype else op.Cast(new, to=old.dtype)
            results.append(new)
        return results

    def cast(self, value: Value | None, dtype: DataType | None) -> Value | None:
        if value is None or dtype is None or value.dtype == dtype:
            return value
        if (value, dtype) not in self.casts:
            held = constant_of(value)
            # A weight is cast at run time, so that it keeps its size on disk.
            short = held is not None and held.size <= MAX_ELEMENTS
            self.casts[value, dtype] = (
                ir.constant(held, dtype) if short else op.Cast(value, to=dtype)
            )
        return self.casts[value, dtype]

    def give_up(self, node: Node, known: OpSignature) -> None:
        dtypes = [None if x is None else x.dtype for x in node.inputs]
        names = " and ".join(dict.fromkeys(str(dtype) for dtype in dtypes if dtype))
        location = node.origin and node.origin.location
        name = node.op_type + (f" (for {node.origin.op})" if node.origin and node.origin.op else "")
        if allows(known, dtypes):
            lack = f"has no CPU kernel in opset {self.version}"
            if (advice := opset_advice(node.op_type, self.version)) and self.must_load:
                message = f"{name} {lack}, so ONNX Runtime would not load the model"
                raise BuildError("opset-too-high", message, location=location, fix=advice)
            if not self.exact:
                self.warn(node, "no-kernel", lack, advice)
            return
        for version in range(self.version + 1, NEWEST_OPSET + 1):
            if (newer := signature("", node.op_type, version)) and allows(newer, dtypes):
                message = f"{name} of {names} needs opset {version} or newer"
                fix = f"ask for opset {version} or newer"
                raise BuildError("opset-too-low", message, location=location, fix=fix, node=node)
        message = f"{node.op_type} does not take {names}, nor any type that can stand in"
        raise BuildError("type-mismatch", message, location=location, node=node)
