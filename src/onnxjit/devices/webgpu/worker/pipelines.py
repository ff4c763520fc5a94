"""Compiles shaders, and binds buffers to them."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.devices.webgpu.shader import Shader
from onnxjit.devices.webgpu.worker.native import Handle, checked, ffi, lib, new

_COMPUTE_STAGE = 4
_BOUNDS_CHECKS = 1
"""Of wgpu's checks in shaders, this leaves out the counter that it adds to every loop."""
_WHOLE = 2**64 - 1

_MAIN = ffi.new("char[]", b"main")


class Pipeline:
    def __init__(self, device: Handle, shader: Shader) -> None:
        self._device, self._argument_bytes = device, shader.argument_bytes
        kinds = (lib.WGPUBufferBindingType_ReadOnlyStorage, lib.WGPUBufferBindingType_Storage)
        buffers = [{"type": lib.WGPUBufferBindingType_Uniform, "hasDynamicOffset": True}]
        buffers += [{"type": kinds[is_written]} for is_written in shader.writes]
        entries = ffi.new(
            "WGPUBindGroupLayoutEntry[]",
            [
                {"binding": n, "visibility": _COMPUTE_STAGE, "buffer": x}
                for n, x in enumerate(buffers)
            ],
        )
        described = new("BindGroupLayoutDescriptor", entryCount=len(entries), entries=entries)
        self._layout = ffi.gc(
            lib.wgpuDeviceCreateBindGroupLayout(device, described), lib.wgpuBindGroupLayoutRelease
        )
        layouts = ffi.new("WGPUBindGroupLayout[]", [self._layout])
        described = new(
            "PipelineLayoutDescriptor", bindGroupLayoutCount=1, bindGroupLayouts=layouts
        )
        layout = ffi.gc(
            lib.wgpuDeviceCreatePipelineLayout(device, described), lib.wgpuPipelineLayoutRelease
        )
        module = self._module(shader.source)
        stage = {"module": module, "entryPoint": {"data": _MAIN, "length": 4}}
        described = new("ComputePipelineDescriptor", layout=layout, compute=stage)
        made = lib.wgpuDeviceCreateComputePipeline(device, described)
        self.handle = checked(ffi.gc(made, lib.wgpuComputePipelineRelease))

    def _module(self, source: str) -> Handle:
        text = ffi.new("char[]", source.encode())
        chain, code = (
            {"sType": lib.WGPUSType_ShaderSourceWGSL},
            {"data": text, "length": len(text) - 1},
        )
        wgsl = new("ShaderSourceWGSL", chain=chain, code=code)
        described = new("ShaderModuleDescriptor", nextInChain=ffi.addressof(wgsl.chain))
        made = lib.wgpuDeviceCreateShaderModuleTrusted(self._device, described, _BOUNDS_CHECKS)
        return checked(ffi.gc(made, lib.wgpuShaderModuleRelease))

    def bind(self, arguments: Handle, buffers: Sequence[Handle]) -> Handle:
        spans = [(arguments, self._argument_bytes), *((buffer, _WHOLE) for buffer in buffers)]
        entries = ffi.new(
            "WGPUBindGroupEntry[]",
            [{"binding": n, "buffer": x, "size": size} for n, (x, size) in enumerate(spans)],
        )
        described = new(
            "BindGroupDescriptor", layout=self._layout, entryCount=len(entries), entries=entries
        )
        made = lib.wgpuDeviceCreateBindGroup(self._device, described)
        return checked(ffi.gc(made, lib.wgpuBindGroupRelease))
