"""The nesting of Python values: what holds other values, and how to make one like it."""

from __future__ import annotations

import copy
import enum
import types
from collections.abc import Callable, Hashable, Iterable

from onnxsmith.exporter.capture.python.call_graph import is_model_code
from onnxsmith.exporter.proxies.lists import TracedList, is_dynamic
from onnxsmith.exporter.torch_internals import Tensor, torch


class Kind(enum.Enum):
    """The leaves that a graph can compute."""

    TENSOR = "a tensor"
    INT = "an int"
    FLOAT = "a float"
    BOOL = "a bool"


class Mismatch(Exception):
    """Two values cannot be one value of a graph. `variable` is the one that holds them, if any."""

    variable: str | None = None
    is_after_the_first_trip = False  # or on some ways through it only, so peeling is no help


_KINDS: dict[type, Kind] = {
    **dict.fromkeys([int, torch.SymInt], Kind.INT),
    **dict.fromkeys([float, torch.SymFloat], Kind.FLOAT),
    **dict.fromkeys([bool, torch.SymBool], Kind.BOOL),
}


def kind_of(value: object) -> Kind | None:
    return Kind.TENSOR if isinstance(value, Tensor) else _KINDS.get(type(value))


def children_of(value: object) -> dict[Hashable, object] | None:
    """What a container holds, by index, key or attribute. None for a leaf."""
    if isinstance(value, tuple | list):
        return None if is_dynamic(value) else dict(enumerate(value))
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, slice):
        return {"start": value.start, "stop": value.stop, "step": value.step}
    is_record = type(value) is types.SimpleNamespace or is_model_code(type(value).__module__)
    if is_record and not (callable(value) or isinstance(value, Tensor | enum.Enum)):
        return dict(vars(value).items()) if hasattr(value, "__dict__") else None
    return None


def with_children(like: object, children: Iterable[object]) -> object:
    """A new container of the same type and keys."""
    if isinstance(like, tuple | list):
        return getattr(like, "_make", type(like))(children)
    if isinstance(like, slice):
        return slice(*children)
    made = copy.copy(like)
    held = made if isinstance(made, dict) else vars(made)
    for key, child in zip(list(held), children):
        held[key] = child
    return made


def map_leaves(change: Callable[[object], object], value: object) -> object:
    if (children := children_of(value)) is None:
        return change(value)
    return with_children(value, [map_leaves(change, child) for child in children.values()])


def leaves_of(value: object) -> list[object]:
    if (children := children_of(value)) is None:
        return [value]
    return [leaf for child in children.values() for leaf in leaves_of(child)]


def container_type(value: object) -> type:
    return list if type(value) is TracedList else type(value)


def outline(value: object) -> Hashable:
    """Equal for values that one set of a graph's tensors could hold, whatever their sizes."""
    if isinstance(value, Tensor):
        return value.dtype, value.ndim
    if (children := children_of(value)) is not None:
        return container_type(value), *((key, outline(x)) for key, x in children.items())
    if is_dynamic(value):
        return list
    is_plain = isinstance(value, str | bytes | enum.Enum | torch.dtype | torch.device)
    return kind_of(value) or (value if is_plain else id(value))


def described(value: object) -> str:
    if isinstance(value, Tensor):
        return f"a tensor of {value.dtype} and rank {value.ndim}"
    if kind := kind_of(value):
        return kind.value
    if is_dynamic(value):
        return "a list"
    if isinstance(value, tuple | list | dict):
        return f"a {container_type(value).__name__} of {len(value)}"
    return repr(value) if isinstance(value, str | None) else f"a {type(value).__name__}"
