"""What a model's inner values are like on calibration data.

The graph is run a stretch at a time, on all calls. Only one stretch's weights and statistics are
in memory at once, and the values that later stretches read wait on disk.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import numpy as np

from onnxsmith import diagnostics, ir
from onnxsmith.diagnostics import OnnxsmithError, VerificationError
from onnxsmith.ir import DataType, Model, Node, Value
from onnxsmith.ir.tensors import Array
from onnxsmith.quantize.shelf import Shelf
from onnxsmith.targets import Target
from onnxsmith.verifier.trials import Feeds

_MOST_SAMPLES = 6144
_STRETCH_BYTES = 160 << 20
_MOST_WATCHED = 24  # in a stretch, as one call's worth of each is in memory

Values = dict[int, Array]  # by the id of each value, which is what can go on a shelf


class Statistics:
    """Those of each channel of one value. Rows that are not finite are left out."""

    def __init__(self, axis: int, sample_per_call: int) -> None:
        self.axis, self._sample_per_call = axis, sample_per_call
        self.low: Array = np.zeros(1, np.float32)
        self.high: Array = np.zeros(1, np.float32)
        self._total: Array = np.zeros(1)
        self.count = 0
        self._samples: list[Array] = []
        self._random = np.random.default_rng(0)

    def add(self, array: Array) -> None:
        axis, width = self.axis % array.ndim, array.shape[self.axis]
        others = tuple(other for other in range(array.ndim) if other != axis)
        with np.errstate(all="ignore"):
            total = array.sum(others, np.float32)
        if not np.isfinite(total).all():
            rows = np.moveaxis(array, axis, -1).reshape(-1, width)
            array, axis, others = rows[np.isfinite(rows).all(1)], 1, (0,)
            total = array.sum(0, np.float64)
        self.low = np.minimum(self.low, array.min(others, initial=0))
        self.high = np.maximum(self.high, array.max(others, initial=0))
        self._total = self._total + total
        self.count += array.size // width
        if array.size:
            rows = np.atleast_2d(np.moveaxis(array, axis, -1))
            chosen = self._random.permutation(rows.size // width)[: self._sample_per_call]
            self._samples.append(rows[np.unravel_index(np.sort(chosen), rows.shape[:-1])])

    @property
    def mean(self) -> Array:
        return (self._total / max(self.count, 1)).astype(np.float32)

    def take_samples(self) -> Array:
        """Some of the rows. They are given once, and then forgotten."""
        samples, self._samples = self._samples, []
        return np.concatenate(samples or [np.zeros((1, len(self.low)))], dtype=np.float32)


def observe(
    model: Model,
    calls: Sequence[Feeds],
    matrices: Mapping[Value, int],
    images: Collection[Value],
    target: Target,
) -> Iterator[tuple[Value, Statistics]]:
    """The statistics of values of the main graph.

    `matrices` gives the size of the last axis of some. The channels of `images` are on axis 1.
    """
    watched = [*matrices, *images]
    nodes = _needed(model, watched)
    last_reader = {value: node for node in nodes for value in _read_by(node)}
    live = [value for value in model.graph.inputs if all(value.name in call for call in calls)]
    shelf = Shelf()
    waiting = [shelf.put({id(x): call[x.name or ""] for x in live}) for call in calls]
    sample_per_call = -(-_MOST_SAMPLES // len(calls))
    stretches = list(_stretches(nodes, matrices, images))
    for number, stretch in enumerate(stretches):
        made = [value for node in stretch for value in node.outputs]
        new = made if number else [*live, *made]
        found = [(x, Statistics(-1, sample_per_call)) for x in new if x in matrices]
        found += [(x, Statistics(1, -(-sample_per_call // 3))) for x in new if x in images]
        done = set(stretch)
        later = [x for x in (*live, *made) if x in last_reader and last_reader[x] not in done]
        outputs = [x for x in made if x in matrices or x in images or x in later]
        with diagnostics.stage(f"calibrate, part {number + 1} of {len(stretches)}"):
            run, shelf = _runner(model, live, outputs, waiting[0](), target), Shelf()
            tell = diagnostics.progress()
            for position, read in enumerate(waiting):
                tell(f"call {position + 1} of {len(waiting)}")
                values = _run_call(run, read())
                for value, statistics in found:
                    statistics.add(values[id(value)])
                waiting[position] = shelf.put({id(x): values[id(x)] for x in later})
            del run, values
            while found:
                yield found.pop(0)
        live = later


def _read_by(node: Node) -> list[Value]:
    captured = [value for graph in node.subgraphs for value in graph.captured()]
    return [value for value in (*node.inputs, *captured) if value is not None]


def _needed(model: Model, watched: Sequence[Value]) -> list[Node]:
    wanted, nodes = set(watched), []
    for node in reversed(model.graph):
        if not wanted.isdisjoint(node.outputs):
            nodes.append(node)
            wanted.update(_read_by(node))
    return nodes[::-1]


def _stretches(
    nodes: Sequence[Node], matrices: Mapping[Value, int], images: Collection[Value]
) -> Iterator[list[Node]]:
    """Each ends at a watched value. There is one at least, even if only inputs are watched."""
    stretch: list[Node] = []
    size = count = 0
    for node in nodes:
        stretch.append(node)
        size += sum(x.const_value.nbytes for x in _read_by(node) if x.const_value is not None)
        size += sum(4 * _MOST_SAMPLES * matrices.get(x, 0) for x in node.outputs)
        if any(x in matrices or x in images for x in node.outputs):
            count += 1
            if size > _STRETCH_BYTES or count == _MOST_WATCHED:
                yield stretch
                stretch, size, count = [], 0, 0
    if stretch or not nodes:
        yield stretch


def _runner(
    model: Model, inputs: list[Value], outputs: list[Value], example: Values, target: Target
) -> Callable[[Values], Values]:
    """The function that adds `outputs` to the values of one call."""
    if not outputs:
        return lambda values: values
    part = ir.extract(model, inputs, outputs)
    for number, (value, copy) in enumerate(zip(inputs, part.graph.inputs)):
        copy.name, copy.default = f"calibration input {number}", None
        if value.producer() is not None and isinstance(array := example[id(value)], np.ndarray):
            copy.dtype, copy.shape = DataType.from_numpy(array.dtype), (None,) * array.ndim
    names = {id(value): copy.name or "" for value, copy in zip(inputs, part.graph.inputs)}
    session = target.open_session(part)

    def run(values: Values) -> Values:
        results = session.run({name: values[key] for key, name in names.items()})
        return values | dict(zip(map(id, outputs), results))

    return run


def _run_call(run: Callable[[Values], Values], values: Values) -> Values:
    try:
        return run(values)
    except OnnxsmithError as error:
        message = (
            f"the model fails on a call of the calibration data: {error.diagnostics[0].message}"
        )
        raise VerificationError("bad-calibration", message) from None
