"""Records a batch of tasks. A GPU's kernels are its own business, and the CPU's the bytecode's."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxjit.devices.base import Commands, Frame, Program, Recording, Row, Stream, Transfer
from onnxjit.frozen import frozen
from onnxjit.plan.records import HOST, Array, CopyTask, RepeatTask, Space
from onnxjit.runtime.batches import Batch
from onnxjit.runtime.host import Host


def record(
    batch: Batch, programs: Sequence[Program], starts: Mapping[int, int], row: Row
) -> Recording:
    """`starts` has the first instruction of each task of the CPU."""
    tasks: Sequence[Any] = batch.tasks
    if (first := batch.tasks[0]).device == HOST:
        return _Interpreted([starts[position] for position in batch.positions], first.queue)
    if isinstance(first, CopyTask):
        return _Copies(tasks, row)
    if isinstance(first, RepeatTask):
        return _Repeats(tasks, programs[first.device], row)
    return programs[first.device].record(tasks, row)


@frozen()
class _Interpreted(Recording, Commands):
    starts: Sequence[int]
    queue: int

    def bind(self, table: Array) -> Commands:
        return self

    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        assert isinstance(frame, Host)
        for instruction in self.starts:
            start = time.perf_counter()
            frame.interpret_task(instruction, self.queue)
            if times is not None:
                times.append(time.perf_counter() - start)


class _Repeats(Recording):
    def __init__(self, tasks: Sequence[RepeatTask], program: Program, row: Row) -> None:
        self._loops = [
            (program.record([k for n in range(3) for k in task.round(n)], row), row(task.count))
            for task in tasks
        ]

    def bind(self, table: Array) -> Commands:
        return _InTurn([one.bind_rounds(table, int(table[count])) for one, count in self._loops])


@frozen()
class _InTurn(Commands):
    parts: Sequence[Commands]

    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        for part in self.parts:
            part.replay(frame, times, stream)


class _Copies(Recording):
    """Copies that all go in the same direction."""

    def __init__(self, tasks: Sequence[CopyTask], row: Row) -> None:
        self.device, self.upward = tasks[0].device, tasks[0].upward
        self.ends = [task.regions[:: 1 if self.upward else -1] for task in tasks]
        """Each copy's region on the host, and that on the device."""
        pairs = zip(self.ends, tasks, strict=True)
        self._rows = np.array([(row(near.offset), row(task.size)) for (near, _), task in pairs])

    def bind(self, table: Array) -> Commands:
        return _BoundCopies(self, table[self._rows].tolist())


@frozen()
class _BoundCopies(Commands):
    copies: _Copies
    spans: Sequence[Sequence[int]]

    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        assert stream and isinstance(frame, Host)
        copies, workspace = self.copies, frame.workspaces[self.copies.device]
        transfers = [
            Transfer(frame.bytes_at(near, offset, size), far)
            for (near, far), (offset, size) in zip(copies.ends, self.spans, strict=True)
            if size and not (far.space is Space.EXTERNAL and far.index in frame.resident)
        ]
        if times is not None:
            stream.finish()
        start = time.perf_counter()
        (workspace.upload if copies.upward else workspace.download)(stream, transfers)
        if times is not None:
            stream.finish()
            times += [(time.perf_counter() - start) / len(self.spans)] * len(self.spans)
