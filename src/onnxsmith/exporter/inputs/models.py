"""The kinds of model that `export` takes, each as something to call with an example."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from onnxsmith.diagnostics import Level, report
from onnxsmith.exporter.inputs.dynamic_shapes import Declared, axis_name, hint_kind, is_dynamic
from onnxsmith.exporter.inputs.signature import Signature, TorchModel, bad_call, parameters_of
from onnxsmith.exporter.torch_internals import torch, uncompiled, wrap_native

if TYPE_CHECKING:
    import sympy


class Source(NamedTuple):
    model: TorchModel
    args: tuple[object, ...]
    kwargs: dict[str, object]


def source_of(model: object, example: object, kwargs: Mapping[str, object] | None) -> Source:
    args = tuple(example) if isinstance(example, list | tuple) else (example,)
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise bad_call(f"kwargs must be a dict, not a {type(kwargs).__name__}")
    if isinstance(model, torch.export.ExportedProgram):
        if not args and not kwargs:
            if model.example_inputs is None:
                raise bad_call("the ExportedProgram holds no example inputs", "pass args")
            args, kwargs = model.example_inputs
        module = model.module(check_guards=False)
        # `declared_by` validates the inputs, without SymPy's sizes.
        module.validate_inputs = False  # type: ignore[assignment]
        return Source(module, args, dict(kwargs or {}))
    if not callable(model) or isinstance(model, type):
        raise bad_call(
            f"the model must be a module, a function or an ExportedProgram, not {model!r:.60}"
        )
    model = _with_owner(model) if isinstance(model, torch.ScriptMethod) else uncompiled(model)
    if isinstance(model, torch.jit.ScriptModule) and not hasattr(model, "forward"):
        raise bad_call("the TorchScript module has no forward", "export one of its methods")
    if not kwargs and _ends_with_keywords(model, args):
        *positional, kwargs = args
        args = tuple(positional)
    return Source(model, args, dict(kwargs or {}))


def _with_owner(method: torch.ScriptMethod) -> torch.jit.ScriptModule:
    """A module whose forward is this method, so that its mode and weights' names are known."""
    module = wrap_native(method.owner)
    vars(module)["forward"] = method
    return module


def _ends_with_keywords(model: TorchModel, args: tuple[object, ...]) -> bool:
    """torch.onnx reads a last dict as keywords. Here its keys must be the other parameters'."""
    if not args or type(last := args[-1]) is not dict:
        return False
    remaining = list(parameters_of(model).parameters)[len(args) - 1 :]
    if not last:  # in torch.onnx, an empty dict marks the dict before it as an argument
        return len(args) > 1 and isinstance(args[-2], dict)
    return set(last) <= set(remaining)


def declared_by(
    program: torch.export.ExportedProgram, signature: Signature, wanted: Declared
) -> Declared:
    """The dynamic axes that an ExportedProgram was made with, under the names that are `wanted`.

    It has the sizes of all its other axes built in, so those stay static whatever is asked.
    """
    user_inputs = set(program.graph_signature.user_inputs)
    nodes = [n for n in program.graph.find_nodes(op="placeholder") if n.name in user_inputs]
    tensors = [n.meta["val"] for n in nodes if isinstance(n.meta.get("val"), torch.Tensor)]
    keywords = list(program.call_spec.in_spec.child(1).context)
    order = [name for name in signature.arguments if name not in keywords] + keywords
    inputs = sorted(signature.inputs, key=lambda item: order.index(str(item.path[0])))
    if [(x.dtype, x.ndim) for x in tensors] != [(i.example.dtype, i.example.ndim) for i in inputs]:
        raise bad_call("the example is not like the inputs that the ExportedProgram was made for")
    sizes = {
        (item.name, axis): size if isinstance(size, int) else size.node.expr
        for item, tensor in zip(inputs, tensors)
        for axis, size in enumerate(tensor.shape)
    }
    names: dict[sympy.Symbol, str] = {}
    for (name, axis), size in sizes.items():
        if is_dynamic(dim := wanted.get(name, {}).get(axis)):
            if isinstance(size, int):
                message = f"axis {axis} of {name} is static in the ExportedProgram, of size {size}"
                report(
                    "axis-static", message, level=Level.WARNING, fix="give torch.export that axis"
                )
            elif size.is_Symbol and not hint_kind(dim):
                names.setdefault(size, axis_name(name, axis, dim))

    def declared(size: int | sympy.Expr) -> int | str | NamedAxis:
        if isinstance(size, int):
            return size
        if not size.is_Symbol:
            return str(size.subs({old: type(old)(new) for old, new in names.items()}))
        limits = program.range_constraints[size]
        low = int(limits.lower)  # torch.export says 2 for sizes that may well be 0 or 1
        high = int(limits.upper) if limits.upper.is_Integer else None
        return NamedAxis(names.get(size, str(size)), low if low > 2 else 0, high)

    result: Declared = {}
    for (name, axis), size in sizes.items():
        result.setdefault(name, {})[axis] = declared(size)
    return result


class NamedAxis:
    """As `torch.export.Dim`, for a name that need be no identifier."""

    def __init__(self, name: str, low: int, high: int | None) -> None:
        self.__name__, self.min, self.max = name, low, high
