"""Refusing a model whose result depends on its earlier calls, or on Python's random numbers.

A model that changes no Python state and draws nothing needs no test, and that is nearly every one.
The others are run for real, since a cache and a memory look alike until they are read.
"""

from __future__ import annotations

import dis
import random
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType

from onnxsmith.diagnostics import ExportError, Location
from onnxsmith.exporter.capture.control.snapshot import Snapshot, refill
from onnxsmith.exporter.capture.python.randomness import PythonDraws, TorchDraws
from onnxsmith.exporter.inputs.axes import Axes
from onnxsmith.exporter.inputs.signature import Signature, TorchModel, named_results
from onnxsmith.exporter.proxies.tensors import as_tensor
from onnxsmith.exporter.torch_internals import (
    exporting,
    saved_buffers,
    script_parts,
    torch,
    with_autograd,
)
from onnxsmith.sizes import evaluation

Tensors = Sequence[torch.Tensor]

# Code that names one of these may make a generator of its own, which nothing else would show.
ENTROPY = {"default_rng", "RandomState", "Random", "SystemRandom", "urandom", "secrets", "uuid4"}
_FRACTIONS = (1e-12, 1 - 1e-12, *[None] * 10)
_MANY_CALLS = (720_720 * 1000, 720_720 * 1000 - 2)  # a multiple of most periods, and just short


class Repetition:
    """`written` are the tensors that the model changes, and `carried` those the file updates."""

    def __init__(
        self,
        model: TorchModel,
        signature: Signature,
        written: Tensors,
        carried: Tensors,
        uses_autograd: bool,
    ) -> None:
        self._model, self._signature = model, signature
        self._uses_autograd = uses_autograd
        self._example = [item.example for item in signature.inputs]
        self._snapshot = Snapshot([model])
        self._carried = set(map(id, carried))
        self._buffers = saved_buffers(model)
        self._tensors = {id(tensor): (tensor, tensor.detach().clone()) for tensor in written}

    def depends_on_draws(self) -> bool:
        generators = self._snapshot.reached(random.Random)
        try:
            first = self._call(self._example)
            for seed, fraction in enumerate(_FRACTIONS, 1):
                self._reset(keeping_generators=True)
                draws = PythonDraws(seed, fraction)
                with draws.forcing(generators):
                    if _differ(first, self._call(self._example, draws)):
                        return True
            return False
        finally:
            self._reset()

    def depends_on_history(self, axes: Axes) -> bool:
        try:
            for inputs in self._later_inputs(axes):
                self._reset()
                fresh = self._call(inputs)
                self._reset()
                self._call(self._example)
                if _differ(fresh, self._call(inputs)):
                    return True
            return self._reads_a_counter()
        finally:
            self._reset()

    def _reads_a_counter(self) -> bool:
        """Wind each number that grows with every call far ahead, as after a warm-up."""
        self._reset()
        fresh = self._call(self._example)
        once = {id(container): new for container, new in self._snapshot.changes()}
        if _differ(fresh, self._call(self._example)):
            return True
        for container, twice in self._snapshot.changes():
            before = once.get(id(container), [])
            steps = {
                position: b - a
                for position, (a, b) in enumerate(zip(before, twice))
                if type(a) is int and type(b) is int and a != b
            }
            for calls in _MANY_CALLS if steps and len(before) == len(twice) else ():
                later = [steps[i] * calls if i in steps else x for i, x in enumerate(twice)]
                refill(container, later)
                if any(_differ(fresh, self._call(self._example)) for _ in range(2)):
                    return True
        return False

    def _later_inputs(self, axes: Axes) -> Iterator[Tensors]:
        other = [_other_values(tensor) for tensor in self._example]
        yield other
        if axes.example:
            doubled = evaluation.at({symbol: 2 * size for symbol, size in axes.example.items()})
            shapes = [[evaluation.size(dim, doubled) for dim in dims] for dims in axes.dims]
            yield list(map(_tiled, other, shapes))

    def _call(self, inputs: Tensors, draws: PythonDraws | None = None) -> Tensors | None:
        """The results, or None if the model rejects the call."""
        args, kwargs = self._signature.call_with([x.detach().clone() for x in inputs])
        with exporting():
            try:
                with (
                    (draws or PythonDraws()).installed(),
                    TorchDraws(),
                    with_autograd(self._uses_autograd),
                ):
                    results = named_results(self._model(*args, **kwargs))
                return [as_tensor(value).clone() for _, value in results]
            except Exception:
                return None
            finally:
                self._restore_tensors(self._carried)
                for held, key, old in self._buffers:
                    if id(old) in self._carried:
                        held[key] = old

    def _reset(self, keeping_generators: bool = False) -> None:
        self._snapshot.undo(keeping_generators)
        with exporting():
            self._restore_tensors(self._tensors)

    def _restore_tensors(self, ids: Iterable[int]) -> None:
        for tensor, saved in (self._tensors[each] for each in ids if each in self._tensors):
            if tensor.shape != saved.shape:
                tensor.resize_(saved.shape)
            tensor.copy_(saved)


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Whole numbers keep their range, as they may be indices."""
    moved = tensor.detach().flatten().roll(1).reshape(tensor.shape)
    return moved * 0.75 + 0.125 if tensor.is_floating_point() else moved


def _tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    if not tensor.numel():
        return tensor.new_zeros([max(size, 0) for size in shape])
    for axis, size in enumerate(shape):
        places = torch.arange(max(size, 0), device=tensor.device) % max(tensor.shape[axis], 1)
        tensor = tensor.index_select(axis, places)
    return tensor


def _differ(first: Tensors | None, second: Tensors | None) -> bool:
    if first is None or second is None:
        return False
    return len(first) != len(second) or not all(map(_agree, first, second))


def _agree(a: torch.Tensor, b: torch.Tensor) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if not a.is_floating_point() or not a.numel():
        return torch.equal(a, b)
    # A table that was built at another length may be rounded in another way.
    slack = 4 * torch.finfo(a.dtype).eps * float(a.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(a, b, rtol=0, atol=slack, equal_nan=True)


def line_naming(names: set[str], codes: Iterable[CodeType]) -> Location | None:
    """Where the model's code assigns to one of the names, or else first reads one."""
    uses = [
        (not step.opname.startswith("STORE"), code.co_filename, step.positions.lineno)
        for code in codes
        if code.co_name != "__init__" and not names.isdisjoint(code.co_names + code.co_freevars)
        for step in dis.get_instructions(code)
        if step.opcode not in dis.hasconst and step.argval in names
        if step.positions and step.positions.lineno
    ]
    return Location(*min(uses)[1:]) if uses else None


def random_result(location: Location | None) -> ExportError:
    return ExportError(
        "python-random",
        "the result depends on random numbers from Python or NumPy, which a file cannot draw",
        location=location,
        fix="draw them with torch, or pass them as an input",
    )


def hidden_state(model: TorchModel, names: set[str], location: Location | None) -> ExportError:
    fix = "take the state as an input and return it, or keep it in a buffer of fixed shape"
    if isinstance(model, torch.jit.ScriptModule):  # whose code its user may be unable to change
        fix = "wrap it in a module that sets these attributes from inputs and returns them"
        if parts := [name for name in script_parts(model) if name != "forward"]:
            fix += f", or export a part that takes or resets the state: {', '.join(parts[:8])}"
    where = f" in {', '.join(sorted(names)[:5])}" if names else ""
    return ExportError(
        "hidden-state",
        f"the model keeps state{where}, so a later call gives another result than the first",
        location=location,
        fix=fix,
    )
