"""TorchScript's operations on tensors that are no operators of the dispatcher, or bypass it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence

from onnxsmith.exporter.capture.torchscript.numbers import Operation, tensor_of
from onnxsmith.exporter.operators.nn.resampling import OPERATORS
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.proxies.lists import TracedList
from onnxsmith.exporter.proxies.numbers import Size
from onnxsmith.exporter.torch_internals import Tensor, insist, torch

# TorchScript knows a dtype, a layout or a memory format as its position in these.
_DTYPES = (
    *(torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.float16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128, torch.bool),
    *(torch.qint8, torch.quint8, torch.qint32, torch.bfloat16),
    *(torch.quint4x2, torch.quint2x4, torch.bits1x8, torch.bits2x4, torch.bits4x2),
    *(torch.bits8, torch.bits16, torch.float8_e5m2, torch.float8_e4m3fn),
    *(torch.float8_e5m2fnuz, torch.float8_e4m3fnuz, torch.uint16, torch.uint32, torch.uint64),
)
_LAYOUTS = (torch.strided, torch.sparse_coo, torch.sparse_csr)
_FORMATS = (
    torch.contiguous_format,
    torch.preserve_format,
    torch.channels_last,
    torch.channels_last_3d,
)


def code_of(value: object) -> object:
    """A dtype, layout or memory format as its number. All else stays as it is."""
    for table in (_DTYPES, _LAYOUTS, _FORMATS):
        if isinstance(value, type(table[0])):
            return table.index(value)
    return value


def decoded(value: object, name: str) -> object:
    """The argument of this name, as the dispatcher takes it."""
    tables = {"dtype": _DTYPES, "layout": _LAYOUTS, "memory_format": _FORMATS}
    return tables[name][value] if name in tables and isinstance(value, int) else value


def _dtype(code: int | None) -> torch.dtype | None:
    return None if code is None else _DTYPES[code]


def _length(x: Tensor) -> Size:
    if not x.ndim:
        raise torch.jit.Error("len() of a 0-d tensor")
    return x.shape[0]


def _sizes(sizes: Size | Sequence[Size]) -> Size | list[Size]:
    return list(sizes) if isinstance(sizes, Sequence) else sizes


def _cast(x: Tensor, code: int | None, _: bool, copy: bool) -> Tensor:
    return x.to(_dtype(code) or x.dtype, copy=copy)


def literal(
    element: str, data: object, code: int | None, device: object, requires_grad: bool = False
) -> Tensor:
    """`torch.tensor`, where even an empty list has elements of a known type."""
    types = {"IntType": torch.int64, "BoolType": torch.bool}
    made = torch.tensor(data, dtype=_dtype(code) or types.get(element))
    return made.requires_grad_() if requires_grad else made


def to_list(x: Tensor, rank: int, *_: object) -> object:
    insist(x.ndim == rank, "the annotation of tolist() has another depth than the tensor")
    return x.tolist()


def _upsample(mode: str, antialias: bool, x: Tensor, sizes: object, *rest: object) -> Tensor:
    """Through the function, whose override keeps factors symbolic."""
    corners, factors = (None, *rest) if "nearest" in mode else rest
    return _interpolate(x, sizes, factors, mode, corners, None, antialias)


def _interpolate(*args: object) -> Tensor:
    return torch.nn.functional.interpolate(*args)  # type: ignore[arg-type]


def _einsum(*args: object) -> Tensor:
    return torch.einsum(*args)


def _gradients(
    outputs: list[Tensor],
    inputs: list[Tensor],
    weights: list[Tensor] | None,
    retain_graph: bool | None,
    create_graph: bool,
    allow_unused: bool,
) -> list[Tensor]:
    options = weights, retain_graph, create_graph
    return list(torch.autograd.grad(outputs, inputs, *options, allow_unused=allow_unused))


def _parts(name: str) -> Operation:
    return lambda x, *args: TracedList.of(getattr(x, name)(*args))


def _method(name: str) -> Operation:
    return lambda x, *args: getattr(x, name)(*args)


_FLAGS = ["cpu", "cuda", "xla", "xpu", "mps", "mtia", "ipu", "maia", "vulkan", "meta", "mkldnn"]
_FLAGS += ["nested", "quantized", "sparse", "sparse_csr"]
_PROPERTIES = ("device", "data", "itemsize", "nbytes", "requires_grad", "grad", "name")
_METHODS = ["dim", "numel", "item", "element_size", "storage_offset", "cpu", "get_device"]
_METHODS += ["is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg"]
_CONVERSIONS = ("Bool", "Int", "Float", "IntImplicit", "FloatImplicit", "ScalarImplicit")

# By name, or by name and overload. The caller converts a result to the type that its schema gives.
OPERATIONS: dict[str, Operation] = {
    **{f"is_{name}": operator.attrgetter(f"is_{name}") for name in _FLAGS},
    **{name: operator.attrgetter(name) for name in _PROPERTIES},
    **{name: _method(name) for name in _METHODS},
    **dict.fromkeys(_CONVERSIONS, lambda x: x),
    **dict.fromkeys(["size", "sym_size", "shape"], lambda x, *axis: _sizes(x.size(*axis))),
    **dict.fromkeys(["stride", "sym_stride"], lambda x, *axis: _sizes(x.stride(*axis))),
    **dict.fromkeys(["copy_.int", "copy_.float"], _method("fill_")),
    **{
        f"{name}.vec": functools.partial(_upsample, mode, antialias)
        for (mode, antialias, _), name in OPERATORS.items()
    },
    "dtype": lambda x: code_of(x.dtype),
    "layout": lambda x: code_of(x.layout),
    "len": _length,
    "sym_numel": _method("numel"),
    "cuda": lambda x: x,
    "abs": _method("abs"),
    "requires_grad_": _method("requires_grad_"),
    "backward": _method("backward"),
    "numpy_T.a": aten.numpy_T.default,
    "matrix_H.a": aten.matrix_H.default,
    "mT.a": aten.mT.default,
    "mH.a": aten.mH.default,
    "is_contiguous": lambda x, code=0: x.is_contiguous(memory_format=_FORMATS[code]),
    "contiguous": lambda x, code: x.contiguous(memory_format=_FORMATS[code]),
    "to.prim_Device": lambda x, device, *rest: _cast(x, *rest),
    "to.prim_dtype": _cast,
    "to.prim_other": lambda x, *rest: _cast(x, None, *rest),
    "as_tensor": lambda x, code, device: _cast(x, code, False, False),
    "copy_.Tensor": _method("copy_"),
    # Their overrides give lists whose length may depend on the inputs.
    **{name: _parts(name) for name in ("unbind", "split", "chunk")},
    "split_with_sizes": _parts("split"),
    "einsum.sublist": _einsum,
    "index.Tensor_hacked_twin": aten.index.Tensor,
    "index_put.hacked_twin": aten.index_put.default,
    "index_put_.hacked_twin": aten.index_put_.default,
    "_unsafe_index.Tensor_hacked_twin": aten.index.Tensor,
    "_unsafe_index_put.hacked_twin": aten.index_put.default,
    "_index_put_impl_.hacked_twin": lambda *args: aten.index_put_.default(*args[:4]),
    "_no_grad_embedding_renorm_": aten.embedding_renorm_.default,
    "_no_grad_fill_": _method("fill_"),
    "_no_grad_zero_": _method("zero_"),
    "_no_grad_normal_": lambda x, mean, std, *_: x.normal_(mean, std),
    "_no_grad_uniform_": lambda x, low, high, *_: x.uniform_(low, high),
    "_tensor_to_list": _method("tolist"),
    "__interpolate": _interpolate,
    "dequantize.tensor": _method("dequantize"),
}

# These take no tensor first.
CONSTRUCTORS: dict[str, Operation] = {
    "NumToTensor": tensor_of,
    "grad": _gradients,
    "_list_to_tensor": lambda items: torch.tensor(items, dtype=torch.int32),
    "VarConcat": lambda *args: torch.cat(args[:-1], args[-1]),
    "VarStack": lambda *args: torch.stack(args[:-1], args[-1]),
}
