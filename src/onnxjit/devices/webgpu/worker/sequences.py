"""Encodes the dispatches of one recording, and times them."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.devices.webgpu.worker import queue as usage
from onnxjit.devices.webgpu.worker.memory import Paged
from onnxjit.devices.webgpu.worker.native import Handle, checked, ffi, lib, new
from onnxjit.devices.webgpu.worker.pipelines import Pipeline
from onnxjit.devices.webgpu.worker.queue import Queue
from onnxjit.devices.webgpu.worker.staging import Downloads, Piece
from onnxjit.plan.records import Array

_MOST_TIMED = 1024


class Operands(NamedTuple):
    """What a kernel is bound to."""

    pipeline: Pipeline
    memories: Sequence[Paged]
    spills: Sequence[tuple[Paged, int, int, bool]]
    """Memory that is copied into the last of `memories`, as in `bindings.Spill`."""


class _Step(NamedTuple):
    pipeline: Handle
    group: Handle
    offset: Handle
    size: int
    spilling: Operands | None


class Dispatches:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._operands: dict[int, Operands] = {}
        self._groups: dict[int, Handle] = {}
        self._arguments: Handle = None
        self._room, self._offsets = 0, list[Handle]()
        self._submissions: list[list[_Step]] = []

    def bind(self, kernel: int, operands: Operands) -> None:
        self._operands[kernel] = operands
        self._groups.pop(kernel, None)

    def arrange(self, steps: Array, block_bytes: int) -> Handle:
        """Takes new dispatches, and gives the buffer for their blocks of arguments."""
        if len(steps) > self._room:
            self._room = len(steps) * 3 // 2
            uses = usage.UNIFORM | usage.COPY_TO
            self._arguments = self._queue.buffer(self._room * block_bytes, uses)
            self._offsets = [ffi.new("uint32_t *", n * block_bytes) for n in range(self._room)]
            self._groups.clear()
        self._submissions = [
            [self._step(kernel, offset, size) for (kernel, size, _), offset in own]
            for _, own in itertools.groupby(
                zip(steps.tolist(), self._offsets, strict=False), lambda x: x[0][2]
            )
        ]
        return self._arguments

    def _step(self, kernel: int, offset: Handle, size: int) -> _Step:
        pipeline, memories, spills = operands = self._operands[kernel]
        if kernel not in self._groups:
            pages = [page for memory in memories for page in memory.pages]
            self._groups[kernel] = pipeline.bind(self._arguments, pages)
        return _Step(
            pipeline.handle, self._groups[kernel], offset, size, operands if spills else None
        )

    def run(self) -> None:
        for steps in self._submissions:
            self._encode(steps)
            self._queue.submit()

    def _encode(self, steps: Sequence[_Step], described: Handle = None) -> None:
        use, bind = lib.wgpuComputePassEncoderSetPipeline, lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        encoder = last = None
        for pipeline, group, offset, size, spilling in steps:
            if spilling:
                for memory, start, count, _ in spilling.spills:
                    memory.copy(0, spilling.memories[-1], start, count)
            if spilling or encoder is None:
                encoder, last = self._queue.compute_pass(described), None
            if pipeline is not last:
                use(encoder, last := pipeline)
            bind(encoder, 0, group, 1, offset)
            dispatch(encoder, size, 1, 1)
            if spilling:
                for memory, start, count, is_written in spilling.spills:
                    spilling.memories[-1].copy(start, memory, 0, count * is_written)
                encoder = None

    def time_on_host(self) -> list[float]:
        """Runs each dispatch alone, and gives the seconds until it has ended."""
        self._queue.finish()
        ends = [time.perf_counter()]
        for step in itertools.chain(*self._submissions):
            self._encode([step])
            self._queue.finish()
            ends.append(time.perf_counter())
        return [end - start for start, end in itertools.pairwise(ends)]

    def time_on_device(self, downloads: Downloads) -> list[float]:
        """Runs each dispatch in a pass of its own, between two of the device's timestamps."""
        queue, content = self._queue, bytearray()
        described = new(
            "QuerySetDescriptor", type=lib.WGPUQueryType_Timestamp, count=2 * _MOST_TIMED
        )
        made = lib.wgpuDeviceCreateQuerySet(queue.device, described)
        stamps = checked(ffi.gc(made, lib.wgpuQuerySetRelease))
        resolved = queue.buffer(16 * _MOST_TIMED, usage.QUERIES | usage.COPY_FROM)
        for steps in self._submissions:
            for part in (steps[n : n + _MOST_TIMED] for n in range(0, len(steps), _MOST_TIMED)):
                for n, step in enumerate(part):
                    writes = new("PassTimestampWrites", querySet=stamps)
                    writes.beginningOfPassWriteIndex, writes.endOfPassWriteIndex = 2 * n, 2 * n + 1
                    self._encode([step], new("ComputePassDescriptor", timestampWrites=writes))
                count = 2 * len(part)
                lib.wgpuCommandEncoderResolveQuerySet(
                    queue.encoder(), stamps, 0, count, resolved, 0
                )
                downloads.read([Piece(resolved, 0, 8 * count)], content.extend)
        starts, ends = np.frombuffer(content, np.int64).reshape(-1, 2).T
        tick = 1e-9 * lib.wgpuQueueGetTimestampPeriod(queue.handle)
        return [max(ticks, 0) * tick for ticks in (ends - starts).tolist()]
