"""The back end under which a script builds its graph, and the tensors that the script sees."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import BuildError, ScriptError
from onnxsmith.ir import AttributeType, DataType, Origin, RefAttr, SymbolicDim, Value
from onnxsmith.ir.backend import Comparable, active_backend
from onnxsmith.ir.tensors import Array
from onnxsmith.language import trees
from onnxsmith.language.errors import located, user_line
from onnxsmith.ops import Backend, GraphBuilder, Op, current_builder, op
from onnxsmith.ops.literals import literal_type

NUMBERS = (bool, int, float)
TENSOR_LIKE = (Comparable, Value, SymbolicDim, np.ndarray, np.generic, ir.Tensor, *NUMBERS)
_SHARED_FROM = 4096  # elements; a smaller array is copied, as the script may go on to change it
# What these mean depends on whether their operands are floats, integers or booleans.
_TYPE_DEPENDENT = {"mod", "floordiv", "rshift", "and", "or", "xor", "invert"}
_TAKING_OPTIONALS = {"OptionalHasElement", "OptionalGetElement", "Identity", "Loop"}


@dataclass
class Build:
    """What the tracers of one model or function share."""

    # Rewrites a function's control flow. It is passed in because that code builds on this module.
    rewrite: Callable[[Callable[..., object]], Callable[..., object]]
    # The body of each script called so far, or None if it has to be inlined. None inlines all.
    functions: dict[Hashable, ir.Function | None] | None = None
    # Why control flow left a variable unset, for the error if it is read.
    unset_reasons: dict[str, str] = field(default_factory=dict)
    # The constant for each large array, by its id. The array is kept so that the id stays its own.
    arrays: dict[int, tuple[Array, Value]] = field(default_factory=dict)
    assumed_type: bool = False  # whether an unknown type or rank was taken to be the usual one


class Tensor(Comparable):
    """A graph value as a script sees it.

    A `weak` one stands for Python numbers that are known only at run time, such as a loop's index
    or the attribute `reference`. Like a literal, it takes the type of the tensor beside it.
    A `mixed` one is a tensor on some paths, and on others a Python int, as eager mode shows it.
    """

    __slots__ = ("_is_indexed", "_value", "mixed", "reference", "tracer", "weak")

    def __init__(
        self, tracer: Tracer, value: Value, weak: bool = False, mixed: bool = False
    ) -> None:
        self.tracer = tracer
        self._value = value
        self.weak = weak
        self.mixed = mixed
        self.reference: RefAttr | None = None
        self._is_indexed = False

    @property
    def value(self) -> Value:
        if not self.tracer.is_open:
            message = "this tensor was made inside a branch, loop or function that has ended"
            raise ScriptError(
                "side-effect", message, fix="hand it out by assigning it to a variable"
            )
        return self._value

    def _stand_in(self) -> Value:
        return self.value

    @property
    def dtype(self) -> DataType:
        if self._value.dtype is None:
            raise ScriptError("type-needed", "this tensor's element type is not known")
        return self._value.dtype

    @property
    def shape(self) -> Any:
        """Static sizes are ints, and the rest tensors. So is the whole, if the rank is unknown."""
        known = self._value.shape
        if known is not None and all(type(size) is int for size in known):
            return known
        sizes = op.Shape(self)
        sizes.weak = True
        if known is None:
            return sizes
        return tuple(x if type(x) is int else sizes[axis] for axis, x in enumerate(known))

    @property
    def rank(self) -> int | Tensor:
        known = self._value.rank
        return self.shape.length() if known is None else known

    ndim = rank

    def length(self) -> int | Tensor:
        """`len(self)`, as an int or as a tensor."""
        if not isinstance(self._value.type, ir.SequenceType):
            return self.shape[0]
        length = op.SequenceLength(self)
        length.weak = True
        return length

    def __len__(self) -> int:
        return self.length().__index__()

    def __iter__(self) -> Iterator[Tensor]:  # type: ignore[override]
        return (self[row] for row in range(len(self)))

    def __setitem__(self, key: object, update: object) -> None:
        """For traced functions. In a script, the statement binds the variable anew."""
        if self._is_indexed or self.tracer is not active_backend.get():
            raise ScriptError("side-effect", "this item assignment needs a @script function")
        self._value = self.tracer.operator("setitem", self, key, update).value

    def __bool__(self) -> bool:
        message = "Python needs to know if this is true, which is known only when the model runs"
        fix = "test it with `if`, `while`, `and`, `or` or `not` in a @script, or use op.Where"
        raise ScriptError("value-as-condition", message, fix=fix)

    def __index__(self, *unused: object, **ignored: object) -> NoReturn:
        message = "a Python value is needed here, and this is known only when the model runs"
        raise ScriptError("not-a-constant", message)

    __float__ = __array__ = __index__

    def __hash__(self) -> int:
        return self.__index__() if self.weak else id(self)  # a number would be looked up by value

    def __repr__(self) -> str:
        self.tracer.build.assumed_type |= self.reference is not None  # as in f"{attribute}"
        return f"Tensor({self._value.type or '?'})"


class Tracer(Backend):
    """Passes calls on to `builder`, with values in place of `Tensor`s."""

    def __init__(self, builder: GraphBuilder, build: Build) -> None:
        self.builder = builder
        self.build = build

    @property
    def is_open(self) -> bool:
        return bool(self._tokens)

    def nested(self, name: str, inputs: Sequence[Value] = ()) -> Tracer:
        return Tracer(self.builder.subgraph(inputs, name), self.build)

    def call(
        self,
        operator: Op,
        inputs: Sequence[object],
        attributes: Mapping[str, object],
        outputs: int | None,
    ) -> Sequence[Tensor]:
        known = operator.op_signature
        attributes = {name: self._attribute(operator, name, x) for name, x in attributes.items()}
        is_standard = not operator.opset.domain
        if is_standard and outputs and attributes.get("num_outputs", outputs) != outputs:
            message = f"Split makes {attributes['num_outputs']} outputs here, not {outputs}"
            raise BuildError("bad-operator-call", message)
        if operator.name == "Div" and (mixed := _mixed_among(inputs)) is not None:
            self._require_one_meaning("op.Div", mixed, DataType.is_floating_point)
        with self.building():
            values = [self.unwrap(x) for x in inputs]
            weak = [i for i, x in enumerate(inputs) if type(x) is Tensor and x.weak]
            literals = [sample_of(x) if i in weak else x for i, x in enumerate(values)]
            for position in weak:
                values[position] = cast(values[position], literal_type(known, literals, position))
            if known and known.inputs:
                for position, value in enumerate(values):
                    if operator.name not in _TAKING_OPTIONALS:
                        values[position] = _present(value)
                    if isinstance(value, list | tuple) and not known.input(position).dtypes:
                        values[position] = op.SequenceConstruct(*value)
            results = self.builder.call(operator, values, attributes, outputs)
        return [Tensor(self, value) for value in results]

    def operator(self, name: str, *operands: object) -> Tensor:
        operands = as_literals(operands)
        is_weak = [type(x) in NUMBERS or (type(x) is Tensor and x.weak) for x in operands]
        mixed = _mixed_among(operands)
        with self.building():
            values = [_present(self.unwrap(x)) for x in operands]
            if mixed is not None and _gives_fractions(name, values):
                self._require_one_meaning("/" if name == "truediv" else "**", mixed, _is_whole)
            elif mixed is not None and name == "invert":
                self._require_one_meaning("~", mixed, DataType.BOOL.__eq__)
            decisive = trees.leaves(values[1]) if name.endswith("item") else []
            decisive += values if name in _TYPE_DEPENDENT else []
            self.build.assumed_type |= any(type(x) is Value and x.type is None for x in decisive)
            if name.endswith("item"):
                is_weak = is_weak[:1]
            elif any(is_weak):
                strong = [x for x, weak in zip(values, is_weak) if not weak]
                like = self._type_of(strong[0]) if strong else _promoted(name, values)
                values = [
                    cast(x, like) if weak and type(x) is Value else x
                    for x, weak in zip(values, is_weak)
                ]
            result = Tensor(self, self.builder.operator(name, *values), all(is_weak))
        result._is_indexed = name == "getitem"
        result.mixed = mixed is not None and name != "truediv"
        return result

    def wrap(self, tree: object) -> Any:
        """Make `Tensor`s of the values and symbolic sizes in `tree`."""
        return trees.map_leaves(
            lambda x: self.tensor(x) if isinstance(x, Value | SymbolicDim) else x, tree
        )

    def unwrap(self, tree: object) -> Any:
        return tree.value if type(tree) is Tensor else trees.map_leaves(self._unwrapped, tree)

    def tensor(self, data: object, dtype: DataType | None = None) -> Tensor:
        """`data` as a tensor. Unless `dtype` is given, a number becomes a weak one."""
        if type(data) is Tensor:
            return data
        weak = dtype is None and type(data) in (*NUMBERS, SymbolicDim)
        exact = DataType.DOUBLE if weak and type(data) is float else dtype
        return Tensor(self, self.builder.literal(self.unwrap(data), exact), weak)

    def as_result(self, data: object, dtype: DataType | None = None) -> Value:
        """`data` as a result. Numbers take `dtype`, or their natural type."""
        if type(data) is not Tensor:
            return self.builder.literal(self.unwrap(data), dtype)
        if not data.weak:
            return data.value
        with self.building():
            return cast(data.value, dtype or literal_type(None, [sample_of(data.value)], 0))

    def building(self) -> GraphBuilder:
        origin = self.builder.origin or Origin()
        self.builder.origin = origin._replace(location=user_line() or origin.location)
        return self.builder

    def _require_one_meaning(
        self, symbol: str, mixed: Tensor, differs_for: Callable[[DataType], bool]
    ) -> None:
        """Refuse an operator that Python's ints and this tensor's type define differently."""
        if (dtype := mixed._value.dtype) is None:
            self.build.assumed_type = True
        elif differs_for(dtype):
            raise ScriptError(
                "type-mismatch",
                f"an operand is a Python number on one path and a tensor of type {dtype} on "
                f"another, and {symbol} means something else for each",
                fix="make it a tensor on every path, as with op.CastLike, or a number with int()",
            )

    def _type_of(self, data: object) -> DataType | Value:
        value = self.builder.literal(data)
        return value.dtype or value

    def _unwrapped(self, data: object) -> object:
        if isinstance(data, Comparable):
            data = data._stand_in()
        if isinstance(data, onnx.TensorProto):
            return ir.constant(ir.from_proto(data))
        if not isinstance(data, np.ndarray):
            return data
        if data.size < _SHARED_FROM:
            return np.array(data)
        return self.build.arrays.setdefault(id(data), (data, ir.constant(data)))[1]

    def _attribute(self, operator: Op, name: str, value: object) -> object:
        if callable(value):
            return body(value, self.build)
        known = operator.op_signature
        kind = known.attributes[name].type if known else None
        if type(value) is Tensor and value.reference is not None:
            value = value.reference
        else:
            value = trees.map_leaves(functools.partial(attribute_data, kind=kind), value)
        if kind is not None and (given := ir.attribute_type(value)) != kind:
            message = f"{operator.name} takes {kind.name} for {name!r}, and got {given.name}"
            raise BuildError("bad-operator-call", message)
        return value


def current_tracer() -> Tracer:
    if not isinstance(backend := active_backend.get(), Tracer):
        raise BuildError("no-builder", "no script is being built")
    return backend


def body(function: Callable[..., object], build: Build) -> Callable[..., list[Value]]:
    """A script or a plain function, as the builder of a graph attribute."""

    @functools.wraps(function)
    def run(*inputs: Value) -> list[Value]:
        with Tracer(current_builder(), build) as tracer, located(build.unset_reasons):
            results = build.rewrite(function)(*tracer.wrap(inputs))
            if results is None:
                raise ScriptError("missing-return", f"{function.__name__} returns nothing")
            return [tracer.as_result(x) for x in trees.leaves(results)]

    run.input_types = getattr(function, "input_types", None)  # type: ignore[attr-defined]
    return run


def attribute_data(data: object, kind: AttributeType | None = None) -> object:
    """A tensor's contents as an attribute, which has to be known while the graph is built."""
    if not isinstance(data, Comparable):
        return data
    held = data._stand_in()
    if isinstance(held, Value) and (held := held.const_value) is None:
        message = "an attribute has to be a constant, and this is known only when the model runs"
        raise ScriptError("not-a-constant", message)
    return ir.tensor(held) if kind == AttributeType.TENSOR else np.asarray(held).tolist()


def as_literals(operands: Sequence[object]) -> tuple[object, ...]:
    """NumPy's functions turn a Python float into a float64, which should stay a mere number."""
    return tuple(float(x) if type(x) is np.float64 else x for x in operands)


def cast(weak: Value, like: DataType | Value) -> Value:
    """Give a weak value the type `like`, unless that would lose more than rounding does."""
    if isinstance(like, Value):
        return op.CastLike(weak, like)
    if like == weak.dtype:
        return weak
    if _breadth(weak.dtype) > _breadth(like):
        message = (
            f"a Python {type(sample_of(weak)).__name__} cannot be used as a tensor of type {like}"
        )
        raise BuildError("type-mismatch", message, fix="convert it with op.Cast")
    if weak.const_value is not None:
        return current_builder().literal(weak.const_value.numpy().tolist(), like)
    return op.Cast(weak, to=like)


def widest(*dtypes: DataType | None) -> DataType:
    """The type for weak values of these types together."""
    return max(filter(None, dtypes), key=lambda dtype: (_breadth(dtype), dtype.bitwidth))


def _present(data: object) -> object:
    """What an optional holds. Eagerly an optional is its tensor, so it can be used as one."""
    is_optional = type(data) is Value and isinstance(data.type, ir.OptionalType)
    return op.OptionalGetElement(data) if is_optional else data


def _breadth(dtype: DataType | None) -> int:
    """The order of promotion: booleans, then integers, then floats."""
    if dtype == DataType.BOOL:
        return 0
    return 1 if dtype and dtype.is_integer() else 2


def sample_of(weak: Value) -> bool | int | float | str:
    """A Python value of the kind that a weak value stands for."""
    return "" if weak.dtype == DataType.STRING else (False, 0, 0.0)[_breadth(weak.dtype)]


def can_be_int(data: object) -> bool:
    """Whether eager mode has a Python int or bool here, on some path."""
    if type(data) is not Tensor:
        return type(data) in (bool, int)
    return data.mixed or (data.weak and _is_whole(data._value.dtype))


def _mixed_among(operands: Sequence[object]) -> Tensor | None:
    """A mixed operand, if eager mode may find no tensor among the operands to compute with."""
    mixed = (x for x in operands if type(x) is Tensor and x.mixed and not x.weak)
    return next(mixed, None) if all(map(can_be_int, operands)) else None


def _is_whole(dtype: DataType | None) -> bool:
    return _breadth(dtype) < 2


def _gives_fractions(name: str, operands: Sequence[object]) -> bool:
    """Whether Python's operator can make a float of ints."""
    return name == "truediv" or (name == "pow" and not _is_natural(operands[1]))


def _is_natural(number: object) -> bool:
    known = number.symbolic or () if type(number) is Value else (number,)
    return bool(known) and all(isinstance(x, ir.Dim) and ir.dims.less_equal(0, x) for x in known)


def _promoted(name: str, operands: Sequence[object]) -> DataType:
    """The type in which Python would compute with these numbers."""
    dtype = widest(*(x.dtype for x in operands if type(x) is Value))
    if _is_whole(dtype) and (_gives_fractions(name, operands) or float in map(type, operands)):
        return DataType.DOUBLE
    logical = name in ("and", "or", "xor", "eq", "ne") and int not in map(type, operands)
    return dtype if logical else widest(dtype, DataType.INT64)
