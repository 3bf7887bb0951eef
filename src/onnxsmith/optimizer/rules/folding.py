"""Computing now what does not depend on the model's inputs."""

from __future__ import annotations

import math
import operator

import numpy as np

from onnxsmith import ir, ops
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import Node, Tensor, Value, dims
from onnxsmith.ir.deferred import is_shallow
from onnxsmith.ir.tensors import Array
from onnxsmith.ops import adapters
from onnxsmith.ops.inference import elements
from onnxsmith.optimizer.rules.deferred_operators import deferred
from onnxsmith.optimizer.rules.graph_queries import derived_name, held, is_tied
from onnxsmith.optimizer.rules.weight_arithmetic import is_only_recomputed
from onnxsmith.rewriter import Match, Rule, rule, single_element

GROWTH_LIMIT = 1 << 20
_DEFERRED_ABOVE = 1024  # elements of a weight
_MOST_READ = 64 << 20  # for a result that cannot be deferred
_KEPT_UP_TO = 1 << 16  # bytes of a changed weight that may stay in memory
_FEW_READERS = 64
# Runtimes find quantized operators by these nodes, and integer weights would grow into floats.
_NEVER_FOLDED = {"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear", "Identity"}
_ORDERINGS = {"Less": operator.lt, "LessOrEqual": operator.le}
_ORDERINGS |= {"Greater": operator.gt, "GreaterOrEqual": operator.ge}


def folding_rule(growth_limit: int) -> Rule:
    @rule.on()
    def fold_constants(node: Node, match: Match) -> list[Value] | None:
        """A node whose inputs are constants, or whose sizes are all known, becomes a constant."""
        if (sizes := _static_sizes(node)) is not None:
            return [sizes]
        for value in node.inputs:
            if value is not None and value.const_value is None:
                return None
        return _fold(node, match, growth_limit) if _may_fold(node, match) else None

    return fold_constants


@rule.on("Equal", *_ORDERINGS, since=7)
def decide_comparisons(node: Node) -> Array | None:
    """A comparison of sizes that has one answer, such as `n == -1`, becomes that answer."""
    left, right = map(elements, node.inputs)
    if not left or not right or node.outputs[0].rank is None:
        return None
    count = max(len(left), len(right))
    answers = []
    for a, b in zip(left * count, (right * count)[:count]):
        if node.op_type == "Equal":
            answers.append(dims.equal(a, b))
        else:
            low, high = (_ORDERINGS[node.op_type](bound, 0) for bound in dims.bounds(a - b))
            answers.append(low if low == high else None)
    return None if None in answers else np.array(answers if node.outputs[0].rank else answers[0])


@rule.on("If")
def inline_constant_if(node: Node) -> list[Value] | None:
    """An If with a constant condition becomes the branch that it takes."""
    if (taken := single_element(node.inputs[0])) is None or node.graph is None:
        return None
    branch = node.attributes["then_branch" if taken else "else_branch"]
    results = list(branch.outputs)
    branch.outputs = ()
    node.graph.insert_before(node, *map(branch.take, branch.nodes()))
    return results


def _static_sizes(node: Node) -> Value | None:
    value = node.outputs[0]
    if value.symbolic is None or len(node.outputs) > 1 or value.shape is None or not value.dtype:
        return None
    if not all(type(size) is int for size in value.symbolic) or node.op_type == "Constant":
        return None
    array = np.array(value.symbolic, value.dtype.numpy())
    return ir.constant(array if value.shape else array.reshape(()))


def _is_foldable(node: Node) -> bool:
    if node.domain or node.subgraphs or node.op_type in _NEVER_FOLDED or ops.is_random(node):
        return False
    return any(value is not None for value in node.inputs)


def _may_fold(node: Node, match: Match) -> bool:
    if not _is_foldable(node):
        return False
    known = ops.signature("", node.op_type, match.opset_imports.get("", 0))
    tensors = all(value is None or held(value) for value in node.inputs)
    return known is not None and tensors and all(v.dtype or not v.type for v in node.outputs)


def _fold(node: Node, match: Match, growth_limit: int) -> list[Value] | None:
    sources = {v: v.const_value for v in node.inputs if v is not None and v.const_value is not None}
    main = max(sources, key=lambda value: sources[value].nbytes)
    read = sum(tensor.nbytes for tensor in sources.values())
    going = {value for value in sources if _is_freed(value, node)}
    freed = sum(sources[value].nbytes for value in going)
    counts = [_element_count(value) for value in node.outputs]
    made = sum(n * (v.dtype.bitwidth if v.dtype else 8) // 8 for v, n in zip(node.outputs, counts))
    # The constants that folding has made do not count as weights, unless it only rearranged one.
    computed = match.state
    tied = [v for v in sources if is_tied(v) and v not in computed and v not in going]
    if made > freed + growth_limit or any(sum(counts) >= sources[v].size for v in tied):
        return None

    large = read > GROWTH_LIMIT or (main not in computed and sources[main].size > _DEFERRED_ABOVE)
    results = _deferred(node, match) if large else None
    if results is None:
        # A changed weight is computed now only to see that it can be, and again when it is saved.
        is_changed_weight = large and main in going and _KEPT_UP_TO < made <= freed
        is_changed_weight &= len(node.outputs) == 1 and is_shallow(*sources.values())
        if read > _MOST_READ or (made > max(growth_limit, GROWTH_LIMIT) and not is_changed_weight):
            return None
        results = _evaluated(node, match)
        if results is None or sum(tensor.nbytes for tensor in results) > freed + growth_limit:
            return None
        if is_changed_weight:
            results = [_evaluated_later(node, match, results[0])]
    is_weight = main not in computed and len(sources[main].shape) > 1
    name = derived_name(main, node.op_type.lower())
    values = [
        ir.constant(tensor, name=name or old.name if is_weight else old.name or name)
        for tensor, old in zip(results, node.outputs)
    ]
    if not is_weight or not sources[main].dtype.is_floating_point():
        computed.update(dict.fromkeys(values))
    return values


def _is_freed(value: Value, node: Node) -> bool:
    """Whether the constant goes away once this node, and the others that cut it up, are folded."""
    if value.use_count() <= node.inputs.count(value):
        return True
    if value.use_count() > _FEW_READERS or value.is_graph_output():
        return False
    is_weight = is_tied(value) and (tensor := held(value)) and tensor.nbytes <= _MOST_READ // 2
    if is_weight and is_only_recomputed(value, _is_foldable):
        return True
    readers = value.consumers()
    for reader in readers:
        if reader.op_type not in ("Slice", "Gather") or not all(map(held, reader.inputs[:3])):
            return False
    return sum(_element_count(reader.outputs[0]) for reader in readers) <= _element_count(value)


def _element_count(value: Value) -> int:
    """Sizes that only running the node will tell count as 1."""
    return math.prod(dim for dim in value.shape or () if isinstance(dim, int))


def _deferred(node: Node, match: Match) -> list[Tensor] | None:
    shapes = []
    for value in node.outputs:
        sizes = tuple(size for size in value.shape or () if isinstance(size, int))
        if sizes != value.shape:
            return None
        shapes.append(sizes)
    dtype = node.outputs[0].dtype
    view = adapters.modern(node, match.opset_version)
    if dtype is None or view is None:
        return None
    inputs, attributes = view
    return deferred(node.op_type, list(map(held, inputs)), attributes, dtype, shapes)


def _evaluated_later(node: Node, match: Match, result: Tensor) -> Tensor:
    operands = [x if x is None else Value(None, x.dtype, x.shape) for x in node.inputs]
    twin = Node("", node.op_type, operands, dict(node.attributes))
    twin.outputs[0].type, opset_imports = node.outputs[0].type, dict(match.opset_imports)

    def compute(*arrays: Array) -> Array:
        given = iter(arrays)
        inputs = [x if x is None else next(given) for x in operands]
        return np.asarray(ops.evaluate(twin, inputs, opset_imports)[0])

    sources = [tensor for tensor in map(held, node.inputs) if tensor is not None]
    return ir.LazyTensor(compute, sources, result.dtype, result.shape)


def _evaluated(node: Node, match: Match) -> list[Tensor] | None:
    arrays = [None if tensor is None else tensor.numpy() for tensor in map(held, node.inputs)]
    try:
        results = ops.evaluate(node, arrays, match.opset_imports)
    except OnnxsmithError:  # the node may sit in a branch that is never taken
        return None
    if not all(isinstance(result, np.ndarray | np.generic) for result in results):
        return None
    tensors = [ir.tensor(result) for result in results]
    for tensor, value in zip(tensors, node.outputs):
        shape = tensor.shape if value.shape is None else value.shape
        if len(shape) != len(tensor.shape) or False in map(dims.equal, shape, tensor.shape):
            return None  # the runtime and the standard disagree, so the choice stays the runtime's
    return tensors
