"""The memory of one run, and its copies to and from the host through pinned buffers."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from onnxjit.devices import base
from onnxjit.devices.cuda import memory
from onnxjit.devices.cuda.driver import Driver
from onnxjit.devices.cuda.streams import own
from onnxjit.devices.gpu.slots import Key, Slots, key_of

_CHUNK = 1 << 20
"""The bytes of a large input that are staged while those before them are on their way."""


class Workspace(Slots[memory.Memory]):
    def __init__(self, driver: Driver) -> None:
        super().__init__(functools.partial(memory.allocate, driver), memory.LARGEST)
        self._driver = driver
        self._staging: dict[Key, memory.Pinned] = {}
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
                self._uploading[key] = stream
                for at in range(0, size, _CHUNK):
                    part = transfer.host[at : at + _CHUNK]
                    staging.bytes[at : at + part.size] = part
                    ends = target + at, staging.handle + at
                    driver.call(cu.cuMemcpyHtoDAsync, *ends, part.size, own(stream).raw)

    def download(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        staged = []
        with (driver := self._driver):
            for transfer in transfers:
                key, size = key_of(transfer.region), transfer.host.size
                staged.append(staging := self._stage(key, size))
                source = self.memories[key].handle
                driver.call(cu.cuMemcpyDtoHAsync, staging.handle, source, size, own(stream).raw)
        stream.finish()
        for transfer, staging in zip(transfers, staged, strict=True):
            staging.read(transfer.host)

    def allocate_faults(self, size: int) -> base.Memory:
        """Only a failed check writes there, so the host has its report without any copy."""
        return memory.Pinned(self._driver, size)

    def _stage(self, key: Key, size: int) -> memory.Pinned:
        if stream := self._uploading.pop(key, None):
            stream.finish()
        if (old := self._staging[key].size if key in self._staging else 0) < size:
            self._staging.pop(key, None)
            grown = min(old * 3 // 2, self.memories[key].size)
            self._staging[key] = memory.Pinned(self._driver, max(size, grown))
        return self._staging[key]
