"""Transformations of whole models."""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Concatenate, ParamSpec

import onnx

from onnxsmith.ir.graph import Model
from onnxsmith.ir.io.deserialize import from_proto
from onnxsmith.ir.io.serialize import to_proto

_Options = ParamSpec("_Options")


def as_model(model: Model | onnx.ModelProto) -> Model:
    if isinstance(model, Model):
        return model
    if isinstance(model, onnx.ModelProto):
        return from_proto(model)
    raise TypeError(
        f"expected an ir.Model or an onnx.ModelProto, got {type(model).__name__}; "
        "onnxsmith.load reads a file"
    )


def takes_model(
    function: Callable[Concatenate[Model, _Options], object],
) -> Callable[Concatenate[Model | onnx.ModelProto, _Options], Any]:
    """Let a function that changes an `ir.Model` in place take a `ModelProto` too.

    The proto is left alone, and where the function returns a model, the caller gets a new proto.
    """

    @functools.wraps(function)
    def wrapper(
        model: Model | onnx.ModelProto, *args: _Options.args, **options: _Options.kwargs
    ) -> object:
        if isinstance(model, Model):
            return function(model, *args, **options)
        result = function(as_model(model), *args, **options)
        if isinstance(result, PassResult):
            return replace(result, model=to_proto(result.model))
        return to_proto(result) if isinstance(result, Model) else result

    return wrapper


@dataclass(frozen=True)
class PassResult:
    """The model after a pass, whether it changed, and how often each thing was done."""

    model: Any
    modified: bool
    counts: dict[Any, int] = field(default_factory=dict)


class Pass(ABC):
    """A transformation that changes a model in place. Subclasses define `call`."""

    @abstractmethod
    def call(self, model: Model) -> PassResult: ...

    def requires(self, model: Model) -> None:  # noqa: B027
        """Raise if the pass cannot take this model."""

    def ensures(self, model: Model) -> None:  # noqa: B027
        """Raise if the pass has left the model as it must not."""

    def __call__(self, model: Model | onnx.ModelProto) -> PassResult:
        return takes_model(self._checked_call)(model)

    def _checked_call(self, model: Model) -> PassResult:
        self.requires(model)
        result = self.call(model)
        self.ensures(model)
        return result


class Sequential(Pass):
    """Passes in order. They repeat, `steps` times at most, until none changes the model."""

    def __init__(self, *passes: Pass, steps: int = 1) -> None:
        self.passes, self.steps = passes, steps

    def call(self, model: Model) -> PassResult:
        counts: Counter[object] = Counter()
        modified = False
        for _ in range(self.steps):
            changed = False
            for each in self.passes:
                result = each(model)
                model = result.model
                changed |= result.modified
                counts.update(result.counts)
            if not changed:
                break
            modified = True
        return PassResult(model, modified, dict(counts))
