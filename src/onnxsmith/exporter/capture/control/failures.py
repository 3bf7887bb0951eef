"""Who is to blame when one side of a branch raises."""

from __future__ import annotations

import dis
import traceback
from dataclasses import dataclass

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.exporter.capture.stand_ins import Rejection
from onnxsmith.exporter.torch_internals import FailedCheck, torch
from onnxsmith.exporter.trace.checks import Cause

# The parts of torch whose own `raise` judges the arguments, and not our tensors.
_CHECKING = {"nn", "functional", "distributions", "_higher_order_ops"}


@dataclass
class Failure:
    """How a side ended that no valid input takes, or that cannot be traced."""

    error: Exception
    cause: Cause


def cause_of(error: Exception, rejection: Rejection | None) -> Cause | None:
    """Who would raise this in eager PyTorch too. None if tracing may be to blame."""
    if rejection:
        return Cause.TORCH if rejection.is_conclusive else None
    if isinstance(error, FailedCheck):
        return Cause.TORCH
    earlier = error.__cause__ or error.__context__
    if isinstance(earlier, TypeError | AttributeError | OnnxsmithError):
        return None  # a library has caught what a symbolic size caused, and raised its own error
    if isinstance(error, IndexError | ZeroDivisionError | torch.jit.Error):
        return Cause.MODEL
    frame = list(traceback.walk_tb(error.__traceback__))[-1][0]
    package = frame.f_globals.get("__name__", "").split(".")
    if package[0] == "onnxsmith" or (
        package[0] == "torch" and not _CHECKING.issuperset(package[1:2])
    ):
        return None
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    if isinstance(error, KeyError) and instruction in ("BINARY_SUBSCR", "BINARY_OP"):
        return Cause.MODEL
    return Cause.MODEL if instruction in ("RAISE_VARARGS", "UNPACK_SEQUENCE") else None
