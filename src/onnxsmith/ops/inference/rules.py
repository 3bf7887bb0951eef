"""The tables of inference rules, and what the rules share.

A rule may assume that its node runs without error. It reads its arguments with the helpers here,
which raise `Unknown` where it cannot go on.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from onnxsmith.ir import (
    DataType,
    Dim,
    Node,
    Shape,
    SymbolicDim,
    Tensor,
    Value,
    dims,
)
from onnxsmith.ir.attributes import constant_attribute
from onnxsmith.ops.inference import facts

Dims: TypeAlias = tuple[Dim, ...]
# (node, since_version) -> the first output's shape, a list with a shape for each output, or None
# if the rule has set the outputs' types itself.
ShapeRule: TypeAlias = Callable[[Node, int], Dims | list[Dims] | list[Dims | None] | None]
# node -> the elements of its output, which is a short integer vector or a scalar.
ElementsRule: TypeAlias = Callable[[Node], Sequence[Dim]]
# node -> the output's element type, where the schema does not tie it to an input's.
DtypeRule: TypeAlias = Callable[[Node], DataType | None]
_Shapes = TypeVar("_Shapes", bound=ShapeRule)
_Elements = TypeVar("_Elements", bound=ElementsRule)

SHAPES: dict[str, ShapeRule] = {}
ELEMENTS: dict[str, ElementsRule] = {}
DTYPES: dict[str, DtypeRule] = {}

MAX_ELEMENTS = 64
INDEX_TYPES = (DataType.INT64, DataType.INT32)
_MAX_WEIGHT = 48


class Unknown(Exception):
    """Something that the rule needs is not known."""


def shape_rule(names: str) -> Callable[[_Shapes], _Shapes]:
    def register(rule: _Shapes) -> _Shapes:
        SHAPES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def elements_rule(names: str) -> Callable[[_Elements], _Elements]:
    def register(rule: _Elements) -> _Elements:
        ELEMENTS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def dtype_rule(names: str) -> Callable[[DtypeRule], DtypeRule]:
    def register(rule: DtypeRule) -> DtypeRule:
        DTYPES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def known_sizes(sizes: Shape | None) -> Dims | None:
    """The shape, if it has a dim for each axis."""
    if sizes is None or None in sizes:
        return None
    return tuple(size for size in sizes if size is not None)


def given(node: Node, position: int) -> Value:
    if (value := node.input(position)) is None:
        raise Unknown
    return value


def shape(node: Node, position: int = 0) -> Dims:
    value = node.inputs[position]
    if value is None or value.shape is None:
        raise Unknown
    return value.shape  # type: ignore[return-value]


def shape_or(node: Node, position: int, rank: int) -> Dims:
    """The shape of an input that must have this rank."""
    value = node.input(position)
    return fresh(rank) if value is None or value.shape is None else shape(node, position)


def fresh(rank: Dim) -> Dims:
    if not isinstance(rank, int) or not 0 <= rank <= MAX_ELEMENTS:
        raise Unknown
    return tuple(dims.symbol() for _ in range(rank))


def elements(value: Value | None) -> Dims | None:
    """The elements of a short int64 or int32 vector or scalar, if they are known as dims."""
    if value is None:
        return None
    if (held := value.const_value) is None:
        return value.symbolic
    short = len(held.shape) <= 1 and held.size <= MAX_ELEMENTS
    if short and held.dtype in INDEX_TYPES and held.available:
        return tuple(held.numpy().reshape(-1).tolist())
    return None


def constant_of(value: Value | None) -> Tensor | None:
    """The readable contents of a constant or of a Constant node's output."""
    if value is None:
        return None
    held, source = value.const_value, value.producer()
    if source is not None and source.op_type == "Constant" and not source.domain:
        held = constant_attribute(source.attributes)
    return held if held is not None and held.available else None


def known(node: Node, position: int) -> Dims:
    if (found := elements(node.input(position))) is None:
        raise Unknown
    return found


def length(node: Node, position: int) -> int:
    count = dims.product(shape(node, position))
    if not isinstance(count, int) or count > MAX_ELEMENTS:
        raise Unknown
    return count


def integers(node: Node, position: int, low: float = -math.inf) -> Dims:
    """An input's elements, with new symbols if only their number is known."""
    if (found := elements(node.input(position))) is not None:
        return found
    return tuple(dims.symbol(low=low) for _ in range(length(node, position)))


def numbers(node: Node, position: int) -> list[Any] | None:
    """The elements of a short input of any type: a constant, or sizes cast to a wide type."""
    value = given(node, position)
    if (held := constant_of(value)) is not None:
        if held.size > MAX_ELEMENTS:
            return None
        flat = held.numpy().reshape(-1).tolist()
        return [int(x) if isinstance(x, float) and x.is_integer() else x for x in flat]
    source = value.producer()
    if source and source.op_type == "Cast" and value.dtype in (DataType.FLOAT, DataType.DOUBLE):
        value = given(source, 0)
    found = elements(value)
    return None if found is None else list(found)


def argument(node: Node, name: str, position: int) -> Dims | None:
    """Integers that were once an attribute and are now an input. None if they are left out."""
    if name in node.attributes:
        return tuple(node.attributes[name])
    if node.input(position) is None:
        return None
    return () if given(node, position).shape == (0,) else known(node, position)


def axis_in(axis: Dim, rank: int) -> int:
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise Unknown
    return axis % rank


def axis_of(node: Node, rank: int, default: int = 0) -> int:
    return axis_in(node.attributes.get("axis", default), rank)


def replaced(sizes: Dims, axis: int, *new: Dim) -> Dims:
    return (*sizes[:axis], *new, *sizes[axis + 1 :])


def unified(left: Dims, right: Dims) -> Dims:
    if left == right:
        return left
    return tuple(facts.unify(a, b) for a, b in zip(left, right, strict=True))


def broadcast(left: Dims, right: Dims) -> Dims:
    if not right or left == right:
        return left
    extra = len(left) - len(right)
    if extra > 0:
        right = (1,) * extra + right
    else:
        left = (1,) * -extra + left
    return tuple(map(_broadcast, left, right))


def _broadcast(left: Dim, right: Dim) -> Dim:
    if right == 1 or left == right:
        return left
    if left == 1:
        return right
    return tamed(facts.broadcast(left, right))


def tamed(dim: Dim, low: float = 0) -> Dim:
    """The dim, or a new symbol if it has grown so long that algebra on it would be slow."""
    return dim if isinstance(dim, int) or _weight(dim) <= _MAX_WEIGHT else dims.symbol(low=low)


@lru_cache(1 << 12)
def _weight(dim: Dim) -> int:
    if not isinstance(dim, SymbolicDim):
        return 0
    atoms = [atom for monomial, _ in dim.terms for atom in monomial]
    return sum(2 + sum(map(_weight, atom.args)) * 5 // 4 for atom in atoms)
