"""Renders a GPU kernel as WGSL, which has no pointers into buffers and only 32-bit numbers.

A vector becomes one scalar for each lane. The result is a function `run`, around which the device
writes the bindings once it knows the operands' memory (see `devices/webgpu/shader.py`).
"""
