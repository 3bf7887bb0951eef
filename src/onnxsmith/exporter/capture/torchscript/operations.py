"""The Python function that does what one node of a graph does."""

# Torch's stubs lack much of its graph API.
# mypy: disable-error-code="attr-defined"

from __future__ import annotations

import functools
import re
from collections.abc import Sequence

from onnxsmith.exporter.capture.torchscript import containers, numbers, tensors, transformers
from onnxsmith.exporter.capture.torchscript.numbers import Operation
from onnxsmith.exporter.capture.torchscript.objects import Instance
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.operators.tracing import OVERRIDES, current_tracer
from onnxsmith.exporter.proxies.lists import is_dynamic
from onnxsmith.exporter.proxies.numbers import SYMBOLIC
from onnxsmith.exporter.torch_internals import (
    OpOverload,
    Tensor,
    is_dispatched,
    schema_of,
    torch,
    untraced,
)

_ON_TENSORS = tensors.OPERATIONS | transformers.OPERATIONS
_NAMESPACES = (torch, Tensor, torch.nn.functional, torch.fft)


def refuse(what: str) -> BaseException:
    return current_tracer().error("torchscript-unsupported", f"{what} cannot be exported")


def operation_of(node: torch.Node) -> Operation:
    """A function of the node's inputs. It returns a tuple, unless there is just one output."""
    operator = _operator_of(node)
    if operator is None or (node.hasAttributes() and operator.namespace == "prim"):
        return functools.partial(_refused, node.kind())
    kinds = [value.type() for value in node.inputs()]
    operation = _built_in(operator, kinds) or _dispatching(operator)
    if node.outputsSize() == 1:
        wanted = node.output().type().kind()
        if wanted in ("IntType", "FloatType", "BoolType", "NumberType"):
            return lambda *args: numbers.as_type(tensors.code_of(operation(*args)), wanted)
    return operation


def _refused(kind: str, *args: object) -> None:
    raise refuse(f"the TorchScript operation {kind}")


def _operator_of(node: torch.Node) -> OpOverload | None:
    if not (found := re.match(r"(\w+)::(\w+)(?:\.(\w+))?\(", node.schema())):
        return None
    namespace, name, overload = found.groups()
    packet = getattr(getattr(torch.ops, namespace), name, None)
    return getattr(packet, overload or "default", None)


def _built_in(operator: OpOverload, kinds: Sequence[torch.JitType]) -> Operation | None:
    """What is not left to the dispatcher."""
    if operator.namespace not in ("aten", "prim"):
        return None if is_dispatched(operator) else functools.partial(_natively, operator)
    name, first = schema_of(operator).name, kinds[0].kind() if kinds else None
    found = tensors.CONSTRUCTORS.get(name)
    if first == "TensorType":
        found = _ON_TENSORS.get(operator.__name__) or _ON_TENSORS.get(name)
    if any(formal.written and formal.keyword_only for formal in schema_of(operator).arguments):
        return None  # the tables know nothing of `out=`
    if found or is_dispatched(operator):
        return found
    if name in ("tensor", "as_tensor"):
        element = kinds[0]
        while element.kind() == "ListType":
            element = element.containedTypes()[0]
        return functools.partial(tensors.literal, element.kind())
    if first == "DictType":
        found = containers.DICTS.get(name)
    elif first == "ListType" or (name == "mul" and kinds[1].kind() == "ListType"):
        found = containers.LISTS.get(name)
    elif first in ("EnumType", "TupleType") and name in ("eq", "ne"):
        found = containers.LISTS[name]
    return found or functools.partial(_on_numbers, operator, numbers.OPERATIONS.get(name))


def _on_numbers(operator: OpOverload, symbolic: Operation | None, *args: object) -> object:
    if symbolic and any(isinstance(arg, SYMBOLIC) for arg in args):
        return symbolic(*args)
    return _natively(operator, *args)


def _natively(operator: OpOverload, *args: object) -> object:
    """One of TorchScript's own operations, such as those on strings, on plain values."""
    if any(isinstance(item, Tensor | Instance) for item in flatten(args)):
        raise refuse(f"the TorchScript operation {operator.name()} on a tensor or an object")
    positional, keywords = _split(operator, [*map(numbers.plain, args)])
    try:
        with untraced():
            return operator(*positional, **keywords)
    except RuntimeError as error:
        raise torch.jit.Error(str(error)) from None


def _split(operator: OpOverload, args: Sequence[object]) -> tuple[list[object], dict[str, object]]:
    formals = schema_of(operator).arguments
    keywords = {formal.name: arg for formal, arg in zip(formals, args) if formal.keyword_only}
    return list(args[: len(args) - len(keywords)]), keywords


def _dispatching(operator: OpOverload) -> Operation:
    """Torch would make some sizes plain. Where eager code is led around that, this is too."""
    name = schema_of(operator).name
    names = (name, name.removeprefix("fft_"), name.removesuffix("_with_indices"))
    keeps_sizes = any(
        callable(function := getattr(namespace, each, None)) and function in OVERRIDES
        for namespace in _NAMESPACES
        for each in names
    )

    def call(*args: object) -> object:
        if args and is_dynamic(args[0]) and hasattr(torch, name):  # as in `cat` and `stack`
            positional, keywords = _split(operator, args)
            return getattr(torch, name)(*positional, **keywords)
        args = tuple([*arg] if isinstance(arg, list) else arg for arg in args)
        positional, keywords = _split(operator, args)
        if keeps_sizes and any(isinstance(item, SYMBOLIC) for item in flatten(args)):
            keywords = {key: tensors.decoded(value, key) for key, value in keywords.items()}
            with untraced():
                return current_tracer().dispatch(operator, tuple(positional), keywords)
        return operator(*positional, **keywords)

    return call
