"""Tasks whose buffers have no place yet, and the copies that bring buffers to their devices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxjit.compiler.problems import Buffer
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, CopyTask, Task


class BufferUse(NamedTuple):
    """A buffer that a task reads or writes on a device."""

    buffer: Buffer
    device: int
    offset: Dim
    """The offset into the buffer, in elements."""
    written: bool

    @property
    def home(self) -> tuple[Buffer, int]:
        return self.buffer, self.device


@dataclass
class Draft:
    """A task whose buffers have no place in memory yet."""

    task: Task
    """The task, whose bindings are still empty."""
    uses: list[BufferUse | None]

    @property
    def present(self) -> list[BufferUse]:
        return [use for use in self.uses if use]


class BufferLocations:
    """Knows which devices have each buffer's contents. One device does all writes to a buffer."""

    def __init__(self) -> None:
        self._holders: dict[Buffer, set[int]] = {}
        self._written: dict[Buffer, int] = {}
        self._clock = 0

    def arrive(self, buffers: Iterable[Buffer]) -> None:
        self._holders.update({buffer: {HOST} for buffer in buffers})

    def before(self, draft: Draft) -> Iterator[Draft]:
        """The copies that a task needs, and then the task."""
        for use in draft.present:
            if not use.written:
                yield from self._fetch(use.buffer, use.device)
        self._clock += 1
        for use in draft.present:
            if use.written:
                self._holders[use.buffer], self._written[use.buffer] = {use.device}, self._clock
        yield draft

    def to_host(self, buffers: Iterable[Buffer]) -> Iterator[Draft]:
        """The copies to the host, in the order in which they are ready, so that they overlap
        kernels."""
        for buffer in sorted(buffers, key=lambda buffer: self._written.get(buffer, 0)):
            yield from self._fetch(buffer, HOST)

    def _fetch(self, buffer: Buffer, device: int) -> Iterator[Draft]:
        holders = self._holders.get(buffer)  # weights are on every device that reads them
        if holders is None or device in holders:
            return
        if HOST not in holders:
            yield _copy(buffer, min(holders), HOST)
        if device != HOST:
            yield _copy(buffer, HOST, device)
        holders.update((HOST, device))


def _copy(buffer: Buffer, source: int, target: int) -> Draft:
    size = buffer.size * buffer.dtype.itemsize
    task = CopyTask(
        bindings=(),
        device=max(source, target),
        engine="upload" if source == HOST else "download",
        detail=(size, " bytes"),
        size=size,
    )
    return Draft(task, [BufferUse(buffer, source, 0, False), BufferUse(buffer, target, 0, True)])
