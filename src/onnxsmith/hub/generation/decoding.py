"""Running the graphs of an exported folder a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from onnxsmith import ops
from onnxsmith.hub.layout import Graphs, find_graphs
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.decoding import Stepper

_optimized_session = partial(ops.Session, optimize=True)


class Decoding(Stepper):
    """One batch on its way through the graphs of a folder."""

    def __init__(
        self,
        place: Path | Graphs,
        inputs: Mapping[str, Array],
        load: Callable[[Path], ops.Session] = _optimized_session,
    ) -> None:
        graphs = place if isinstance(place, Graphs) else find_graphs(place)
        super().__init__([load(file) for file in graphs.files], inputs)
