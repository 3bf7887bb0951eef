"""Nested inputs and outputs: tuples, lists, dicts, dataclasses, pytrees and transformers caches."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

from onnxsmith.exporter.torch_internals import registered_children, torch

Path = tuple[Any, ...]


class Branch(NamedTuple):
    children: dict[Any, Any]
    rebuild: Callable[[list[Any]], Any]


class CachePart(str):
    """The key of a tensor in a cache. Names with one are joined by dots, as is customary."""


def leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if (branch := branch_of(tree)) is None:
        yield path, tree
        return
    for key, child in branch.children.items():
        yield from leaves(child, (*path, key))


def rebuilt(tree: Any, function: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """A copy of the tree, with `function(path, leaf)` for each leaf."""
    if (branch := branch_of(tree)) is None:
        return function(path, tree)
    children = branch.children.items()
    return branch.rebuild([rebuilt(child, function, (*path, key)) for key, child in children])


def name_of(path: Path) -> str:
    return ("." if any(isinstance(key, CachePart) for key in path) else "_").join(map(str, path))


def branch_of(tree: Any) -> Branch | None:
    """The children of a container, or None for a leaf."""
    kind = type(tree)
    if isinstance(tree, torch.Tensor | torch.nn.Module | torch.Size | str | type):
        return None
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return Branch(tree._asdict(), kind._make)  # type: ignore[attr-defined]
    if isinstance(tree, tuple | list):
        return Branch(dict(zip(getattr(tree, "__match_args__", range(len(tree))), tree)), kind)
    if isinstance(tree, Mapping):
        return Branch(dict(tree), lambda new: _updated(tree, dict(zip(tree, new))))
    if cache := _cache_branch(tree):
        return cache
    if dataclasses.is_dataclass(tree):
        return _attributes(tree, [field.name for field in dataclasses.fields(tree)])
    if registered := registered_children(tree):
        return Branch(dict(enumerate(registered[0])), registered[1])
    names = [name for name, value in getattr(tree, "__dict__", {}).items() if _holds_tensor(value)]
    return _attributes(tree, names) if names and not callable(tree) else None


def _holds_tensor(value: Any) -> bool:
    items = (
        value.values()
        if isinstance(value, dict)
        else value
        if isinstance(value, list | tuple)
        else None
    )
    return isinstance(value, torch.Tensor) if items is None else any(map(_holds_tensor, items))


def _updated(mapping: Mapping[Any, Any], new: dict[Any, Any]) -> Any:
    if not isinstance(mapping, MutableMapping):
        return new
    made = copy.copy(mapping)
    for key, value in new.items():
        made[key] = value
    return made


def _with(original: Any, attributes: Mapping[str, Any]) -> Any:
    made = copy.copy(original)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)  # frozen dataclasses too
    return made


def _attributes(tree: Any, names: list[str]) -> Branch:
    children = {name: getattr(tree, name) for name in names}
    return Branch(children, lambda new: _with(tree, dict(zip(names, new))))


def _cache_branch(tree: Any) -> Branch | None:
    """Caches are known by their classes' names, so that transformers need not be imported."""
    names = {base.__name__ for base in type(tree).__mro__ if "transformers" in base.__module__}
    if "EncoderDecoderCache" in names:
        parts = {"decoder": tree.self_attention_cache, "encoder": tree.cross_attention_cache}
        flags = {"is_updated": dict(tree.is_updated)}
        attributes = "self_attention_cache", "cross_attention_cache"
        return Branch(
            parts, lambda new: _with(tree, dict(zip(attributes, new)) | copy.deepcopy(flags))
        )
    if "Cache" in names:
        return Branch(dict(enumerate(tree.layers)), lambda new: _with(tree, {"layers": new}))
    if "CacheLayerMixin" not in names:
        return None
    labels = {"keys": "key", "values": "value"}
    held = [n for n, v in vars(tree).items() if n in labels or (_holds_tensor(v) and n[0] != "_")]

    def rebuild(new: list[Any]) -> Any:
        layer = _with(tree, dict(zip(held, new)))
        # A sliding window counts what it has seen. What it still holds is all that an input shows.
        if type(getattr(tree, "cumulative_length", None)) is int and layer.keys is not None:
            layer.cumulative_length = layer.keys.shape[-2] if layer.keys.ndim > 1 else 0
        return layer

    return Branch(
        {CachePart(labels.get(name, name)): getattr(tree, name) for name in held}, rebuild
    )
