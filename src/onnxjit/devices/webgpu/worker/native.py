"""Lists adapters and opens a device, and turns wgpu's reports into exceptions."""

from __future__ import annotations

import os
import sys
import threading
from typing import Any, NoReturn, TypeAlias

from wgpu.backends.wgpu_native import ffi, lib

from onnxjit.devices.webgpu.adapters import Adapter
from onnxjit.errors import printable

__all__ = ["ffi", "lib"]

Handle: TypeAlias = Any

_VULKAN_METAL_DIRECT3D = 0b1101
_INTERFACES = {
    lib.WGPUBackendType_Vulkan: "Vulkan",
    lib.WGPUBackendType_Metal: "Metal",
    lib.WGPUBackendType_D3D12: "Direct3D 12",
}
_KINDS = {
    lib.WGPUAdapterType_DiscreteGPU: "discrete",
    lib.WGPUAdapterType_IntegratedGPU: "integrated",
    lib.WGPUAdapterType_CPU: "software",
}
_FEATURES = {
    "float16": lib.WGPUFeatureName_ShaderF16,
    "subgroups": lib.WGPUNativeFeature_Subgroup,
    "timestamps": lib.WGPUFeatureName_TimestampQuery,
}
_LIMITS = [name for name, _ in ffi.typeof("WGPULimits").fields[1:]]
_SMALLEST_SUBGROUP = 4
"""What the standard promises, for an adapter that does not tell."""


class Refusal(Exception):
    """A failure that leaves the device usable. Its arguments are a heading and the cause."""


class _Reports(threading.local):
    """wgpu reports an error on the thread whose call has caused it."""

    first: Refusal | None = None


_reports = _Reports()


def give_up(cause: str) -> NoReturn:
    """Ends the process. The parent puts the cause into its error."""
    print(cause, file=sys.stderr, flush=True)
    os._exit(1)


def checked(result: Handle = None) -> Handle:
    """The result of a call, unless wgpu has reported an error since the last check."""
    refusal, _reports.first = _reports.first, None
    if refusal:
        raise refusal
    return result


def new(struct: str, **fields: Any) -> Handle:
    """A structure, which keeps none of its fields' memory alive."""
    return ffi.new(f"WGPU{struct} *", fields)


def text_of(view: Handle) -> str:
    return str(ffi.string(view.data, view.length).decode(errors="replace")) if view.length else ""


@ffi.callback("WGPUUncapturedErrorCallback")  # type: ignore[untyped-decorator]
def _on_error(device: Handle, kind: int, message: Handle, *_: Handle) -> None:
    cause = printable(" ".join(text_of(message).split()))
    is_memory = kind == lib.WGPUErrorType_OutOfMemory or "enough memory" in cause
    _reports.first = _reports.first or Refusal(
        "Out of memory" if is_memory else "WebGPU failed", cause
    )


@ffi.callback("WGPUDeviceLostCallback")  # type: ignore[untyped-decorator]
def _on_loss(device: Handle, reason: int, message: Handle, *_: Handle) -> None:
    give_up(f"its driver has reset or removed it ({text_of(message)}).")


def _handles() -> list[Handle]:
    """OpenGL is left out, whose compute shaders lack much and whose start needs a display."""
    chain = {"sType": lib.WGPUSType_InstanceExtras}
    extras = new("InstanceExtras", chain=chain, backends=_VULKAN_METAL_DIRECT3D)
    instance = lib.wgpuCreateInstance(
        new("InstanceDescriptor", nextInChain=ffi.addressof(extras.chain))
    )
    count = lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
    lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, found := ffi.new("WGPUAdapter[]", count))
    return list(found)


def _describe(position: int, handle: Handle) -> Adapter:
    lib.wgpuAdapterGetInfo(handle, info := new("AdapterInfo"))
    lib.wgpuAdapterGetLimits(handle, limits := new("Limits"))
    return Adapter(
        name=text_of(info.device),
        driver=text_of(info.description),
        interface=_INTERFACES[info.backendType],
        kind=_KINDS.get(info.adapterType, "unknown"),
        position=position,
        limits={name: getattr(limits, name) for name in _LIMITS},
        features=frozenset(x for x, n in _FEATURES.items() if lib.wgpuAdapterHasFeature(handle, n)),
        subgroup=max(info.subgroupMinSize, _SMALLEST_SUBGROUP),
    )


def list_adapters() -> list[Adapter]:
    return [_describe(*pair) for pair in enumerate(_handles())]


def open_device(adapter: Adapter) -> Handle:
    handles, results = _handles()[adapter.position :], list[Handle]()
    found = _describe(0, handles[0]) if handles else None
    if not found or (found.name, found.interface) != (adapter.name, adapter.interface):
        raise Refusal("WebGPU failed", "the adapter is no longer there.")
    features = ffi.new("WGPUFeatureName[]", [_FEATURES[name] for name in adapter.features])
    limits = new("Limits", **{**adapter.limits, "maxImmediateSize": 0})
    wanted = new(
        "DeviceDescriptor",
        requiredFeatureCount=len(features),
        requiredFeatures=features,
        requiredLimits=limits,
        deviceLostCallbackInfo={"callback": _on_loss},
        uncapturedErrorCallbackInfo={"callback": _on_error},
    )
    on_device = ffi.callback(
        "WGPURequestDeviceCallback", lambda _, x, text, *__: results.extend((x, text_of(text)))
    )
    request = new("RequestDeviceCallbackInfo", callback=on_device)
    lib.wgpuAdapterRequestDevice(handles[0], wanted, request[0])
    if not results[0]:
        raise Refusal("WebGPU failed", printable(results[1]))
    return results[0]
