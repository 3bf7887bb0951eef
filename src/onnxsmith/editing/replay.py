"""What an edited model should give, found by running its source and editing the arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxsmith import ops
from onnxsmith.diagnostics import Verification
from onnxsmith.editing.checking import GivenInputs, check, loaded, showing
from onnxsmith.editing.following import Freed
from onnxsmith.editing.interface import Pin, cast_output
from onnxsmith.editing.sources import refusal
from onnxsmith.ir import DataType, Model, Value, dims
from onnxsmith.ir.tensors import Array
from onnxsmith.verifier.comparison import InputSets, given_inputs, input_sets
from onnxsmith.verifier.inputs import generate_inputs
from onnxsmith.verifier.running import fits_default_session
from onnxsmith.verifier.steps import Steps
from onnxsmith.verifier.tolerance import Tolerance
from onnxsmith.verifier.trials import Cut, Expected, Feeds, Inside, Probed

_EXPORT_AGAIN = "export the model again, with {} in dynamic_shapes"


@dataclass
class Replay:
    """`uncut` is the result before it was cut and renamed. Trials feed that model's inputs.

    `inputs` and `outputs` are the names in `source` of the result's inputs and outputs.
    """

    source: Model
    uncut: Model
    result: Model
    inputs: list[str]
    outputs: list[str]
    pins: Mapping[str, Pin]
    freed: Freed

    def __post_init__(self) -> None:
        self._declared = {value.name or "": value for value in self.uncut.graph.inputs}
        self._dtypes = {value.name: value.dtype for value in self.source.graph.inputs}
        self._cuts = [name for name in self.inputs if name not in self._declared]
        self._shown = [*self.outputs, *self._cuts]
        optimize = fits_default_session(self.source)
        self._theirs = loaded(showing(self.source, self._shown), optimize, "the source")
        self._ours = loaded(self.result, optimize, "the result")

    def verify(self, given: GivenInputs | None, tolerance: Tolerance) -> Verification:
        ops.infer_shapes(self.uncut)
        axes = {str(dim) for value in self._declared.values() for dim in value.shape or ()}
        sizes = {name: size for name, size in self.freed.sizes.items() if name in axes}
        if given is None:
            inputs = input_sets([self.uncut], sizes)
        else:
            sets = given_inputs(self.source, given)
            inputs = InputSets([(label, self._narrowed(feeds)) for label, feeds in sets], None, [])
        verification = self._check(inputs, self._run_source, tolerance, self._probe)
        if not verification.mismatch and not verification.unverified:
            for axis in sizes:
                verify = self._verify_smaller if axis in self.freed.bounded else self._verify_larger
                verify(axis, sizes, tolerance, verification)
        return verification

    def _verify_smaller(
        self, axis: str, sizes: dict[str, int], tolerance: Tolerance, verification: Verification
    ) -> None:
        """A model that masks its padding, or is causal, can be run on a padded shorter input."""
        for size in sorted({1, sizes[axis] // 2, sizes[axis] - 1}):
            sets = generate_inputs(self.uncut, sizes | {axis: size})
            padded = functools.partial(self._run_padded, axis, size)
            if not (found := self._check(InputSets(sets, 1, []), padded, tolerance)):
                message = (
                    f"the graph holds the size of {axis}, and nothing shows it right at "
                    f"{axis}={size}: the source gives another result for that input, padded"
                )
                raise refusal(message, _EXPORT_AGAIN.format(axis))
            verification.trials += found.compared

    def _verify_larger(
        self, axis: str, sizes: dict[str, int], tolerance: Tolerance, verification: Verification
    ) -> None:
        """The source takes one size only. Along a batch, it can be run on each part of a larger."""
        parts = 3 if sizes[axis] == 1 else 2
        larger = f"{axis}={parts * sizes[axis]}"
        sets = generate_inputs(self.uncut, sizes | {axis: parts * sizes[axis]})
        in_parts = functools.partial(self._run_in_parts, axis, parts)
        found = self._check(InputSets(sets, 1, []), in_parts, tolerance)
        fix = _EXPORT_AGAIN.format(axis)
        if found:
            verification.trials += found.compared
        elif found.mismatch and found.mismatch.failure:
            message = f"the graph is built for one size; with {larger}, {found.mismatch.failure}"
            raise refusal(message, fix)
        elif axis in self.freed.held:
            message = f"the graph holds the size of {axis}, and nothing shows it right at {larger}"
            raise refusal(message, fix)
        else:
            verification.gaps.append(
                f"{axis} is no batch axis, so the source has no answer for {larger} to compare with"
            )

    def _check(
        self,
        inputs: InputSets,
        run_source: Callable[[Feeds], list[Array]],
        tolerance: Tolerance,
        inside: Inside | None = None,
    ) -> Verification:
        def reference(feeds: Feeds) -> list[Array]:
            return [*map(_as_declared, run_source(feeds), self.result.graph.outputs)]

        def candidate(feeds: Feeds) -> Sequence[Array]:
            return self._ours.run(self._result_feeds(run_source, feeds))

        return check(inputs, reference, candidate, self._ours, tolerance, inside)

    def _probe(self, expected: Expected, cut: Cut) -> Probed | None:
        return self._steps.probe(expected, cut)

    @functools.cached_property
    def _steps(self) -> Steps:
        """The runtime fuses the two graphs differently, which a quantizer's rounding magnifies."""
        source = ops.infer_shapes(showing(self.source, self.outputs))
        source.graph.outputs = source.graph.outputs[-len(self.outputs) :]
        for position, value in enumerate(self.result.graph.outputs):
            if value.dtype and source.graph.outputs[position].dtype:
                cast_output(source, position, value.dtype)
        result_feeds = functools.partial(self._result_feeds, self._run_source)
        return Steps(source, self.result, self._ours.optimize, self._source_feeds, result_feeds)

    def _result_feeds(self, run_source: Callable[[Feeds], list[Array]], feeds: Feeds) -> Feeds:
        inner = run_source(feeds)[len(self.outputs) :] if self._cuts else []
        known = {**feeds, **dict(zip(self._cuts, inner))}
        pairs = zip(self.inputs, self.result.graph.inputs)
        return {new.name or "": known[old] for old, new in pairs if old in known}

    def _narrowed(self, feeds: Feeds) -> Feeds:
        """Inputs of the source as the edited model takes them."""
        known = self._declared
        return {name: _as_declared(x, known[name]) for name, x in feeds.items() if name in known}

    def _run_source(self, feeds: Feeds) -> list[Array]:
        """The values that are the result's outputs, and then those that it was cut at."""
        return self._theirs.run_fixed(self._source_feeds(feeds))[-len(self._shown) :]

    def _source_feeds(self, feeds: Feeds) -> Feeds:
        given = {name: _as_type(array, self._dtypes[name]) for name, array in feeds.items()}
        sizes = {
            dim: size
            for name, array in feeds.items()
            for dim, size in zip(self._declared[name].shape or (), getattr(array, "shape", ()))
        }
        for name, pin in self.pins.items():
            shape = [dim if isinstance(dim, int) else sizes[dim] for dim in pin.shape]
            given[name] = np.broadcast_to(pin.array, shape)
        return given

    def _run_in_parts(self, axis: str, parts: int, feeds: Feeds) -> list[Array]:
        def part(name: str, number: int) -> Array:
            array = feeds[name]
            for position in _positions(self._declared[name], axis):
                array = np.split(array, parts, position)[number]
            return array

        runs = [self._run_source({name: part(name, n) for name in feeds}) for n in range(parts)]
        return [*map(functools.partial(_joined, axis), zip(*runs), self._ends())]

    def _run_padded(self, axis: str, size: int, feeds: Feeds) -> list[Array]:
        """Zeros follow the inputs along `axis`, and are cut from the results."""
        missing = self.freed.sizes[axis] - size

        def padded(array: Array, value: Value) -> Array:
            if not (positions := _positions(value, axis)):
                return array
            return np.pad(array, [(0, missing * (n in positions)) for n in range(array.ndim)])

        def cropped(array: Array, value: Value) -> Array:
            for position in _positions(value, axis):
                array = array.take(range(array.shape[position] - missing), position)
            return array

        results = self._run_source({k: padded(x, self._declared[k]) for k, x in feeds.items()})
        return [*map(cropped, results, self._ends())]

    def _ends(self) -> list[Value]:
        """The result's values for what `_run_source` returns."""
        cuts = [x for old, x in zip(self.inputs, self.result.graph.inputs) if old in self._cuts]
        return [*self.result.graph.outputs, *cuts]


def _positions(value: Value, axis: str) -> list[int]:
    names = ([symbol.name for symbol in dims.symbols_of(dim)] for dim in value.shape or ())
    return [position for position, own in enumerate(names) if axis in own]


def _joined(axis: str, parts: Sequence[Array], value: Value) -> Array:
    if not isinstance(parts[0], np.ndarray) or not parts[0].ndim:
        return parts[0]
    unknown = [n for n, d in enumerate(value.shape or [None]) if getattr(d, "anonymous", d is None)]
    positions = _positions(value, axis) or unknown
    return np.concatenate(parts, positions[0]) if positions else parts[0]


def _as_declared(array: Array, value: Value) -> Array:
    return _as_type(array, value.dtype)


def _as_type(array: Array, dtype: DataType | None) -> Array:
    if dtype is None or not isinstance(array, np.ndarray):
        return array
    with np.errstate(all="ignore"):
        return array.astype(dtype.numpy(), copy=False)
