"""ONNX Runtime's descriptions of devices and of their memory."""

from __future__ import annotations

import enum
from collections.abc import Mapping

from onnxjit.api.arguments import whole_number
from onnxjit.devices.discovery import KINDS
from onnxjit.errors import InvalidCall, WrongType


class OrtDeviceVendorId(enum.IntEnum):
    """The makers' IDs on the PCI bus."""

    NONE, AMD, NVIDIA, ARM = 0, 0x1002, 0x10DE, 0x13B5
    MICROSOFT, HUAWEI, QUALCOMM, INTEL = 0x1414, 0x19E5, 0x5143, 0x8086


_NVIDIA = int(OrtDeviceVendorId.NVIDIA)


class OrtAllocatorType(enum.IntEnum):
    INVALID, ORT_DEVICE_ALLOCATOR, ORT_ARENA_ALLOCATOR = range(-1, 2)


class OrtMemType(enum.IntEnum):
    CPU_INPUT, CPU_OUTPUT, DEFAULT = range(-2, 1)
    CPU = CPU_OUTPUT


class OrtDeviceMemoryType(enum.IntEnum):
    DEFAULT, HOST_ACCESSIBLE = 0, 5


class OrtMemoryInfoDeviceType(enum.IntEnum):
    CPU, GPU, FPGA, NPU = range(4)


class OrtDevice:
    """Names a device, which need not be present.

    ONNX Runtime has a class of this name in Python, made by `make`, and one in its native module,
    made from numbers. This is both.
    """

    def __init__(self, device_type: int, mem_type: int, *ids: int) -> None:
        """`ids` is the device's index, with or without its vendor's ID before it."""
        if device_type not in (self.cpu(), self.gpu()) or len(ids) not in (1, 2):
            raise InvalidCall(
                "An OrtDevice takes cpu() or gpu(), default_memory() and the device's index."
            )
        self._kind = "cpu" if device_type == self.cpu() else "gpu"
        self._index = whole_number("device_id", ids[-1])
        self._vendor = whole_number("vendor_id", ids[0]) if len(ids) == 2 else 0

    @staticmethod
    def make(ort_device_name: str, device_id: int, vendor_id: int = -1) -> OrtDevice:
        if ort_device_name not in ("gpu", *KINDS):
            raise InvalidCall(
                f"A device must be 'gpu' or one of {list(KINDS)}, not {ort_device_name!r}."
            )
        if (vendor := whole_number("vendor_id", vendor_id)) < 0:
            vendor = _NVIDIA if ort_device_name == "cuda" else 0
        device = OrtDevice(OrtDevice.cpu(), OrtDevice.default_memory(), vendor, device_id)
        device._kind = ort_device_name
        return device

    @staticmethod
    def cpu() -> int:
        return int(OrtMemoryInfoDeviceType.CPU)

    @staticmethod
    def gpu() -> int:
        return int(OrtMemoryInfoDeviceType.GPU)

    cuda = gpu

    @staticmethod
    def default_memory() -> int:
        return int(OrtDeviceMemoryType.DEFAULT)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OrtDevice) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self._kind, self._index, self._vendor))

    def __repr__(self) -> str:
        return f"OrtDevice.make({self._kind!r}, {self._index}, {self._vendor})"

    def _get_c_device(self) -> OrtDevice:
        return self

    def device_id(self) -> int:
        return self._index

    def device_type(self) -> int:
        return self.cpu() if self._kind == "cpu" else self.gpu()

    def device_vendor_id(self) -> int:
        return self._vendor

    def device_mem_type(self) -> int:
        return self.default_memory()

    vendor_id, mem_type = device_vendor_id, device_mem_type


def place_of(device: OrtDevice) -> tuple[str, int]:
    """The `device_type` and the `device_id` that name the same device."""
    if not isinstance(device, OrtDevice):
        raise WrongType(f"Expected an OrtDevice, not {device!r}.")
    return device._kind, device._index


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

    @staticmethod
    def create_v2(
        name: str,
        device_type: OrtMemoryInfoDeviceType,
        vendor_id: int,
        device_id: int,
        device_mem_type: OrtDeviceMemoryType,
        alignment: int,
        allocator_type: OrtAllocatorType,
    ) -> OrtMemoryInfo:
        """The kind of device decides the memory and its name, so `name` is not kept."""
        if device_type == OrtMemoryInfoDeviceType.CPU:
            known = "Cpu"
        elif (device_type, vendor_id) == (OrtMemoryInfoDeviceType.GPU, _NVIDIA):
            known = "CudaPinned" if device_mem_type else "Cuda"
        else:
            raise InvalidCall(f"{name!r} must be memory of the CPU or of an NVIDIA GPU.")
        return OrtMemoryInfo(known, allocator_type, device_id, OrtMemType.DEFAULT)


def memory_info_of(device: str) -> OrtMemoryInfo:
    """The memory that suits a device such as `"cuda:1"`. Any but CUDA's is called the CPU's."""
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
