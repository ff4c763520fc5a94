"""The WebGPU back end, which reaches Direct3D 12, Vulkan and Metal through wgpu.

wgpu aborts its process when a device is lost. So it runs in a `worker` process, and the modules
here send commands to that.
"""
