"""Replays a segment that has GPUs or several queues: submits its batches, and waits for them all.

The caller's thread is the CPU's first queue, so it submits all that other queues can take before
it starts on its own share. A segment that lies on one queue of a GPU needs no fences.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from onnxjit.devices.base import Frame, Program, Stream
from onnxjit.devices.device import Buffer, Device, memory_of
from onnxjit.devices.timeline import Fence
from onnxjit.plan.control import ALLOCATIONS, Step
from onnxjit.plan.records import HOST, CopyTask, Plan
from onnxjit.runtime.batches import cut, fit
from onnxjit.runtime.binding import Binder, Bound
from onnxjit.runtime.host import Host
from onnxjit.runtime.residency import buffer_for
from onnxjit.runtime.resources import SessionDevice


class LoadedSegment:
    """A segment whose tasks are recorded on their devices, ready to be bound and replayed."""

    def __init__(
        self, plan: Plan, step: Step, devices: Sequence[SessionDevice], programs: Sequence[Program]
    ) -> None:
        batches = cut(fit(plan.segments[step.segment].tasks, devices), devices)
        self._binder, self._externals = Binder(plan, step, batches, programs), plan.externals
        first, self._allocations = plan.positions()[step.segment], step.operands[-1][ALLOCATIONS]
        number = {batch: index for index, batch in enumerate(batches)}
        self._batches = [(b.tasks[0].lane, [number[w] for w in b.waits]) for b in batches]
        self._positions = [first + position for batch in batches for position in batch.positions]
        lanes, last = {lane for lane, _ in self._batches}, batches[-1].tasks[0]
        self._single = lanes.pop() if len(lanes) == 1 and min(lanes)[0] != HOST else None
        """The queue of a GPU, if it has every batch."""
        self._ends_waiting = isinstance(last, CopyTask) and not last.upward

    def replay(self, host: Host) -> None:
        """Runs the segment's tasks. Nothing is in flight afterwards, even after an error."""
        assert host.run
        bound, resources = self._binder.bind(host.interpreter.table), host.resources
        host.interpret_task(self._allocations, 0)  # after binding, whose error says more
        for index in bound.shapes.keys() & host.targets.keys():
            if isinstance(target := host.targets[index], Device | Buffer):
                dtype = np.dtype(self._externals[index].dtype)
                host.values[index] = buffer = buffer_for(target, bound.shapes[index], dtype)
                host.resident[index] = memory_of(buffer)
        for device, (arena, mirrors, extended) in bound.memory.items():
            workspace = host.workspaces[device]
            if host.resident:
                mirrors = {i: size for i, size in mirrors.items() if i not in host.resident}
            workspace.reserve(arena, mirrors)
            for cell, size in extended.items():
                workspace.extend(cell, size, resources.spare_stream(device))
        try:
            if self._single and host.run.times is None:
                self._stream(bound, host, resources.timeline(self._single).stream)
            else:
                self._submit(bound, host, host.run.times)
            for workspace in host.workspaces:
                workspace.check()
        except BaseException:
            resources.recover()
            raise

    def _stream(self, bound: Bound, frame: Frame, stream: Stream | None) -> None:
        assert stream
        for commands in bound.commands:
            commands.replay(frame, None, stream)
        if not self._ends_waiting:
            stream.finish()

    def _submit(self, bound: Bound, host: Host, times: list[float] | None) -> None:
        fences: list[Fence] = []
        ends: dict[tuple[int, int], Fence] = {}
        measured: list[float] | None = None if times is None else []
        for (lane, waits), commands in zip(self._batches, bound.commands, strict=True):
            work = functools.partial(commands.replay, host, measured)
            ends[lane] = host.resources.timeline(lane).submit(work, [fences[w] for w in waits])
            fences.append(ends[lane])
            if measured is not None:
                ends[lane].wait()
        for fence in ends.values():
            fence.wait()
        if times and measured:
            for position, seconds in zip(self._positions, measured, strict=True):
                times[position] += seconds
            host.restart_clock()
