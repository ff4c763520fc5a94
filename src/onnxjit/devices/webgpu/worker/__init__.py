"""The process that holds a WebGPU device. It calls wgpu's C interface, since the classes that wgpu
wraps around that take several times as long for each dispatch."""
