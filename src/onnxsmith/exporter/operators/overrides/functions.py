"""Calls that torch's Python binding would freeze, reject or answer wrongly before dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.operators.tracing import OVERRIDES, Tracing, overrides
from onnxsmith.exporter.proxies.numbers import SYMBOLIC
from onnxsmith.exporter.proxies.tensors import Traced, as_tensor, owner
from onnxsmith.exporter.torch_internals import OpOverload, schema_of, torch, untraced
from onnxsmith.exporter.trace.record import contiguous_strides

functional = torch.nn.functional


def _varies(data: Any) -> bool:
    return any(isinstance(item, (*SYMBOLIC, torch.Tensor)) for item in flatten(data))


@overrides(torch.tensor, torch.as_tensor, torch.asarray)
def _tensor(tracer: Tracing, function: Any, data: Any, dtype: Any = None, **options: Any) -> Any:
    if isinstance(data, torch.Tensor):
        return data.to(dtype or data.dtype, copy=function is torch.tensor)
    if not _varies(data):
        return function(data, dtype=dtype, **options | {"device": "cpu"})
    dtype = dtype or functools.reduce(
        torch.promote_types, [as_tensor(x).dtype for x in flatten(data)]
    )

    def build(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return torch.stack([build(item) for item in part])
        if isinstance(part, torch.Tensor):
            return part.to(dtype).reshape(())
        return torch.scalar_tensor(part, dtype=dtype)

    return build(data)


@overrides(torch.Tensor.new_tensor)
def _new_tensor(
    tracer: Tracing, function: Any, like: Any, data: Any, dtype: Any = None, **options: Any
) -> Any:
    return _tensor(tracer, torch.tensor, data, dtype or like.dtype, **options)


@overrides(torch.Tensor.tolist)
def _tolist(tracer: Tracing, function: Any, tensor: Any) -> Any:
    if (value := tracer.memory.value_of(tensor)) is not None:
        with untraced():
            return value.tolist()
    if not tensor.ndim:
        return tracer.hand_over(tensor.item())
    return [_tolist(tracer, function, row) for row in tensor]


@overrides(torch.Tensor.numpy, torch.Tensor.__array__)
def _numpy(tracer: Tracing, function: Any, tensor: Any, *args: Any, **options: Any) -> Any:
    if (value := tracer.memory.value_of(tensor)) is None:
        fix = "use torch functions in place of NumPy's"
        raise tracer.error(
            "escaped-tensor", "a tensor that depends on the inputs is given to NumPy", fix
        )
    with untraced():
        return function(value.clone(), *args, **options)


@overrides(torch.Tensor.__repr__, torch.Tensor.__format__)
def _show(tracer: Tracing, function: Any, tensor: Any, *args: Any, **options: Any) -> str:
    text = tracer.tensor_text(tensor, args[0] if args else None)
    return f"traced({tracer.memory.read(tensor).meta})" if text is None else text


@overrides(torch.Tensor.item)
def _item(tracer: Tracing, function: Any, tensor: Any) -> Any:
    return tracer.hand_over(function(tensor))


def _selected(tensor: Any, index: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Apply the dynamic ints in an index, which torch would make plain. Returns what is left."""

    def axes(item: Any) -> int:
        if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.ndim
        return not (item is None or item is ... or type(item) is bool)

    for at in reversed([i for i, item in enumerate(index) if isinstance(item, torch.SymInt)]):
        from_end = any(item is ... for item in index[:at])
        axis = -sum(map(axes, index[at:])) if from_end else sum(map(axes, index[:at]))
        tensor, index = tensor.select(axis, index[at]), index[:at] + index[at + 1 :]
    return tensor, index


@overrides(torch.Tensor.__getitem__, torch.Tensor.__setitem__)
def _index(tracer: Tracing, function: Any, tensor: Any, index: Any, *value: Any) -> Any:
    def number(item: Any) -> Any:
        return item.item() if type(item) is Traced else item

    def symbolic(item: Any) -> Any:
        if type(item) is slice:
            return slice(number(item.start), number(item.stop), number(item.step))
        if type(item) is Traced and not item.ndim and item.dtype not in (torch.bool, torch.uint8):
            return item.item()
        if type(item) is list and any(isinstance(x, SYMBOLIC) for x in flatten(item)):
            return _tensor(tracer, torch.tensor, item)
        return item

    index = tuple(map(symbolic, index)) if type(index) is tuple else symbolic(index)
    if type(index) is tuple or isinstance(index, torch.SymInt):
        tensor, index = _selected(tensor, index if type(index) is tuple else (index,))
    if value and isinstance(value[0], SYMBOLIC):
        value = (torch.scalar_tensor(value[0], dtype=tensor.dtype),)
    return function(tensor, index, *value)


@overrides(torch.Tensor.is_contiguous)
def _is_contiguous(
    tracer: Tracing, function: Any, tensor: Any, memory_format: Any = torch.contiguous_format
) -> bool:
    meta = tracer.memory.stand_in(tensor).ref.meta
    if memory_format != torch.contiguous_format:
        return all(isinstance(size, int) for size in meta.dims) and function(
            tensor, memory_format=memory_format
        )
    dense = contiguous_strides(meta.dims)
    return all(size == 1 or a == b for size, a, b in zip(meta.dims, meta.strides, dense))


@overrides(torch.Tensor.contiguous)
def _contiguous(
    tracer: Tracing, function: Any, tensor: Any, memory_format: Any = torch.contiguous_format
) -> Any:
    if memory_format == torch.contiguous_format and not tracer.memory.stand_in(tensor).is_static:
        return tracer.contiguous(tensor)
    if _is_contiguous(tracer, torch.Tensor.is_contiguous, tensor, memory_format):
        return tensor
    return tensor.clone(memory_format=memory_format)


@overrides(torch.Tensor.data.__get__)
def _data(tracer: Tracing, function: Any, tensor: Any) -> Any:
    return tensor.detach()


@overrides(torch.Tensor.data.__set__)
def _set_data(tracer: Tracing, function: Any, tensor: Any, value: Any) -> None:
    old, new = map(tracer.memory.stand_in, (tensor, value))
    unmoved = all(step.operator.overloadpacket in (aten.to, aten.detach) for step in new.steps)
    if owner(new) is old and unmoved:  # as when `Module.to` has nothing to change
        return
    fix = "use tensor.copy_(value), or bind the name to the new tensor"
    raise tracer.error("unsupported-write", "an assignment to .data cannot be traced", fix)


@overrides(torch.Tensor.backward, torch.autograd.grad, torch.autograd.backward)
def _gradient(tracer: Tracing, function: Any, *args: Any, **options: Any) -> None:
    fix = "write the derivative out with torch operators"
    raise tracer.error("unsupported-operator", "forward computes gradients with autograd", fix)


def _keeping_sizes(operator: OpOverload) -> Callable[..., Any]:
    """Torch's parser makes the int arguments of some operators plain. This goes around it."""

    def override(tracer: Tracing, function: Any, *args: Any, **options: Any) -> Any:
        if not any(isinstance(item, SYMBOLIC) for item in flatten([args, options])):
            return function(*args, **options)
        formals = schema_of(operator).arguments
        given = dict(zip((formal.name for formal in formals), args)) | options
        given.setdefault("self", given.get("input"))
        axes = int(digit) if (digit := schema_of(operator).name[-2]).isdigit() else 0
        values = {}
        for formal in formals:
            value = formal.default if given.get(formal.name) is None else given[formal.name]
            is_one = "List" in formal.type and isinstance(value, int | torch.SymInt)
            values[formal.name] = [value] * axes if is_one else value
        keywords = {f.name: values.pop(f.name) for f in formals if f.keyword_only}
        with untraced():
            result = tracer.dispatch(operator, tuple(values.values()), keywords)
        return (
            result[0] if isinstance(result, tuple) and not given.get("return_indices") else result
        )

    return override


for _function, _operator in {
    torch.istft: aten.istft.default,
    torch.Tensor.istft: aten.istft.default,
    torch.fft.fftfreq: aten.fft_fftfreq.default,
    torch.fft.rfftfreq: aten.fft_rfftfreq.default,
    torch.linspace: aten.linspace.default,
    torch.logspace: aten.logspace.default,
    torch.tril_indices: aten.tril_indices.default,
    torch.triu_indices: aten.triu_indices.default,
    torch.Tensor.unfold: aten.unfold.default,
    functional.one_hot: aten.one_hot.default,
    **{
        getattr(functional, name): getattr(aten, name).default
        for kind in ("avg_pool", "max_pool")
        for name in (f"{kind}{axes}d" for axes in (1, 2, 3))
    },
}.items():
    OVERRIDES[_function] = _keeping_sizes(_operator)


@overrides(torch.hann_window, torch.blackman_window, torch.bartlett_window)
def _window(
    tracer: Tracing, function: Any, window_length: Any, periodic: bool = True, **options: Any
) -> Any:
    operator = getattr(aten, function.__name__).periodic
    return _keeping_sizes(operator)(tracer, function, window_length, periodic, **options)


def attention(plain: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap scaled_dot_product_attention, whose parser rejects symbolic flags before any mode."""

    @functools.wraps(plain)
    def wrapper(query: Any, *args: Any, **options: Any) -> Any:
        if isinstance(options.get("scale"), SYMBOLIC):
            query, options["scale"] = query * options["scale"], 1.0

        def flag(value: Any) -> Any:
            return bool(value) if isinstance(value, torch.SymBool) else value

        return plain(query, *map(flag, args), **{name: flag(v) for name, v in options.items()})

    return wrapper
