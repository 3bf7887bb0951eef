"""The tensors that the model sees while it is traced."""

from __future__ import annotations

from typing import Any, NamedTuple

from onnxsmith.exporter.nesting import walk
from onnxsmith.exporter.proxies.listener import active_listener, current_listener
from onnxsmith.exporter.torch_internals import OpOverload, Tensor, no_torch_function, torch
from onnxsmith.exporter.trace.entries import Ref

aten = torch.ops.aten

# Views that keep the order of the elements.
SAME_ORDER = {
    aten.view,
    aten.reshape,
    aten._unsafe_view,
    aten.flatten,
    aten.unflatten,
    aten.view_as,
    aten.squeeze,
    aten.unsqueeze,
    aten.alias,
    aten.detach,
    aten.contiguous,
    aten.to,
    aten.type_as,
    aten.reshape_as,
    aten.ravel,
    aten.dropout,
}


class Step(NamedTuple):
    """One call that takes a view: `position` is its result and `...` stands for its source."""

    operator: OpOverload
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    position: int

    def arguments_for(self, source: Ref) -> tuple[object, ...]:
        return walk(lambda item: source if item is ... else item, self.args)


class Traced(torch.Tensor):
    """A tensor without data, whose present value is `ref`.

    A view also has the `root` whose memory it shares and the `steps` that lead here from it. It is
    taken again if it is read after the root has left the value that it has `seen`.
    """

    ref: Ref
    born: int  # when it was made, by `Memory.now`; 0 for what exists before forward runs
    root: Traced | None = None
    steps: tuple[Step, ...] = ()
    seen: Ref | None = None
    weight: torch.Tensor | None = None  # the real tensor that this one stands in for

    __torch_function__ = no_torch_function  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: OpOverload,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        return current_listener().dispatch(operator, args, kwargs or {})

    @property
    def is_static(self) -> bool:
        """Whether its strides are known exactly, since no size that they depend on varies."""
        sizes = (*self.ref.meta.dims, *owner(self).ref.meta.dims)
        return all(isinstance(size, int) for size in sizes)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        listener = active_listener.get()
        return (listener and listener.watcher.tensor_text(self, None)) or f"traced({self.ref.meta})"

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()


def owner(tensor: Traced) -> Traced:
    """The tensor whose memory this one shares.

    That is its root, unless an operator such as `unsqueeze_` has since made the root a view too.
    """
    while tensor.root is not None:
        tensor = tensor.root
    return tensor


def as_tensor(value: object) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value
    kinds = {torch.bool: (bool, torch.SymBool), torch.int64: (int, torch.SymInt)}
    dtype = next((d for d, kind in kinds.items() if isinstance(value, kind)), torch.float32)
    return scalar_tensor(value, dtype)


def scalar_tensor(number: object, dtype: torch.dtype) -> torch.Tensor:
    """Torch takes symbolic numbers here, though its stubs say otherwise."""
    return torch.scalar_tensor(number, dtype=dtype)  # type: ignore[arg-type]
