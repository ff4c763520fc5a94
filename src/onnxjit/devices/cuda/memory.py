"""Memory on the device: our own, and that of other libraries."""

from __future__ import annotations

import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from onnxjit.devices import base
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.cuda.driver import Driver
from onnxjit.errors import Fail, InvalidArgument
from onnxjit.plan.records import Array

_WIDEST_LOAD = 16
_WEIGHT_ALIGNMENT = 256
LARGEST = 1 << 48


class Memory(base.Memory):
    def __init__(self, driver: Driver, address: int, size: int, owner: object) -> None:
        """The bytes stay valid for as long as `owner` lives."""
        self._driver, self._address, self.size, self._owner = driver, address, size, owner
        self.aligned = address % _WIDEST_LOAD == 0

    @property
    def handle(self) -> int:
        return self._address

    def extent(self) -> tuple[str, int, int]:
        """All devices share one address space."""
        return "cuda", self.handle, self.handle + max(self.size, 1)

    def share(self) -> None:
        self.shared = True
        if isinstance(self._owner, _Allocation):
            self._owner.lent.set()

    def read(self, target: Array) -> None:
        self._copy(cu.cuMemcpyDtoHAsync, address_of(target), self._address, target.size)

    def write(self, source: Array) -> None:
        source = np.ascontiguousarray(source)
        self._copy(cu.cuMemcpyHtoDAsync, self._address, address_of(source), source.size)

    def _copy(self, function: Callable[..., Any], target: int, source: int, size: int) -> None:
        """The calls without a stream use the default one, and may return before the copy ends."""
        if size:
            with (driver := self._driver):
                try:
                    driver.call(function, target, source, size, driver.transfers)
                finally:
                    driver.call(cu.cuStreamSynchronize, driver.transfers)


class Pinned(base.Memory):
    """Pinned host memory, which the device reads and writes while the host goes on."""

    def __init__(self, driver: Driver, size: int) -> None:
        with driver:
            self._address = int(driver.call(cu.cuMemHostAlloc, size, 0))
        driver.on_release(self, cu.cuMemFreeHost, self._address)
        self.size = size
        self.bytes = np.asarray((ctypes.c_uint8 * size).from_address(self._address))

    @property
    def handle(self) -> int:
        """Kernels know it by the host's address, since all share one address space."""
        return self._address

    def read(self, target: Array) -> None:
        target[:] = self.bytes[: target.size]

    def write(self, source: Array) -> None:
        self.bytes[: source.size] = source


class _Allocation:
    def __init__(self, driver: Driver, size: int) -> None:
        self.lent = threading.Event()
        with driver:
            self.address = int(driver.call(cu.cuMemAlloc, max(size, 1)))
        driver.on_release(self, _free, self.address, self.lent)


def _free(address: int, lent: threading.Event) -> None:
    if lent.is_set():  # another library may have let go of it with its kernels still queued
        cu.cuCtxSynchronize()
    cu.cuMemFree(address)


def allocate(driver: Driver, size: int) -> Memory:
    if size > LARGEST:
        raise Fail(f"Out of memory on {driver.name}: a tensor needs {size:,} bytes.")
    allocation = _Allocation(driver, size)
    return Memory(driver, allocation.address, size, allocation)


def pack(driver: Driver, arrays: Sequence[Array]) -> list[base.Memory]:
    """Copies the arrays to the device in C order, with one allocation and one copy."""
    if not arrays:
        return []
    sizes = (x.nbytes + -x.nbytes % _WEIGHT_ALIGNMENT for x in arrays)
    *starts, size = itertools.accumulate(sizes, initial=0)
    content = np.empty(size, np.uint8)
    for start, array in zip(starts, arrays, strict=True):
        content[start:][: array.nbytes].view(array.dtype).reshape(array.shape)[...] = array
    (whole := allocate(driver, size)).write(content)
    pairs = zip(starts, arrays, strict=True)
    return [Memory(driver, whole.handle + start, x.nbytes, whole) for start, x in pairs]


def borrow(driver: Driver, address: int, size: int, owner: object) -> Memory:
    """Wraps another library's address.

    It is checked, since CUDA never recovers from a stray one.
    """
    if size:
        names = ("DEVICE_ORDINAL", "RANGE_START_ADDR", "RANGE_SIZE")
        asked = [getattr(cu.CUpointer_attribute, f"CU_POINTER_ATTRIBUTE_{name}") for name in names]
        with driver:
            try:
                device, start, length = (
                    int(driver.call(cu.cuPointerGetAttribute, one, address)) for one in asked
                )
            except (Fail, OverflowError):
                raise InvalidArgument(f"{address:#x} is no address on {driver.name}.") from None
        if device != int(driver.device):
            raise InvalidArgument(f"{address:#x} is on cuda:{device}, not on {driver.name}.")
        if address + size > start + length:
            raise InvalidArgument(
                f"The tensor needs {size:,} bytes, and the allocation at {address:#x} has only "
                f"{start + length - address:,}."
            )
    memory = Memory(driver, address, size, owner)
    memory.share()
    return memory
