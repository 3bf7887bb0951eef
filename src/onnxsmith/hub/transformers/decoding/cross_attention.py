"""Showing a decoder's cross-attention only a part of the encoder's result."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

import torch
from torch.nn import Module

# The names under which transformers' attention layers take the encoder's result.
_ENCODER_STATES = ("key_value_states", "encoder_hidden_states")


class CrossAttentions:
    def __init__(self, model: Module) -> None:
        self._readers = _readers_in(model)
        self._axes: dict[Module, int] = {}

    def finding_axes(self, length: int) -> AbstractContextManager[None]:
        """Learn from a run on `length` positions which modules get those before the batch."""

        def note(module: Module, states: torch.Tensor) -> torch.Tensor:
            if states.shape[0] == length != states.shape[1]:
                self._axes[module] = 0
            return states

        return self._changing(note)

    def skipping(self, count: int) -> AbstractContextManager[None]:
        """Within the block, they see the encoder's result without its first positions."""

        def skip(module: Module, states: torch.Tensor) -> torch.Tensor:
            axis = self._axes.get(module, 1)
            rest = states.narrow(axis, count, states.shape[axis] - count)
            return rest.clone(memory_format=torch.contiguous_format)  # a model may `view` it

        return self._changing(skip)

    @contextmanager
    def _changing(self, change: Callable[[Module, torch.Tensor], torch.Tensor]) -> Iterator[None]:
        def hook(
            module: Module, args: tuple[object, ...], kwargs: dict[str, object]
        ) -> tuple[tuple[object, ...], dict[str, object]]:
            name = self._readers[module]
            call = inspect.signature(module.forward).bind(*args, **kwargs)
            if (states := call.arguments.get(name)) is not None:
                call.arguments[name] = change(module, states)
            return call.args, call.kwargs

        with ExitStack() as stack:
            for module in self._readers:
                stack.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
            yield


def _readers_in(module: Module) -> dict[Module, str]:
    """The innermost modules that take the encoder's result, each with its name for that."""
    found: dict[Module, str] = {}
    for child in module.children():
        found |= _readers_in(child)
    taken = inspect.signature(module.forward).parameters
    name = next((name for name in _ENCODER_STATES if name in taken), None)
    return found if found or name is None else {module: name}
