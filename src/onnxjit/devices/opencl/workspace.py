"""The memory of one run, and its copies to and from the host.

Each slot of the arena is an allocation of its own. OpenCL caps the size of one, and leaves it
undefined what happens when two queues change one at the same time.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyopencl as cl

from onnxjit.devices import base
from onnxjit.devices.opencl.driver import Driver, Memory, queue_of
from onnxjit.plan.records import Array, Space

Key: TypeAlias = tuple[Space, int]

FAULTS: Key = (Space.FAULTS, 0)


class _Staging:
    """Pinned host memory, which a device reads and writes without the driver copying it first."""

    def __init__(self, driver: Driver, size: int) -> None:
        self._buffer = driver.buffer(size, cl.mem_flags.ALLOC_HOST_PTR)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        self.bytes: Array
        self.bytes, _ = cl.enqueue_map_buffer(driver.transfers, self._buffer, flags, 0, size, "u1")
        self.latest: cl.Event | None = None


class Workspace(base.Workspace):
    def __init__(self, driver: Driver, mapped: bool) -> None:
        self._driver, self._mapped = driver, mapped
        self.memories: dict[Key, Memory] = {}
        self._staging: dict[Key, _Staging] = {}
        self.kernels: weakref.WeakKeyDictionary[base.Recording, Any] = weakref.WeakKeyDictionary()
        """Each run has its own kernel objects, since they hold their arguments."""
        self._may_have_faults = False

    def reserve(self, arena: Sequence[int], mirrors: Mapping[int, int]) -> None:
        for space, sizes in ((Space.ARENA, enumerate(arena)), (Space.EXTERNAL, mirrors.items())):
            for index, size in sizes:
                self._grow((space, index), size)

    def _grow(self, key: Key, size: int) -> bool:
        """By half at the least, so that ever longer inputs cause few allocations."""
        if key in self.memories:
            if (old := self.memories[key].size) >= size:
                return False
            del self.memories[key]
            size = max(size, min(old * 3 // 2, self._driver.largest))
        self.memories[key] = Memory(self._driver, size)
        return True

    def expect_faults(self, checks: int) -> None:
        """For kernels that are about to be launched. A clean run leaves the buffer zeroed."""
        self._may_have_faults = True
        if self._grow(FAULTS, 16 * checks):
            self.memories[FAULTS].write(np.zeros(self.memories[FAULTS].size, np.uint8))

    def check(self) -> None:
        if self._may_have_faults and (faults := self.memories.get(FAULTS)):
            words = np.empty(faults.size // 8, np.int64)
            faults.read(base.bytes_of(words))
            if words.any():
                faults.write(np.zeros(faults.size, np.uint8))
                raise base.Fault.of(words.tolist())
        self._may_have_faults = False

    def upload(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        queue = queue_of(stream)
        with self._driver:
            if self._mapped:
                for host, view in self._map(queue, transfers, cl.map_flags.WRITE_INVALIDATE_REGION):
                    view[:] = host
                    view.base.release(queue)
                return
            for transfer in transfers:
                buffer, staging, part = self._stage(transfer)
                part[:] = transfer.host
                staging.latest = cl.enqueue_copy(queue, buffer, part, is_blocking=False)
                queue.flush()  # so that it travels while the next is being staged

    def download(self, stream: base.Stream, transfers: Sequence[base.Transfer]) -> None:
        queue = queue_of(stream)
        with self._driver:
            if self._mapped:
                for host, view in self._map(queue, transfers, cl.map_flags.READ):
                    host[:] = view
                    view.base.release(queue)
                return
            reads = [
                (transfer.host, part, cl.enqueue_copy(queue, part, buffer, is_blocking=False))
                for transfer in transfers
                for buffer, _, part in [self._stage(transfer)]
            ]
            for host, part, event in reads:
                event.wait()
                host[:] = part

    def _map(
        self, queue: cl.CommandQueue, transfers: Sequence[base.Transfer], flags: int
    ) -> list[tuple[Array, Any]]:
        views = []
        for transfer in transfers:
            buffer, last = self.memories[_key(transfer)].buffer, transfer is transfers[-1]
            size = transfer.host.size
            view, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, size, "u1", is_blocking=last)
            views.append((transfer.host, view))
        return views

    def _stage(self, transfer: base.Transfer) -> tuple[cl.Buffer, _Staging, Array]:
        key, size = _key(transfer), transfer.host.size
        memory, staging = self.memories[key], self._staging.get(key)
        if staging and staging.latest:
            staging.latest.wait()
        if not staging or staging.bytes.size < size:
            grown = min(staging.bytes.size * 3 // 2, memory.size) if staging else 0
            staging = self._staging[key] = _Staging(self._driver, max(size, grown))
        return memory.buffer, staging, staging.bytes[:size]


def _key(transfer: base.Transfer) -> Key:
    return transfer.region.space, transfer.region.index
