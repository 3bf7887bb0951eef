"""Running models in ONNX Runtime, on the CPU unless a provider is named."""

from __future__ import annotations

import functools
import io
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx

from onnxsmith import ir
from onnxsmith.ir import DataType
from onnxsmith.ops.runtime.isolation import Interface, SessionSpec, current_worker
from onnxsmith.ops.runtime.local_session import LocalSession
from onnxsmith.ops.runtime.openvino_session import OpenVinoSession, open_local_session
from onnxsmith.ops.runtime.providers import check_provider

_IN_MEMORY_BYTES = 32 << 20
_keys = itertools.count()


class Session:
    """A model loaded in ONNX Runtime. Unless `optimize`, its nodes run just as they are written.

    With `in_order`, they also run in the file's order, and not in one that the runtime picks.
    Inside `isolation.isolated()`, the model loads and runs in another process.
    """

    def __init__(
        self,
        model: ir.Model | onnx.ModelProto | bytes | str | os.PathLike[str],
        *,
        optimize: bool = False,
        threads: int = 0,
        in_order: bool = False,
        provider: str | None = None,
    ) -> None:
        if provider is not None:
            check_provider(provider)
        source = session_source(model, self)
        self._spec = SessionSpec(next(_keys), source, optimize, threads, in_order, provider)
        self._interface: Interface
        if worker := current_worker():
            weakref.finalize(self, worker.release, self._spec.key)
            self._interface = worker.load(self._spec, self._model_bytes)
        else:
            self._interface = self._local.interface
        self.input_names: list[str] = list(self._interface.inputs)
        self.output_names: list[str] = self._interface.output_names
        self.cpu_nodes = self._interface.cpu_nodes

    def tensor_input(self, name: str) -> tuple[DataType, list[int | str | None]]:
        """The element type and the sizes that the model declares for an input."""
        kind, shape = self._interface.inputs[name]
        return DataType[kind.removeprefix("tensor(")[:-1].upper()], shape

    def run(self, feeds: Mapping[str, object]) -> list[Any]:
        """The outputs in order. A sequence is a list of arrays, and an empty optional is None."""
        if worker := current_worker():
            return worker.run(self._spec, self._model_bytes, feeds)
        return self._local.run(feeds)

    @functools.cached_property
    def _local(self) -> LocalSession | OpenVinoSession:
        return open_local_session(self._spec)

    @functools.cached_property
    def _model_bytes(self) -> int:
        source = self._spec.source
        if isinstance(source, bytes):
            return len(source)
        return ir.summarize(ir.load(source))["weight_bytes"]


def session_source(
    model: ir.Model | onnx.ModelProto | bytes | str | os.PathLike[str], owner: object
) -> bytes | str:
    """The bytes or the path to give ONNX Runtime. A temporary file lasts as long as `owner`."""
    if isinstance(model, onnx.ModelProto):
        model = ir.from_proto(model)
    if not isinstance(model, ir.Model):
        return model if isinstance(model, bytes) else os.fspath(model)
    if ir.summarize(model)["weight_bytes"] <= _IN_MEMORY_BYTES:
        ir.save(model, buffer := io.BytesIO())
        return buffer.getvalue()
    # The runtime maps external data, so the weights are copied once, and only to the disk.
    folder = tempfile.mkdtemp(prefix="onnxsmith-")
    weakref.finalize(owner, shutil.rmtree, folder, ignore_errors=True)
    ir.save(model, path := Path(folder, "model.onnx"), external_data=True)
    return str(path)
