"""Streams and events, which serve as queues and fences."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from onnxjit.devices import base
from onnxjit.devices.cpu.memory import address_of
from onnxjit.devices.cuda.driver import Driver
from onnxjit.plan.records import Array


class Event(base.Event):
    def __init__(self, stream: Stream, held: Sequence[object] = (), timed: bool = False) -> None:
        """`held` is kept alive until the work before the event has ended."""
        self._driver = driver = stream.driver
        with driver:
            flags = 0 if timed else int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
            self.handle = driver.call(cu.cuEventCreate, flags)
            driver.on_release(self, _destroy, self.handle, held)
            driver.call(cu.cuEventRecord, self.handle, stream.raw)

    def done(self) -> bool:
        with self._driver:
            if cu.cuEventQuery(self.handle)[0] == cu.CUresult.CUDA_ERROR_NOT_READY:
                return False
            self._driver.call(cu.cuEventSynchronize, self.handle)  # raises a failure
        return True

    def wait(self) -> None:
        with self._driver:
            self._driver.call(cu.cuEventSynchronize, self.handle)

    def seconds_since(self, earlier: Event) -> float:
        self.wait()
        with self._driver:
            return (
                float(self._driver.call(cu.cuEventElapsedTime, earlier.handle, self.handle)) / 1e3
            )


def _destroy(event: cu.CUevent, held: Sequence[object]) -> None:
    if held:
        cu.cuEventSynchronize(event)
    cu.cuEventDestroy(event)


class Stream(base.Stream):
    def __init__(self, backend: base.Backend, driver: Driver, borrowed: int | None = None) -> None:
        """A new stream, unless `borrowed` is the handle of another library's."""
        self.backend, self.driver = backend, driver
        self._held: list[object] = []
        if borrowed is not None:
            self.raw = cu.CUstream(borrowed)
            return
        with driver:
            self.raw = driver.new_stream()
        driver.on_release(self, cu.cuStreamDestroy, self.raw)

    @property
    def handle(self) -> int:
        return int(self.raw)

    def hold(self, *used: object) -> None:
        """Keeps an object alive until the queued work has ended, since CUDA counts no
        references."""
        self._held += used

    def follow(self, events: Sequence[base.Event]) -> None:
        for event in events:
            assert isinstance(event, Event)
            with self.driver:
                self.driver.call(cu.cuStreamWaitEvent, self.raw, event.handle, 0)

    def mark(self) -> Event:
        event = Event(self, self._held)
        self._held = []
        return event

    def finish(self) -> None:
        with self.driver:
            self.driver.call(cu.cuStreamSynchronize, self.raw)
        self._held = []

    def write(self, target: base.Memory, source: Array) -> None:
        self.hold(target, source)
        self._enqueue(cu.cuMemcpyHtoDAsync, target.handle, address_of(source), source.size)

    def zero(self, target: base.Memory, size: int) -> None:
        self.hold(target)
        self._enqueue(cu.cuMemsetD8Async, target.handle, 0, size)

    def copy(self, source: base.Memory, target: base.Memory, size: int) -> None:
        self.hold(source, target)
        self._enqueue(cu.cuMemcpyDtoDAsync, target.handle, source.handle, size)

    def _enqueue(self, function: Callable[..., Any], target: int, source: int, size: int) -> None:
        if size:
            with self.driver:
                self.driver.call(function, target, source, size, self.raw)


def own(stream: base.Stream | None) -> Stream:
    assert isinstance(stream, Stream)
    return stream
