"""What a decoder's cache holds, learnt from the caches that it returns for a few prompts.

One of those is kept without its tensors. Each step gets a copy, around the graph's inputs.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.cache_utils import Cache

from onnxsmith.exporter.frontend import Path, slots_of
from onnxsmith.hub.parts import BATCH, PAST, Tensors
from onnxsmith.hub.transformers.decoding.caches import adapt

_LEAVES = (torch.Tensor, torch.SymInt, PreTrainedConfig)


class Prompt(NamedTuple):
    rows: int
    length: int


# Longer than the groups of tokens that a cache compresses into one entry.
_LONG = 300


@dataclass(frozen=True, slots=True)
class Blank:
    """Stands for a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class UnusableCacheError(Exception):
    """The cache cannot be the inputs and outputs of a graph. The message says why."""


@dataclass
class CacheLayout:
    outline: object  # the cache after the first prompt, with blanks for its tensors
    length: int  # of that prompt
    names: dict[Path, str] = field(default_factory=dict)
    blanks: dict[str, Blank] = field(default_factory=dict)
    axes: dict[str, dict[int, str]] = field(default_factory=dict)
    counters: dict[Path, str] = field(default_factory=dict)  # each follows the batch or the past

    def first_along(self, label: str) -> tuple[str, int] | None:
        """The name of the first tensor with this axis, and where it has it."""
        found = ((name, axis) for name, axes in self.axes.items() for axis in axes)
        return next(((name, axis) for name, axis in found if self.axes[name][axis] == label), None)

    @property
    def states(self) -> list[str]:
        """The tensors that keep their size, and so sum up the past."""
        return [name for name, axes in self.axes.items() if len(axes) == 1]

    def cache_of(self, tensors: Tensors) -> Any:
        sizes = {PAST: self.length}
        for label in (BATCH, PAST):
            if place := self.first_along(label):
                sizes[label] = tensors[place[0]].shape[place[1]]

        def restored(path: Path, leaf: object) -> object:
            if name := self.names.get(path):
                is_appended_to = name.endswith((".key", ".value"))
                return tensors[name] if is_appended_to else tensors[name].clone()
            count = sizes[self.counters[path]] if path in self.counters else None
            if isinstance(leaf, Blank):
                return torch.full(leaf.shape, 0 if count is None else count, dtype=leaf.dtype)
            return leaf if count is None else count

        return _mapped(self.outline, restored)

    def tensors_of(self, cache: object) -> Tensors:
        leaves = _leaves(cache)
        return {name: leaves[path] for path, name in self.names.items()}


def outline_of(cache: object) -> object:
    """A copy with blanks for its tensors. Private ones are no part of the state."""

    def blanked(path: Path, leaf: object) -> object:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        is_private = any(str(key).startswith("_") for key in path)
        return None if is_private else Blank(tuple(map(int, leaf.shape)), leaf.dtype)

    return _mapped(cache, blanked)


def learn_layout(
    outline_after: Callable[[Prompt], object], first: Prompt, most: int
) -> CacheLayout:
    """The blanks are those after the `first` prompt. No prompt has over `most` tokens."""
    prompts = [first, Prompt(first.rows + 1, 2)]
    outlines = list(map(outline_after, prompts))
    layout = _layout(prompts, outlines)
    if any(_may_grow_slowly(layout, name) for name in layout.axes):
        prompts.append(Prompt(1, min(_LONG, most)))
        layout = _layout(prompts, [*outlines, outline_after(prompts[-1])])
    if isinstance(layout.outline, Cache):
        adapt(layout.outline)
    return layout


def _may_grow_slowly(layout: CacheLayout, name: str) -> bool:
    labels = set(layout.axes[name].values())
    is_short = any(size <= 1 for size in layout.blanks[name].shape)
    return PAST not in labels and (is_short or labels != {BATCH})


def _layout(prompts: Sequence[Prompt], outlines: Sequence[object]) -> CacheLayout:
    layout, runs = CacheLayout(outlines[0], prompts[0].length), list(map(_leaves, outlines))
    rows, lengths = zip(*prompts)
    labels: dict[tuple[object, ...], str] = {rows: BATCH, lengths: PAST}
    for path in dict.fromkeys(path for run in runs for path in run):
        found: tuple[Any, ...] = tuple(run.get(path) for run in runs)
        name = _name(layout.outline, path)
        if all(isinstance(leaf, Blank) for leaf in found):
            sizes = list(zip(*(blank.shape for blank in found)))
            if sizes[:1] == [rows] and len({len(blank.shape) for blank in found}) == 1:
                layout.names[path], layout.blanks[name] = name, found[0]
                layout.axes[name] = _axes(name, sizes, lengths, labels)
            elif len(set(found)) > 1 or not (0 in found[0].shape or _is_count(found[0])):
                raise UnusableCacheError(f"{name} in the cache has no row for each text")
            elif _is_count(found[0]):
                layout.counters[path] = PAST
        elif all(type(leaf) is int for leaf in found) and found in (rows, lengths):
            layout.counters[path] = labels[found]
        elif any(leaf != found[0] for leaf in found):
            raise UnusableCacheError(f"{name} in the cache is no tensor, and depends on the text")
    if not layout.names:
        raise UnusableCacheError("the model returns no cache")
    return layout


def _is_count(blank: Blank) -> bool:
    return blank.shape in ((), (1,)) and not blank.dtype.is_floating_point


def _axes(
    name: str,
    sizes: Sequence[tuple[int, ...]],
    lengths: tuple[int, ...],
    labels: dict[tuple[object, ...], str],
) -> dict[int, str]:
    """`sizes` has those of each axis after each prompt. Axes that grow alike share a label."""
    axes = {0: BATCH}
    for axis, found in enumerate(sizes):
        if axis and len(set(found)) > 1:
            if any(size > length for size, length in zip(found, lengths)):
                raise UnusableCacheError(f"{name} in the cache does not start empty")
            axes[axis] = labels.setdefault(found, f"past_compressed_length_{len(labels) - 1}")
    return axes


def _name(cache: Any, path: Path) -> str:
    """As in `0.key`, `1.conv_state` and `2.compressed_states.indexer`."""
    if path[0] != "layers":
        return ".".join(map(str, path))
    _, index, *rest = path
    for name, slot in slots_of(cache.layers[index]).items():
        if rest == [part for part in slot if part is not None]:
            return f"{index}.{name}"
    return ".".join(map(str, path[1:]))


def _mapped(tree: object, function: Callable[[Path, object], object], path: Path = ()) -> object:
    """A copy of containers and objects, with `function(path, leaf)` for all else in them."""
    if isinstance(tree, dict):
        made = copy.copy(tree)
        made.update({key: _mapped(x, function, (*path, key)) for key, x in tree.items()})
        return made
    if type(tree) is list or type(tree) is tuple:
        return type(tree)(_mapped(x, function, (*path, n)) for n, x in enumerate(tree))
    if isinstance(tree, _LEAVES) or callable(tree) or not hasattr(tree, "__dict__"):
        return function(path, tree)
    copied = copy.copy(tree)
    for name, held in vars(tree).items():
        setattr(copied, name, _mapped(held, function, (*path, name)))
    return copied


def _leaves(tree: object) -> dict[Path, Any]:
    leaves: dict[Path, Any] = {}
    _mapped(tree, leaves.setdefault)
    return leaves
