"""Opens the first WebGPU adapter in several forms, which give the kernels of other adapters."""

import dataclasses

import pytest

from onnxjit.compiler.language.ir import Branch, Loop
from onnxjit.compiler.render.wgsl.language import Wgsl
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


def has_varying_barrier(function):
    """Whether a barrier lies under a condition that is computed from the thread's number.
    Direct3D's compiler refuses that, even if the condition is the same for all threads."""
    varying, found, known = set(), False, None

    def varies(value):
        return value in varying or value.op == "member"

    def visit(block, is_under, loop):
        nonlocal found
        for x in block:
            is_varying = is_under or loop in varying
            if isinstance(x, Loop):
                visit(x.body, is_varying, x)
            elif isinstance(x, Branch):
                visit([*x.then, *x.otherwise], is_varying or varies(x.condition), loop)
            elif x.op == "barrier":
                found |= is_varying
            elif x.op in ("break", "set") and (is_varying or varies(x.args[-1])):
                varying.add(loop if x.op == "break" else x.args[0])
            elif any(map(varies, x.args)):
                varying.add(x)

    while known != len(varying):
        known = len(varying)
        visit(function.body, False, None)
    return found


def check_barriers(monkeypatch):
    render = Wgsl.render

    def checked(self, function, entry):
        assert not has_varying_barrier(function), f"{entry.name} has a barrier that FXC refuses"
        return render(self, function, entry)

    monkeypatch.setattr(Wgsl, "render", checked)


def device(form):
    if form not in _opened or backend_of(_opened[form]).is_lost:
        _opened[form] = opened(**FORMS[form])
    return _opened[form]
