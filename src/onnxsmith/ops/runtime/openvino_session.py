"""A model that OpenVINO has compiled for the CPU, behind the interface of a `LocalSession`."""

from __future__ import annotations

import sys
from collections.abc import Mapping

from onnxsmith.diagnostics import OnnxsmithError
from onnxsmith.ops.runtime.isolation import SessionSpec
from onnxsmith.ops.runtime.local_session import LocalSession
from onnxsmith.ops.runtime.providers import OPENVINO

# Left alone, it computes in bfloat16 and keeps caches as bytes, which would hide small faults.
_IN_FLOAT32 = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}


class OpenVinoSession:
    def __init__(self, spec: SessionSpec) -> None:
        # Without this module, OpenVINO sends no usage statistics as it is imported.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        import openvino

        self.interface = LocalSession(spec._replace(provider=None, optimize=False)).interface
        try:
            core = openvino.Core()
            settings = _IN_FLOAT32 | {"INFERENCE_NUM_THREADS": str(spec.threads)}
            self._model = core.compile_model(core.read_model(spec.source), "CPU", settings)
        except RuntimeError as error:
            raise _explained(error, "load") from None
        # It drops the inputs that nothing reads.
        self._inputs = {name for port in self._model.inputs for name in port.get_names()}

    def run(self, feeds: Mapping[str, object]) -> list[object]:
        try:
            results = self._model({name: x for name, x in feeds.items() if name in self._inputs})
        except RuntimeError as error:
            raise _explained(error, "run") from None
        return list(results.to_tuple())


def _explained(error: RuntimeError, action: str) -> OnnxsmithError:
    lines = [line for line in str(error).splitlines() if not line.startswith("Exception from")]
    text = " ".join(" ".join(lines).split())
    return OnnxsmithError("runtime-failed", f"OpenVINO cannot {action} the model: {text[-500:]}")


def open_local_session(spec: SessionSpec) -> LocalSession | OpenVinoSession:
    return OpenVinoSession(spec) if spec.provider == OPENVINO else LocalSession(spec)
