"""How a call of the model maps to the inputs of the graph, and its result to the outputs."""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, cast

import numpy as np

from onnxsmith.diagnostics import ExportError, format_value
from onnxsmith.exporter.inputs import containers
from onnxsmith.exporter.inputs.containers import CachePart, Path, name_of
from onnxsmith.exporter.torch_internals import torch, uncompiled

# A module or a function.
TorchModel: TypeAlias = Callable[..., object]
# One call of a model: its arguments, or its keywords.
ExampleCall: TypeAlias = tuple[object, ...] | Mapping[str, object]

_NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(frozen=True)
class Input:
    name: str
    path: Path  # the parameter's name, then the keys within it
    example: torch.Tensor


class Signature:
    """The example call, and the tensors in it: `inputs`, in the graph's order.

    The ints at the paths `numbers` are inputs too, each a tensor of rank 0 in the graph.
    """

    def __init__(
        self,
        model: TorchModel,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        input_names: Sequence[str] | None = None,
        numbers: Iterable[Path] = (),
    ) -> None:
        self.parameters = parameters_of(model)
        self.arguments = self.bind(args, kwargs)
        self._keywords = list(kwargs)
        self.numbers = frozenset(numbers)
        found = self._leaves(self.arguments)
        self.settings = {p: leaf for p, leaf in found.items() if not isinstance(leaf, torch.Tensor)}
        for path, leaf in self.settings.items():
            if isinstance(leaf, np.ndarray):  # it would be built in, where an input is meant
                raise bad_call(f"{name_of(path)} is a NumPy array", "pass it as a tensor")
        paths = [path for path in found if path not in self.settings]
        names = list(input_names or ())
        if len(names) > len(paths):
            raise bad_call(f"input_names has {len(names)} names for {len(paths)} tensor inputs")
        if names:
            order = list(self.in_signature_order())
            paths.sort(key=lambda path: order.index(str(path[0])))
            # Keywords that are given their own names keep them, in whatever order those come.
            keywords = {name_of(path): path for path in paths if path[0] in kwargs}
            start = len(paths) - len(keywords)
            if set(names[start:]) <= set(keywords):
                paths[start:] = [
                    keywords[name] for name in dict.fromkeys([*names[start:], *keywords])
                ]
        labels = unique_names(names, [name_of(path) for path in paths], "input_names")
        self.inputs = [Input(name, path, found[path]) for name, path in zip(labels, paths)]
        for item in self.inputs:
            if (
                item.example.layout != torch.strided
                or item.example.is_nested
                or item.example.is_quantized
            ):
                raise bad_call(f"the input {item.name} is not a plain dense tensor")

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """The arguments by parameter name: the positional ones, then the keywords as given."""
        try:
            bound = self.parameters.bind_partial(*args).arguments
            self.parameters.bind(*args, **kwargs)
        except TypeError as error:
            raise bad_call(f"the arguments do not fit forward{self._outline()}: {error}") from None
        return {**bound, **kwargs}

    def _leaves(self, arguments: Mapping[str, object]) -> dict[Path, Any]:
        found = dict(containers.leaves(arguments))
        for path in self.numbers:
            if isinstance(found.get(path), int | np.integer):
                found[path] = torch.tensor(int(found[path]))
        return found

    def in_signature_order(self) -> dict[str, object]:
        order = [name for name in self.parameters.parameters if name in self.arguments]
        return {name: self.arguments[name] for name in (*order, *self.arguments)}

    def call_with(self, tensors: Sequence[object]) -> tuple[tuple[object, ...], dict[str, object]]:
        """The example call, in containers of its own, with these tensors for `inputs`."""
        given = {item.path: tensor for item, tensor in zip(self.inputs, tensors, strict=True)}
        for path in self.numbers:
            if isinstance(tensor := given[path], torch.Tensor):
                given[path] = tensor.item()
        arguments = containers.rebuilt(self.arguments, lambda path, leaf: given.get(path, leaf))
        keywords = {name: arguments.pop(name) for name in self._keywords}
        args: list[object] = []
        for name, value in arguments.items():
            spread = self.parameters.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
            args += value if spread else [value]
        return tuple(args), keywords

    def tensors_of(self, args: Sequence[object], kwargs: Mapping[str, object]) -> list[Any]:
        """The values for `inputs` in another call, whose other arguments must be as exported."""
        names = [item.name for item in self.inputs]
        flat = all(hasattr(value, "shape") for value in (*args, *kwargs.values()))
        if flat and len(args) <= len(names) and set(kwargs) == set(names[len(args) :]):
            meant, places = [item.path for item in self.inputs], self.parameters.parameters
            by_position = [(name,) for name in places][: len(args)]
            if by_position != meant[: len(args)] and set(by_position) == set(meant[: len(args)]):
                order = ", ".join(names)
                raise bad_call(
                    f"the graph orders its inputs unlike forward: {order}", "use keywords"
                )
            return [*args, *(kwargs[name] for name in names[len(args) :])]
        omitted = {str(p[0]): self.arguments[str(p[0])] for p in self.settings if len(p) == 1}
        given = self.parameters.bind_partial(*args[: len(self.parameters.parameters)]).arguments
        found = self._leaves(
            self.bind(args, {k: v for k, v in omitted.items() if k not in given} | dict(kwargs))
        )
        for item in self.inputs:
            if not hasattr(found.get(item.path), "shape"):
                raise bad_call(f"the call has no tensor for the input {item.name}")
        tensors = [found.pop(item.path) for item in self.inputs]
        for path, leaf in found.items():
            default = getattr(self.parameters.parameters.get(str(path[0])), "default", None)
            if hasattr(leaf, "shape") or leaf != self.settings.get(path, default):
                old = format_value(self.settings.get(path, default))
                raise bad_call(
                    f"{name_of(path)} was {old} in the export, and is built into the graph"
                )
        return tensors

    def _outline(self) -> str:
        return f"({', '.join(self.parameters.parameters)})"


def call_of(example: object) -> tuple[tuple[object, ...], Mapping[str, object]]:
    """The args and kwargs of a tuple of arguments, a dict of keywords, or one argument."""
    if isinstance(example, Mapping):
        return (), example
    return tuple(example) if isinstance(example, tuple | list) else (example,), {}


def named_results(result: object) -> list[tuple[str, Any]]:
    """The tensors and numbers in a result, with their default names."""
    named = []
    for path, leaf in containers.leaves(result):
        if isinstance(leaf, torch.Size):
            leaf = torch.tensor(list(leaf), dtype=torch.int64)
        if isinstance(leaf, (torch.Tensor, *_NUMBERS)):
            if parts := [n for n, key in enumerate(path) if isinstance(key, CachePart)]:
                start = parts[0] - 1 if isinstance(path[parts[0] - 1], int) else parts[0]
                start = path.index("past_key_values") + 1 if "past_key_values" in path else start
                path = ("present", *path[start:])
            is_named = bool(path) and isinstance(path[0], str)
            named.append((name_of(path if is_named else ("output", *path)), leaf))
        elif leaf is not None and not isinstance(leaf, str | torch.dtype | torch.device):
            where = name_of(("output", *path))
            raise bad_call(
                f"{where} is a {type(leaf).__name__}, which holds no tensors that ONNX could return"
            )
    return named


def unique_names(
    given: Sequence[str], defaults: Sequence[str], option: str, taken: Iterable[str] = ()
) -> list[str]:
    """The given names, then the defaults for the rest, changed where they would clash."""
    used = set(taken)
    for name in given:
        if not isinstance(name, str) or not name or name in used:
            raise bad_call(f"{option} holds {name!r}, but each name must be a string of its own")
        used.add(name)
    names = list(given)
    for name in defaults[len(given) :]:
        while name in used:
            name += "_out" if option == "output_names" else "_"
        used.add(name)
        names.append(name)
    return names


def bad_call(message: str, fix: str | None = None) -> ExportError:
    return ExportError("bad-call", message, fix=fix)


def parameters_of(model: TorchModel) -> inspect.Signature:
    model = uncompiled(model)
    function = model.forward if isinstance(model, torch.nn.Module) else model
    if isinstance(function, torch.ScriptMethod | torch.ScriptFunction):
        return script_parameters(function)
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):  # built-in functions
        return inspect.signature(lambda *inputs, **keywords: None)


def script_parameters(function: torch.ScriptMethod | torch.ScriptFunction) -> inspect.Signature:
    """Each parameter is annotated with its TorchScript type."""
    parameters: dict[str, inspect.Parameter] = {}
    schema = cast(torch.FunctionSchema, function.schema)
    for formal in schema.arguments[isinstance(function, torch.ScriptMethod) :]:
        name = formal.name if formal.name.isidentifier() else f"input_{len(parameters)}"
        while keyword.iskeyword(name) or name in parameters:
            name += "_"
        kind = (
            inspect.Parameter.KEYWORD_ONLY
            if formal.kwarg_only
            else inspect.Parameter.POSITIONAL_OR_KEYWORD
        )
        parameters[name] = inspect.Parameter(
            name,
            kind,
            default=formal.default_value if formal.has_default_value() else inspect.Parameter.empty,
            annotation=formal.type,
        )
    return inspect.Signature(list(parameters.values()))
