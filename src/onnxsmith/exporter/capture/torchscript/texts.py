"""The strings that TorchScript makes of values."""

from __future__ import annotations

from onnxsmith.exporter.capture.torchscript import numbers
from onnxsmith.exporter.capture.torchscript.native import run_node
from onnxsmith.exporter.capture.torchscript.objects import Instance
from onnxsmith.exporter.capture.torchscript.operations import refuse
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.proxies.lists import is_dynamic
from onnxsmith.exporter.proxies.numbers import SYMBOLIC
from onnxsmith.exporter.torch_internals import Tensor, torch

FORMATTING = ("aten::format", "aten::str", "aten::percentFormat")
_REPORTING = ("prim::RaiseException", "prim::Print", "aten::warn")


def is_only_reported(value: torch.Value) -> bool:
    """Whether a string goes only into errors, warnings and prints, so that it need not be exact."""
    return all(
        use.user.kind() in _REPORTING
        or (use.user.kind() in (*FORMATTING, "aten::add") and is_only_reported(use.user.output()))
        for use in value.uses()
    )


def loosely(kind: str, *args: object) -> str:
    """The text for a message, with each symbolic number as its formula."""
    if kind == "aten::str":
        return _described(args[0])
    text, marker = str(args[0]), "{}" if kind == "aten::format" else "%d"
    for arg in args[1:]:
        text = text.replace(marker, _described(arg), 1)
    return text


def _described(value: object) -> str:
    if isinstance(value, list | tuple) and not is_dynamic(value):
        return f"[{', '.join(map(_described, value))}]"
    if isinstance(value, SYMBOLIC):
        return value.node.str()
    return "a tensor" if isinstance(value, Tensor) else str(value)


def exactly(node: torch.Node, *args: object) -> object:
    if any(isinstance(item, Tensor | Instance) for item in flatten(args)):
        raise refuse("code that uses the text of a tensor or an object")
    return run_node(node, *map(numbers.plain, args))
