"""A method's calls become a part: its example, and the axes in which the calls differ."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from onnxsmith.diagnostics import HubError
from onnxsmith.hub.diffusers.methods import VAE, Call, Method, TextEncoder
from onnxsmith.hub.layout import MODEL
from onnxsmith.hub.parts import BATCH, SEQUENCE, Example, Part, Tensors

_TIMESTEP, _TEXT = "timestep", "encoder_hidden_states"


def part_for(method: Method, calls: Sequence[Call]) -> tuple[Part, Tensors]:
    """The part, and inputs of other sizes to check it on."""
    _require_alike(method, calls)
    function = functools.partial(method.run, calls[0].arguments)
    inputs = [method.inputs(call.arguments) for call in calls]
    # Some schedulers count in integers and some do not, and users change the scheduler.
    if _TIMESTEP in inputs[0] and _takes_float_steps(method, calls[0]):
        inputs = [_with_float_steps(x) for x in inputs]
    example = Example(inputs[0], _dynamic_axes(method, inputs))
    return Part(f"{method.folder}/{MODEL}", method.model, function, example), inputs[-1]


def output_labels(method: Method, call: Call) -> dict[str, dict[int, str]]:
    """The VAE's sizes as formulas with spaces, from which optimum allocates buffers on a GPU."""
    if method.component != VAE:
        return {}
    [(name, output)] = method.outputs(call.result).items()
    given = method.inputs(call.arguments)[method.first_input]
    if (given.ndim, output.ndim) != (4, 4):
        return {}
    labels = {}
    for axis, side in ((2, "height"), (3, "width")):
        old, new = given.shape[axis], output.shape[axis]
        labels[axis] = f"{new // old} * {side}" if new >= old else f"{side} // {old // new}"
    return {name: labels}


def _require_alike(method: Method, calls: Sequence[Call]) -> None:
    """One graph must serve all calls."""

    def form(call: Call) -> dict[str, object]:
        ranks = {name: x.ndim for name, x in method.inputs(call.arguments).items()}
        return method.settings(call.arguments) | ranks

    first, *others = map(form, calls)
    for other in others:
        if changed := [name for name in first | other if first.get(name) != other.get(name)]:
            raise HubError(
                "model-unsupported",
                f"no one graph serves as the pipeline's {method.folder}: its argument "
                f"{changed[0]} changes from call to call, other than as a tensor's values or sizes",
                fix="call onnxsmith.export on a module that computes it from tensors",
            )


def _with_float_steps(inputs: Tensors) -> Tensors:
    return inputs | {_TIMESTEP: inputs[_TIMESTEP].float()}


def _takes_float_steps(method: Method, call: Call) -> bool:
    inputs = method.inputs(call.arguments)
    if inputs[_TIMESTEP].dtype == torch.float32:
        return True
    try:
        with torch.no_grad():
            method.run(call.arguments, _with_float_steps(inputs))
    except (RuntimeError, IndexError):  # it looks the step up in a table
        return False
    return True


def _dynamic_axes(method: Method, calls: Sequence[Tensors]) -> dict[str, dict[int, str]]:
    """Axes that have the same size in each call share a name."""
    labels: dict[tuple[int, ...], str] = {}
    axes: dict[str, dict[int, str]] = {}
    for name, tensor in calls[0].items():
        axes[name] = {}
        for axis, sizes in enumerate(zip(*(call[name].shape for call in calls))):
            # A pipeline may pad each text to one length, which the models do not need.
            is_text = isinstance(method, TextEncoder) or (name == _TEXT and tensor.ndim == 3)
            if is_text and axis == 1:
                axes[name][axis] = labels.setdefault(sizes, SEQUENCE)
            elif len(set(sizes)) > 1:
                label = _label(name, axis, tensor.ndim, is_first=name == method.first_input)
                axes[name][axis] = labels.setdefault(sizes, label)
            elif axis == 1 and "mask" in name and sizes in labels:
                axes[name][axis] = labels[sizes]
    return axes


def _label(name: str, axis: int, rank: int, is_first: bool) -> str:
    known = {3: (BATCH, "image_sequence_length"), 4: (BATCH, "channels", "height", "width")}
    names = known.get(rank, (BATCH,)) if is_first else ()
    return names[axis] if axis < len(names) else f"{name.replace('.', '_')}_{axis}"
