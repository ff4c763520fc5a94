"""ONNX Runtime's descriptions of devices and of their memory."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from onnxjit.api.arguments import whole_number
from onnxjit.errors import InvalidCall
from onnxjit.frozen import frozen

_NVIDIA = 0x10DE
"""NVIDIA's PCI vendor ID."""


class OrtAllocatorType(enum.IntEnum):
    INVALID, ORT_DEVICE_ALLOCATOR, ORT_ARENA_ALLOCATOR = range(-1, 2)


class OrtMemType(enum.IntEnum):
    CPU_INPUT, CPU_OUTPUT, DEFAULT = range(-2, 1)
    CPU = CPU_OUTPUT


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT, HOST_ACCESSIBLE = 0, 5


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU, GPU, FPGA, NPU = range(4)


@frozen()
class OrtDevice:
    """Names a device, which need not be present. `make` gives one."""

    _kind: str
    _index: int
    _vendor: int

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in ("cpu", "gpu", "cuda", "opencl"):
            raise InvalidCall(
                f"A device must be 'cpu', 'gpu', 'cuda' or 'opencl', not {ort_device_name!r}."
            )
        if (vendor := whole_number("vendor_id", vendor_id)) < 0:
            vendor = _NVIDIA if ort_device_name == "cuda" else 0
        return OrtDevice(ort_device_name, whole_number("device_id", device_id), vendor)

    def device_id(self) -> int:
        return self._index

    def device_type(self) -> int:
        kinds = OrtMemoryInfoDeviceType
        return int(kinds.CPU if self._kind == "cpu" else kinds.GPU)

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return int(OrtDeviceMemoryType.DEFAULT)


class OrtMemoryInfo:
    """Where a tensor is to be allocated: `"Cpu"`, `"Cuda"`, or `"CudaPinned"` on the host."""

    def __init__(
        self, name: str, allocator_type: OrtAllocatorType, device_id: int, mem_type: OrtMemType
    ) -> None:
        if name not in ("Cpu", "Cuda", "CudaPinned"):
            raise InvalidCall(f"The memory must be 'Cpu', 'Cuda' or 'CudaPinned', not {name!r}.")
        self.name, self.allocator_type, self.mem_type = name, allocator_type, mem_type
        self.device_id = 0 if name == "Cpu" else whole_number("device_id", device_id)
        self.device_vendor_id = 0 if name == "Cpu" else _NVIDIA
        kinds = OrtDeviceMemoryType
        self.device_mem_type = kinds.HOST_ACCESSIBLE if name == "CudaPinned" else kinds.DEFAULT


def memory_info_of(device: str) -> OrtMemoryInfo:
    """The memory that suits a device such as `"cuda:1"`. ONNX Runtime has no name for OpenCL's."""
    kind, _, index = device.partition(":")
    name, number = ("Cuda", int(index)) if kind == "cuda" and index.isdigit() else ("Cpu", 0)
    return OrtMemoryInfo(name, OrtAllocatorType.ORT_ARENA_ALLOCATOR, number, OrtMemType.DEFAULT)


class OrtArenaCfg:
    """The sizes of ONNX Runtime's arena. They can be read back, and have no effect."""

    def __init__(
        self,
        max_mem: int | Mapping[str, int] = 0,
        arena_extend_strategy: int = -1,
        initial_chunk_size_bytes: int = -1,
        max_dead_bytes_per_chunk: int = -1,
    ) -> None:
        """`max_mem` may also be a dict of all the sizes."""
        self.max_mem = 0 if isinstance(max_mem, Mapping) else max_mem
        self.arena_extend_strategy = arena_extend_strategy
        self.initial_chunk_size_bytes = initial_chunk_size_bytes
        self.max_dead_bytes_per_chunk = max_dead_bytes_per_chunk
        self.initial_growth_chunk_size_bytes = self.max_power_of_two_extend_bytes = -1
        if isinstance(max_mem, Mapping):
            if unknown := max_mem.keys() - vars(self).keys():
                raise InvalidCall(f"An arena has no options {sorted(unknown)}.")
            vars(self).update(max_mem)
