"""One runner for each kind of task. Kernels are their device's business; the others are here."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit.devices.base import (
    Commands,
    Frame,
    Memory,
    Program,
    Recording,
    Row,
    Stream,
    Transfer,
    bytes_of,
)
from onnxjit.devices.cpu.commands import Workspace as HostWorkspace
from onnxjit.devices.cpu.memory import Memory as HostMemory
from onnxjit.frozen import frozen
from onnxjit.plan.records import (
    HOST,
    Array,
    CallTask,
    CopyTask,
    KernelTask,
    Region,
    RepeatTask,
    Space,
    Task,
)

PythonCall: TypeAlias = Callable[[Sequence[Any], Sequence[Array | None]], None]
"""A Python function that fills a task's outputs from its inputs."""


@frozen()
class Loaded:
    """The parts of a loaded plan that runners need."""

    programs: Sequence[Program]
    host_weights: Sequence[Memory]
    call: Callable[[CallTask], PythonCall]

    def host_bytes(self, frame: Frame, region: Region, offset: int, size: int) -> Array:
        if region.space is Space.EXTERNAL:
            whole = bytes_of(frame.values[region.index])
        elif region.space is Space.ARENA:
            workspace = frame.workspaces[HOST]
            assert isinstance(workspace, HostWorkspace)
            whole = workspace.arena.bytes
        else:
            weight = self.host_weights[region.index]
            assert isinstance(weight, HostMemory)
            whole = weight.bytes
        return whole[offset : offset + size]


def _kernels(tasks: Sequence[KernelTask], loaded: Loaded, row: Row) -> Recording:
    return loaded.programs[tasks[0].device].record(tasks, row)


class _Repeats(Recording):
    def __init__(self, tasks: Sequence[RepeatTask], loaded: Loaded, row: Row) -> None:
        self._loops = [
            (_kernels([k for n in range(3) for k in task.round(n)], loaded, row), row(task.count))
            for task in tasks
        ]

    def bind(self, table: Array, threads: int) -> Commands:
        loops = self._loops
        return _InTurn([one.bind_rounds(table, threads, int(table[count])) for one, count in loops])


@frozen()
class _InTurn(Commands):
    parts: Sequence[Commands]

    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        for part in self.parts:
            part.replay(frame, times, stream)


class _Copies(Recording):
    """Copies that all go in the same direction."""

    def __init__(self, tasks: Sequence[CopyTask], loaded: Loaded, row: Row) -> None:
        self.loaded, self.device, self.upward = loaded, tasks[0].device, tasks[0].upward
        self.ends = [task.regions[:: 1 if self.upward else -1] for task in tasks]
        """Each copy's region on the host, and that on the device."""
        pairs = zip(self.ends, tasks, strict=True)
        self._rows = np.array([(row(near.offset), row(task.size)) for (near, _), task in pairs])

    def bind(self, table: Array, threads: int) -> Commands:
        return _BoundCopies(self, table[self._rows].tolist())


@frozen()
class _BoundCopies(Commands):
    copies: _Copies
    spans: Sequence[Sequence[int]]

    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        assert stream
        copies, workspace = self.copies, frame.workspaces[self.copies.device]
        transfers = [
            Transfer(copies.loaded.host_bytes(frame, near, offset, size), far)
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


class _Calls(Recording):
    def __init__(self, tasks: Sequence[CallTask], loaded: Loaded, row: Row) -> None:
        self.loaded, self.tasks = loaded, [(task, loaded.call(task)) for task in tasks]
        self._rows = [
            [
                [row(n) for n in (region.offset, *tensor.shape)] if region and tensor else []
                for region, tensor in zip(task.bindings, task.tensors, strict=True)
            ]
            for task in tasks
        ]

    def bind(self, table: Array, threads: int) -> Commands:
        return _BoundCalls(self, [[table[rows].tolist() for rows in task] for task in self._rows])


@frozen()
class _BoundCalls(Commands):
    calls: _Calls
    places: Sequence[Sequence[Sequence[int]]]
    """For each binding of each task, its offset and then its shape."""

    def replay(self, frame: Frame, times: list[float] | None, stream: Stream | None) -> None:
        for (task, call), places in zip(self.calls.tasks, self.places, strict=True):
            start = time.perf_counter()
            values: list[Any] = []
            for region, tensor, place in zip(task.bindings, task.tensors, places, strict=True):
                if not region or not tensor or tensor.dtype is None:
                    values.append(region and frame.values[region.index])
                    continue
                offset, *shape = place
                size = int(np.prod(shape)) * tensor.dtype.itemsize
                content = self.calls.loaded.host_bytes(frame, region, offset, size)
                values.append(content.view(tensor.dtype).reshape(shape))
            call(values[: task.inputs], values[task.inputs :])
            if times is not None:
                times.append(time.perf_counter() - start)


RUNNERS: dict[type[Task], Callable[[Any, Loaded, Row], Recording]] = {
    KernelTask: _kernels,
    RepeatTask: _Repeats,
    CopyTask: _Copies,
    CallTask: _Calls,
}
"""The runner for each kind of task. Each takes consecutive tasks of its kind from one queue."""
