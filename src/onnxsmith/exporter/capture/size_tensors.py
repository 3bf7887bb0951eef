"""Tensors of one element that are computed from sizes alone, read back as symbolic numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from onnxsmith.exporter.capture.shape_env import ShapeEnv
from onnxsmith.exporter.proxies.numbers import Number, from_torch, to_torch
from onnxsmith.exporter.torch_internals import schema_of, torch, untraced
from onnxsmith.exporter.trace.entries import Item, OpCall, Ref
from onnxsmith.exporter.trace.interpreter import Interpreter
from onnxsmith.sizes.formulas import is_exact

_DEEPEST = 24
_COPIES = ("scalar_tensor", "to", "_to_copy", "clone", "alias", "detach", "view", "reshape")
_UNARY: dict[str, Callable[..., Number]] = {
    **dict.fromkeys([*_COPIES, "squeeze", "unsqueeze"], lambda x: x),
    "neg": operator.neg,
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
}
_BINARY: dict[str, Callable[..., Number]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "eq", "ne")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
    "rsub": lambda a, b: b - a,
}
_EXACT = {torch.int64, torch.int32, torch.float32, torch.float64, torch.bool}


def number_in(ref: Ref, shape_env: ShapeEnv, constants: Interpreter) -> Number:
    """The one element of a tensor: in terms of sizes if it can be, and else as unknown data."""
    if (number := _from_sizes(ref, shape_env, constants, 0)) is not None:
        return number
    element, formulas = Item.of(ref), shape_env.record.formulas
    if ref.meta.dtype == torch.bool:
        return to_torch(formulas.truth_of(element))
    return to_torch(element if ref.meta.dtype.is_floating_point else formulas.symbol_for(element))


def _from_sizes(
    item: object, shape_env: ShapeEnv, constants: Interpreter, depth: int
) -> Number | None:
    """The SymInt, SymFloat or SymBool that a ref's one element equals, or None if it needs data."""
    if type(item) is not Ref:
        return None if shape_env.from_data(item) else to_torch(item)
    call, dtype = item.producer, item.meta.dtype
    if any(size != 1 for size in item.meta.dims) or dtype not in _EXACT or depth > _DEEPEST:
        return None
    if item.constant:
        with untraced():
            value = constants.value(item)
            return None if value.is_meta else value.item()
    if not isinstance(call, OpCall):
        return None
    name, count = schema_of(call.operator).name, len(call.args)
    if name == "div" and call.kwargs == {"rounding_mode": "floor"}:
        name = "floor_divide"
    elif name in _BINARY and (count != 2 or call.kwargs):
        return None
    function = _UNARY.get(name) or _BINARY.get(name)
    if function is None or call.operator is torch.ops.aten.view.dtype:
        return None
    operands = call.args[:2] if name in _BINARY else call.args[:1]
    args = [_from_sizes(arg, shape_env, constants, depth + 1) for arg in operands]
    if any(arg is None or isinstance(arg, bool | torch.SymBool) for arg in args):
        return None
    # Formulas have double precision. A rounded float32 may cross a whole number where they do not.
    rounded = [arg for arg in args if not is_exact(from_torch(arg))]
    if torch.float32 in (dtype, *(arg.meta.dtype for arg in call.args if type(arg) is Ref)):
        shifted = name in ("add", "sub") and all(isinstance(x, torch.SymFloat) for x in rounded)
        if name in _BINARY and len(rounded) > shifted:
            return None
    result = function(*args)
    if dtype == torch.bool:
        return result if isinstance(result, bool | torch.SymBool) else result != 0
    return torch.sym_float(result) if dtype.is_floating_point else torch.sym_int(result)
