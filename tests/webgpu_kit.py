"""ONNX Runtime's WebGPU provider, on the software driver that .ci/run installs."""

import os

import onnxruntime
import pytest

from onnxsmith.ops.runtime.providers import open_session

needs_webgpu = pytest.mark.skipif(
    "VK_ICD_FILENAMES" not in os.environ, reason="VK_ICD_FILENAMES names no driver: see .ci/run"
)


def webgpu_session(model):
    if "VK_ICD_FILENAMES" not in os.environ:
        pytest.skip(needs_webgpu.kwargs["reason"])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return open_session(model, options, "webgpu")
