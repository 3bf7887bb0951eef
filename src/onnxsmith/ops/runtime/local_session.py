"""An ONNX Runtime session in this process, with NumPy arrays of every type and readable errors."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType
from onnxsmith.ir.io import packing
from onnxsmith.ir.tensors import Array
from onnxsmith.ops.runtime import providers
from onnxsmith.ops.runtime.isolation import Interface, SessionSpec

if TYPE_CHECKING:
    from onnxruntime import OrtValue

_FATAL = 4  # the runtime logs each error that it also raises
_NUMPY_NATIVE = re.compile(r"tensor\((float|float16|double|bool|string|u?int(8|16|32|64))\)")
_NO_KERNEL = re.compile(
    r"(?:Could not find an implementation|Failed to find kernel) for (\w+)\((\d+)\)"
)
# Status codes, C++ source positions and signatures.
_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from .*? failed:"
    r"|\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)?(?: \[with .*?\])? (?=[A-Za-z!(*])"
)


class LocalSession:
    def __init__(self, spec: SessionSpec) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL
        options.intra_op_num_threads = spec.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.add_session_config_entry("session.prepack.enable_parallel", "1")
        if not spec.optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Weights then stay mapped from their file, and a run's memory is given back.
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.enable_cpu_mem_arena = False
        if spec.in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        try:
            self._session = providers.open_session(spec.source, options, spec.provider)
        except OnnxsmithError:
            raise
        except Exception as error:  # the runtime's errors share no other base
            raise _explained(error, "load") from None
        outputs = self._session.get_outputs()
        inputs = {x.name: (x.type, x.shape) for x in self._session.get_inputs()}
        on_cpu = tuple(providers.cpu_nodes(self._session)) if spec.provider else ()
        self.interface = Interface(inputs, [x.name for x in outputs], on_cpu)
        self._native = all(_NUMPY_NATIVE.search(x.type) or "map(" in x.type for x in outputs)

    def run(self, feeds: Mapping[str, object]) -> list[object]:
        """The outputs in order. A sequence is a list of arrays, and an empty optional is None."""
        try:
            given = {name: _feed(x, self._native) for name, x in feeds.items() if x is not None}
            if self._native:
                return self._session.run(None, given)
            return [_fetched(x) for x in self._session.run_with_ort_values(None, given)]
        except Exception as error:
            raise _explained(error, "run") from None


def _feed(data: object, plain: bool) -> object:
    """What the runtime takes for `data`: as it is if `plain` and NumPy's own, else an OrtValue."""
    from onnxruntime import OrtValue

    if isinstance(data, list | dict):
        return data
    array = np.asarray(data, order="C")
    dtype = DataType.from_numpy(array.dtype)
    if _NUMPY_NATIVE.match(f"tensor({dtype.name.lower()})"):
        return array if plain else OrtValue.ortvalue_from_numpy(array)
    value = OrtValue.ortvalue_from_shape_and_type(list(array.shape), int(dtype))
    if array.size:
        _memory(value)[:] = np.concatenate(list(packing.pack([array], dtype)))
    return value


def _fetched(value: OrtValue) -> Array | None:
    if not value.has_value():
        return None
    if not value.is_tensor():
        raise TypeError("a sequence cannot be read beside types that NumPy lacks")
    if _NUMPY_NATIVE.match(value.data_type()):
        return value.numpy()
    dtype, shape = DataType(value.element_type()), tuple(value.shape())
    if 0 in shape:
        return np.empty(shape, dtype.numpy())
    return packing.unpack(_memory(value).copy(), dtype, shape)


def _memory(value: OrtValue) -> Array:
    octets = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    return np.frombuffer(octets, np.uint8)


def _explained(error: Exception, action: str) -> OnnxsmithError:
    # This loads onnx, which a worker process needs for nothing else.
    from onnxsmith.ops.kernels import NEWEST_RUNNABLE, opset_advice

    if missing := _NO_KERNEL.search(str(error)):
        name, version = missing[1], int(missing[2])
        message = f"ONNX Runtime has no CPU kernel for {name}-{version} with these element types"
        return OnnxsmithError("no-kernel", message, fix=opset_advice(name, version))
    text = " ".join(_NOISE.sub("", str(error)).split())
    unknown = "is not a registered function/op" in text or "NOT_IMPLEMENTED" in str(error)
    too_new = "under development" in text or "official support for domain" in text
    return OnnxsmithError(
        "no-kernel" if unknown else "runtime-failed",
        f"ONNX Runtime cannot {action} the model: {text[:500]}",
        fix=f"use opset {NEWEST_RUNNABLE} or older" if too_new else None,
    )
