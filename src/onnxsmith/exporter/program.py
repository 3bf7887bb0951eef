"""The result of an export."""

from __future__ import annotations

import copy
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import IO, TYPE_CHECKING, TypeAlias

import numpy as np

from onnxsmith import diagnostics, ir, ops
from onnxsmith.deliver import BuildAgain
from onnxsmith.diagnostics import Diagnostic, ExportError, Verification
from onnxsmith.exporter.assembly import Assembly
from onnxsmith.exporter.capture.shape_env import bound_check
from onnxsmith.exporter.inputs.signature import bad_call
from onnxsmith.exporter.tensors import TorchTensor, from_numpy, to_numpy
from onnxsmith.exporter.torch_internals import torch
from onnxsmith.exporter.variants import with_outputs, with_weights_as_inputs
from onnxsmith.ir import dims
from onnxsmith.ir.tensors import Array
from onnxsmith.optimizer.dead_work import DeadWork
from onnxsmith.quantize import quantize
from onnxsmith.sizes import evaluation
from onnxsmith.sizes.printing import format_scalar
from onnxsmith.targets.precisions import check_precision

if TYPE_CHECKING:
    import onnx
    import onnxruntime

    from onnxsmith.verifier import Drift, ProviderCheck

SessionInitializer: TypeAlias = "Callable[[str | bytes], onnxruntime.InferenceSession]"


class CheckAdded(BuildAgain):
    """Verification gave the trace a new input check, so the model must be built again."""


class _UsersSession:
    """A session that the user's own function opens, with the providers and options they like."""

    def __init__(self, model: ir.Model, initializer: SessionInitializer) -> None:
        from onnxsmith.ops.runtime.session import session_source

        self._session = initializer(session_source(model, self))

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        return list(self._session.run(None, feeds))


class Program:
    """An exported model. Call it like the original, to run it in ONNX Runtime.

    `model` is the graph, `diagnostics` what the export had to say, and `verification` how it
    compared with PyTorch, or None once the graph has changed.
    After changing `model` by hand, call `release`.
    """

    def __init__(self, assembly: Assembly) -> None:
        self.assembly = assembly
        self.model = assembly.build()
        self.diagnostics: list[Diagnostic] = []
        self._verified: tuple[Verification, list[object]] | None = None
        self.drift: Drift | None = None
        self.provider_check: ProviderCheck | None = None
        self._session: ops.Session | _UsersSession | None = None
        self._initializer: SessionInitializer | None = None
        self._renames: list[dict[str, str]] = []

    @property
    def verification(self) -> Verification | None:
        if self._verified is None:
            return None
        verification, then = self._verified
        now = _parts(self.model)
        is_same = len(now) == len(then) and all(map(operator.is_, now, then))
        return verification if is_same else None

    @verification.setter
    def verification(self, verification: Verification | None) -> None:
        self._verified = None if verification is None else (verification, _parts(self.model))

    @property
    def dead_work(self) -> DeadWork:
        """What the model does not compute. Printed, it also says what prevented more."""
        return self.assembly.dead_work

    @property
    def model_proto(self) -> onnx.ModelProto:
        self.check_weights()
        return ir.to_proto(self.model)

    def __call__(self, *args: object, **kwargs: object) -> tuple[torch.Tensor, ...]:
        """The outputs as a flat tuple. Inputs that the graph cannot stand for are refused."""
        feeds = self._checked_feeds(args, kwargs)
        if self._session is None:
            self._session = self._open(self.model)
        results = map(from_numpy, self._session.run(feeds))
        pairs = zip(results, self.assembly.trace.results)
        return tuple(
            torch.view_as_complex(x) if ref.meta.dtype.is_complex else x for x, ref in pairs
        )

    def initialize_inference_session(self, initializer: SessionInitializer | None = None) -> None:
        """Open the session now. `initializer` makes it, and later ones, from bytes or a path."""
        self._initializer = initializer
        self._session = self._open(self.model)

    def compute_values(
        self,
        value_names: Sequence[str],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> tuple[torch.Tensor, ...]:
        """The values of these names in the main graph, for one call."""
        feeds = self._checked_feeds(args, kwargs or {})
        names = list(dict.fromkeys(value_names))
        results = dict(zip(names, self._open(with_outputs(self.model, names)).run(feeds)))
        return tuple(from_numpy(results[name]) for name in value_names)

    def _open(self, model: ir.Model) -> ops.Session | _UsersSession:
        self.check_weights()
        if self._initializer is None:
            return self.assembly.options.target.open_session(model)
        return _UsersSession(model, self._initializer)

    def _checked_feeds(
        self, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> dict[str, Array]:
        tensors = self.assembly.signature.tensors_of(args, kwargs)
        self.check_inputs([tensor.shape for tensor in tensors])
        return self.feeds(tensors)

    def feeds(self, tensors: Sequence[torch.Tensor | Array]) -> dict[str, Array]:
        """What ONNX Runtime needs for these inputs, with any weights that the file lacks."""
        inputs = self.model.graph.inputs
        weights = {self.assembly.name_in_file(ref): ref for ref in self.assembly.trace.weights}
        arrays = [to_numpy(x) if isinstance(x, torch.Tensor) else np.asarray(x) for x in tensors]
        feeds = {value.name or "": array for value, array in zip(inputs, arrays)}
        for value in inputs[len(arrays) :]:
            if value.default is None and (name := value.name or "") in weights:
                feeds[name] = self.assembly.weights[weights[name]].numpy()
        return feeds

    def check_inputs(self, shapes: Sequence[Sequence[int]]) -> None:
        """Raise unless inputs of these shapes fit the declared axes and the model's own checks."""
        axes = self.assembly.axes
        sizes = axes.sizes_of(shapes)
        for item, own, shape in zip(self.assembly.signature.inputs, axes.dims, shapes):
            if [dims.substitute(dim, sizes) for dim in own] != list(shape):
                known = "".join(
                    f", with {s} = {sizes[s]}"
                    for d in own
                    for s in dims.symbols_of(d)
                    if s in sizes
                )
                raise _bad_input(
                    f"{item.name} has the shape {list(shape)}, and must have {list(own)}{known}"
                )
        for check in [*self.assembly.trace.checks, *map(bound_check, axes.bounds)]:
            if not evaluation.holds(check.condition, evaluation.at(sizes)):
                message = f"the inputs must have {format_scalar(check.condition)} ({check.reason})"
                raise ExportError("input-check", message, location=check.location)

    def check_weights(self) -> None:
        for tensor in self.assembly.weights.values():
            if isinstance(tensor, TorchTensor):
                tensor.check_unchanged()

    def save(
        self,
        destination: str | os.PathLike[str] | IO[bytes],
        *,
        include_initializers: bool = True,
        keep_initializers_as_inputs: bool = False,
        external_data: bool | None = None,
    ) -> None:
        """Write the model. Weights go beside it if `external_data`, or by default above 2 GB.

        With `keep_initializers_as_inputs` the weights are inputs with defaults, and without
        `include_initializers` they are inputs that each run must be given.
        """
        self.check_weights()
        model = self.model
        if keep_initializers_as_inputs or not include_initializers:
            names = {self.assembly.name_in_file(ref) for ref in self.assembly.trace.weights}
            model = with_weights_as_inputs(model, names, defaults=include_initializers)
        ir.save(model, destination, external_data=external_data)

    def optimize(self) -> None:
        self.assembly.options = replace(self.assembly.options, optimize=True)
        opset_version = self.model.opset_imports[""]  # which a precision may have raised
        pipeline = replace(
            self.assembly.pipeline(), inline=False, opset_version=opset_version, skip_padding=False
        )
        pipeline.call(self.model)
        self.verification = self.drift = self.provider_check = None
        self.assembly.finish(self.model)
        self.release()

    def quantize(self, precision: str) -> None:
        """Change the precision, without measuring the drift."""
        check_precision(precision)
        quantize(self.model, replace(self.assembly.options, precision=precision))
        self.verification = self.drift = self.provider_check = None
        self.note_quantized(precision)

    def note_quantized(self, precision: str) -> None:
        """Take note that `deliver` has quantized `model`. The float graph's verdict is kept."""
        self.assembly.options = replace(self.assembly.options, precision=precision)
        for node in self.model.graph.all_nodes():
            diagnostics.count("operators quantized", node.op_type)
        if self._verified is not None:
            verification, _ = self._verified
            if verification.compared:
                verification.notes.append(f"in float, before the change to {precision}")
            self.verification = verification
        self.release()

    def rename_axes(self, names: Mapping[str, str]) -> None:
        """Rename dynamic axes, in derived sizes too."""
        graphs = list(self.model.graph.all_graphs())
        values = [value for graph in graphs for value in graph.inputs]
        values += [value for graph in graphs for node in graph for value in node.outputs]
        present = {s.name: s for v in values for dim in v.shape or () for s in dims.symbols_of(dim)}
        if unknown := [name for name in names if name not in present]:
            known = ", ".join(name for name, symbol in present.items() if not symbol.anonymous)
            raise bad_call(f"there is no axis {unknown[0]!r}; the axes are: {known}")
        if len({names.get(name, name) for name in present}) < len(present):
            raise bad_call("two axes would have one name, which would claim that they are equal")
        new = {
            present[old]: dims.symbol(name, present[old].low, present[old].high)
            for old, name in names.items()
        }
        for value in dict.fromkeys(values):
            if value.shape:
                value.shape = tuple(
                    dim if dim is None else dims.substitute(dim, new) for dim in value.shape
                )
            if value.symbolic:
                value.symbolic = tuple(dims.substitute(dim, new) for dim in value.symbolic)
        self._renames.append(dict(names))
        self.release()

    def apply_weights(self, state_dict: Mapping[str, torch.Tensor]) -> None:
        """Build `model` again with other weights. Names that the graph does not use are ignored."""
        assembly, named = self.assembly, self.assembly.named_weights()
        if state_dict and not named.keys() & state_dict.keys():
            raise bad_call(
                f"no name in the state dict is a weight's, such as {next(iter(named), None)!r}"
            )
        given = {named[name]: tensor for name, tensor in state_dict.items() if name in named}
        for ref, tensor in given.items():
            if (tensor.dtype, tuple(tensor.shape)) != (ref.meta.dtype, ref.meta.dims):
                raise bad_call(
                    f"{ref.name} must be {ref.meta}, not {tensor.dtype} {list(tensor.shape)}"
                )
            if ref in assembly.trace.weights_read and not np.array_equal(
                assembly.weights[ref], to_numpy(tensor)
            ):
                raise bad_call(f"the value of {ref.name} decided what was traced", "export again")
        assembly.weights.update(
            {ref: TorchTensor(tensor, ref.name) for ref, tensor in given.items()}
        )
        self.model = assembly.build()
        self.verification = self.drift = self.provider_check = None
        renames, self._renames = self._renames, []
        for names in renames:
            self.rename_axes(names)
        self.release()

    def copy(self) -> Program:
        """A program whose graph can be changed apart from this one's. The weights are shared."""
        other, verification = copy.copy(self), self.verification
        other.assembly, other.model = copy.copy(self.assembly), ir.clone(self.model)
        other.verification = copy.deepcopy(verification)
        other._renames = list(self._renames)
        other.release()
        return other

    def release(self) -> None:
        """Free the ONNX Runtime session. The next call makes a new one."""
        self._session = None

    def __repr__(self) -> str:
        graph = self.model.graph
        inputs, outputs = (
            ", ".join(f"{v.name}: {v.type}" for v in side) for side in (graph.inputs, graph.outputs)
        )
        return f"Program(({inputs}) -> ({outputs}), {len(graph)} nodes)"


def _parts(model: ir.Model) -> list[object]:
    """The objects that decide what a model computes. An edit replaces at least one of them."""
    parts: list[object] = [*model.opset_imports.values()]
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in body.all_graphs():
            parts += [*graph.inputs, *graph.outputs, *(value.default for value in graph.inputs)]
            for node in graph:
                parts += [node, node.domain, node.op_type, *node.attributes.values(), *node.inputs]
                parts += [value.const_value for value in node.inputs if value is not None]
    return parts


def _bad_input(message: str) -> ExportError:
    return ExportError("input-check", message)
