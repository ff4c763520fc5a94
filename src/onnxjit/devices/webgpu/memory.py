"""Memory, streams and events. WebGPU has one queue, so all streams are in one order."""

from __future__ import annotations

from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.webgpu.driver import Driver
from onnxjit.errors import Fail
from onnxjit.plan.records import Array

LARGEST = 2**32 - 16
"""The bytes of the largest allocation, since kernels count them in 32 bits."""

_MOST_COPIED = 1 << 16
"""Fewer bytes than these are quicker to copy than to wait for."""


class Memory(base.Memory):
    """An allocation. One that is too large for a binding is made of several buffers, its pages."""

    def __init__(self, driver: Driver, page_bytes: int, size: int) -> None:
        if size > LARGEST:
            raise Fail(
                f"Out of memory on {driver.name}: a tensor needs {size:,} bytes, and the device "
                f"takes at most {LARGEST:,} in one."
            )
        self._driver, self.size, self.number = driver, size, driver.number_for(self)
        self.padded = max(size + -size % 16, 16)
        self.pages = -(-self.padded // page_bytes)
        driver.call("allocate", self.number, self.padded)

    @property
    def handle(self) -> int:
        return self.number

    def read(self, target: Array) -> None:
        read(self._driver, [(self, target)])

    def write(self, source: Array) -> None:
        write(self._driver, [(self, source)])


def on(driver: Driver, memory: base.Memory) -> Memory:
    """The memory, checked to be of this worker and not of one that was lost."""
    assert isinstance(memory, Memory)
    if memory._driver is not driver:
        raise Fail(f"This value was on {driver.name} before that was lost, and is gone.")
    return memory


def read(driver: Driver, pairs: Sequence[tuple[base.Memory, Array]]) -> None:
    """Fills arrays of bytes, after all work that the device has been given."""
    spans = [(on(driver, memory).number, target.size) for memory, target in pairs]
    driver.call("read", spans, received=[target for _, target in pairs])


def write(driver: Driver, pairs: Sequence[tuple[base.Memory, Array]]) -> None:
    """Queues copies to the device. Each may overwrite the rest of its last 32-bit word."""
    spans = [(on(driver, memory).number, source.size) for memory, source in pairs]
    is_small = sum(size for _, size in spans) <= _MOST_COPIED
    copy = np.array if is_small else np.ascontiguousarray
    driver.post("write", spans, sent=[copy(source) for _, source in pairs])
    if not is_small:
        driver.flush()


class Event(base.Event):
    def __init__(self, stream: Stream) -> None:
        self._stream, self._number = stream, next(stream.driver.numbers)
        self._poll: Future[int] | None = None
        stream.driver.post("mark", self._number)

    def done(self) -> bool:
        """Asks without waiting, so it is a later call that sees the answer."""
        stream, poll = self._stream, self._poll
        if poll and poll.done():
            stream.reached, self._poll = max(stream.reached, poll.result()), None
        if stream.reached < self._number and not self._poll:
            self._poll = stream.driver.ask("poll")
        return stream.reached >= self._number

    def wait(self) -> None:
        if self._stream.reached < self._number:
            self._stream.finish()


class Stream(base.Stream):
    def __init__(self, backend: base.Backend, driver: Driver) -> None:
        self.backend, self.driver = backend, driver
        self.reached = 0
        """The events with numbers up to this one are done."""

    def follow(self, events: Sequence[base.Event]) -> None:
        pass

    def mark(self) -> Event:
        return Event(self)

    def finish(self) -> None:
        self.download([])

    def download(self, pairs: Sequence[tuple[base.Memory, Array]]) -> None:
        now = next(self.driver.numbers)
        read(self.driver, pairs)
        self.reached = max(self.reached, now)

    def write(self, target: base.Memory, source: Array) -> None:
        write(self.driver, [(target, source)])

    def zero(self, target: base.Memory, size: int) -> None:
        self.driver.post("zero", on(self.driver, target).number, size)

    def copy(self, source: base.Memory, target: base.Memory, size: int) -> None:
        self.driver.post("copy", *(on(self.driver, x).number for x in (source, target)), size)
