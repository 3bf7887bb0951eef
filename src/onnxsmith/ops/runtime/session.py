"""Running models in ONNX Runtime, on the CPU."""

from __future__ import annotations

import ctypes
import io
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxsmith import ir
from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ir import DataType
from onnxsmith.ir.io import packing
from onnxsmith.ops.legalization.kernels import NEWEST_RUNNABLE, opset_advice

_IN_MEMORY_BYTES = 32 << 20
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


class Session:
    """A model loaded in ONNX Runtime. Unless `optimize`, its nodes run just as they are written.

    With `in_order`, they also run in the file's order, and not in one that the runtime picks.
    """

    def __init__(
        self,
        model: ir.Model | onnx.ModelProto | bytes | str | os.PathLike[str],
        *,
        optimize: bool = False,
        threads: int = 0,
        in_order: bool = False,
    ) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _FATAL, threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Weights then stay mapped from their file, and a run's memory is given back.
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.enable_cpu_mem_arena = False
        if in_order:
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        source = self._source(model)
        try:
            self._session = onnxruntime.InferenceSession(
                source, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # the runtime's errors share no other base
            raise _explained(error, "load") from None
        outputs = self._session.get_outputs()
        self._inputs = {x.name: x for x in self._session.get_inputs()}
        self.input_names: list[str] = list(self._inputs)
        self.output_names: list[str] = [x.name for x in outputs]
        self._native = all(_NUMPY_NATIVE.search(x.type) or "map(" in x.type for x in outputs)

    def tensor_input(self, name: str) -> tuple[DataType, list[int | str | None]]:
        """The element type and the sizes that the model declares for an input."""
        found = self._inputs[name]
        return DataType[found.type.removeprefix("tensor(")[:-1].upper()], found.shape

    def run(self, feeds: Mapping[str, Any]) -> list[Any]:
        """The outputs in order. A sequence is a list of arrays, and an empty optional is None."""
        try:
            given = {name: _feed(x, self._native) for name, x in feeds.items() if x is not None}
            if self._native:
                return self._session.run(None, given)
            return [_fetched(x) for x in self._session.run_with_ort_values(None, given)]
        except Exception as error:
            raise _explained(error, "run") from None

    def _source(self, model: Any) -> bytes | str:
        if isinstance(model, onnx.ModelProto):
            model = ir.from_proto(model)
        if not isinstance(model, ir.Model):
            return model if isinstance(model, bytes) else os.fspath(model)
        if ir.summarize(model)["weight_bytes"] <= _IN_MEMORY_BYTES:
            ir.save(model, buffer := io.BytesIO())
            return buffer.getvalue()
        # The runtime maps external data, so the weights are copied once, and only to the disk.
        folder = tempfile.mkdtemp(prefix="onnxsmith-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        ir.save(model, path := Path(folder, "model.onnx"), external_data=True)
        return str(path)


def _feed(data: Any, plain: bool) -> Any:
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


def _fetched(value: Any) -> Any:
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


def _memory(value: Any) -> Any:
    octets = (ctypes.c_uint8 * value.tensor_size_in_bytes()).from_address(value.data_ptr())
    return np.frombuffer(octets, np.uint8)


def _explained(error: Exception, action: str) -> OnnxsmithError:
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
