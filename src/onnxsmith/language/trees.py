"""Tuples, lists and dicts of tensors, taken apart and put together again."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any


def map_leaves(change: Callable[..., object], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([map_leaves(change, item) for item in tree])
    if type(tree) is dict:
        return {key: map_leaves(change, item) for key, item in tree.items()}
    if type(tree) is slice:
        return slice(*map_leaves(change, (tree.start, tree.stop, tree.step)))
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(map_leaves(change, tuple(tree)))
    return change(tree)


def leaves(tree: object) -> list[Any]:
    found: list[object] = []
    map_leaves(found.append, tree)
    return found


def structure(tree: object) -> str:
    """Equal for trees whose leaves correspond."""
    return repr(map_leaves(lambda leaf: ..., tree))


def refill(tree: object, new: Iterable[object]) -> Any:
    items = iter(new)
    return map_leaves(lambda leaf: next(items), tree)
