"""Comparing an exported program with eager PyTorch."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from onnxsmith import ops
from onnxsmith.exporter.capture.session import LOCK
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.signature import named_results
from onnxsmith.exporter.tensors import from_numpy
from onnxsmith.exporter.torch_internals import torch


def verify_program(program: Program, model: Any, file: Path | None) -> None:
    """Raise unless the program, or the `file` that holds it, gives what the model gives."""
    signature = program.assembly.signature
    tensors = [item.example for item in signature.inputs]
    args, kwargs = signature.call_with([tensor.clone() for tensor in tensors])
    with LOCK, torch.no_grad():
        wanted = named_results(model(*args, **kwargs))
    for got, (_, want) in zip(ops.Session(file or program.model).run(program.feeds(tensors)), wanted):
        torch.testing.assert_close(from_numpy(got), want, atol=1e-3, rtol=1e-3, equal_nan=True)
