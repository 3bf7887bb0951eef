"""The methods of a pipeline's models that become graphs, under the names that optimum expects."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import diffusers
import torch

from onnxsmith.exporter.frontend import Path, leaves, rebuilt
from onnxsmith.hub.parts import Tensors

VAE, VAE_ENCODER, VAE_DECODER = "vae", "vae_encoder", "vae_decoder"
DENOISERS = ("unet", "transformer")
Arguments = dict[str, Any]


class Call(NamedTuple):
    arguments: Arguments  # by the names of the method's parameters
    result: Any


@dataclass(frozen=True)
class Method:
    """One that returns one tensor, or a distribution that is made from one."""

    folder: str  # that of its graph
    component: str
    model: torch.nn.Module
    name: str
    first_input: str
    output: str

    def inputs(self, arguments: Arguments) -> Tensors:
        tensors = ((path, x) for path, x in leaves(arguments) if isinstance(x, torch.Tensor))
        return {self._input_name(arguments, path): x for path, x in tensors}

    def settings(self, arguments: Arguments) -> dict[str, object]:
        """The arguments that are no tensors, and so are built into the graph."""
        others = ((path, x) for path, x in leaves(arguments) if not isinstance(x, torch.Tensor))
        return {_dotted(path): x for path, x in others if x is not None}

    def outputs(self, result: Any) -> Tensors:
        if isinstance(result[0], torch.Tensor):
            return {self.output: result[0]}
        return {"latent_parameters": result[0].parameters}

    def result_like(self, result: Any, outputs: Tensors) -> object:
        """The inverse of `outputs`."""
        [value] = outputs.values()
        if not isinstance(result[0], torch.Tensor):
            value = type(result[0])(value)
        return (value,) if isinstance(result, tuple) else type(result)(value)

    def run(self, arguments: Arguments, inputs: Mapping[str, torch.Tensor]) -> Tensors:
        """The outputs of a call like that with `arguments`, on other tensors."""

        def chosen(path: Path, leaf: object) -> object:
            is_input = isinstance(leaf, torch.Tensor)
            return inputs[self._input_name(arguments, path)] if is_input else leaf

        call = self.model if self.name == "forward" else getattr(self.model, self.name)
        return self.outputs(call(**rebuilt(arguments, chosen)))

    @contextmanager
    def replaced(self, stand_in: Callable[[Callable[..., Any], Arguments], Any]) -> Iterator[None]:
        """Until the block ends, `stand_in` gets each call: the real method, and the arguments."""
        real = getattr(self.model, self.name)
        names = list(inspect.signature(real).parameters)

        @functools.wraps(real)
        def intercept(*args: object, **kwargs: object) -> object:
            given = dict(zip(names, args)) | kwargs
            return stand_in(real, {name: given[name] for name in names if name in given} | given)

        setattr(self.model, self.name, intercept)
        try:
            yield
        finally:
            delattr(self.model, self.name)

    def _input_name(self, arguments: Arguments, path: Path) -> str:
        """A tensor in a dict, such as `added_cond_kwargs`, goes by its own key."""
        if path == (next(iter(arguments)),):
            return self.first_input
        return _dotted(path[1:] if isinstance(arguments[str(path[0])], Mapping) else path)


class TextEncoder(Method):
    """A model of transformers. It returns all that the pipeline may pick from, but no cache."""

    def outputs(self, result: Any) -> Tensors:
        tensors = ((path, x) for path, x in leaves(result) if isinstance(x, torch.Tensor))
        return {_dotted(path): x for path, x in tensors if path[0] != "past_key_values"}

    def result_like(self, result: Any, outputs: Tensors) -> object:
        return rebuilt(result, lambda path, _: outputs.get(_dotted(path)))


def methods_of(pipeline: diffusers.DiffusionPipeline) -> list[Method]:
    """The denoiser's comes first, as the part that the others serve."""
    methods: list[Method] = []
    for name, model in pipeline.components.items():
        if not isinstance(model, torch.nn.Module):
            continue
        first = next(iter(inspect.signature(model.forward).parameters))
        if name.startswith("text_encoder"):
            methods.append(TextEncoder(name, name, model, "forward", first, ""))
        elif name in DENOISERS:
            methods.append(Method(name, name, model, "forward", first, f"out_{first}"))
        elif name == VAE and hasattr(model, "encode"):
            methods.append(Method(VAE_ENCODER, name, model, "encode", "sample", "latent_sample"))
            methods.append(Method(VAE_DECODER, name, model, "decode", "latent_sample", "sample"))
    return sorted(methods, key=lambda method: (method.folder not in DENOISERS, method.folder))


def _dotted(path: Path) -> str:
    return ".".join(map(str, path))
