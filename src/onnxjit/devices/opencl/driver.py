"""A context, with its memory, streams and events. No error of pyopencl gets past `Driver`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from types import TracebackType

import numpy as np
import pyopencl as cl

from onnxjit.devices import base
from onnxjit.errors import Fail, Unavailable, printable
from onnxjit.plan.records import Array

_process = os.getpid()
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)


class Driver:
    """`with driver:` goes around every call into OpenCL."""

    def __init__(self, name: str, device: cl.Device) -> None:
        self.name, self.device = name, device
        with self:
            self.context = cl.Context([device])
            self.transfers = cl.CommandQueue(self.context)
            """For reads and writes that block, and that their callers have ordered."""
            self.largest: int = device.max_mem_alloc_size

    def __enter__(self) -> None:
        if os.getpid() != _process:
            raise Unavailable(
                f"Cannot use {self.name} in a forked process, where its driver would hang. "
                "Start processes with the spawn method."
            )

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, cl.Error):
            no_memory = getattr(error.what, "code", int)() in _NO_MEMORY
            problem = "Out of memory" if no_memory else "OpenCL failed"
            raise Fail(f"{problem} on {self.name}: {printable(str(error))}") from error

    def buffer(self, size: int, flags: int = 0) -> cl.Buffer:
        if size > self.largest:
            raise Fail(
                f"Out of memory on {self.name}: a tensor needs {size:,} bytes, and the device "
                f"allocates at most {self.largest:,} at once."
            )
        with self:
            return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | flags, max(size, 1))

    def build(self, code: str | bytes, options: Sequence[str] = ()) -> cl.Program:
        """Builds a program from source, or from a binary that this device and driver made."""
        with self:
            # pyopencl's wrapper would write a cache and temporary files, and warn of any log.
            sources = (code,) if isinstance(code, str) else ([self.device], [code])
            program = cl._cl._Program(self.context, *sources)
            try:
                program._build(options=" ".join(["-w", *options]).encode(), devices=None)
            except cl.Error as error:
                log = program.get_build_info(self.device, cl.program_build_info.LOG).strip()
                lines = "\n".join(map(printable, (log or str(error)).splitlines()))
                raise Fail(f"The kernels do not build on {self.name}:\n{lines}") from None
        return cl.Program(program)


class Memory(base.Memory):
    def __init__(self, driver: Driver, size: int) -> None:
        self._driver, self.size, self.buffer = driver, size, driver.buffer(size)

    @property
    def handle(self) -> int:
        return int(self.buffer.int_ptr)

    def read(self, target: Array) -> None:
        if target.size:
            with self._driver:
                cl.enqueue_copy(self._driver.transfers, target, self.buffer)

    def write(self, source: Array) -> None:
        if source.size:
            with self._driver:
                cl.enqueue_copy(self._driver.transfers, self.buffer, source)
                self._driver.transfers.finish()  # a blocking write only frees the host's bytes


def buffer_of(memory: base.Memory) -> cl.Buffer:
    assert isinstance(memory, Memory)
    return memory.buffer


class Event(base.Event):
    def __init__(self, driver: Driver, event: cl.Event, transfers: Sequence[cl.Event]) -> None:
        self._driver, self.event = driver, event
        self._transfers = transfers
        """The events of transfers.

        They are kept, since pyopencl waits for one when it is dropped.
        """

    def done(self) -> bool:
        with self._driver:
            status: int = self.event.command_execution_status
        if status < 0:
            raise Fail(f"A task on {self._driver.name} failed with OpenCL error {status}.")
        return bool(status == cl.command_execution_status.COMPLETE)

    def wait(self) -> None:
        with self._driver:
            self.event.wait()


class Stream(base.Stream):
    def __init__(self, backend: base.Backend, driver: Driver) -> None:
        self.backend, self.driver = backend, driver
        self._transfers: list[cl.Event] = []
        with driver:
            self.queue = cl.CommandQueue(driver.context)

    def follow(self, events: Sequence[base.Event]) -> None:
        if own := [event.event for event in events if isinstance(event, Event)]:
            with self.driver:
                cl.enqueue_barrier(self.queue, own)

    def mark(self) -> Event:
        transfers, self._transfers = self._transfers, []
        with self.driver:
            event = cl.enqueue_marker(self.queue)
            self.queue.flush()  # or another queue could wait for work that never starts
        return Event(self.driver, event, transfers)

    def finish(self) -> None:
        with self.driver:
            self.queue.finish()

    def write(self, target: base.Memory, source: Array) -> None:
        if source.size:
            with self.driver:
                event = cl.enqueue_copy(self.queue, buffer_of(target), source, is_blocking=False)
            self._transfers.append(event)

    def zero(self, target: base.Memory, size: int) -> None:
        if size:
            pattern = np.zeros(16 if size % 16 == 0 else 1, np.uint8)
            with self.driver:
                cl.enqueue_fill_buffer(self.queue, buffer_of(target), pattern, 0, size)

    def copy(self, source: base.Memory, target: base.Memory, size: int) -> None:
        if size:
            with self.driver:
                cl.enqueue_copy(self.queue, buffer_of(target), buffer_of(source), byte_count=size)


def queue_of(stream: base.Stream | None) -> cl.CommandQueue:
    assert isinstance(stream, Stream)
    return stream.queue
