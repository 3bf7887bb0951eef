"""Inlining functions, whatever opset they are written in."""

from __future__ import annotations

from onnxsmith import ir, ops
from onnxsmith.diagnostics import GraphError
from onnxsmith.ir import Function, Model
from onnxsmith.ir.inlining import Keep
from onnxsmith.ops.conversion import convert_function


@ir.takes_model
def inline(model: Model, *, keep: Keep = None) -> Model:
    """Replace every call of a model's own function by its body, and remove the definitions.

    `keep` is a test, or the names, of functions that stay. A body written in another opset
    version than its caller is converted.
    """
    InlinePass(keep=keep).call(model)
    return model


class InlinePass(ir.InlinePass):
    """`inline` as a pass. Its result says whether anything changed, and counts the calls."""

    def __init__(self, *, keep: Keep = None) -> None:
        super().__init__(keep=keep, convert=_convert)


def _convert(function: Function, opset_imports: dict[str, int]) -> None:
    for node in function.graph.all_nodes():
        own, wanted = function.opset_imports.get(node.domain), opset_imports.get(node.domain)
        if node.domain and own is not None and wanted is not None and own != wanted:
            known = ops.signature(node.domain, node.op_type, own)
            if known is not ops.signature(node.domain, node.op_type, wanted):
                message = (
                    f"{function.name} uses {node.op_type} of {node.domain} version {own}, "
                    f"which differs from that of its caller's version {wanted}"
                )
                raise GraphError("cannot-inline", message, node=node, fix="keep that function")
    if function.opset_imports.get("", opset_imports.get("")) != opset_imports.get(""):
        convert_function(function, opset_imports[""])
