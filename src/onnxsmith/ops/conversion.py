"""Converting whole models and functions to another opset."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxsmith.diagnostics import BuildError
from onnxsmith.ir import Function, Graph, Model, Node, Value, takes_model
from onnxsmith.ops.adapters.respell import OLDEST_TARGET, translate
from onnxsmith.ops.adapters.versioned_call import VersionedCall
from onnxsmith.ops.builder import GraphBuilder
from onnxsmith.ops.inference import infer_shapes
from onnxsmith.ops.schemas import NEWEST_OPSET, ir_version_for, signature


@takes_model
def convert_opset(model: Model, version: int) -> Model:
    """Respell every standard operator for opset `version`, in subgraphs and functions too.

    If one has no form there, the error names it, and the model keeps its nodes and opset.
    """
    old = model.opset_imports.get("", version)
    owners: list[Model | Function] = [model, *model.functions.values()]
    if all(owner.opset_imports.get("", version) == version for owner in owners):
        return model
    interface = [*model.graph.inputs, *model.graph.outputs]
    declared_types = [value.type for value in interface]
    infer_shapes(model)
    try:
        _convert(owners, version)
    finally:
        for value, declared in zip([*model.graph.inputs, *model.graph.outputs], declared_types):
            value.type = declared or value.type
    needed = ir_version_for(model.opset_imports)
    if any(function.overload for function in model.functions.values()):
        needed = max(needed, 10)
    model.ir_version = max(needed, model.ir_version) if version > old else needed
    return model


def convert_function(function: Function, version: int) -> None:
    """Respell one function's body for opset `version`, in place and for every possible call."""
    infer_shapes(Model(Graph(), opset_imports={}, functions=[function]))
    _convert([function], version)


@dataclass
class _Edit:
    node: Node
    added: Graph
    result: VersionedCall | Sequence[Value] = ()


def _convert(owners: Sequence[Model | Function], version: int) -> None:
    if not OLDEST_TARGET <= version <= NEWEST_OPSET:
        message = f"the opset must be from {OLDEST_TARGET} to {NEWEST_OPSET}, not {version}"
        raise BuildError("cannot-convert", message)
    edits: list[_Edit] = []
    try:
        for owner in owners:
            source = owner.opset_imports.get("", version)
            if source == version:
                continue
            for node in owner.graph.all_nodes():
                known = None if node.domain else signature("", node.op_type, source)
                if known is not None and known is not signature("", node.op_type, version):
                    edit = _Edit(node, Graph())
                    edits.append(edit)
                    builder = GraphBuilder(edit.added, {"": version}, origin=node.origin)
                    edit.result = translate(_call(node, source, builder))
    except BuildError as error:
        error.node = edits[-1].node
        for edit in edits:
            edit.added.discard()
        raise
    # Backwards, so that no planned node reads a value that has been replaced already.
    for edit in reversed(edits):
        _apply(edit)
    for owner in owners:
        if "" in owner.opset_imports:
            owner.opset_imports[""] = version


def _call(node: Node, version: int, builder: GraphBuilder) -> VersionedCall:
    inputs = list(node.inputs)
    count = len(node.outputs)
    while inputs and inputs[-1] is None:
        inputs.pop()
    if node.op_type in ("Dropout", "MaxPool", "LayerNormalization"):
        while count > 1 and not node.outputs[count - 1].use_count():
            count -= 1
    return VersionedCall(node.op_type, inputs, node.attributes, count, version, builder)


def _apply(edit: _Edit) -> None:
    node, result = edit.node, edit.result
    if not isinstance(result, VersionedCall):
        replace_node(node, edit.added, result)
        return
    _insert(edit.added, node)
    node.op_type, node.attributes = result.name, result.attributes
    node.outputs = node.outputs[: result.outputs]
    node.set_inputs(result.inputs)


def replace_node(node: Node, added: Graph, results: Sequence[Value]) -> None:
    """Put the nodes of `added` in the place of `node`, and `results` in that of its outputs."""
    graph = _insert(added, node)
    for old, new in zip(node.outputs, results):
        if new.producer() is not None and new not in node.inputs:
            new.name = old.name or new.name
            if old.is_graph_output() and old.shape is not None:
                new.shape = old.shape
        old.replace_all_uses_with(new)
    graph.remove(node)


def _insert(added: Graph, before: Node) -> Graph:
    assert before.graph is not None
    before.graph.insert_before(before, *map(added.take, added.nodes()))
    return before.graph
