"""The tables that say how each torch operator becomes ONNX, and what a lowering may ask."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib import import_module
from importlib.resources import files
from typing import Literal, NamedTuple, TypeAlias, TypeVar

from onnxsmith._collector import collector_paused
from onnxsmith.exporter.operators.complex_value import Complex
from onnxsmith.exporter.torch_internals import OpOverload, OpOverloadPacket, torch
from onnxsmith.ir import DataType, Dim, SymbolicDim, Value

aten = torch.ops.aten

# One overload, all the overloads of an operator, or a name such as "torchvision::nms".
OperatorKey: TypeAlias = OpOverload | OpOverloadPacket | str
Promotion: TypeAlias = Literal["result", "common"] | None
# A number that the graph computes is a value of rank 0, and an int may be a symbolic size.
Float: TypeAlias = float | Value
Scalar: TypeAlias = int | float | SymbolicDim | Value


class Unsupported(Exception):
    """Raised by a lowering that cannot honour an argument. Torch's decomposition is tried next."""


Result: TypeAlias = Value | Complex | Unsupported | None
Results: TypeAlias = "Result | Sequence[Results]"
LoweringFunction: TypeAlias = Callable[..., Results]
Decomposition: TypeAlias = Callable[..., object]
SomeLowering = TypeVar("SomeLowering", bound=LoweringFunction)
SomeDecomposition = TypeVar("SomeDecomposition", bound=Decomposition)
Entry = TypeVar("Entry")


class Lowering(NamedTuple):
    function: LoweringFunction
    promote: Promotion = None
    keep: Collection[str] = ()


class Table(dict[OperatorKey, Entry]):
    """The entries of the families that are imported so far. `find` imports those that it needs."""

    def __init__(self, title: str) -> None:
        self.title = title

    def load(self, name: str) -> None:
        for family in _index()[self.title].get(name, ()):
            _import_family(family)


@functools.cache
def _index() -> dict[str, dict[str, list[str]]]:
    """For each table, the families that register an operator, by the operator's name."""
    return json.loads(files(__package__).joinpath("index.json").read_bytes())


@functools.cache
def _import_family(family: str) -> None:
    with collector_paused():
        import_module(f".{family}", __package__)


LOWERINGS: Table[Lowering] = Table("lowerings")
COMPLEX_LOWERINGS: Table[Lowering] = Table("complex lowerings")
DECOMPOSITIONS: Table[Decomposition] = Table("decompositions")


def lowers(
    *operators: OperatorKey,
    promote: Promotion = None,
    keep: Collection[str] = (),
    complex: bool = False,
) -> Callable[[SomeLowering], SomeLowering]:
    """Register a function that builds ONNX nodes for overloads, or for all of an operator's.

    It gets the arguments of the operator's schema with defaults filled in, the keyword-only ones
    by keyword, less those about devices and memory. Tensors are values, dtypes are `DataType`s,
    and ints may be dims. A Scalar may also be a value of rank 0. It returns a value, or a
    sequence with None or an `Unsupported` for any that it cannot give. Results are cast to the
    types that torch gives them.

    Operators that write in place or to `out=` need no lowering of their own. The function runs
    first on placeholders, to find the sizes of the results, so it must not rely on `const_value`.

    `promote` casts all tensors but those named in `keep` to the type of the first "result", or
    to the "common" type of the arguments; a number given for a tensor then becomes a value.
    With `complex`, it serves the calls that take or give a complex tensor, each as a `Complex`.
    """
    table = COMPLEX_LOWERINGS if complex else LOWERINGS

    def register(function: SomeLowering) -> SomeLowering:
        _enter(table, operators, Lowering(function, promote, keep))
        return function

    return register


def decomposes(*operators: OperatorKey) -> Callable[[SomeDecomposition], SomeDecomposition]:
    """Register a function that writes an operator with other torch operators, while tracing.

    It gets the arguments as they were passed, and comes before any lowering. It may branch on
    sizes, and may return NotImplemented to decline.
    """

    def register(function: SomeDecomposition) -> SomeDecomposition:
        decomposition: Decomposition = function
        _enter(DECOMPOSITIONS, operators, decomposition)
        return function

    return register


def find(table: Mapping[OperatorKey, Entry], operator: OpOverload) -> Entry | None:
    """The entry for an overload, else for its operator, else for its name."""
    name = operator.name().partition(".")[0]
    if isinstance(table, Table):
        table.load(name)
    for key in (operator, operator.overloadpacket, name):
        if key in table:
            return table[key]
    return None


def _enter(table: dict[OperatorKey, Entry], operators: Iterable[OperatorKey], entry: Entry) -> None:
    for operator in operators:
        if operator in table:
            raise ValueError(f"{operator} is registered twice")
        table[operator] = entry


@dataclass
class Request:
    """The call that is being lowered."""

    operator: OpOverload
    dtypes: list[DataType | None]
    requirements: list[tuple[Dim, str]] = field(default_factory=list)
    in_double: bool = False  # whether a tensor that it takes or gives holds float64


request: ContextVar[Request] = ContextVar("request")


def result_dtype(position: int = 0) -> DataType:
    """The element type that torch gives the result at `position`."""
    return request.get().dtypes[position] or DataType.UNDEFINED


def working_dtype() -> DataType:
    """The float type to compute in. Many runtimes lack float64, so only a call in it gets it."""
    return DataType.DOUBLE if request.get().in_double else DataType.FLOAT


def require_at_least(size: Dim, least: Dim, reason: str) -> None:
    """Say that the nodes are right only if `size >= least`. It becomes a check on the inputs."""
    request.get().requirements.append((size - least, reason))
