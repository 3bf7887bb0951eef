"""Whether the model would catch the failure of a call. A graph has no way to do that."""

from __future__ import annotations

import builtins
import dis
import itertools
import sys
from collections.abc import Sequence
from types import CodeType, FrameType

from onnxsmith.exporter.capture.origins import Origins
from onnxsmith.exporter.capture.python import frames
from onnxsmith.exporter.nesting import flatten
from onnxsmith.exporter.torch_internals import schema_of, torch
from onnxsmith.exporter.trace.entries import OpCall, Ref
from onnxsmith.sizes.scalars import Varying

Errors = tuple[type[BaseException], ...]

_FACTORING = {"cholesky", "cholesky_inverse", "inverse", "inv", "solve", "tensorinv", "tensorsolve"}
_FACTORING |= {"lu", "lu_factor", "ldl_factor", "svd", "svdvals", "pinv", "pinverse", "lstsq"}
_FACTORING |= {"eig", "eigh", "eigvals", "eigvalsh", "matrix_power", "check_errors"}
_INDEXING = {"index", "index_select", "index_put", "index_add", "index_copy", "index_fill"}
_INDEXING |= {"index_reduce", "gather", "scatter", "scatter_add", "scatter_reduce", "take", "put"}
_INDEXING |= {"take_along_dim", "embedding", "embedding_bag", "one_hot", "bincount"}
_INDEXING |= {"nll_loss", "nll_loss_nd", "cross_entropy_loss", "repeat_interleave"}
_CHECKING = {"multinomial", "bernoulli", "poisson", "normal", "binary_cross_entropy", "histc"}
_CHECKING |= {"masked_scatter", "quantile", "nanquantile"}
_DIVIDING = {"floor_divide", "remainder", "fmod", "div"}
_PICKING = {"select", "narrow", "max", "min", "amax", "amin", "argmax", "argmin", "median"}
# These take tensors of any size.
_TOTAL = {"to", "to_copy", "clone", "alias", "detach", "contiguous", "type_as", "dropout", "slice"}
_TOTAL |= {"t", "transpose", "permute", "unsqueeze", "flatten", "flip", "sum", "mean", "cumsum"}
_TOTAL |= {"softmax", "log_softmax", "zeros_like", "ones_like", "full_like", "any", "all", "sort"}
_TOTAL |= {"tril", "triu", "nonzero", "relu", "gelu", "silu"}
_ANY_ERROR = (torch.linalg.LinAlgError, IndexError, ZeroDivisionError, OverflowError, ValueError)
_BY_LAST_AXIS = {"linear", "layer_norm", "rms_norm"}


def possible_errors(call: OpCall) -> Errors:
    """What the call may raise on other data, or at other sizes."""
    name = schema_of(call.operator).name.lstrip("_").removeprefix("linalg_")
    given = flatten([call.args, call.kwargs])
    tensors = [item for item in given if type(item) is Ref]
    varying = [tensor for tensor in tensors if not tensor.constant]
    if name in _FACTORING and varying:
        return (torch.linalg.LinAlgError,)
    whole = [x for x in varying if not x.meta.dtype.is_floating_point]
    if name in _INDEXING and any(x.meta.dtype != torch.bool for x in whole):
        return RuntimeError, IndexError
    is_floored = name in _DIVIDING and (name != "div" or call.kwargs.get("rounding_mode"))
    if (name in _CHECKING and varying) or (is_floored and call.args[1] in whole):
        return (RuntimeError,)
    shapes = [tensor.meta.dims for tensor in tensors]
    if not any(isinstance(item, Varying) for item in (*given, *flatten(shapes))) or name in _TOTAL:
        return ()
    if torch.Tag.pointwise in call.operator.tags:
        aligned = itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1)
        return () if all(len({*sizes} - {1}) <= 1 for sizes in aligned) else (RuntimeError,)
    if name in _BY_LAST_AXIS and all(type(size) is int for s in shapes for size in s[-1:]):
        return ()
    if name == "select" and type(shapes[0][call.args[1]]) is type(call.args[2]) is int:
        return ()
    return (RuntimeError, IndexError) if name in _INDEXING | _PICKING else (RuntimeError,)


class Handlers:
    def __init__(self, origins: Origins) -> None:
        self._origins = origins
        self.outermost: CodeType | None = None  # what called the model
        self._libraries: dict[int, CodeType] = {}  # code that is not the model's, by its id
        self._trying: dict[tuple[int, int], bool] = {}
        self._verdicts: dict[tuple[int, int, Errors], tuple[CodeType, bool]] = {}

    def check_call(self, call: OpCall) -> None:
        if trying := self.around(sys._getframe(1)):
            self._refuse_caught(trying, possible_errors(call), schema_of(call.operator).name)

    def check_failure(self, error: type[Exception], what: str) -> None:
        self._refuse_caught(self.around(sys._getframe(1)), (error,), what)

    def _refuse_caught(self, trying: list[FrameType], errors: Errors, what: str) -> None:
        if errors and any(self.catches(frame, errors) for frame in trying):
            raise self._origins.error(
                "caught-error",
                f"{what} can fail on other inputs, and the model would catch the error",
                "test with `if` in place of `try`; torch.linalg's `_ex` functions return a status",
            )

    def around(self, frame: FrameType | None) -> list[FrameType]:
        """The model's frames that are inside a `try` and could recover from some error."""
        found = []
        while frame and (code := frame.f_code) is not self.outermost:
            if code.co_exceptiontable and id(code) not in self._libraries:
                if not frames.is_models(frame):
                    self._libraries[id(code)] = code
                elif self._may_catch(frame):
                    found.append(frame)
            frame = frame.f_back
        return found

    def _may_catch(self, frame: FrameType) -> bool:
        if (verdict := self._trying.get(key := (id(frame.f_code), frame.f_lasti))) is None:
            verdict = self._trying[key] = self.catches(frame, _ANY_ERROR)
        return verdict

    def catches(self, frame: FrameType, errors: Errors) -> bool:
        if (key := (id(frame.f_code), frame.f_lasti, errors)) not in self._verdicts:
            self._verdicts[key] = frame.f_code, frames.is_models(frame) and _recovers(frame, errors)
        return self._verdicts[key][1]


def _recovers(frame: FrameType, errors: Errors) -> bool:
    """Whether some way through the handlers of the running instruction ends without raising."""
    code = dis.Bytecode(frame.f_code)
    entries = code.exception_entries  # type: ignore[attr-defined]

    def handler_of(offset: int) -> list[int]:
        return [entry.target for entry in entries if entry.start <= offset < entry.end]

    pending, seen = handler_of(frame.f_lasti), set()
    steps = list(code) if pending else []
    index_of = {step.offset: index for index, step in enumerate(steps)}
    while pending:
        if (offset := pending.pop()) in seen:
            continue
        seen.add(offset)
        step, following = steps[index := index_of[offset]], steps[index + 1 : index + 5]
        if step.opname in ("RAISE_VARARGS", "RERAISE"):
            pending += handler_of(offset)
        elif step.opname == "POP_EXCEPT" and following[0].opname != "RERAISE":
            return True
        elif step.opname == "WITH_EXCEPT_START":
            if _suppresses(frame.f_code, errors):
                return True
            pending.append(next(s.offset for s in following if s.opname == "RERAISE"))
        elif step.opname == "CHECK_EXC_MATCH":
            jump = next(s for s in following if s.opcode in dis.hasjrel)
            pending.append(jump.argval)
            if _matches(frame, steps[:index], errors):
                pending.append(steps[index_of[jump.offset] + 1].offset)
        elif step.opname == "LOAD_CONST" and "out of memory" in str(step.argval).lower():
            continue  # the handler is for another error
        else:
            if step.opcode in dis.hasjrel:
                pending.append(step.argval)
            if not step.opname.startswith(("JUMP_FORWARD", "JUMP_BACKWARD", "RETURN")):
                pending.append(following[0].offset)
    return False


def _suppresses(code: CodeType, errors: Errors) -> bool:
    known = vars(builtins) | {"LinAlgError": torch.linalg.LinAlgError}
    named = [known.get(name) for name in code.co_names if name.endswith(("Error", "Exception"))]
    return "suppress" in code.co_names and _any_caught(errors, named)


def _matches(frame: FrameType, before: Sequence[dis.Instruction], errors: Errors) -> bool:
    """Whether the `except` clause that the last of these instructions load takes an error."""
    clause = itertools.takewhile(
        lambda step: step.opname.startswith(("LOAD_", "BUILD_TUPLE", "EXTENDED")), reversed(before)
    )
    values: list[object] = []
    for step in reversed(list(clause)):
        if step.opname == "LOAD_ATTR" and values:
            values.append(frames.attribute(values.pop(), step.argval))
        elif step.opname.startswith("LOAD_"):
            values.append(frames.variable(frame, step.argval))
    kinds = flatten(values)
    return not kinds or not all(isinstance(x, type) for x in kinds) or _any_caught(errors, kinds)


def _any_caught(errors: Errors, kinds: Sequence[object]) -> bool:
    return any(isinstance(k, type) and issubclass(error, k) for error in errors for k in kinds)
