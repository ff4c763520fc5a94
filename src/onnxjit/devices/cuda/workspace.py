"""The memory of one run, and its copies to and from the host through pinned buffers."""

from __future__ import annotations

import ctypes
import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from onnxjit.devices import base
from onnxjit.devices.cuda import memory
from onnxjit.devices.cuda.driver import Driver
from onnxjit.devices.cuda.streams import own
from onnxjit.devices.gpu.slots import Key, Slots, key_of


class _Staging:
    """Pinned host memory, which the device reads and writes while the host goes on."""

    def __init__(self, driver: Driver, size: int) -> None:
        with driver:
            self.address = int(driver.call(cu.cuMemHostAlloc, size, 0))
        driver.on_release(self, cu.cuMemFreeHost, self.address)
        self.bytes = np.asarray((ctypes.c_uint8 * size).from_address(self.address))


class Workspace(Slots[memory.Memory]):
    def __init__(self, driver: Driver) -> None:
        super().__init__(functools.partial(memory.allocate, driver), memory.LARGEST)
        self._driver = driver
        self._staging: dict[Key, _Staging] = {}
        self._uploading: dict[Key, base.Stream] = {}
        """The staging buffers that a stream may still be reading."""
        self.graphs: weakref.WeakKeyDictionary[object, Any] = weakref.WeakKeyDictionary()
        """The run's own CUDA graphs, since a graph holds addresses and cannot run concurrently."""

    def reserve(self, arena: Sequence[int], mirrors: Mapping[int, int]) -> None:
        self._uploading.clear()  # nothing is in flight between segments
        super().reserve(arena, mirrors)

    def upload(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        with (driver := self._driver):
            for transfer in transfers:
                key, size = key_of(transfer.region), transfer.host.size
                staging, target = self._stage(key, size), self.memories[key].handle
                staging.bytes[:size] = transfer.host
                self._uploading[key] = stream
                driver.call(cu.cuMemcpyHtoDAsync, target, staging.address, size, own(stream).raw)

    def download(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        staged = []
        with (driver := self._driver):
            for transfer in transfers:
                key, size = key_of(transfer.region), transfer.host.size
                staged.append(staging := self._stage(key, size))
                source = self.memories[key].handle
                driver.call(cu.cuMemcpyDtoHAsync, staging.address, source, size, own(stream).raw)
        stream.finish()
        for transfer, staging in zip(transfers, staged, strict=True):
            transfer.host[:] = staging.bytes[: transfer.host.size]

    def _stage(self, key: Key, size: int) -> _Staging:
        if stream := self._uploading.pop(key, None):
            stream.finish()
        if (old := self._staging[key].bytes.size if key in self._staging else 0) < size:
            self._staging.pop(key, None)
            grown = min(old * 3 // 2, self.memories[key].size)
            self._staging[key] = _Staging(self._driver, max(size, grown))
        return self._staging[key]
