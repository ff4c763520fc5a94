"""Tasks whose buffers have no place yet, and the copies that bring buffers to their devices."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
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
    overwrites: dict[Buffer, Buffer] = field(default_factory=dict)
    """For some results, an operand whose place they may take if nothing reads it later."""

    @property
    def present(self) -> list[BufferUse]:
        return [use for use in self.uses if use]


class BufferLocations:
    """Knows which devices have each buffer's contents. One device does all writes to a buffer.

    What a body reads from around it is copied before the branch or loop, and so only once.
    """

    def __init__(self) -> None:
        self._holders: dict[Buffer, set[int]] = {}
        self._written: dict[Buffer, tuple[int, int]] = {}
        """When each buffer was last written, and within how many bodies."""
        self._clock = 0
        self._open: list[list[Draft]] = [[]]
        """The tasks of the latest segment of the model, and of each body around this point."""

    def move_to(self, drafts: list[Draft]) -> None:
        """Starts a segment, to whose list the tasks go from now on."""
        self._open[-1] = drafts

    @contextlib.contextmanager
    def nested(self) -> Iterator[None]:
        self._open.append([])
        yield
        self._open.pop()

    def arrive(self, buffers: Iterable[Buffer]) -> None:
        for buffer in buffers:
            self._write(buffer, buffer.cell.device if buffer.cell else HOST)

    def add(self, draft: Draft) -> None:
        """Adds the copies that a task needs, and then the task."""
        for use in draft.present:
            if not use.written:
                self._fetch(use.buffer, use.device)
            elif use.device != HOST and use.buffer.external and use.buffer.external.symbols:
                # A cache is written only in part. Its upload goes first, to keep kernels together.
                self._open[-1].insert(0, _copy(use.buffer, HOST, use.device))
        self._clock += 1
        for use in draft.present:
            if use.written:
                self._write(use.buffer, use.device)
        self._open[-1].append(draft)

    def to_host(self, buffers: Iterable[Buffer]) -> None:
        """Adds the copies to the host, in the order in which they are ready, so that they overlap
        kernels."""
        for buffer in sorted(buffers, key=lambda buffer: self._written.get(buffer, (0, 0))):
            self._fetch(buffer, HOST)

    def _write(self, buffer: Buffer, device: int) -> None:
        self._holders[buffer], self._written[buffer] = {device}, (self._clock, len(self._open) - 1)

    def _fetch(self, buffer: Buffer, device: int) -> None:
        holders = self._holders.get(buffer)  # weights are on every device that reads them
        if holders is None or device in holders:
            return
        drafts = self._open[self._written[buffer][1]]
        if HOST not in holders:
            drafts.append(_copy(buffer, min(holders), HOST))
        if device != HOST:
            drafts.append(_copy(buffer, HOST, device))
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
