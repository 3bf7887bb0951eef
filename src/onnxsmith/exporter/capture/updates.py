"""Which writes to inputs and buffers are state, and so become outputs of the graph."""

from __future__ import annotations

from onnxsmith.exporter.inputs.signature import TorchModel
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.entries import OpCall, Ref
from onnxsmith.exporter.trace.record import Record
from onnxsmith.exporter.trace.schedule import Schedule


def lasting_updates(
    finals: dict[Ref, Ref], model: TorchModel, record: Record, outputs: list[Ref]
) -> dict[Ref, Ref]:
    """Those of the tensors' last values that a caller needs and that no output holds already."""
    updates = {
        old: new
        for old, new in finals.items()
        if new not in outputs and not _is_as_before(old, new)
    }
    if all(old.weight is None for old in updates):
        return updates
    # A buffer that is not saved, and is overwritten before it is read, holds no state.
    calls = Schedule(record).everything([outputs, *updates.values()])
    read = {*outputs, *record.refs_in([call.operands for call in calls])}
    saved = model.state_dict() if isinstance(model, torch.nn.Module) else {}
    return {
        old: new
        for old, new in updates.items()
        if old.weight is None or old in read or old.name in saved
    }


def _is_as_before(old: Ref, new: Ref) -> bool:
    """An embedding clips its rows again on every call, so that write does not count."""
    steps = aten.embedding_renorm, aten.alias, aten.detach, aten.reshape
    while isinstance(new.producer, OpCall) and new.producer.operator.overloadpacket in steps:
        new = new.producer.args[0]
    return new is old
