"""ONNX Runtime's WebGPU provider, on the software driver that .ci/run installs."""

import functools
import os

import onnxruntime
import pytest


@functools.cache
def _devices():
    import onnxruntime_ep_webgpu as plugin

    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return [x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name()]


def webgpu_session(model):
    if "VK_ICD_FILENAMES" not in os.environ:
        pytest.skip("VK_ICD_FILENAMES names no Vulkan driver: see .ci/run")
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_provider_for_devices(_devices()[:1], {})
    session = onnxruntime.InferenceSession(model, options, enable_fallback=False)
    assert session.get_providers()[0] == "WebGpuExecutionProvider"
    return session
