"""What symbolic numbers and traced tensors ask of the capture that is running."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, NoReturn, Protocol

from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter.torch_internals import OpOverload, Tensor
from onnxsmith.ir import Dim, SymbolicDim
from onnxsmith.sizes.formulas import Formulas
from onnxsmith.sizes.scalars import Condition, Scalar, Truth

if TYPE_CHECKING:
    from onnxsmith.exporter.proxies.lists import Generated, Stored, TracedList
    from onnxsmith.exporter.proxies.numbers import Size


class SizeListener(Protocol):
    """Answers questions about symbolic numbers."""

    @property
    def formulas(self) -> Formulas: ...
    def decide(self, condition: Condition) -> bool: ...
    def expect(self, condition: Condition) -> bool: ...
    def answer(self, condition: Condition, default: bool) -> bool: ...
    def operands(self, operands: list[Scalar]) -> list[Scalar]: ...
    def divisor(self, dim: SymbolicDim) -> Dim: ...
    def limit(self, number: Dim, largest: int) -> None: ...


class PythonListener(Protocol):
    """Looks at what the model's code is doing with a value."""

    def compared(self, truth: Truth, frame: FrameType) -> Truth: ...
    def plain_number(self, scalar: Scalar) -> float: ...
    def number_for_text(self, scalar: Scalar) -> float | None: ...
    def tensor_text(self, tensor: Tensor, spec: str | None) -> str | None: ...
    def check_failure(self, error: type[Exception], what: str) -> None: ...


class ListListener(Protocol):
    """Carries out what is done with a list whose length depends on the inputs."""

    def generated(
        self,
        length: Size,
        item: Callable[[Size], object],
        unrolled: Callable[[], Sequence[object]],
    ) -> Sequence[object]: ...
    def length(self, items: TracedList) -> Size: ...
    def unrolled(self, items: TracedList) -> list[object]: ...
    def item(self, items: TracedList, index: object) -> object: ...
    def pop(self, items: TracedList, index: object) -> object: ...
    def before_adding_to(self, items: list[object], frame: FrameType) -> None: ...
    def refuse(self, message: str, fix: str) -> NoReturn: ...
    def absorb(self, items: TracedList) -> None: ...
    def stored(self, part: Generated) -> Stored: ...
    def as_tensor(self, items: TracedList) -> Tensor: ...
    def call(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object: ...


class Listener(Protocol):
    @property
    def lists(self) -> ListListener: ...
    @property
    def sizes(self) -> SizeListener: ...
    @property
    def watcher(self) -> PythonListener: ...
    def dispatch(
        self, operator: OpOverload, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object: ...


active_listener: ContextVar[Listener | None] = ContextVar("active_listener", default=None)


def current_listener() -> Listener:
    if (listener := active_listener.get()) is None:
        raise escaped()
    return listener


def escaped() -> ExportError:
    return ExportError(
        "escaped-tensor",
        "a tensor or size from an export was used after it, or in another thread",
        fix="do not keep what forward computes in globals or closures while exporting",
    )
