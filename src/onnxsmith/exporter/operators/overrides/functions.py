"""Calls that torch's Python binding would freeze, reject or answer wrongly before dispatch."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.registry import aten
from onnxsmith.exporter.operators.tracing import OVERRIDES, Tracing, overrides
from onnxsmith.exporter.proxies.listener import current_listener
from onnxsmith.exporter.proxies.lists import TracedList, is_dynamic
from onnxsmith.exporter.proxies.numbers import SYMBOLIC, Number, Size
from onnxsmith.exporter.proxies.tensors import Traced, as_tensor, owner, scalar_tensor
from onnxsmith.exporter.torch_internals import (
    OpOverload,
    Tensor,
    insist,
    schema_of,
    torch,
    untraced,
)
from onnxsmith.exporter.trace.record import contiguous_strides

functional = torch.nn.functional
_ON_THE_CPU = torch.empty(0, device="cpu")


def _varies(data: object) -> bool:
    return any(isinstance(item, (*SYMBOLIC, torch.Tensor)) for item in flatten(data))


@overrides(torch.tensor, torch.as_tensor, torch.asarray)
def _tensor(
    tracer: Tracing,
    function: Callable[..., Tensor],
    data: object,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor:
    if isinstance(data, torch.Tensor):
        if function is torch.tensor:
            return data.detach().to(dtype or data.dtype, copy=True)
        return data.to(dtype or data.dtype)
    if type(data) is TracedList and data.is_dynamic:
        with tracer.overriding():
            made = current_listener().lists.as_tensor(data)
        return made.to(dtype or (torch.float32 if made.dtype == torch.float64 else made.dtype))
    if not _varies(data):
        return function(data, dtype=dtype, **options | {"device": "cpu"})
    dtype = dtype or functools.reduce(
        torch.promote_types, [as_tensor(x).dtype for x in flatten(data)]
    )

    def build(part: object) -> Tensor:
        if isinstance(part, list | tuple):
            return torch.stack([build(item) for item in part])
        if isinstance(part, torch.Tensor):
            return part.to(dtype).reshape(())
        return scalar_tensor(part, dtype)

    return build(data)


@overrides(torch.Tensor.new_tensor)
def _new_tensor(
    tracer: Tracing,
    function: Callable[..., Tensor],
    like: Tensor,
    data: object,
    dtype: torch.dtype | None = None,
    **options: object,
) -> Tensor:
    return _tensor(tracer, torch.tensor, data, dtype or like.dtype, **options)


@overrides(torch.Tensor.numpy, torch.Tensor.__array__)
def _numpy(
    tracer: Tracing,
    function: Callable[..., Tensor],
    tensor: Tensor,
    *args: object,
    **options: object,
) -> object:
    if (value := tracer.memory.value_of(tensor)) is None:
        fix = "use torch functions in place of NumPy's"
        raise tracer.error(
            "escaped-tensor", "a tensor that depends on the inputs is given to NumPy", fix
        )
    with untraced():
        return function(value.clone(), *args, **options)


@overrides(torch.Tensor.__repr__, torch.Tensor.__format__)
def _show(
    tracer: Tracing, function: Callable[..., Tensor], tensor: Tensor, *args: str, **options: object
) -> str:
    text = tracer.tensor_text(tensor, args[0] if args else None)
    return f"traced({tracer.memory.read(tensor).meta})" if text is None else text


@overrides(torch.Tensor.item)
def _item(tracer: Tracing, function: Callable[..., Number], tensor: Tensor) -> Number:
    return tracer.hand_over(function(tensor))


def _selected(tensor: Tensor, index: tuple[object, ...]) -> tuple[Tensor, tuple[object, ...]]:
    """Apply the dynamic ints in an index, which torch would make plain. Returns what is left."""

    def axes(item: object) -> int:
        if isinstance(item, torch.Tensor) and item.dtype in (torch.bool, torch.uint8):
            return item.ndim
        return 0 if item is None or item is ... or type(item) is bool else 1

    dynamic = [(at, item) for at, item in enumerate(index) if isinstance(item, torch.SymInt)]
    for at, position in reversed(dynamic):
        from_end = any(item is ... for item in index[:at])
        axis = -sum(map(axes, index[at:])) if from_end else sum(map(axes, index[:at]))
        tensor, index = tensor.select(axis, position), index[:at] + index[at + 1 :]
    return tensor, index


@overrides(torch.Tensor.__getitem__, torch.Tensor.__setitem__)
def _index(
    tracer: Tracing, function: Callable[..., Tensor], tensor: Tensor, index: object, *value: object
) -> Tensor:
    def number(item: object) -> object:
        return item.item() if type(item) is Traced else item

    def symbolic(item: object) -> object:
        if type(item) is slice:
            return slice(number(item.start), number(item.stop), number(item.step))
        if type(item) is Traced and not item.ndim and item.dtype not in (torch.bool, torch.uint8):
            return item.item()
        if is_dynamic(item) or (
            isinstance(item, list) and any(isinstance(x, SYMBOLIC) for x in flatten(item))
        ):
            return _tensor(tracer, torch.tensor, item)
        return item

    index = tuple(map(symbolic, index)) if type(index) is tuple else symbolic(index)
    if type(index) is tuple or isinstance(index, torch.SymInt):
        tensor, index = _selected(tensor, index if type(index) is tuple else (index,))
    if value and isinstance(value[0], SYMBOLIC):
        value = (scalar_tensor(value[0], tensor.dtype),)
    elif value and isinstance(value[0], Tensor):
        value = (_without_surplus_axes(value[0], tensor, index),)
    return function(tensor, index, *value)


def _without_surplus_axes(value: Tensor, target: Tensor, index: object) -> Tensor:
    """An assigned value may have further leading axes of size 1. Torch drops only static ones."""
    items = index if type(index) is tuple else (index,)
    if not all(item is None or item is ... or type(item) in (int, slice) for item in items):
        return value
    added, removed = sum(item is None for item in items), sum(type(item) is int for item in items)
    surplus = value.shape[: max(value.ndim - (target.ndim + added - removed), 0)]
    if any(isinstance(size, torch.SymInt) for size in surplus):
        for size in surplus:
            insist(size == 1, "an assigned tensor has more axes than its place")
            value = value[0]
    return value


@overrides(*(getattr(torch.Tensor, name).__get__ for name in ("device", "is_cuda", "is_cpu")))
def _placement(tracer: Tracing, function: Callable[[Tensor], object], tensor: Tensor) -> object:
    """Traced tensors are on the CPU, so the weights on a GPU must seem to be there too."""
    is_elsewhere = type(tensor) is not Traced and tensor.device.type not in ("cpu", "meta")
    return function(_ON_THE_CPU if is_elsewhere else tensor)


@overrides(torch.Tensor.is_contiguous)
def _is_contiguous(
    tracer: Tracing,
    function: Callable[..., bool],
    tensor: Tensor,
    memory_format: torch.memory_format = torch.contiguous_format,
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
    tracer: Tracing,
    function: Callable[..., Tensor],
    tensor: Tensor,
    memory_format: torch.memory_format = torch.contiguous_format,
) -> Tensor:
    if memory_format == torch.contiguous_format and not tracer.memory.stand_in(tensor).is_static:
        return tracer.contiguous(tensor)
    if _is_contiguous(tracer, torch.Tensor.is_contiguous, tensor, memory_format):
        return tensor
    return tensor.clone(memory_format=memory_format)


@overrides(torch.Tensor.data.__get__)  # type: ignore[attr-defined]
def _data(tracer: Tracing, function: Callable[..., Tensor], tensor: Tensor) -> Tensor:
    return tensor.detach()


@overrides(torch.Tensor.data.__set__)  # type: ignore[attr-defined]
def _set_data(
    tracer: Tracing, function: Callable[..., Tensor], tensor: Tensor, value: Tensor
) -> None:
    old, new = map(tracer.memory.stand_in, (tensor, value))
    unmoved = all(step.operator.overloadpacket in (aten.to, aten.detach) for step in new.steps)
    if owner(new) is old and unmoved:  # as when `Module.to` has nothing to change
        return
    fix = "use tensor.copy_(value), or bind the name to the new tensor"
    raise tracer.error("unsupported-write", "an assignment to .data cannot be traced", fix)


def may_bypass_parser(tracer: Tracing, arguments: object) -> bool:
    """Whether a call has symbolic numbers, and autograd, which is bypassed too, need not see it."""
    items = flatten(arguments)
    if tracer.uses_autograd and any(isinstance(x, Tensor) and x.requires_grad for x in items):
        return False
    return any(isinstance(item, SYMBOLIC) for item in items)


def _keeping_sizes(operator: OpOverload) -> Callable[..., object]:
    """Torch's parser makes the int arguments of some operators plain. This goes around it."""

    def override(
        tracer: Tracing, function: Callable[..., Tensor], *args: object, **options: object
    ) -> object:
        if not may_bypass_parser(tracer, [args, options]):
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
    tracer: Tracing,
    function: Callable[..., Tensor],
    window_length: Size,
    periodic: bool = True,
    **options: object,
) -> object:
    operator = getattr(aten, function.__name__).periodic
    return _keeping_sizes(operator)(tracer, function, window_length, periodic, **options)


def attention(plain: Callable[..., object]) -> Callable[..., object]:
    """Wrap scaled_dot_product_attention, whose parser rejects symbolic flags before any mode."""

    @functools.wraps(plain)
    def wrapper(query: Tensor, *args: object, **options: object) -> object:
        if isinstance(scale := options.get("scale"), SYMBOLIC):
            query, options["scale"] = query * scale, 1.0  # type: ignore[operator, assignment]

        def flag(value: object) -> object:
            return bool(value) if isinstance(value, torch.SymBool) else value

        return plain(query, *map(flag, args), **{name: flag(v) for name, v in options.items()})

    return wrapper
