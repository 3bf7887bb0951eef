"""ONNX Runtime's WebGPU provider, on the software driver that .ci/run installs."""

import os
from contextlib import contextmanager

import onnxruntime
import pytest

from onnxsmith.ops.runtime.providers import open_session

needs_webgpu = pytest.mark.skipif(
    "VK_ICD_FILENAMES" not in os.environ, reason="VK_ICD_FILENAMES names no driver: see .ci/run"
)


@contextmanager
def right_or_refused():
    """Lets pass the error of a file that finds the driver's attention wrong, and no other."""
    try:
        yield
    except Exception as error:
        if "this device computes attention right" not in str(error):
            raise


def webgpu_session(model):
    if "VK_ICD_FILENAMES" not in os.environ:
        pytest.skip(needs_webgpu.kwargs["reason"])
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return open_session(model, options, "webgpu")
