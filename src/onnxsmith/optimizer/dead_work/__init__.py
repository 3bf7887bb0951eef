"""Skipping work that no output depends on: rows that are not read, and padding."""

from onnxsmith.optimizer.dead_work.outputs import keep_outputs, positions_of
from onnxsmith.optimizer.dead_work.passes import DeadWork

__all__ = ["SKIP_PADDING_SINCE", "DeadWork", "keep_outputs", "positions_of"]

# The analysis knows the operators as they are from this opset on.
SKIP_PADDING_SINCE = 13
