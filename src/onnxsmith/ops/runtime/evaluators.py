"""What computes an operator in eager mode: ONNX Runtime, unless another evaluator is chosen."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from onnxsmith import ir
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType, SequenceType, TensorType, Value
from onnxsmith.ops.builder import GraphBuilder
from onnxsmith.ops.kernels import NEWEST_RUNNABLE
from onnxsmith.ops.opsets import Op
from onnxsmith.ops.schemas import ir_version_for

_MAX_CACHED = 512
Runner = Callable[[list[object]], Sequence[object]]


class ArrayList(list[Any]):
    """An ONNX sequence. It knows its type even when it is empty."""

    def __init__(self, items: Iterable[object] = (), type: ir.Type | None = None) -> None:
        super().__init__(items)
        self.type = type


class Evaluator(ABC):
    @abstractmethod
    def eval_op(self, op: Op, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """What `op(*args, **kwargs)` gives for NumPy arrays: one result, or a tuple of several."""


class ModelEvaluator(Evaluator):
    """Makes a model of one node for each kind of call, and keeps what runs it."""

    def __init__(self) -> None:
        self._runners: dict[Hashable, tuple[Runner, list[ir.Type | None]]] = {}

    @abstractmethod
    def prepare(self, model: ir.Model) -> Runner:
        """A function from the model's inputs to its outputs."""

    def eval_op(self, op: Op, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if op.name.startswith("Optional") and not op.opset.domain:  # here, just a value or None
            held = args[0] if args else None
            return np.array(held is not None) if op.name == "OptionalHasElement" else held
        if op.name == "Split" and len(args) > 1 and isinstance(sizes := args[1], Sized):
            kwargs = {"_outputs": len(sizes), **kwargs}
        key = _key(op, args, kwargs)
        if (found := self._runners.get(key)) is None:
            model = _model(op, args, dict(kwargs))
            found = self.prepare(model), [value.type for value in model.graph.outputs]
            if key is not None:
                if len(self._runners) >= _MAX_CACHED:
                    self._runners.clear()
                self._runners[key] = found
        run, types = found
        results = [
            ArrayList(result, kind) if isinstance(result, list) else result
            for result, kind in zip(run([x for x in args if x is not None]), types)
        ]
        return results[0] if len(results) == 1 else tuple(results)


class ORTEvaluator(ModelEvaluator):
    """ONNX Runtime on the CPU."""

    def prepare(self, model: ir.Model) -> Runner:
        # Scripts that are only translated never get here, and need not load these.
        from onnxsmith.ops.runtime.evaluation import evaluate
        from onnxsmith.ops.runtime.session import Session

        node = model.graph.nodes()[-1]
        inputs = model.graph.inputs

        def run_legalized(arrays: list[object]) -> Sequence[object]:
            given: dict[Value | None, object] = dict(zip(inputs, arrays))
            return evaluate(node, [given.get(x) for x in node.inputs], model.opset_imports)

        if node.op_type in ("Div", "Mod") and any(x.dtype and x.dtype.is_integer() for x in inputs):
            return run_legalized  # dividing by zero would end the process
        try:
            session = Session(model, threads=1)
        except OnnxsmithError:  # it has no kernel for this version or these types
            return run_legalized
        names = session.input_names
        return lambda arrays: session.run(dict(zip(names, arrays)))


class OnnxReferenceRuntimeEvaluator(ModelEvaluator):
    """ONNX's reference implementation, which is written in NumPy."""

    def prepare(self, model: ir.Model) -> Runner:
        from onnx.reference import ReferenceEvaluator

        session: Any = ReferenceEvaluator(ir.to_proto(model))

        def run(arrays: list[object]) -> Sequence[object]:
            results = session.run(None, dict(zip(session.input_names, arrays)))
            return [np.asarray(x) if isinstance(x, np.generic) else x for x in results]

        return run


_default: Evaluator = ORTEvaluator()
_chosen: ContextVar[Evaluator | None] = ContextVar("evaluator", default=None)


def default() -> Evaluator:
    return _chosen.get() or _default


def set_default(evaluator: Evaluator) -> None:
    global _default
    _default = evaluator


@contextmanager
def default_as(evaluator: Evaluator) -> Iterator[None]:
    """Use `evaluator` inside the block, in this thread."""
    token = _chosen.set(evaluator)
    try:
        yield
    finally:
        _chosen.reset(token)


def _key(op: Op, args: Sequence[object], kwargs: Mapping[str, object]) -> Hashable:
    """What decides a call's model, or None if it cannot be told, as with a function as body."""
    key: list[Hashable] = [op, *[x.dtype if type(x) is np.ndarray else _type(x) for x in args]]
    for name, value in kwargs.items():
        if isinstance(value, ir.Tensor) and value.size <= 64:
            value = [value.dtype.name, value.shape, value.numpy().tolist()]
        elif not isinstance(value[0] if value and isinstance(value, list) else value, _PLAIN):
            return None
        key += name, repr(value)
    return tuple(key)


_PLAIN = (int, float, str, bytes, list)


def _type(data: object) -> ir.Type | None:
    if isinstance(data, np.ndarray):
        return TensorType(DataType.from_numpy(data.dtype), None)
    if isinstance(data, ArrayList):
        return SequenceType(_type(data[0])) if data else data.type or _FLOATS
    if isinstance(data, dict) and data:
        key, value = map(ir.tensor, next(iter(data.items())))
        return ir.MapType(key.dtype, TensorType(value.dtype, ()))
    return None


_FLOATS = SequenceType(TensorType(DataType.FLOAT, None))


def _model(op: Op, args: Sequence[object], attributes: dict[str, object]) -> ir.Model:
    inputs = [None if x is None else Value(f"input{i}") for i, x in enumerate(args)]
    has_body = any(map(callable, attributes.values()))
    for value, data in zip(inputs, args):
        if value is not None:
            value.type = _type(data)
            if has_body and isinstance(data, np.ndarray):
                value.shape = data.shape
    count = attributes.pop("_outputs", None)
    assert isinstance(count, int | None)
    graph = ir.Graph(value for value in inputs if value is not None)
    imports = {op.opset.domain: op.opset.version}
    imports.setdefault("", NEWEST_RUNNABLE)
    with GraphBuilder(graph, imports) as builder:
        for index, output in enumerate(builder.call(op, [*inputs], attributes, count)):
            graph.add_output(output, f"output{index}")
    return ir.Model(graph, opset_imports=imports, ir_version=max(ir_version_for(imports), 10))
