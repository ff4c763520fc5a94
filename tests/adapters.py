"""Opens the first WebGPU adapter in several forms, which give the kernels of other adapters."""

import dataclasses

import pytest

from onnxjit.devices import Device, discovery
from onnxjit.devices.device import backend_of

SKIPPED = "there is no WebGPU adapter (apt install mesa-vulkan-drivers)"

STANDARD_LIMITS = {
    "maxStorageBuffersPerShaderStage": 8,
    "maxStorageBufferBindingSize": 128 << 20,
    "maxBufferSize": 256 << 20,
    "maxComputeWorkgroupStorageSize": 16 << 10,
    "maxComputeInvocationsPerWorkgroup": 256,
    "maxComputeWorkgroupSizeX": 256,
    "maxComputeWorkgroupsPerDimension": 65535,
    "minUniformBufferOffsetAlignment": 256,
}

FORMS = {
    "webgpu": {},
    "webgpu-discrete": {"kind": "discrete"},
    "webgpu-standard": {"kind": "integrated", "limits": STANDARD_LIMITS, "features": frozenset()},
}
"""The adapter as it is, with a GPU's tiles, and with the standard's limits and no feature."""

_opened = {}


def first():
    if (candidate := discovery.survey("webgpu")[0]).problem:
        pytest.skip(SKIPPED)
    return candidate.open.args[1]


def opened(limits=(), **changes):
    """A new device on the first adapter, with other properties or lower limits."""
    adapter = first()
    from onnxjit.devices.webgpu.backend import WebGpu

    changed = dataclasses.replace(adapter, limits=adapter.limits | dict(limits), **changes)
    return Device(WebGpu("webgpu:0", changed))


def device(form):
    if form not in _opened or backend_of(_opened[form]).is_lost:
        _opened[form] = opened(**FORMS[form])
    return _opened[form]
