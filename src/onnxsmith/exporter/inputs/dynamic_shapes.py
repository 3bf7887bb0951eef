"""The two ways to declare dynamic axes, `dynamic_shapes` and `dynamic_axes`, and conversion."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence

from onnxsmith.diagnostics import ExportError
from onnxsmith.exporter.inputs import containers
from onnxsmith.exporter.inputs.containers import Key, Path
from onnxsmith.exporter.inputs.signature import ExampleCall, Input, Signature, TorchModel, call_of
from onnxsmith.exporter.torch_internals import torch

# For each input by name, what the user declared for each of its axes: a string, a Dim or an int.
Declared = dict[str, dict[int, object]]


def from_dynamic_axes_to_dynamic_shapes(
    model: TorchModel,
    args: Sequence[object],
    kwargs: Mapping[str, object] | None = None,
    *,
    dynamic_axes: Mapping[str, object] | None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
) -> dict[str, object] | None:
    """`dynamic_shapes` by argument name, in the order of the signature and nested as the inputs."""
    if dynamic_axes is None:
        return None
    signature = Signature(model, args, kwargs or {}, input_names)
    declared, outputs = read_dynamic_axes(signature, dynamic_axes)
    if unknown := [name for name in outputs if name not in (output_names or ())]:
        raise unknown_name(unknown[0], signature)
    return _nested(signature, declared)


def infer_dynamic_shapes(model: TorchModel, examples: Sequence[ExampleCall]) -> dict[str, object]:
    """`dynamic_shapes` with each axis dynamic that differs among the example calls.

    A call is a tuple of arguments or a dict of keyword arguments.
    """
    if not examples:
        raise bad_axes("there are no examples to infer dynamic axes from")
    signature = Signature(model, *call_of(examples[0]))
    return _nested(signature, varying_axes(signature, examples[1:]))


def varying_axes(signature: Signature, calls: Sequence[ExampleCall]) -> Declared:
    """Each gets a symbol of its own: the trace, and not a coincidence, decides which are equal."""
    declared: Declared = {}
    for call in calls:
        for item, other in zip(signature.inputs, signature.tensors_of(*call_of(call))):
            if (other.dtype, other.ndim) != (item.example.dtype, item.example.ndim):
                raise bad_axes(f"{item.name} has another dtype or rank in one of the examples")
            for axis in range(other.ndim):
                if other.shape[axis] != item.example.shape[axis]:
                    declared.setdefault(item.name, {})[axis] = torch.export.Dim.DYNAMIC
    return declared


def _nested(signature: Signature, declared: Declared) -> dict[str, object]:
    by_path = {item.path: declared.get(item.name) or None for item in signature.inputs}

    def nested(tree: object, path: Path) -> object:
        if (branch := containers.branch_of(tree)) is None:
            return by_path.get(path)
        parts = {key: nested(child, (*path, key)) for key, child in branch.children.items()}
        if type(tree) is list:
            return list(parts.values())
        return tuple(parts.values()) if type(tree) is tuple else parts

    arguments = signature.in_signature_order()
    return {name: nested(argument, (name,)) for name, argument in arguments.items()}


def from_dynamic_shapes_to_dynamic_axes(
    dynamic_shapes: object, input_names: Sequence[str]
) -> dict[str, dict[int, str]]:
    """`dynamic_axes` for the same inputs. Each entry, None too, takes one of the names."""

    def entries(spec: object) -> list[object]:
        if not isinstance(spec, Mapping | list | tuple):
            raise bad_axes(f"dynamic_shapes holds {spec!r} where a tensor's axes belong")
        parts = spec.values() if isinstance(spec, Mapping) else spec
        return [x for part in parts for x in ([part] if _describes_tensor(part) else entries(part))]

    specs = entries(dynamic_shapes)
    if len(input_names) < len(specs):
        raise bad_axes(f"input_names has {len(input_names)} names for {len(specs)} inputs")
    result = {}
    for name, spec in zip(input_names, specs):
        axes = {
            a: axis_name(name, a, dim) for a, dim in _by_axis(name, spec).items() if is_dynamic(dim)
        }
        if axes:
            result[name] = axes
    return result


def read_dynamic_shapes(signature: Signature, dynamic_shapes: object) -> Declared:
    inputs = {item.path: item for item in signature.inputs}
    declared: Declared = {}
    for path, _, spec in _specs_of_leaves(signature, dynamic_shapes):
        where = containers.name_of(path)
        if path in signature.numbers:
            continue
        if path in inputs:
            declared[inputs[path].name] = _within_rank(inputs[path], _by_axis(where, spec))
        elif spec not in (None, {}, [], ()) and (not _is_axis(spec) or is_dynamic(spec)):
            message = f"{where} is not a tensor or an int, so it cannot be dynamic"
            raise bad_axes(message, "pass it as a tensor")
    return declared


def dynamic_numbers(signature: Signature, dynamic_shapes: object) -> list[Path]:
    """Where the arguments have an int that is declared dynamic."""
    return [
        path
        for path, leaf, spec in _specs_of_leaves(signature, dynamic_shapes)
        if type(leaf) is int and _is_axis(spec) and is_dynamic(spec)
    ]


def _specs_of_leaves(
    signature: Signature, dynamic_shapes: object
) -> Iterator[tuple[Path, object, object]]:
    """Each tensor or other leaf of the arguments, with its part of `dynamic_shapes`."""
    inputs = {item.path: item for item in signature.inputs}

    def visit(tree: object, spec: object, path: Path) -> Iterator[tuple[Path, object, object]]:
        if path in inputs or (branch := containers.branch_of(tree)) is None:
            yield path, tree, spec
        elif spec is not None:
            where = containers.name_of(path) or "the arguments"
            for key, part in _paired(where, branch.children, spec, path, inputs).items():
                yield from visit(branch.children[key], part, (*path, key))

    arguments = signature.in_signature_order()
    return visit(arguments, _by_parameter(signature, arguments, dynamic_shapes), ())


def read_dynamic_axes(signature: Signature, dynamic_axes: object) -> tuple[Declared, Declared]:
    """What is declared for inputs, and the labels under all other names, which may be outputs'."""
    if not isinstance(dynamic_axes, Mapping):
        raise bad_axes("dynamic_axes must be a dict from input and output names to their axes")
    inputs = {item.name: item for item in signature.inputs}
    declared: Declared = {}
    labels: Declared = {}
    for name, axes in dynamic_axes.items():
        if isinstance(axes, list | tuple) and all(type(axis) is int for axis in axes):
            axes = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        elif axes is not None and not isinstance(axes, Mapping):
            raise bad_axes(
                f"the axes of {name} must be a dict, a list of numbers or None: {axes!r}"
            )
        found = _by_axis(name, axes)
        if name in inputs:
            declared[name] = _within_rank(inputs[name], _without_mere_labels(found))
        else:
            labels[name] = found
    return declared, labels


def _without_mere_labels(axes: dict[int, object]) -> dict[int, object]:
    """To torch these names are only labels. One such as "?" or "0" names no size, and one that a
    tensor has twice need not say that it is square."""
    kept: dict[int, object] = {}
    for axis, name in axes.items():
        is_label = isinstance(name, str) and (
            name in kept.values() or not any(letter.isalpha() for letter in name)
        )
        kept[axis] = torch.export.Dim.DYNAMIC if is_label else name
    return kept


def is_dynamic(dim: object) -> bool:
    fixed = dim is None or isinstance(dim, int) or hasattr(dim, "value")
    return not fixed and hint_kind(dim) != "STATIC"


def hint_kind(dim: object) -> str | None:
    """The kind of `Dim.AUTO`, `Dim.DYNAMIC` and `Dim.STATIC`, and None for anything else."""
    return dim.type.name if isinstance(dim, type(torch.export.Dim.AUTO)) else None


def axis_name(tensor_name: str, axis: int, dim: object) -> str:
    return f"{tensor_name}_dim{axis}" if hint_kind(dim) else str(getattr(dim, "__name__", dim))


def bad_axes(message: str, fix: str | None = None) -> ExportError:
    return ExportError("bad-dynamic-shapes", message, fix=fix)


def unknown_name(name: str, signature: Signature) -> ExportError:
    names = ", ".join(item.name for item in signature.inputs)
    message = f"dynamic_axes names {name!r}, which is no input or output; the inputs are: {names}"
    return bad_axes(message, "list it in input_names or output_names")


def _by_parameter(signature: Signature, arguments: dict[str, object], spec: object) -> object:
    """Accept the entries for *args spread out, and those for **kwargs gathered."""
    kinds = {p.kind: name for name, p in signature.parameters.parameters.items()}
    if isinstance(spec, Mapping):
        gathered = kinds.get(inspect.Parameter.VAR_KEYWORD)
        if gathered in spec and gathered not in arguments:
            spec = {name: part for name, part in spec.items() if name != gathered} | (
                spec[gathered] or {}
            )
        known = signature.parameters.parameters
        return {
            k: part
            for k, part in spec.items()
            if k in arguments or part is not None or k not in known
        }
    spread = kinds.get(inspect.Parameter.VAR_POSITIONAL)
    if (
        isinstance(spec, list | tuple)
        and spread
        and isinstance(rest := arguments.get(spread), tuple)
    ):
        start = list(arguments).index(spread)
        end = start + len(rest)
        is_one = end == start + 1 and len(spec) > start and isinstance(rest[0], torch.Tensor)
        if len(spec) != len(arguments) or (is_one and _describes_tensor(spec[start])):
            return (*spec[:start], spec[start:end], *spec[end:])
    return spec


def _paired(
    where: str, children: Mapping[Key, object], spec: object, path: Path, inputs: dict[Path, Input]
) -> Mapping[Key, object]:
    if isinstance(spec, list | tuple) and len(spec) == len(children):
        return dict(zip(children, spec))
    if isinstance(spec, Mapping):
        if unknown := [key for key in spec if key not in children]:
            known = ", ".join(map(str, children))
            raise bad_axes(f"dynamic_shapes names {unknown[0]!r}, but {where} has only: {known}")
        return dict(spec)
    # One flat list may serve all the tensors of an object, such as a cache.
    counts = [sum(p[: len(path) + 1] == (*path, key) for p in inputs) for key in children]
    if path and isinstance(spec, list | tuple) and len(spec) == sum(counts):
        parts = iter(spec)
        taken = [[next(parts) for _ in range(count)] for count in counts]
        return {k: t[0] if (*path, k) in inputs else t for k, t in zip(children, taken) if t}
    size = f"{len(spec)} entries" if isinstance(spec, list | tuple) else repr(spec)
    raise bad_axes(f"dynamic_shapes has {size} for {where}, which has {len(children)}")


def _is_axis(dim: object) -> bool:
    return (
        dim is None
        or type(dim) in (int, str)
        or isinstance(dim, torch.export.Dim)
        or bool(hint_kind(dim))
    )


def _describes_tensor(spec: object) -> bool:
    if isinstance(spec, Mapping):
        return all(type(axis) is int and _is_axis(dim) for axis, dim in spec.items())
    return spec is None or (
        isinstance(spec, list | tuple)
        and all(map(_is_axis, spec))
        and any(d is not None for d in spec)
    )


def _by_axis(where: str, spec: object) -> dict[int, object]:
    if spec is not None and not isinstance(spec, Mapping | list | tuple):
        raise bad_axes(
            f"the axes of {where} must be a dict, a list or None: {spec!r}", "write {0: ...}"
        )
    axes = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec or ()))
    for axis, dim in axes.items():
        if type(axis) is not int or not _is_axis(dim) or dim == "":
            raise bad_axes(
                f"{where} has {axis!r}: {dim!r} where an axis and its name or Dim belong"
            )
    return axes


def _within_rank(item: Input, axes: dict[int, object]) -> dict[int, object]:
    rank = item.example.ndim
    if beyond := [axis for axis in axes if not -rank <= axis < rank]:
        raise bad_axes(f"{item.name} has {rank} axes, so it has no axis {beyond[0]}")
    return {axis % rank: dim for axis, dim in axes.items() if dim is not None}
