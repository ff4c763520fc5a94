"""The memory of one run, and its copies to and from the host."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import pyopencl as cl

from onnxjit.devices import base
from onnxjit.devices.gpu.slots import Key, Slots, key_of
from onnxjit.devices.opencl.driver import Driver, Memory, queue_of
from onnxjit.plan.records import Array


class _Staging:
    """Pinned host memory, which a device reads and writes without the driver copying it first."""

    def __init__(self, driver: Driver, size: int) -> None:
        self._buffer = driver.buffer(size, cl.mem_flags.ALLOC_HOST_PTR)
        flags = cl.map_flags.READ | cl.map_flags.WRITE
        self.bytes: Array
        self.bytes, _ = cl.enqueue_map_buffer(driver.transfers, self._buffer, flags, 0, size, "u1")
        self.latest: cl.Event | None = None


class Workspace(Slots[Memory]):
    def __init__(self, driver: Driver, mapped: bool) -> None:
        super().__init__(functools.partial(Memory, driver), driver.largest)
        self._driver, self._mapped = driver, mapped
        self._staging: dict[Key, _Staging] = {}
        self.kernels: weakref.WeakKeyDictionary[base.Recording, Any] = weakref.WeakKeyDictionary()
        """The run's own kernel objects, since they hold their arguments."""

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
            reads = [
                (transfer.host, part, cl.enqueue_copy(queue, part, buffer, is_blocking=False))
                for transfer in (() if self._mapped else transfers)
                for buffer, _, part in [self._stage(transfer)]
            ]
            for host, part, event in reads:
                event.wait()
                host[:] = part
            queue.finish()

    def _map(
        self, queue: cl.CommandQueue, transfers: Sequence[base.Transfer], flags: int
    ) -> list[tuple[Array, Any]]:
        views = []
        for transfer in transfers:
            buffer, last = self.memories[key_of(transfer.region)].buffer, transfer is transfers[-1]
            size = transfer.host.size
            view, _ = cl.enqueue_map_buffer(queue, buffer, flags, 0, size, "u1", is_blocking=last)
            views.append((transfer.host, view))
        return views

    def _stage(self, transfer: base.Transfer) -> tuple[cl.Buffer, _Staging, Array]:
        key, size = key_of(transfer.region), transfer.host.size
        memory, staging = self.memories[key], self._staging.get(key)
        if staging and staging.latest:
            staging.latest.wait()
        if not staging or staging.bytes.size < size:
            grown = min(staging.bytes.size * 3 // 2, memory.size) if staging else 0
            staging = self._staging[key] = _Staging(self._driver, max(size, grown))
        return memory.buffer, staging, staging.bytes[:size]
