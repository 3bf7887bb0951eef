"""The leaves of an operator's arguments, which nest in plain tuples, lists and dicts."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_SEQUENCES = (tuple, list)


def flatten(nested: object) -> list[Any]:
    if type(nested) is dict:
        nested = list(nested.values())
    if not isinstance(nested, _SEQUENCES):
        return [nested]
    leaves = []
    for item in nested:
        if isinstance(item, _SEQUENCES) or type(item) is dict:
            leaves += flatten(item)
        else:
            leaves.append(item)
    return leaves


def walk(function: Callable[[Any], object], nested: object, sequence: type = tuple) -> Any:
    """Apply `function` to the leaves of arguments."""
    if isinstance(nested, _SEQUENCES):
        return sequence([walk(function, item, sequence) for item in nested])
    if type(nested) is dict:
        return {name: walk(function, item, sequence) for name, item in nested.items()}
    return function(nested)
