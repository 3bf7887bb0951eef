"""The entries of a trace: pure operations on tensors that never change.

Entries form a graph through their refs. A region lists only its parameters and its results: the
schedule works out which entries must run inside it, and which can run before it.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, TypeVar

from onnxsmith.exporter.tensors import DATA_TYPES
from onnxsmith.exporter.torch_internals import OpOverload, schema_of, torch
from onnxsmith.ir import Dim, Origin, TensorType
from onnxsmith.ops import Op
from onnxsmith.sizes.scalars import Condition, Datum, Truth

Value = TypeVar("Value")


@dataclass(frozen=True, eq=False)
class Meta:
    """All that is known of a tensor without its data. Equal ones are one object.

    A sequence of tensors has no `dims`. It has the sizes of its `items`, or None where they differ.
    """

    dtype: torch.dtype
    dims: tuple[Dim, ...]
    strides: tuple[Dim, ...]
    items: tuple[Dim | None, ...] | None = None

    @property
    def is_sequence(self) -> bool:
        return self.items is not None

    def __str__(self) -> str:
        if self.items is not None:
            return f"a list of {TensorType(DATA_TYPES.get(self.dtype), self.items)}"
        return str(TensorType(DATA_TYPES.get(self.dtype), self.dims))


@dataclass(eq=False, slots=True)
class Ref:
    """One tensor that never changes: a result of `producer`, a weight or an input."""

    meta: Meta
    producer: Entry | None = None
    index: int = 0
    weight: torch.Tensor | None = None
    name: str | None = None
    constant: bool = False  # no input and no randomness reaches it

    def __repr__(self) -> str:
        return f"{self.name or 'tensor'}: {self.meta}"


@dataclass(frozen=True)
class Item(Datum):
    """The one element of a tensor, as a Python number."""

    ref: Ref

    @staticmethod
    def of(ref: Ref) -> Item:
        return Item("item", (), ref)


@dataclass(eq=False, slots=True, repr=False, kw_only=True)
class Entry:
    """`Record.add` gives it its `serial` and its `outputs`."""

    origin: Origin
    serial: int = -1  # larger than that of each entry that it depends on
    outputs: tuple[Ref | None, ...] = ()
    refusal: Exception | None = None  # why it has no ONNX form, which matters only if it is used

    @property
    def operands(self) -> tuple[object, ...]:
        """All that it reads, the results of its regions too, nested. See `Record.reads`."""
        return ()

    @property
    def is_random(self) -> bool:
        return False

    @property
    def results(self) -> tuple[Ref, ...]:
        """The outputs that are tensors."""
        return tuple(filter(None, self.outputs))


@dataclass(eq=False, slots=True, repr=False)
class OpCall(Entry):
    """A call of a torch operator. Lists are tuples, tensors are refs, numbers may be symbolic."""

    operator: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def operands(self) -> tuple[object, ...]:
        return self.args, self.kwargs

    @property
    def is_random(self) -> bool:
        return draws(self.operator, self.args, self.kwargs)

    def __repr__(self) -> str:
        return f"{self.operator}{self.args}"


@dataclass(eq=False, slots=True, repr=False)
class OnnxNode(Entry):
    """An ONNX operator that the model names itself."""

    operator: Op
    inputs: tuple[Ref | None, ...]
    attributes: dict[str, object]
    metadata: dict[str, str]

    @property
    def operands(self) -> tuple[object, ...]:
        return self.inputs, self.attributes


@dataclass(eq=False, slots=True, repr=False)
class Guard(Entry):
    """Gives `token`, a tensor whose value is 1, or fails with `text` if the condition is false."""

    token: Ref
    condition: Truth
    text: str

    @property
    def operands(self) -> tuple[object, ...]:
        return self.token, self.condition


SequenceOperator: TypeAlias = Literal[
    "empty", "unbind", "append", "prepend", "extend", "erase", "length", "at", "stack", "cat"
]


@dataclass(eq=False, slots=True, repr=False)
class SequenceOp(Entry):
    """What Python's or torch's function of this name does to a list of tensors, but pure."""

    name: SequenceOperator
    args: tuple[Ref | Dim, ...]

    @property
    def operands(self) -> tuple[object, ...]:
        return self.name, self.args


@dataclass(eq=False, slots=True, repr=False)
class Parameters(Entry):
    """Its outputs are what a loop gives its body: the index, the carried values, then any rows."""


@dataclass(frozen=True)
class Region:
    """A side of an `If`, or the body of a loop."""

    results: tuple[Ref, ...]
    parameters: Parameters | None = None


@dataclass(eq=False, slots=True, repr=False)
class If(Entry):
    """What the model computed before it came to the branch is `earlier`, and stays outside."""

    condition: Condition
    then: Region
    otherwise: Region
    earlier: tuple[Ref, ...] = ()

    @property
    def operands(self) -> tuple[object, ...]:
        return self.condition, self.then.results, self.otherwise.results

    def side(self, holds: bool) -> Region:
        return self.then if holds else self.otherwise


@dataclass(eq=False, slots=True, repr=False)
class Loop(Entry):
    """The body gives the next carried values, one for each of `initial`, then values to stack.

    The outputs are the last carried values, then the stacks, which have a row for each trip.
    The model made the `members` in the body. Those that are `pinned` draw or can fail, so they
    stay there even if each trip gives them the same operands.
    """

    initial: tuple[Ref, ...]
    body: Region
    members: frozenset[Entry] = field(kw_only=True)
    pinned: frozenset[Entry] = field(kw_only=True)

    def by_parameter(self, values: Iterable[Value]) -> list[Value | None]:
        """The values of those that are `given`, each in its place among all the parameters."""
        known = dict(zip(self.given, values))
        return [known.get(ref) for ref in self.parameters.results]

    @property
    def parameters(self) -> Parameters:
        assert self.body.parameters is not None
        return self.body.parameters

    @property
    def given(self) -> tuple[Ref, ...]:
        """The parameters that have a value on each trip, the index first."""
        return self.parameters.results

    @property
    def outer_operands(self) -> tuple[object, ...]:
        """What is read once, before the first trip."""
        return self.initial

    @property
    def inner_operands(self) -> tuple[object, ...]:
        """What each trip computes."""
        return self.body.results

    @property
    def operands(self) -> tuple[object, ...]:
        return self.outer_operands, self.inner_operands


@dataclass(eq=False, slots=True, repr=False)
class While(Loop):
    """Runs while its conditions hold, and at most `trip_count` times if that is given."""

    first_condition: Truth
    next_condition: Truth  # computed in the body
    trip_count: Dim | None = None
    carried: tuple[Ref, ...] = field(kw_only=True)  # the parameters that `initial` is given to

    @property
    def given(self) -> tuple[Ref, ...]:
        return self.parameters.results[0], *self.carried

    @property
    def outer_operands(self) -> tuple[object, ...]:
        return self.initial, self.first_condition, self.trip_count

    @property
    def inner_operands(self) -> tuple[object, ...]:
        return self.body.results, self.next_condition


@dataclass(eq=False, slots=True, repr=False)
class Scan(Loop):
    """Makes one trip for each row of the `scanned` tensors."""

    scanned: tuple[Ref, ...]

    @property
    def outer_operands(self) -> tuple[object, ...]:
        return self.initial, self.scanned


def draws(operator: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call uses random numbers. Dropout and its kin do only when switched on."""
    schema = schema_of(operator)
    if not schema.random:
        return False
    given = {formal.name: formal.default for formal in schema.arguments}
    given |= dict(zip(given, args)) | dict(kwargs)
    return all(given.get(name, 1) != 0 for name in ("train", "training", "dropout", "dropout_p"))
