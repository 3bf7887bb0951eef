"""TorchScript graphs, interpreted over traced tensors and symbolic numbers.

TorchScript's own executor freezes sizes and reads tensors' memory, so it is given neither.

From the bottom up: `native` reads what lies in C++, and `objects` mirrors it in Python. `numbers`,
`containers` and `tensors` are the built-in operations, which `operations` picks from. `graphs`
turns a graph into statements, which `control_flow` and `interpreter` run. `patches` sends each call
there, and `state` shows the modules' attributes to snapshots.
"""

from onnxsmith.exporter.capture.torchscript.patches import interpreting

__all__ = ["interpreting"]
