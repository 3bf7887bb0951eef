"""Sending the calls that a library makes to `torch.onnx.export` through `onnxsmith.export`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from onnxsmith import diagnostics
from onnxsmith.exporter.api import export
from onnxsmith.exporter.program import Program
from onnxsmith.exporter.torch_internals import patched, torch


@contextmanager
def replace_torch_onnx(**options: object) -> Iterator[list[Program]]:
    """Make `torch.onnx.export` be `onnxsmith.export` within the block, in every thread.

    `options` go to each export, in place of the caller's own of those names. The list that the
    block gets gathers the programs, which most libraries do not hand back.
    """
    programs: list[Program] = []
    ours: Callable[..., Program] = export

    @functools.wraps(torch.onnx.export)  # libraries read its signature to choose their arguments
    def replacement(*args: object, **given: object) -> Program:
        programs.append(program := ours(*args, **given | options))
        return program

    with patched(torch.onnx, "export", replacement):
        yield programs
    if not programs:
        diagnostics.report(
            "nothing-replaced",
            "nothing called torch.onnx.export, so no file from this block is onnxsmith's",
            level=diagnostics.Level.WARNING,
            fix="call onnxsmith.export yourself",
        )
