"""Nested inputs and outputs: tuples, lists, dicts, dataclasses, pytrees and registered classes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, TypeAlias, TypeVar

from onnxsmith.exporter.torch_internals import registered_children, torch

Key: TypeAlias = Hashable  # a position, an attribute's name or a dict's key
Path: TypeAlias = tuple[Key, ...]
Container = TypeVar("Container")


class Branch(NamedTuple):
    """A container's children, and how to make one like it around others."""

    children: Mapping[Key, object]
    rebuild: Callable[[list[object]], object]


Opener: TypeAlias = Callable[[Container], Branch]
_registry: dict[tuple[str, str], Opener[Any]] = {}


def register(package: str, class_name: str) -> Callable[[Opener[Container]], Opener[Container]]:
    """Say how to open a class and its subclasses. It is named, so that nothing is imported."""

    def add(opener: Opener[Container]) -> Opener[Container]:
        _registry[package, class_name] = opener
        return opener

    return add


class CachePart(str):
    """The key of a tensor in a cache. Names with one are joined by dots, as is customary."""


def leaves(tree: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (branch := branch_of(tree)) is None:
        yield path, tree
        return
    for key, child in branch.children.items():
        yield from leaves(child, (*path, key))


def rebuilt(tree: object, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the tree, with `function(path, leaf)` for each leaf."""
    if (branch := branch_of(tree)) is None:
        return function(path, tree)
    children = branch.children.items()
    return branch.rebuild([rebuilt(child, function, (*path, key)) for key, child in children])


def name_of(path: Path) -> str:
    return ("." if any(isinstance(key, CachePart) for key in path) else "_").join(map(str, path))


def branch_of(tree: object) -> Branch | None:
    """The children of a container, or None for a leaf."""
    if isinstance(tree, torch.Tensor | torch.nn.Module | torch.Size | str | type):
        return None
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return Branch(dict(zip(tree._fields, tree)), lambda new: type(tree)._make(new))  # type: ignore[attr-defined]
    if isinstance(tree, tuple | list):
        return Branch(
            dict(zip(getattr(tree, "__match_args__", range(len(tree))), tree)), type(tree)
        )
    if isinstance(tree, Mapping):
        return Branch(dict(tree), lambda new: _updated(tree, dict(zip(tree, new))))
    for base in type(tree).__mro__:
        if opener := _registry.get((base.__module__.partition(".")[0], base.__name__)):
            return opener(tree)
    if dataclasses.is_dataclass(tree):
        return _attributes(tree, [field.name for field in dataclasses.fields(tree)])
    if registered := registered_children(tree):
        return Branch(dict(enumerate(registered[0])), registered[1])
    names = [name for name, value in getattr(tree, "__dict__", {}).items() if holds_tensor(value)]
    return _attributes(tree, names) if names and not callable(tree) else None


def holds_tensor(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(holds_tensor, value.values()))
    if isinstance(value, list | tuple):
        return any(map(holds_tensor, value))
    return isinstance(value, torch.Tensor)


def _updated(mapping: Mapping[Key, object], new: dict[Key, object]) -> object:
    if not isinstance(mapping, MutableMapping):
        return new
    made = copy.copy(mapping)
    for key, value in new.items():
        made[key] = value
    return made


def copy_with(original: object, attributes: Mapping[str, object]) -> object:
    made = copy.copy(original)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)  # frozen dataclasses too
    return made


def _attributes(tree: object, names: list[str]) -> Branch:
    children: dict[Key, object] = {name: getattr(tree, name) for name in names}
    return Branch(children, lambda new: copy_with(tree, dict(zip(names, new))))
