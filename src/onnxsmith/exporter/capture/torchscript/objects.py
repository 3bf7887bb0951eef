"""TorchScript's modules, objects and enums, mirrored in Python.

The interpreter writes only to the mirror. So the module stays as it was, an attribute can hold a
symbolic number, and each side of a branch is undone like any other Python state.
"""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from typing import NamedTuple, cast

from onnxsmith.exporter.capture.control.snapshot import Snapshot
from onnxsmith.exporter.capture.torchscript import numbers
from onnxsmith.exporter.capture.torchscript.native import (
    Place,
    attributes_of,
    is_opaque,
    is_script_class,
    named_tuple_class,
)
from onnxsmith.exporter.capture.torchscript.tensors import code_of
from onnxsmith.exporter.proxies.lists import TracedList
from onnxsmith.exporter.torch_internals import (
    Tensor,
    get_script_attribute,
    native_module,
    python_class,
    script_attributes,
    script_type,
    torch,
)


class Instance:
    """An object of a script class, or a module, which `native` then is."""

    __slots__ = ("__dict__", "kind", "native")

    def __init__(self, kind: torch.ClassType, native: torch.ScriptModule | None = None) -> None:
        self.kind, self.native = kind, native

    @property
    def attributes(self) -> dict[str, object]:
        """A snapshot finds them as it does those of any Python object."""
        return vars(self)


class Member(NamedTuple):
    """A member of an enum."""

    kind: str
    name: str
    value: object


class Mirror:
    """Each of its lists is a `TracedList`, so that a loop or a branch may change its length.

    `hand_over` gives a symbolic bool as the model's Python is to get it.
    """

    def __init__(self, hand_over: Callable[[torch.SymBool], object]) -> None:
        self._hand_over = hand_over
        self._modules: dict[int, Instance] = {}  # by the address of the C++ object
        self._enums: dict[str, torch.JitType] = {}
        self._classes: dict[str, type[Instance]] = {}
        self._read_only: list[tuple[Instance, str, object, Snapshot]] = []
        self._tuples: dict[str, type] = {}

    def module(self, native: torch.ScriptModule) -> Instance:
        if hash(native) not in self._modules:
            made = self._modules[hash(native)] = Instance(script_type(native), native)
            for name, kind in script_attributes(native).items():
                if kind is None or not is_opaque(kind):
                    made.attributes[name] = self.inward(get_script_attribute(native, name), None)
                else:
                    self._read_attribute(made, Place(native), name, kind)
        return self._modules[hash(native)]

    def _read_attribute(
        self, owner: Instance, place: Place, name: str, kind: torch.JitType
    ) -> None:
        value = owner.attributes[name] = self.read(place.attribute(name, kind), kind)
        if is_opaque(kind) and not is_script_class(kind):
            self._read_only.append((owner, name, value, Snapshot([value])))

    def changed_read_only(self) -> str | None:
        """An attribute that has changed, and that could not be put back after a real run."""
        for owner, name, value, snapshot in self._read_only:
            if owner.attributes[name] is not value or snapshot.changes():
                return name
        return None

    def new_object(self, kind: torch.JitType) -> Instance:
        """It has a Python class of the same name, so that it is joined and carried as in Python."""
        if (name := kind.annotation_str) not in self._classes:
            home, _, stem = name.rpartition(".")
            self._classes[name] = type(stem, (Instance,), {"__module__": home})
        return self._classes[name](cast(torch.ClassType, kind))

    def tuple_maker(self, kind: torch.JitType) -> Callable[[Iterable[object]], object]:
        if (name := kind.annotation_str).startswith("Tuple["):
            return tuple
        if name not in self._tuples:
            self._tuples[name] = named_tuple_class(cast(torch.TupleType, kind))
        return getattr(self._tuples[name], "_make", tuple)

    def read(self, place: Place, kind: torch.JitType) -> object:
        """The value at a place, part by part where torch cannot give it whole."""
        if not is_opaque(kind):
            return self.inward(place.read(), None)
        parts = kind.containedTypes()

        def item(operator: str, key: object, part: torch.JitType) -> object:
            return self.read(place.then(operator, part, key), part)

        match kind.kind():
            case "EnumType":
                self._enums[kind.annotation_str] = kind
                name = place.then("prim::EnumName", torch.StringType.get()).read()
                value = place.then("prim::EnumValue", parts[0]).read()
                return Member(kind.annotation_str, str(name), value)
            case "OptionalType":
                if place.then("aten::__is__", torch.BoolType.get(), None).read():
                    return None
                return self.read(place.then("prim::unchecked_cast", parts[0]), parts[0])
            case "TupleType":
                items = (item("prim::TupleIndex", *each) for each in enumerate(parts))
                return self.tuple_maker(kind)(items)
            case "ListType":
                length = cast(int, place.then("aten::len", torch.IntType.get()).read())
                return TracedList(item("aten::__getitem__", at, parts[0]) for at in range(length))
            case "DictType":
                keys = cast(list[object], place.then("aten::keys", torch.ListType(parts[0])).read())
                return {key: item("aten::__getitem__", key, parts[1]) for key in keys}
            case "ClassType":
                made = self.new_object(kind)
                for name, part in attributes_of(made.kind).items():
                    self._read_attribute(made, place, name, part)
                return made
        return self.inward(place.read(), kind)

    def inward(self, value: object, kind: torch.JitType | None) -> object:
        """A Python value as TorchScript takes it for this type. Containers are copied."""
        if kind is not None and kind.kind() == "OptionalType" and value is not None:
            kind = kind.containedTypes()[0]
        wanted = kind.kind() if kind else None
        is_container = wanted in ("ListType", "TupleType", "DictType")
        parts = kind.containedTypes() if kind and is_container else []
        if isinstance(value, torch.jit.ScriptModule):
            return self.module(native_module(value))
        if isinstance(value, torch.ScriptModule):
            return self.module(value)
        if isinstance(value, enum.Enum) and kind and wanted == "EnumType":
            self._enums[kind.annotation_str] = kind
            return Member(kind.annotation_str, value.name, value.value)
        if kind and is_script_class(kind):
            made = self.new_object(kind)
            for name, part in attributes_of(made.kind).items():
                made.attributes[name] = self.inward(getattr(value, name), part)
            return made
        if isinstance(value, TracedList) and value.is_dynamic:
            return value.copy()
        if isinstance(value, dict):
            return {key: self.inward(x, parts[1] if parts else None) for key, x in value.items()}
        if kind and wanted == "TupleType" and isinstance(value, tuple | list):
            pairs = zip(value, parts, strict=True)
            return self.tuple_maker(kind)(self.inward(*pair) for pair in pairs)
        if wanted == "ListType" and isinstance(value, Iterable):
            return TracedList(self.inward(item, parts[0]) for item in value)
        if isinstance(value, list | tuple):
            return _like(value, TracedList(self.inward(item, None) for item in value))
        return _converted(value, wanted)

    def outward(self, value: object) -> object:
        """A value as TorchScript gives it to Python. Containers are copied."""
        if isinstance(value, Member):
            return getattr(self._class_of(self._enums[value.kind]), value.name)
        if isinstance(value, Instance):
            if value.native is not None:
                return value.native
            made: object = object.__new__(self._class_of(value.kind))
            vars(made).update({name: self.outward(x) for name, x in value.attributes.items()})
            return made
        if type(value) is dict:
            return {key: self.outward(item) for key, item in value.items()}
        if isinstance(value, TracedList) and value.is_dynamic:
            return value.copy()
        if isinstance(value, list | tuple):
            return _like(value, [self.outward(item) for item in value])
        return self._hand_over(value) if isinstance(value, torch.SymBool) else value

    @staticmethod
    def _class_of(kind: torch.JitType) -> type:
        if (found := python_class(kind)) is None:  # torch fails here too
            raise RuntimeError(f"Python has no class for a value of type {kind.annotation_str}")
        return found


def _like(sequence: list[object] | tuple[object, ...], items: list[object]) -> object:
    return items if isinstance(sequence, list) else getattr(sequence, "_make", tuple)(items)


def _converted(value: object, wanted: str | None) -> object:
    """What torch makes of a number, a tensor or a string that is passed for another type."""
    if wanted == "TensorType" and not isinstance(value, Tensor | None):
        raise TypeError(f"TorchScript expects a tensor, and is given a {type(value).__name__}")
    if wanted == "DeviceObjType" and isinstance(value, str):
        return torch.device(value)
    if wanted == "IntType" and isinstance(value, torch.dtype):
        return code_of(value)
    return numbers.as_type(value, wanted)
