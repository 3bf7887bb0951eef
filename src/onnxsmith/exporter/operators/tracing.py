"""What an override or a decomposition may ask of the capture that is running."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

from onnxsmith.exporter.proxies.listener import escaped
from onnxsmith.exporter.proxies.numbers import Number, Size
from onnxsmith.exporter.proxies.tensors import Traced
from onnxsmith.exporter.torch_internals import OpOverload, Tensor, torch
from onnxsmith.exporter.trace.entries import Ref
from onnxsmith.ops import Op
from onnxsmith.sizes.scalars import Truth


class TensorMemory(Protocol):
    """Converts between real tensors, traced tensors and refs."""

    lost_gradient: bool

    def stand_in(self, tensor: Tensor) -> Traced: ...
    def read(self, tensor: Tensor) -> Ref: ...
    def wrap(self, ref: Ref) -> Traced: ...
    def literal(self, tensor: Tensor) -> Traced: ...
    def value_of(self, tensor: Tensor) -> Tensor | None: ...


class Tracing(Protocol):
    @property
    def memory(self) -> TensorMemory: ...
    @property
    def opset_version(self) -> int: ...
    @property
    def decomposing(self) -> Sequence[OpOverload]:
        """The operators whose decompositions are running, the outermost first."""

    @property
    def uses_autograd(self) -> bool: ...
    def require_autograd(self) -> None:
        """Trace the model again with autograd on, unless it is."""

    def join_later(self) -> None:
        """Trace the model again with its branches joined further out, if they can be."""

    def dispatch(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Any:
        """Trace a call without going through torch's argument parser."""

    def tracing(self) -> AbstractContextManager[object]:
        """Trace the torch calls in a block. Torch turns that off while it calls an override."""

    def overriding(self) -> AbstractContextManager[object]:
        """Apply only the overrides in a block."""

    def error(self, code: str, message: str, fix: str | None = None) -> BaseException:
        """An error to raise, at the model's present line, that the model cannot catch."""

    def require(self, truth: Truth, reason: str) -> None:
        """Make it an input check that `truth` holds, as torch fails otherwise."""

    def number_in(self, tensor: Tensor) -> Number:
        """The one element of a tensor, as a symbolic number."""

    def hand_over(self, number: Number) -> Number:
        """The number as the model's code is to get it."""

    def tensor_text(self, tensor: Tensor, spec: str | None) -> str | None:
        """The tensor's real text, or None if the model only prints it."""

    def contiguous(self, tensor: Tensor) -> Tensor:
        """`Tensor.contiguous` for dynamic sizes, which may decide whether it copies."""

    def scan(
        self, step: Callable[..., object], initial: Sequence[Tensor], scanned: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The last carried values, then the stacks of the other results of `step`."""

    def onnx_node(
        self,
        operator: Op,
        inputs: Sequence[Tensor | None],
        attributes: Mapping[str, object],
        metadata: Mapping[str, str],
        results: Sequence[tuple[torch.dtype, Sequence[Size]]],
    ) -> list[Tensor]:
        """Record an ONNX operator, whose results have these types and shapes."""


active_tracer: ContextVar[Tracing | None] = ContextVar("active_tracer", default=None)


def current_tracer() -> Tracing:
    if (tracer := active_tracer.get()) is None:
        raise escaped()
    return tracer


Override = TypeVar("Override", bound=Callable[..., object])
OVERRIDES: dict[object, Callable[..., object]] = {}


def overrides(*functions: object) -> Callable[[Override], Override]:
    """Register `override(tracer, function, *args, **kwargs)` to be called in place of functions."""

    def register(override: Override) -> Override:
        OVERRIDES.update(dict.fromkeys(functions, override))
        return override

    return register
