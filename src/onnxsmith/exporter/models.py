"""The kinds of model that `export` takes, each as something to call with an example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from onnxsmith.diagnostics import Level, report
from onnxsmith.exporter.signature import Signature, bad_call
from onnxsmith.exporter.spellings import Declared
from onnxsmith.exporter.torch_internals import torch


class Source(NamedTuple):
    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def source_of(model: Any, args: Any, kwargs: Mapping[str, Any] | None) -> Source:
    if isinstance(args, list):
        args = tuple(args)
    elif not isinstance(args, tuple):
        args = (args,)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise bad_call(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    if isinstance(model, torch.export.ExportedProgram):
        if not args and not kwargs:
            if model.example_inputs is None:
                raise bad_call("the ExportedProgram holds no example inputs", "pass args")
            args, kwargs = model.example_inputs
        return Source(model.module(check_guards=False), args, dict(kwargs or {}))
    if not callable(model) or isinstance(model, type):
        raise bad_call(
            f"the model must be a module, a function or an ExportedProgram, not {model!r:.60}"
        )
    model = getattr(model, "_orig_mod", model)  # what torch.compile wraps
    _warn_if_training(model)
    return Source(model, args, dict(kwargs or {}))


def declared_by(program: Any, signature: Signature) -> Declared:
    """The dynamic axes that an ExportedProgram was made with, under its names and bounds."""
    user_inputs = set(program.graph_signature.user_inputs)
    found = [
        n.meta.get("val")
        for n in program.graph.find_nodes(op="placeholder")
        if n.name in user_inputs
    ]
    tensors = [value for value in found if isinstance(value, torch.Tensor)]
    order = list(signature.arguments)
    inputs = sorted(signature.inputs, key=lambda item: order.index(item.path[0]))

    def axis(size: Any) -> Any:
        expression = size.node.expr
        if (
            limits := program.range_constraints.get(expression)
        ) is None or not expression.is_Symbol:
            return str(expression)
        low = int(limits.lower)  # torch.export assumes 2 for sizes that may well be 0 or 1
        high = int(limits.upper) if limits.upper.is_Integer else None
        return torch.export.Dim(str(expression), min=low if low > 2 else 0, max=high)

    return {
        item.name: {i: axis(n) for i, n in enumerate(tensor.shape) if isinstance(n, torch.SymInt)}
        for item, tensor in zip(inputs, tensors)
    }


def _warn_if_training(model: Any) -> None:
    for path, module in model.named_modules() if isinstance(model, torch.nn.Module) else ():
        kind = type(module).__name__
        if module.training and (
            "BatchNorm" in kind or ("Dropout" in kind and getattr(module, "p", 1))
        ):
            message = f"a {kind} is in training mode, and is exported as it is"
            report(
                "training-mode",
                message,
                level=Level.WARNING,
                module_path=path,
                fix="call model.eval() first",
            )
            return
