"""Operators that are linear in their complex arguments: the real lowering serves each part."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from onnxsmith.exporter.operators.aten.stable_math import hypot
from onnxsmith.exporter.operators.complex_value import PART_TYPES, Complex
from onnxsmith.exporter.operators.invocation import PLACEMENT, invoke
from onnxsmith.exporter.operators.registry import (
    Request,
    Results,
    Unsupported,
    aten,
    lowers,
    request,
    result_dtype,
)
from onnxsmith.exporter.operators.support.axes import unsqueezed
from onnxsmith.exporter.operators.support.dtypes import cast, to_bool
from onnxsmith.exporter.operators.support.shapes import full, shape
from onnxsmith.exporter.torch_internals import schema_of
from onnxsmith.ir import DataType, Value

Arguments = dict[str, Any]  # by their names in the operator's schema
ByName = TypeVar("ByName", bound=Callable[[Arguments], Results])

# The arguments that hold elements of the result, as opposed to places, sizes and options.
_ELEMENTS = {"self", "input", "other", "tensors", "src", "source", "value", "values", "fill_value"}
_ELEMENTS |= {"s", "prepend", "append", "weight"}


def _lowers_by_name(names: str) -> Callable[[ByName], ByName]:
    """Register, for the aten operators in `names`, a function that takes one dict of arguments."""

    def register(function: ByName) -> ByName:
        def lowering(*args: object, **options: object) -> Results:
            formals = schema_of(request.get().operator).arguments
            named = (formal.name for formal in formals if formal.name not in PLACEMENT)
            return function(dict(zip(named, args)) | options)

        lowers(*(f"aten::{name}" for name in names.split()), complex=True)(lowering)
        return function

    return register


def _real_call(arguments: Arguments) -> list[Any]:
    """The results of the operator's real lowering."""
    call = request.get()
    if "dtype" in arguments:
        arguments = arguments | {"dtype": PART_TYPES.get(arguments["dtype"], arguments["dtype"])}
    dtypes = [dtype and PART_TYPES.get(dtype, dtype) for dtype in call.dtypes]
    return invoke(Request(call.operator, dtypes, call.requirements), (), arguments, custom={})


def _part(x: object, name: str) -> Any:
    """The "real" or "imag" part of an argument of any kind."""
    if x is None:
        return None
    if isinstance(x, list):
        return [_part(item, name) for item in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    if name == "real":
        return x
    return full(shape(x), 0, x.dtype) if isinstance(x, Value) else 0


def _call_on(name: str, arguments: Arguments) -> list[Any]:
    formals = schema_of(request.get().operator).arguments
    elements = [f.name for f in formals if f.name in _ELEMENTS and "int" not in f.type]
    return _real_call(arguments | {key: _part(arguments[key], name) for key in elements})


@_lowers_by_name("""
    alias alias_copy as_strided broadcast_tensors broadcast_to cat clone concat concatenate
    constant_pad_nd contiguous cumsum detach diag diag_embed diagonal diagonal_copy
    diagonal_scatter diff embedding expand expand_as expand_copy fft_fftshift fft_ifftshift fill
    flatten flip full full_like gather index index_copy index_fill index_put index_select
    masked_fill masked_scatter masked_select mean moveaxis movedim mT narrow narrow_copy neg
    negative new_full numpy_T pad permute permute_copy pixel_shuffle pixel_unshuffle ravel
    reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d replication_pad2d
    reshape reshape_as roll scalar_tensor scatter_add select select_copy select_scatter slice
    slice_copy slice_scatter split split_with_sizes squeeze squeeze_copy stack sum swapaxes
    swapdims t t_copy take take_along_dim tensor_split tile trace transpose transpose_copy tril
    triu unbind unflatten unfold unsqueeze unsqueeze_copy view_as where _unsafe_view
""")
def on_each_part(arguments: Arguments) -> Results:
    results = zip(_call_on("real", arguments), _call_on("imag", arguments), request.get().dtypes)
    return [_as_type(Complex(real, imag), dtype) for real, imag, dtype in results]


@_lowers_by_name("var")
def variance(arguments: Arguments) -> Value:
    return _call_on("real", arguments)[0] + _call_on("imag", arguments)[0]


@_lowers_by_name("std")
def deviation(arguments: Arguments) -> Value:
    return hypot(*_call_on("real", arguments), *_call_on("imag", arguments))


@_lowers_by_name("view view_copy")
def view(arguments: Arguments) -> Results:
    if "dtype" in arguments:
        raise Unsupported("it reinterprets complex numbers; view_as_real and view_as_complex work")
    return on_each_part(arguments)


@_lowers_by_name("scatter")
def scatter(arguments: Arguments) -> Results:
    if arguments.get("reduce") == "multiply":
        raise Unsupported("it multiplies complex numbers")
    return on_each_part(arguments)


@_lowers_by_name("add sub subtract rsub index_add")
def add(arguments: Arguments) -> Results:
    if isinstance(arguments["alpha"], complex):
        raise Unsupported("its alpha is complex")
    return on_each_part(arguments)


@_lowers_by_name("""
    empty empty_like empty_permuted empty_strided eye new_empty new_ones new_zeros ones
    ones_like zero zeros zeros_like
""")
def real_constant(arguments: Arguments) -> Value | Complex:
    return convert(*_call_on("real", arguments))


@_lowers_by_name("copy")
def copy(arguments: Arguments) -> Results:
    if result_dtype() in PART_TYPES:
        return on_each_part(arguments)
    return _real_call(arguments | {"src": convert(arguments["src"])})


@lowers(aten.to, aten._to_copy, aten.type_as, complex=True)
def convert(x: Value | Complex, *target: object, **options: object) -> Value | Complex:
    return _as_type(x, result_dtype())


def _as_type(x: Value | Complex, dtype: DataType | None) -> Value | Complex:
    if dtype in PART_TYPES:
        return Complex(_part(x, "real"), _part(x, "imag"))
    if not isinstance(x, Complex):
        return x
    return to_bool(x.real) | to_bool(x.imag) if dtype == DataType.BOOL else x.real


@_lowers_by_name("""
    bmm conv1d conv2d conv3d dot einsum ger inner kron linalg_cross linalg_matmul linear matmul mm
    mul multiply mv outer tensordot
""")
def multiplied_out(arguments: Arguments) -> Complex:
    """A product of several factors: one term for each choice of their parts."""
    bias, dtype = arguments.get("bias"), PART_TYPES[result_dtype()]
    arguments = arguments | ({} if bias is None else {"bias": None})

    def choices(x: object) -> list[tuple[Any, int]]:
        """Each way to make an argument real, with the power of i that its term then needs."""
        if isinstance(x, list):
            picks = itertools.product(*map(choices, x))
            return [([item for item, _ in pick], sum(n for _, n in pick)) for pick in picks]
        return [(x.real, 0), (x.imag, 1)] if isinstance(x, Complex | complex) else [(x, 0)]

    sums: dict[int, Value] = {}
    for values, power in choices(list(arguments.values())):
        (term,) = _real_call(dict(zip(arguments, values)))
        if (side := power % 2) in sums:
            term = sums[side] - term if power % 4 > 1 else sums[side] + term
        sums[side] = term
    if bias is None:
        return Complex(sums[0], sums[1])
    trailing = len(shape(arguments["weight"].real)) - 2  # a convolution's axes after the channels
    bias = bias.map(lambda part: unsqueezed(cast(part, dtype), range(1, trailing + 1)))
    return Complex(sums[0] + bias.real, sums[1] + bias.imag)
