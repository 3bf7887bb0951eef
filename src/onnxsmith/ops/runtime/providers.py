"""Where a model can run besides ONNX Runtime's CPU provider, by the names that users give."""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from onnxsmith.diagnostics import OnnxsmithError

if TYPE_CHECKING:
    import onnxruntime

CPU = "CPUExecutionProvider"


class Provider(NamedTuple):
    """`plugin` is the module that brings it, unless it is built into the runtime."""

    runtime_name: str
    package: str
    plugin: str | None
    options: Mapping[str, str]


_OF_ONNXRUNTIME = {
    "webgpu": Provider(
        "WebGpuExecutionProvider", "onnxruntime-ep-webgpu", "onnxruntime_ep_webgpu", {}
    ),
    # TF32 rounds float32 products to three digits, which would hide small faults.
    "cuda": Provider(
        "CUDAExecutionProvider", "onnxruntime-gpu[cuda,cudnn]", None, {"use_tf32": "0"}
    ),
}
# OpenVINO reads the file itself. Its plugin for ONNX Runtime takes only Intel's processors.
OPENVINO = "openvino"
PROVIDERS = (*_OF_ONNXRUNTIME, OPENVINO)


def check_provider(name: str) -> None:
    """Raise unless the provider is installed, and has a device."""
    if name not in PROVIDERS:
        message = f"provider must be one of {', '.join(PROVIDERS)}, not {name!r}"
        raise OnnxsmithError("provider-unavailable", message)
    if name != OPENVINO:
        _prepare(name)
    elif importlib.util.find_spec("openvino") is None:
        raise _unavailable(name, "it is not installed", "pip install openvino")


def open_session(
    source: bytes | str, options: onnxruntime.SessionOptions, name: str | None
) -> onnxruntime.InferenceSession:
    """A session on the provider, which leaves to the CPU only the nodes that it cannot run."""
    import onnxruntime

    if name is None:
        return onnxruntime.InferenceSession(source, options, [CPU], enable_fallback=False)
    devices, provider = _prepare(name), _OF_ONNXRUNTIME[name]
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    built_in = None
    if provider.plugin:
        options.add_provider_for_devices(devices[:1], dict(provider.options))
    else:
        built_in = [(provider.runtime_name, dict(provider.options)), CPU]
    session = onnxruntime.InferenceSession(source, options, built_in, enable_fallback=False)
    # The runtime only logs that a provider could not start, and goes on without it.
    if provider.runtime_name not in session.get_providers():
        raise _unavailable(name, "it does not start", "check its driver and libraries")
    return session


def cpu_nodes(session: onnxruntime.InferenceSession) -> list[tuple[str, str]]:
    """The name and the operator of each node that a session from `open_session` leaves the CPU."""
    parts = session.get_provider_graph_assignment_info()
    return [(x.name, x.op_type) for part in parts if part.ep_name == CPU for x in part.get_nodes()]


@functools.cache
def _prepare(name: str) -> list[onnxruntime.OrtEpDevice]:
    """Load the provider's libraries. Returns the devices of a plugin."""
    import onnxruntime

    provider = _OF_ONNXRUNTIME[name]
    if provider.plugin is None:
        if provider.runtime_name not in onnxruntime.get_available_providers():
            fix = f"pip uninstall onnxruntime, then pip install '{provider.package}'"
            raise _unavailable(name, "this build of ONNX Runtime lacks it", fix)
        onnxruntime.preload_dlls()  # those that pip has installed, as it does for torch
        return []
    _register(name, provider.plugin)
    devices = [x for x in onnxruntime.get_ep_devices() if x.ep_name == provider.runtime_name]
    if not devices:
        raise _unavailable(name, "it finds no device", "check the driver of the device")
    return devices


@functools.cache
def _register(name: str, module: str) -> None:
    import onnxruntime

    try:
        plugin = importlib.import_module(module)
    except ImportError:
        fix = f"pip install {_OF_ONNXRUNTIME[name].package}"
        raise _unavailable(name, "it is not installed", fix) from None
    # A machine without a GPU, as in CI, may have a driver in software.
    os.environ.setdefault("ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER", "1")
    onnxruntime.register_execution_provider_library(f"onnxsmith-{name}", plugin.get_library_path())


def _unavailable(name: str, why: str, fix: str) -> OnnxsmithError:
    message = f"the provider {name} cannot be used: {why}"
    return OnnxsmithError("provider-unavailable", message, fix=fix)
