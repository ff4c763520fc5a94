"""Devices, their buffers, queues and fences, and kernels of your own."""

from onnxjit.devices.device import Buffer, Device, Queue
from onnxjit.devices.discovery import available, get
from onnxjit.devices.module import Module
from onnxjit.devices.timeline import Fence

__all__ = ["Buffer", "Device", "Fence", "Module", "Queue", "available", "get"]
