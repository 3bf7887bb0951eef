"""Every private torch name that onnxsmith uses, so that a new release is checked in one place."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NamedTuple, TypeVar

from onnxsmith.diagnostics import ExportError

TESTED_RELEASES = "2.13 and 2.14"

try:
    import torch
    from torch import Tensor as Tensor
except ImportError as error:
    message = f"exporting needs PyTorch, which cannot be imported: {error}"
    raise ExportError("torch-needed", message, fix="pip install 'torch>=2.13,<2.15'") from None

try:
    from torch._decomp import decomposition_table
    from torch._ops import HigherOrderOperator as HigherOrderOperator
    from torch._ops import OpOverload as OpOverload
    from torch._ops import OpOverloadPacket as OpOverloadPacket
    from torch.fx.experimental.sym_node import SymNode as SymNode
    from torch.utils import _pytree as pytree
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

    _BelowAutograd = torch._C._AutoDispatchBelowADInplaceOrView
    pad_packed_sequence = torch._pad_packed_sequence
    make_wrapper = torch.Tensor._make_wrapper_subclass
    is_alias = torch._C._is_alias_of  # type: ignore[attr-defined]
    no_torch_function = torch._C._disabled_torch_function_impl
    call_module = torch.nn.Module._call_impl
    _AUTOGRAD_KEYS = [
        getattr(torch._C.DispatchKey, name)
        for name in ("AutogradFunctionality", "AutogradOther", "ADInplaceOrView")
    ]
    # As it is before a capture replaces it.
    get_script_attribute = torch.ScriptObject.getattr  # type: ignore[attr-defined]
    _FLAGS = [(torch.compiler, "_is_compiling_flag"), (torch.compiler, "_is_exporting_flag")]
    for _owner, _name in _FLAGS:
        getattr(_owner, _name)
except (ImportError, AttributeError) as error:
    message = f"the internals of torch {torch.__version__} are not as expected: {error}"
    fix = f"use one of the tested releases, {TESTED_RELEASES}"
    raise ExportError("torch-needed", message, fix=fix) from None

_CPU = torch.device("cpu")
SomeTensor = TypeVar("SomeTensor", bound=Tensor)
SomeModel = TypeVar("SomeModel")

# What a module holds besides its state. Only its hooks may change during a call.
MODULE_BOOKKEEPING = frozenset(vars(torch.nn.Module())) - {"_parameters", "_buffers", "_modules"}
FORWARD_HOOKS = sorted(key for key in MODULE_BOOKKEEPING if key.startswith("_forward"))


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping would import dynamo, which takes a second

    def call_higher_order(
        self, operator: Callable[..., object], args: Sequence[object], kwargs: dict[str, object]
    ) -> object:
        """Run a branch or a loop with its bodies under this mode, which torch has turned off."""

        def run(body: Callable[..., object], *operands: object) -> object:
            with self:
                return body(*operands)

        return operator(*[partial(run, x) if callable(x) else x for x in args], **kwargs)


class Argument(NamedTuple):
    name: str
    type: str  # such as "Tensor", "number" or "Optional[List[int]]"
    keyword_only: bool
    written: bool
    has_default: bool
    default: Any


class Schema(NamedTuple):
    name: str
    arguments: tuple[Argument, ...]
    returns: int
    writes: bool
    random: bool
    reshapes_in_place: bool


@cache
def schema_of(operator: OpOverload) -> Schema:
    schema = operator._schema
    arguments = tuple(
        Argument(
            name=item.name,
            type=str(item.type),
            keyword_only=item.kwarg_only,
            written=bool(item.alias_info and item.alias_info.is_write),
            has_default=item.has_default_value(),
            default=item.default_value,
        )
        for item in schema.arguments
    )
    return Schema(
        name=operator._opname,
        arguments=arguments,
        returns=len(schema.returns),
        writes=schema.is_mutable,
        random=torch.Tag.nondeterministic_seeded in operator.tags,
        reshapes_in_place=torch.Tag.inplace_view in operator.tags,
    )


def decompositions_of(operator: OpOverload) -> Iterator[Callable[..., object]]:
    """Torch's own ways to write the operator with others, the best first."""
    if operator.namespace == "prims" and hasattr(operator, "impl_aten"):
        yield operator.impl_aten
    elif operator in decomposition_table:
        yield decomposition_table[operator]
    if kernel := operator.py_kernels.get(torch._C.DispatchKey.CompositeImplicitAutograd):
        yield kernel
    elif operator._can_decompose():
        yield partial(_run_composite, operator)


def _run_composite(operator: OpOverload, *args: object, **kwargs: object) -> object:
    with torch._C.DisableTorchFunction():  # a function mode would call the operator itself again
        return operator.decompose(*args, **kwargs)


def meta_kernels_loaded() -> bool:
    """Most of them are Python, and the first to run imports dynamo, which takes over a second."""
    return "torch._dynamo" in sys.modules


class FailedCheck(RuntimeError):
    """Raised by `insist`, where eager PyTorch is sure to fail too."""


def insist(condition: bool | torch.SymBool, message: str) -> None:
    """As `torch._check`, which imports SymPy."""
    if isinstance(condition, torch.SymBool):
        condition = condition.node.expect_true("", 0)
    if not condition:
        raise FailedCheck(message)


def uncompiled(model: SomeModel) -> SomeModel:
    """What `torch.compile` wraps."""
    return getattr(model, "_orig_mod", model)


def operator_of(definition: Any) -> Any:
    """The operator behind what `torch.library.custom_op` returns."""
    return getattr(definition, "_opoverload", definition)


def make_dataless(
    cls: type[SomeTensor],
    sizes: Sequence[int | torch.SymInt],
    strides: Sequence[int | torch.SymInt],
    dtype: torch.dtype,
) -> SomeTensor:
    return make_wrapper(cls, sizes, strides, 0, dtype=dtype, device=_CPU, storage_size=0)


def adopt_sizes(tensor: Tensor, source: Tensor) -> None:
    """Give one dataless tensor the sizes of another."""
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        tensor.data = source


def saved_buffers(
    model: object,
) -> list[tuple[dict[str, Tensor | None] | _ScriptBuffers, str, Tensor]]:
    """Each buffer of the state dict, with the dict that holds it and its key there."""
    return [
        (_ScriptBuffers(part) if isinstance(part, torch.jit.ScriptModule) else held, key, buffer)
        for part in (model.modules() if isinstance(model, torch.nn.Module) else ())
        if type(held := part._buffers) is dict or isinstance(part, torch.jit.ScriptModule)
        for key, buffer in held.items()
        if buffer is not None and key not in part._non_persistent_buffers_set
    ]


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one was taken from as a view, or else itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """A count that grows with each write in place. Inference tensors keep none."""
    return 0 if tensor.is_inference() else tensor._version


def native_module(module: torch.jit.ScriptModule) -> torch.ScriptModule:
    """The C++ object that holds a TorchScript module's attributes and methods."""
    return module._c


def script_type(module: torch.ScriptModule) -> torch.ClassType:
    return module._type()


def script_attributes(module: torch.ScriptModule) -> dict[str, torch.JitType | None]:
    """The type of each attribute of a module, or None for a submodule."""
    described = torch._C.ConcreteModuleType.from_jit_type(script_type(module))
    attributes = described.get_attributes()  # type: ignore[attr-defined]
    modules = dict(described.get_modules())  # type: ignore[attr-defined]
    return {name: kind for name, (kind, _) in attributes.items()} | dict.fromkeys(modules)


def script_parts(module: torch.jit.ScriptModule) -> list[str]:
    """The names of its public methods, and of its submodules."""
    methods = module._c._method_names()
    return [*(name for name in methods if not name.startswith("_")), *module._modules.keys()]


def script_method(owner: torch.ClassType, name: str) -> torch.ScriptMethod:
    """A method of a script class or module, to be read and not called."""
    return torch._C._create_object_with_type(owner)._get_method(name)


def python_class(kind: torch.JitType) -> type | None:
    """The class or enum that a script type was compiled from, if this process did that."""
    return torch.jit._state._get_python_class(kind.annotation_str)


def wrap_native(module: torch.ScriptModule) -> torch.jit.ScriptModule:
    """A new Python module around the same attributes, without their hooks."""
    wrapper = torch.jit._recursive.wrap_cpp_module(module)
    wrapper._forward_hooks.clear()
    wrapper._forward_pre_hooks.clear()
    return wrapper


def inlined(graph: torch.Graph) -> torch.Graph:
    """A copy with the bodies in place of all calls, but those through an interface."""
    graph, before = graph.copy(), None
    while (calls := _calls_in(graph)) and calls != before:  # each pass takes one level
        with untraced():
            torch._C._jit_pass_inline(graph)
        before = calls
    return graph


def _calls_in(graph: torch.Graph) -> list[int]:
    kinds = ("prim::CallFunction", "prim::CallMethod")
    nodes = (node for kind in kinds for node in graph.findAllNodes(kind))  # type: ignore[attr-defined]
    return [node.output().unique() for node in nodes]


_in_script: ContextVar[bool] = ContextVar("in_script", default=False)


def _as_script(call: Callable[..., object]) -> Callable[..., object]:
    """Torch, if told of an export, calls a script's Python source in its place, or fails."""

    def run(*args: object, **kwargs: object) -> object:
        token = _in_script.set(True)
        try:
            return call(*args, **kwargs)
        finally:
            _in_script.reset(token)

    return run


_call_function = _as_script(torch.ScriptFunction.__call__)


def run_graph(graph: torch.Graph, *args: object) -> object:
    """Run a graph in TorchScript's own executor, on real values."""
    with untraced(), torch.jit.optimized_execution(False):
        return _call_function(torch._C._create_function_from_graph("read", graph), *args)


def is_dispatched(operator: OpOverload) -> bool:
    """Whether a dispatch mode sees it. The others are TorchScript's own, and read memory."""
    return torch._C._dispatch_has_kernel(operator.name())


class _ScriptBuffers:
    """The buffers of a TorchScript module, which keeps them in no dict."""

    def __init__(self, module: torch.jit.ScriptModule) -> None:
        self._module = module

    def __getitem__(self, key: str) -> Tensor | None:
        return getattr(self._module, key)

    get = __getitem__

    def __setitem__(self, key: str, value: Tensor | None) -> None:
        setattr(self._module, key, value)


def has_hooks(module: torch.nn.Module) -> bool:
    shared = torch.nn.modules.module
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return True
    return any(part._forward_hooks or part._forward_pre_hooks for part in module.modules())


def registered_children(container: object) -> tuple[list[Any], Callable[[list[Any]], Any]] | None:
    """The parts of an object whose class is registered as a pytree, and how to rebuild it."""
    if (node := pytree.SUPPORTED_NODES.get(type(container))) is None:
        return None
    children, context = node.flatten_fn(container)
    return list(children), lambda new: node.unflatten_fn(new, context)


@contextmanager
def untraced() -> Iterator[None]:
    """Run real operators in the midst of tracing."""
    with _disable_current_modes(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    """Set an attribute for a while. `unittest.mock` would do, but is slow to import."""
    missing = object()
    old = vars(owner).get(name, missing)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if old is missing:
            delattr(owner, name)
        else:
            setattr(owner, name, old)


@contextmanager
def running_plainly() -> Iterator[None]:
    """Compile nothing, and skip autograd: composite operators arrive whole, and no write counts."""
    from torch._higher_order_ops import utils

    def call_directly(
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: dict[str, object] | None = None,
    ) -> object:
        # The wrapper of a `nested_compile_region` would only come back here.
        if getattr(function, "__name__", "") == "_invoke_subgraph_placeholder_wrapper":
            return call_directly(*args)  # type: ignore[arg-type]
        return function(*args, **(kwargs or {}))

    with ExitStack() as stack:
        if "torch._dynamo" in sys.modules:  # without it, nothing can have been compiled
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patched(utils, "_hop_compile_and_call", call_directly))
        stack.enter_context(torch.jit.optimized_execution(False))  # profiling reads sizes
        stack.enter_context(torch.no_grad())
        stack.enter_context(_BelowAutograd())
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(no_fused_attention())
        yield


@contextmanager
def with_autograd(wanted: bool) -> Iterator[None]:
    """Within `running_plainly`, bring autograd back as a plain call of the model has it."""
    with ExitStack() as stack:
        if wanted:
            for key in _AUTOGRAD_KEYS:
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
            stack.enter_context(torch.enable_grad())
            # The fused kernels have backward operators of their own, and no second derivative.
            stack.enter_context(torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH))
        yield


@contextmanager
def exporting() -> Iterator[None]:
    """Run plainly, and tell models that they are being exported."""
    from torch.onnx._internal.exporter import _flags

    with running_plainly(), ExitStack() as stack:
        for owner, name in [*_FLAGS, (_flags, "_is_onnx_exporting")]:
            flag = _ThreadFlag(getattr(owner, name))
            stack.callback(flag.lower)
            stack.enter_context(patched(owner, name, flag))
        for kind in (torch.ScriptFunction, torch.ScriptMethod):
            stack.enter_context(patched(kind, "__call__", _as_script(kind.__call__)))
        # The flags reach code that has imported these by name. All other code gets a real bool.
        stack.enter_context(_answering(torch.compiler, "is_compiling", True))
        stack.enter_context(_answering(torch.compiler, "is_exporting", True))
        stack.enter_context(_answering(torch.onnx, "is_in_onnx_export", True))
        yield


def no_fused_attention() -> AbstractContextManager[None]:
    """The fused TransformerEncoder is not the model as written: it zeroes padded positions."""
    return _answering(torch.backends.mha, "get_fastpath_enabled", False)


def _answering(owner: object, name: str, answer: bool) -> AbstractContextManager[None]:
    """Fix a function's answer, for this thread only."""
    plain, thread = getattr(owner, name), threading.get_ident()

    @wraps(plain)
    def function() -> bool:
        return answer if _is_python_of(thread) else bool(plain())

    return patched(owner, name, function)


def _is_python_of(thread: int | None) -> bool:
    return threading.get_ident() == thread and not _in_script.get()


class _ThreadFlag:
    """True in the thread that made it, and as it was before in all others."""

    def __init__(self, before: object) -> None:
        self._before = before
        self._thread: int | None = threading.get_ident()

    def lower(self) -> None:
        self._thread = None

    def __bool__(self) -> bool:
        return _is_python_of(self._thread) or bool(self._before)
