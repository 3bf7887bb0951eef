"""Skipping work that no output depends on: rows that are not read, and padding."""

from onnxsmith.optimizer.dead_work.outputs import keep_outputs, positions_of
from onnxsmith.optimizer.dead_work.passes import DeadWork

__all__ = ["DeadWork", "keep_outputs", "positions_of"]
