"""The example call as a `Signature`, under the names and dynamic numbers that the user gave."""

from __future__ import annotations

from collections.abc import Sequence

from onnxsmith.exporter.inputs.dynamic_shapes import dynamic_numbers
from onnxsmith.exporter.inputs.models import Source
from onnxsmith.exporter.inputs.signature import Signature, bad_call, unique_names
from onnxsmith.exporter.torch_internals import torch


def named_signature(
    source: Source, input_names: Sequence[str] | None, dynamic_shapes: object
) -> tuple[Signature, dict[str, str]]:
    """The signature, and the new name of each weight that `input_names` reaches.

    As in torch.onnx, the names after those of the inputs go to the state dict, in its order.
    """
    unnamed = Signature(*source)
    numbers = [] if dynamic_shapes is None else dynamic_numbers(unnamed, dynamic_shapes)
    if not input_names and not numbers:
        return unnamed, {}
    names, count = list(input_names or ()), len(unnamed.inputs) + len(numbers)
    signature = Signature(*source, names[:count], numbers)
    if len(names) <= count:
        return signature, {}
    weights = _weights_of(source.model)
    if len(names) > count + len(weights):
        raise bad_call(
            f"input_names has {len(names)} names for {count} tensor inputs "
            f"and {len(weights)} weights"
        )
    renamed = unique_names(names[count:], weights, "input_names", names[:count])
    return signature, dict(zip(weights, renamed))


def _weights_of(model: object) -> list[str]:
    """The keys of the state dict. A tied weight counts once."""
    state = model.state_dict(keep_vars=True) if isinstance(model, torch.nn.Module) else {}
    first: dict[int, str] = {}
    for name, tensor in state.items():
        if isinstance(tensor, torch.Tensor):
            first.setdefault(id(tensor), name)
    return list(first.values())
