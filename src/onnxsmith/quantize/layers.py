"""The layers of a model: each is a weight, with the nodes that read it."""

from __future__ import annotations

import difflib
import math
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Literal, NamedTuple

from onnxsmith.ir import DataType, LazyTensor, Model, Node, Origin, Tensor, Value
from onnxsmith.optimizer.constants import used_constants
from onnxsmith.optimizer.rules.graph_queries import held
from onnxsmith.quantize.blocks import columns_of
from onnxsmith.targets.precisions import bad_option

_WEIGHT_SUFFIX = re.compile(r"\.weight(_(transpose|concat|packed|folded|cast))*$")


class Use(NamedTuple):
    """A node that reads a weight, perhaps through casts and transposes, as the value `view`."""

    node: Node
    kind: Literal["product", "lookup", "kernel"]
    view: Value
    by_columns: bool  # whether each result is made from a column of the weight, and not a row


@dataclass(eq=False)
class Layer:
    """`rows` is the weight as a matrix, with a row for each result. Its readers get a `dtype`."""

    weight: Value
    uses: list[Use]
    rows: Tensor
    dtype: DataType

    @property
    def node(self) -> Node:
        return self.uses[0].node

    @property
    def products(self) -> list[Node]:
        return [use.node for use in self.uses if use.kind == "product"]

    @property
    def name(self) -> str:
        return next(self._names(), self.node.op_type)

    def is_named(self, pattern: str) -> bool:
        """Whether `pattern` matches one of its names, or a module that the layer is in."""
        patterns = pattern, f"{pattern}[./]*"
        return any(
            name == pattern or fnmatchcase(name, x) for name in self._names() for x in patterns
        )

    def _names(self) -> Iterator[str]:
        nodes = [use.node for use in self.uses]
        modules = [node.origin and node.origin.module_path for node in nodes]
        weight = self.weight.name or ""
        # The TorchScript exporter numbers its transposed weights, and names its nodes well.
        telling = None if weight.startswith("onnx::") else _WEIGHT_SUFFIX.sub("", weight)
        return filter(None, [telling, *modules, *(node.name for node in nodes), weight])


def find_layers(model: Model) -> list[Layer]:
    """The weights that only products, lookups and convolutions read, in running order."""
    layers = []
    for weight in used_constants(model.graph):
        tensor = held(weight)
        if tensor is None or len(tensor.shape) < 2 or not tensor.size:
            continue
        uses = _uses(weight)
        if len({(use.by_columns, use.view.dtype) for use in uses}) == 1:
            dtype = uses[0].view.dtype
            assert dtype is not None
            layers.append(Layer(weight, uses, _rows(tensor, uses[0].by_columns), dtype))
    return layers


def check_names(patterns: Collection[str], models: Iterable[Model]) -> None:
    """Refuse a name in `keep` that no layer has."""
    layers = [layer for model in models for layer in find_layers(model)] if patterns else []
    for pattern in patterns:
        if not any(layer.is_named(pattern) for layer in layers):
            close = difflib.get_close_matches(pattern, [layer.name for layer in layers], cutoff=0)
            fix = f"the nearest names are: {', '.join(close)}" if close else None
            raise bad_option(f"there is no layer {pattern!r} to keep", fix)


def operand(node: Node, position: int = 0) -> Value:
    """An input that the operator requires."""
    value = node.inputs[position]
    assert value is not None
    return value


def origin_of(node: Node | None) -> Origin:
    """The origin of the nodes that quantizing adds beside `node`."""
    return ((node and node.origin) or Origin())._replace(rule="precision")


def _uses(weight: Value) -> list[Use]:
    """All readers of a weight, or none if one of them needs it as it is."""
    uses, views = [], [(weight, False)]
    while views:
        view, flipped = views.pop()
        if view.is_graph_output() or view.dtype is None or not view.dtype.is_floating_point():
            return []
        for node, position in view.uses():
            name, get = "" if node.domain else node.op_type, node.attributes.get
            if name == "Cast" or (name == "Transpose" and get("perm", [1, 0]) == [1, 0]):
                views.append((node.outputs[0], flipped ^ (name == "Transpose")))
            elif (name, position) in (("Conv", 1), ("ConvTranspose", 1)) and not flipped:
                uses.append(Use(node, "kernel", view, False))
            elif view.rank != 2:
                return []
            elif (name, position) == ("Gather", 0) and get("axis", 0) == 0:
                uses.append(Use(node, "lookup", view, flipped))
            elif name in ("MatMul", "Gemm") and position == 1:
                uses.append(Use(node, "product", view, flipped == bool(get("transB"))))
            else:
                return []
    return uses


def _rows(weight: Tensor, by_columns: bool) -> Tensor:
    if by_columns:
        return columns_of(weight)
    if len(weight.shape) == 2:
        return weight
    shape = weight.shape[0], math.prod(weight.shape[1:])
    return LazyTensor(lambda array: array.reshape(shape), [weight], weight.dtype, shape)
