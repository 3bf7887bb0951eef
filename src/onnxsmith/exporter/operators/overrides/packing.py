"""Packed sequences. A recurrent layer pads its input again, and runs with the true lengths."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from onnxsmith.exporter.operators.nn.recurrent import KINDS
from onnxsmith.exporter.operators.registry import aten, decomposes
from onnxsmith.exporter.operators.tracing import Tracing, overrides
from onnxsmith.exporter.torch_internals import Tensor, pad_packed_sequence, torch


def _running(counts: Tensor, length: int) -> Tensor:
    """A row for each count, in which so many of `length` flags are set."""
    return torch.arange(length) < counts[:, None]


@decomposes(aten._pack_padded_sequence)
def pack(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    running = _running(lengths, x.shape[0]).T
    batch_sizes = running.sum(1)
    return x[running], batch_sizes[batch_sizes > 0]


def _padded(data: Tensor, batch_sizes: Tensor, batch: int, fill: float) -> tuple[Tensor, Tensor]:
    """The sequences, time first, and where they are still running."""
    running = _running(batch_sizes, batch)
    rows = (batch_sizes.cumsum(0) - batch_sizes)[:, None] + torch.arange(batch)
    filled = torch.cat([data, data.new_full((1, *data.shape[1:]), fill)])
    return filled[torch.where(running, rows, -1)], running


@decomposes(aten._pad_packed_sequence)
def pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, fill: float, steps: int | None
) -> tuple[Tensor, Tensor]:
    batch = torch.sym_int(batch_sizes[0].item())
    if steps is not None and not (isinstance(steps, int) and steps <= 0):
        batch_sizes = torch.nn.functional.pad(batch_sizes, (0, steps - batch_sizes.shape[0]))
    x, running = _padded(data, batch_sizes, batch, fill)
    return x.transpose(0, 1) if batch_first else x, running.sum(0)


@overrides(pad_packed_sequence)
def _pad_to_dynamic_length(tracer: Tracing, function: object, *args: Any) -> tuple[Tensor, Tensor]:
    with tracer.tracing():
        return pad(*args)


def _state(name: str, parts: list[Tensor]) -> Tensor | list[Tensor]:
    return parts if name == "lstm" else parts[0]


def _run_padded(
    name: str, lengths: Tensor, x: Tensor, state: list[Tensor], *settings: object
) -> list[Tensor]:
    data, batch_sizes = aten._pack_padded_sequence(x, lengths, False)
    data, *state = getattr(aten, name).data(data, batch_sizes, _state(name, state), *settings)
    return [aten._pad_packed_sequence(data, batch_sizes, False, 0.0, len(x))[0], *state]


@functools.cache
def _library() -> torch.library.Library:
    """Torch has no operator for a padded batch with lengths, which is what ONNX's take."""
    library = torch.library.Library("onnxsmith", "FRAGMENT")
    library.define(
        "padded_rnn(str name, Tensor lengths, Tensor x, Tensor[] state, Tensor[] weights, bool "
        "has_biases, int depth, float dropout, bool train, bool bidirectional) -> Tensor[]",
        tags=[torch.Tag.nondeterministic_seeded],
    )
    library.impl("padded_rnn", _run_padded, "CPU")
    library.impl("padded_rnn", _sizes_of_run, "Meta")
    return library


def _sizes_of_run(
    name: str, lengths: Tensor, x: Tensor, state: list[Tensor], *settings: object
) -> list[Tensor]:
    width = state[0].shape[2] * (2 if settings[-1] else 1)  # the last setting is `bidirectional`
    return [x.new_empty(*x.shape[:2], width), *(part.new_empty(part.shape) for part in state)]


def _packed_layers(
    name: str,
    data: Tensor,
    batch_sizes: Tensor,
    state: Tensor | Sequence[Tensor],
    *settings: object,
) -> tuple[Tensor, ...]:
    _library()
    state = [state] if isinstance(state, torch.Tensor) else list(state)
    x, running = _padded(data, batch_sizes, state[0].shape[1], 0)
    x, *state = torch.ops.onnxsmith.padded_rnn(name, running.sum(0), x, state, *settings)
    return x[running], *state


for _name in KINDS:
    decomposes(getattr(aten, _name).data)(functools.partial(_packed_layers, _name))
