"""Orders the uses of a buffer on several queues, and recycles memory once they have all ended."""

from __future__ import annotations

import threading
from collections.abc import Sequence

from onnxjit.devices.base import Backend, Memory
from onnxjit.devices.recycler import Recycler
from onnxjit.devices.timeline import Fence, Timeline, Work, hold_across_fork, refuse_deadlock
from onnxjit.errors import Error

_ordering = threading.Lock()
"""This lock is held while work is ordered, so that all buffers see one order and no cycles."""

hold_across_fork(_ordering)


class Usage:
    """An allocation, with its last write and each queue's latest read since."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.fences: tuple[tuple[Fence, ...], tuple[Fence, ...]] = ((), ())
        """The fences of the write and of the reads.

        They are replaced together, so reading needs no lock.
        """

    def idle(self) -> bool:
        return all(fence.done() for fences in self.fences for fence in fences)


def submit(
    timeline: Timeline, work: Work, reads: Sequence[Usage], writes: Sequence[Usage], on_host: bool
) -> Fence:
    with _ordering:
        waits = [fence for usage in reads for fence in usage.fences[0]]
        waits += [fence for usage in writes for fences in usage.fences for fence in fences]
        if timeline.inline:
            refuse_deadlock(waits)
        fence = timeline.add(work, dict.fromkeys(waits), on_host)
        for usage in reads:
            write, others = usage.fences
            kept = (f for f in others if timeline.must_follow(f))
            usage.fences = write, (*kept, fence)
        for usage in writes:
            usage.fences = (fence,), ()
    timeline.flush()
    return fence


class Allocator:
    """Allocates the memory of one device's buffers, and reuses that of dropped ones."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # Pending work holds on to its memory by itself, so a spare may be dropped at any time.
        self.spares = Recycler[Usage](lambda usage: usage.memory.size)

    def take(self, size: int) -> Usage:
        if usage := self.spares.take(lambda spare: spare.memory.size == size and spare.idle()):
            if usage.memory.shared:  # its borrower's kernels may still be queued
                self._backend.synchronize()
                usage.memory.shared = False
            return Usage(usage.memory)
        try:
            return Usage(self._backend.allocate(size))
        except Error:
            self.spares.clear()
            return Usage(self._backend.allocate(size))
