"""The standard opsets: `opset1` up to the newest, and `opset_ai_onnx_ml1` and its successors."""

from onnx import defs

from onnxsmith.ops import NEWEST_OPSET, Opset

all_opsets = {
    (domain, version): Opset(domain, version)
    for domain, newest in (("", NEWEST_OPSET), ("ai.onnx.ml", defs.onnx_ml_opset_version()))
    for version in range(1, newest + 1)
}
_named = {
    f"opset{'_ai_onnx_ml' if domain else ''}{version}": opset
    for (domain, version), opset in all_opsets.items()
}
globals().update(_named)
__all__ = [*_named]
