"""Moves bytes between the pipes and the device, through three buffers that are reused.

The bytes are copied once more, since a system call may refuse memory that a driver has mapped.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from io import BufferedReader
from typing import NamedTuple

from onnxjit.devices.webgpu.worker import queue as usage
from onnxjit.devices.webgpu.worker.native import Handle, ffi, give_up, lib, new, text_of
from onnxjit.devices.webgpu.worker.queue import Queue

STAGING_BYTES = 4 << 20


class Piece(NamedTuple):
    """Some bytes of a buffer, which are no more than a staging buffer holds."""

    buffer: Handle
    start: int
    size: int


class _Staging:
    def __init__(self, queue: Queue, mode: int) -> None:
        self._queue, self._mode, self.used = queue, mode, 0
        self._is_mapped = mode == usage.MAP_WRITE
        direction = usage.COPY_FROM if self._is_mapped else usage.COPY_TO
        self.buffer = queue.buffer(STAGING_BYTES + 4, mode | direction, self._is_mapped)
        self._callback = ffi.callback("WGPUBufferMapCallback", self._on_mapped)
        self._request = new("BufferMapCallbackInfo", callback=self._callback)
        self._bytes: memoryview | None = None

    def _on_mapped(self, status: int, message: Handle, *_: Handle) -> None:
        if status != lib.WGPUMapAsyncStatus_Success:
            give_up(f"its memory cannot be read or written ({text_of(message)}).")
        self._is_mapped = True

    def ask_to_map(self) -> None:
        lib.wgpuBufferMapAsync(self.buffer, self._mode, 0, STAGING_BYTES + 4, self._request[0])

    def mapped(self) -> memoryview:
        while not self._is_mapped:
            self._queue.wait_for_oldest()
        if self._bytes is None:
            is_read = self._mode == usage.MAP_READ
            find = lib.wgpuBufferGetConstMappedRange if is_read else lib.wgpuBufferGetMappedRange
            start = find(self.buffer, 0, STAGING_BYTES + 4)
            self._bytes = memoryview(ffi.buffer(start, STAGING_BYTES + 4))
        return self._bytes

    def unmap(self) -> None:
        lib.wgpuBufferUnmap(self.buffer)
        self._is_mapped, self._bytes = False, None

    def take(self, size: int) -> int:
        start, self.used = self.used, self.used + size + -size % 4
        return start


class Uploads:
    """One buffer is filled while the device copies from the other."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._current, self._other = (_Staging(queue, usage.MAP_WRITE) for _ in range(2))
        self._received = memoryview(bytearray(STAGING_BYTES))
        queue.before_submitting, queue.after_submitting = self._close, self._swap

    def write(self, pieces: Iterable[Piece], pipe: BufferedReader) -> None:
        for buffer, start, size in pieces:
            if self._current.used + size > STAGING_BYTES:
                self._queue.submit()
            at = self._current.take(size)
            if pipe.readinto(received := self._received[:size]) < size:
                raise EOFError
            self._current.mapped()[at : at + size] = received
            self._queue.copy(self._current.buffer, at, buffer, start, size)

    def _close(self) -> None:
        if self._current.used:
            self._current.unmap()

    def _swap(self) -> None:
        if self._current.used:
            self._current.used = 0
            self._current.ask_to_map()
            self._current, self._other = self._other, self._current


class Downloads:
    def __init__(self, queue: Queue) -> None:
        self._queue, self._staging = queue, _Staging(queue, usage.MAP_READ)

    def read(self, pieces: Iterable[Piece], take: Callable[[bytes], object]) -> None:
        """Waits for all work, and hands each piece's bytes to `take`."""
        spans: list[slice] = []
        self._queue.submit()
        for buffer, start, size in pieces:
            if self._staging.used + size > STAGING_BYTES:
                self._deliver(spans, take)
            spans.append(slice(at := self._staging.take(size), at + size))
            self._queue.copy(buffer, start, self._staging.buffer, at, size)
        self._deliver(spans, take)

    def _deliver(self, spans: list[slice], take: Callable[[bytes], object]) -> None:
        queue, staging = self._queue, self._staging
        queue.copy(queue.counter, 0, staging.buffer, STAGING_BYTES, 4)
        queue.submit()
        staging.ask_to_map()
        content = staging.mapped()
        if content[STAGING_BYTES:].cast("I")[0] != queue.count:
            give_up("its driver has dropped some kernels, as it does when they take too long.")
        for span in spans:
            take(content[span].tobytes())
        staging.unmap()
        staging.used = 0
        spans.clear()
