"""Replays the tasks of one segment: submits its batches to their queues, and waits for them all."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxjit.devices.base import Frame, Stream
from onnxjit.devices.timeline import Fence
from onnxjit.plan.records import HOST, CopyTask, Plan, Space
from onnxjit.runtime.batches import cut, fit
from onnxjit.runtime.binding import Binder, Bound
from onnxjit.runtime.resources import Resources, SessionDevice
from onnxjit.runtime.runners import Loaded


class LoadedSegment:
    """A segment whose tasks are recorded on their devices, ready to be bound and replayed."""

    def __init__(
        self, plan: Plan, index: int, devices: Sequence[SessionDevice], loaded: Loaded, threads: int
    ) -> None:
        assert plan.bytecode
        segment, registers = plan.segments[index], plan.bytecode.rows[index]
        batches = cut(fit(segment.tasks, devices), devices)
        self.binder = Binder(plan, segment, batches, registers, loaded, threads)
        homes = {region.home for task in segment.tasks for region in task.regions}
        used = (i for space, device, i in homes if space is Space.EXTERNAL and device == HOST)
        self.cells = [i for i in used if plan.externals[i].is_cell]
        """The cells on the host that the tasks use."""
        number = {batch: index for index, batch in enumerate(batches)}
        self._batches = [(b.tasks[0].lane, [number[w] for w in b.waits]) for b in batches]
        self._positions = [position for batch in batches for position in batch.positions]
        self._alone = all(lane == (HOST, 0) for lane, _ in self._batches)
        """Whether the caller's thread runs every batch, which needs no fences."""
        lanes, last = {lane for lane, _ in self._batches}, batches and batches[-1].tasks[0]
        self._single = lanes.pop() if len(lanes) == 1 and min(lanes)[0] != HOST else None
        """The queue of a GPU, if it has every batch. That needs no fences either."""
        self._ends_waiting = isinstance(last, CopyTask) and not last.upward

    def replay(
        self, bound: Bound, frame: Frame, resources: Resources, times: list[float] | None
    ) -> None:
        """Runs the segment's tasks. Nothing is in flight afterwards, even after an error."""
        for device in range(HOST + 1, len(bound.memory)):  # the bytecode has seen to the host
            workspace, (arena, mirrors, extended) = frame.workspaces[device], bound.memory[device]
            if frame.resident:
                mirrors = {i: size for i, size in mirrors.items() if i not in frame.resident}
            workspace.reserve(arena, mirrors)
            for cell, size in extended.items():
                workspace.extend(cell, size, resources.spare_stream(device))
        if self._alone:
            for commands in bound.commands:
                commands.replay(frame, times, None)
            return
        try:
            if self._single and times is None:
                self._stream(bound, frame, resources.timeline(self._single).stream)
            else:
                self._submit(bound, frame, resources, times)
        except BaseException:
            resources.recover()
            raise

    def _stream(self, bound: Bound, frame: Frame, stream: Stream | None) -> None:
        assert stream
        for commands in bound.commands:
            commands.replay(frame, None, stream)
        if not self._ends_waiting:
            stream.finish()
        for workspace in frame.workspaces:
            workspace.check()

    def _submit(
        self, bound: Bound, frame: Frame, resources: Resources, times: list[float] | None
    ) -> None:
        fences: list[Fence] = []
        ends: dict[tuple[int, int], Fence] = {}
        measured: list[float] | None = None if times is None else []
        for (lane, waits), commands in zip(self._batches, bound.commands, strict=True):
            work = functools.partial(commands.replay, frame, measured)
            ends[lane] = resources.timeline(lane).submit(work, [fences[w] for w in waits])
            fences.append(ends[lane])
            if measured is not None:
                ends[lane].wait()
        for fence in ends.values():
            fence.wait()
        for workspace in frame.workspaces:
            workspace.check()
        if times is not None and measured:
            times += [seconds for _, seconds in sorted(zip(self._positions, measured, strict=True))]
