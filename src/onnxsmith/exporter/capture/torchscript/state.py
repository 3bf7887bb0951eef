"""The attributes of TorchScript modules, as state that a snapshot can put back."""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, cast

from onnxsmith.exporter.capture.control.python_state import NATIVE_STATE, Attributes
from onnxsmith.exporter.capture.torchscript.native import (
    Place,
    attributes_of,
    is_opaque,
    is_script_class,
)
from onnxsmith.exporter.torch_internals import (
    Tensor,
    get_script_attribute,
    script_attributes,
    torch,
)

if TYPE_CHECKING:
    from onnxsmith.exporter.capture.torchscript.objects import Mirror

# What gives the mirror of the running capture, which is made on first use.
active_mirror: ContextVar[Callable[[], Mirror] | None] = ContextVar("active_mirror", default=None)


class _NativeAttributes(Attributes):
    """Those that TorchScript's executor may change, when the model is run for real."""

    def __init__(self, places: Mapping[str, tuple[Place, torch.JitType]]) -> None:
        super().__init__(places, places)
        self._places = places
        self._last: dict[str, object] = {}

    def _get(self, name: str) -> object:
        now = self._places[name][0].read()
        if name not in self._last or not _equal(now, self._last[name]):
            self._last[name] = now  # torch gives a copy, but equal contents must be one object
        return self._last[name]

    def _set(self, name: str, value: object) -> None:
        place, kind = self._places[name]
        place.write(value, kind)
        self._last[name] = value


def _equal(first: object, second: object) -> bool:
    if isinstance(first, dict) and isinstance(second, dict):
        return _equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(_equal, first, second))
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        return first is second
    if isinstance(first, torch.ScriptObject):
        return hash(first) == hash(second)
    return repr(first) == repr(second)


def _places(
    owner: Place, attributes: Mapping[str, torch.JitType | None], prefix: str = ""
) -> Iterator[tuple[str, tuple[Place, torch.JitType]]]:
    for name, kind in attributes.items():
        if kind is None or kind.is_interface_type():
            continue
        place = owner.attribute(name, kind)
        if is_script_class(kind):
            inner = attributes_of(cast(torch.ClassType, kind))
            yield from _places(place, inner, f"{prefix}{name}.")
        elif not is_opaque(kind):
            yield prefix + name, (place, kind)


def _state_of_module(module: torch.ScriptModule, followed: set[object]) -> list[object]:
    if mirror := active_mirror.get():
        return [mirror().module(module)]
    if (key := (torch.ScriptModule, hash(module))) in followed:  # Python has many names for it
        return []
    followed.add(key)
    attributes = script_attributes(module)
    children = [
        get_script_attribute(module, name)
        for name, kind in attributes.items()
        if kind is None or kind.is_interface_type()
    ]
    return [_NativeAttributes(dict(_places(Place(module), attributes))), *children]


NATIVE_STATE[torch.ScriptModule] = _state_of_module
NATIVE_STATE[torch.ScriptMethod] = lambda method, followed: [method.owner]
