"""The nodes that make, take apart and test TorchScript's values, and have no ordinary schema."""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import functools
import operator

from onnxsmith.exporter.capture.control.carrying import UNSET
from onnxsmith.exporter.capture.torchscript import containers, numbers, tensors, texts
from onnxsmith.exporter.capture.torchscript.native import Place, is_opaque
from onnxsmith.exporter.capture.torchscript.numbers import Operation
from onnxsmith.exporter.capture.torchscript.objects import Instance, Member, Mirror
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.proxies.lists import is_dynamic
from onnxsmith.exporter.torch_internals import Tensor, torch, untraced

_PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "TensorType": (Tensor,),
    "IntType": (int, torch.SymInt),
    "FloatType": (float, torch.SymFloat),
    "BoolType": (bool, torch.SymBool),
    "NumberType": (int, float, complex, torch.SymInt, torch.SymFloat),
    "ComplexType": (complex,),
    "StringType": (str,),
    "NoneType": (type(None),),
    "DeviceObjType": (torch.device,),
    "AnyListType": (list,),
    "AnyTupleType": (tuple,),
    "AnyType": (object,),
}


def _has_type(value: object, kind: torch.JitType) -> bool:
    parts = kind.containedTypes()
    match kind.kind(), value:
        case "OptionalType" | "UnionType", _:
            return any(_has_type(value, part) for part in parts) or (
                value is None and kind.kind() == "OptionalType"
            )
        case _, Member():
            return value.kind == kind.annotation_str
        case "ClassType", Instance():
            return value.kind == kind
        case "ListType", list(items):
            items = [items[0]] if is_dynamic(items) else items  # which are all of one type
            return all(_has_type(item, parts[0]) for item in items)
        case "TupleType", tuple(items):
            return len(items) == len(parts) and all(map(_has_type, items, parts))
        case "DictType", dict(table):
            return all(_has_type(k, parts[0]) and _has_type(x, parts[1]) for k, x in table.items())
        case "IntType" | "NumberType", bool():
            return False
    return isinstance(value, _PYTHON_TYPES.get(kind.kind(), ()))


def _is(first: object, second: object) -> object:
    if isinstance(first, bool | torch.SymBool) and isinstance(second, bool | torch.SymBool):
        return containers.equal(first, second)
    return first is second


def _raise(message: str, class_name: str | None = None) -> None:
    raise torch.jit.Error(message or class_name)


def _unwrap(value: object) -> object:
    if value is None:
        raise torch.jit.Error("an optional value is None")
    return value


def _submodule(container: Instance, key: int | str) -> object:
    if isinstance(key, str):
        return containers.DICTS["__getitem__"](container.attributes, key)
    return containers.item(
        [x for x in container.attributes.values() if isinstance(x, Instance)], key
    )


def _constant(node: torch.Node, mirror: Mirror) -> object:
    kind = node.output().type()
    if kind.kind() == "FunctionType":  # its calls are inlined
        return None
    if is_opaque(kind) and node.hasAttribute("value"):
        return mirror.read(Place(node), kind)
    if node.hasAttribute("value") and node.kindOf("value") == "t":
        return node.t("value")
    with untraced():
        return node.output().toIValue()


def _in_dense_layout(x: Tensor, *_: object) -> Tensor:
    return x.clone() if x.layout == torch.strided else x.to_dense()


def _convolution(x: Tensor, *args: object) -> Tensor:
    return (aten.conv2d if x.ndim == 4 else aten.conv3d).default(x, *args)


def _same(value: object) -> object:
    return value


def _nothing(*args: object) -> None:
    return None


_FIXED: dict[str, Operation] = {
    **dict.fromkeys(["prim::Print", "aten::warn"], _nothing),
    **dict.fromkeys(["prim::unchecked_cast", "prim::unchecked_unwrap_optional"], _same),
    # A fork has run to its end by the time that it returns.
    **dict.fromkeys(["aten::wait", "prim::awaitable_wait", "prim::awaitable_nowait"], _same),
    "prim::Uninitialized": lambda: UNSET,
    "prim::ListConstruct": lambda *items: list(items),
    "prim::DictConstruct": lambda *items: dict(zip(map(numbers.plain, items[::2]), items[1::2])),
    "prim::TupleIndex": containers.item,
    "prim::RaiseException": _raise,
    "prim::ModuleContainerIndex": _submodule,
    "prim::EnumName": operator.attrgetter("name"),
    "prim::EnumValue": operator.attrgetter("value"),
    "prim::tolist": tensors.to_list,
    "prim::IfThenElse": lambda condition, then, otherwise: then if condition else otherwise,
    "prim::id": lambda value: 0 if value is None else id(value),
    "prim::AddStatValue": _nothing,
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::set_grad_enabled": lambda mode: _nothing(torch.set_grad_enabled(bool(mode))),
    "aten::_unwrap_optional": _unwrap,
    "aten::__is__": _is,
    "aten::__isnot__": lambda first, second: numbers.negated(_is(first, second)),
    # `optimize_for_inference` moves tensors to another layout, which has kernels of its own.
    **dict.fromkeys(["aten::to_mkldnn", "aten::to_dense"], _in_dense_layout),
    **dict.fromkeys(["prim::MKLDNNHardSwish", "prim::MKLDNNHardSwish_"], aten.hardswish),
    **dict.fromkeys(["prim::MKLDNNHardSigmoid", "prim::MKLDNNHardSigmoid_"], aten.hardsigmoid),
    **dict.fromkeys(["prim::MKLDNNScalarMul", "prim::MKLDNNScalarMul_"], operator.mul),
    **dict.fromkeys(["prim::MKLDNNLayerNorm", "prim::MKLDNNLayerNorm_"], torch.layer_norm),
    "prim::BroadcastMKLDNNTensors": lambda a, b: [x.clone() for x in torch.broadcast_tensors(a, b)],
    "prim::mkldnn_convolution": _convolution,
}


def primitive_of(node: torch.Node, mirror: Mirror) -> Operation | None:
    """As `operation_of`, or None for a node of another kind."""
    match kind := node.kind():
        case "prim::Constant":
            value = _constant(node, mirror)
            return lambda: value
        case "prim::ConstantMKLDNNTensor":
            with untraced():
                dense = node.t("value").to_dense()
            return lambda: dense
        case (
            "prim::MKLDNNHardTanh"
            | "prim::MKLDNNHardTanh_"
            | "prim::MKLDNNClamp"
            | "prim::MKLDNNClamp_"
        ):
            return lambda x: x.clamp(node.f("min_val"), node.f("max_val"))
        case "prim::GetAttr":
            name = node.s("name")
            return lambda owner: owner.attributes[name]
        case "prim::SetAttr":
            name = node.s("name")
            return lambda owner, value: operator.setitem(owner.attributes, name, value)
        case "prim::CreateObject":
            return functools.partial(mirror.new_object, node.output().type())
        case "prim::TupleConstruct":
            make = mirror.tuple_maker(node.output().type())
            return lambda *items: make(items)
        case "prim::TupleUnpack" | "prim::ListUnpack":
            if (count := node.outputsSize()) == 1:
                return lambda items: containers.unpacked(items, 1)[0]
            return lambda items: containers.unpacked(items, count)
        case "prim::TupleSlice":
            return operator.itemgetter(slice(node.i("beg"), node.i("end")))
        case "prim::ConstantChunk":
            return lambda x: x.chunk(node.i("chunks"), node.i("dim"))
        case "prim::isinstance":
            return lambda value: any(_has_type(value, each) for each in node.tys("types"))
        case "aten::hash":
            return functools.partial(texts.exactly, node)
        case "aten::dict" if not node.inputsSize():
            return dict
    if kind in texts.FORMATTING:
        if texts.is_only_reported(node.output()):
            return functools.partial(texts.loosely, kind)
        return functools.partial(texts.exactly, node)
    return _FIXED.get(kind)
