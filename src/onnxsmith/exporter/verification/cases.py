"""One set of inputs to check."""

from __future__ import annotations

from typing import NamedTuple

from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.trace.entries import Ref
from onnxsmith.exporter.trace.interpreter import Interpreter
from onnxsmith.exporter.trace.result import Trace
from onnxsmith.exporter.verification.sizes import Sizes


class Case(NamedTuple):
    label: str
    tensors: list[torch.Tensor]
    sizes: Sizes


def inputs_of(trace: Trace, case: Case) -> dict[Ref, torch.Tensor]:
    return dict(zip(trace.inputs, [tensor.detach().cpu() for tensor in case.tensors]))


def replay_of(trace: Trace, case: Case) -> Interpreter:
    replay = Interpreter(trace.record, inputs_of(trace, case), case.sizes)
    for loop, given in trace.trips.items():
        replay.enter(loop, given)
    return replay


def label_of(sizes: Sizes, remark: str = "") -> str:
    shown = ", ".join(f"{symbol}={size}" for symbol, size in sizes.items())
    return f"{remark} ({shown})" if remark and shown else remark or shown
