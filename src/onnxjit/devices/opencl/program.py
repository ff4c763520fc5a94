"""Builds a plan's kernels, and launches them.

A kernel takes its buffers, and then a block of int64s: each buffer's offset, and the scalars. One
that has phases also takes the number of its phase.
"""

from __future__ import annotations

import functools
import struct
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyopencl as cl

from onnxjit.devices import base
from onnxjit.devices.gpu.launches import Dispatch, Launches
from onnxjit.devices.opencl.driver import Driver, buffer_of, queue_of
from onnxjit.devices.opencl.workspace import Workspace
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, KernelTask, ModuleCode, Signature


@functools.lru_cache(8)
def _build(driver: Driver, source: str) -> cl.Program:
    """Builds a source once for all sessions of a model, which also shares late compilation."""
    with driver:
        exact = driver.device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return driver.build(source, ["-cl-fp32-correctly-rounded-divide-sqrt"] if exact else [])


class Program(base.Program):
    def __init__(self, driver: Driver, code: ModuleCode, tables: base.Tables) -> None:
        self.driver, self.tables = driver, tables
        self._built = _build(driver, code.source) if code.functions else None
        self._functions = {entry.name: entry for entry in code.functions}
        with driver:
            limits = {x: self._most_threads(x) for x in code.functions if x.group > 1}
        if exceeded := [most for entry, most in limits.items() if most < entry.group]:
            raise base.GroupTooLarge(driver.name, min(exceeded))

    def _most_threads(self, entry: Signature) -> int:
        what = cl.kernel_work_group_info.WORK_GROUP_SIZE
        return int(self.kernel(entry).get_work_group_info(what, self.driver.device))

    def kernel(self, entry: Signature) -> cl.Kernel:
        assert self._built
        return cl.Kernel(self._built, entry.symbol)

    def record(self, tasks: Sequence[KernelTask], row: base.Row) -> Recording:
        return Recording(self, Launches(tasks, self._functions, row))


@frozen(eq=False)
class Recording(base.Recording):
    program: Program
    launches: Launches

    def bind(self, table: Array) -> Commands:
        return Commands(self, *self.launches.bind(table, self.program.driver.name))

    def bind_rounds(self, table: Array, count: int) -> Rounds:
        return Rounds(self, *self.launches.bind(table, self.program.driver.name), count)


@dataclass
class _Kernels:
    """A workspace's kernel objects for one recording, and what their arguments were set from."""

    objects: list[cl.Kernel]
    words: Array | None = None
    memories: list[weakref.ref[base.Memory]] = field(default_factory=list)
    blocks: dict[int, cl.Buffer] = field(default_factory=dict)


@frozen()
class Commands(base.Commands):
    recording: Recording
    words: Array
    dispatches: Sequence[Dispatch]

    def replay(
        self, frame: base.Frame, times: list[float] | None, stream: base.Stream | None
    ) -> None:
        queue, launches = queue_of(stream), self.recording.launches
        with self.recording.program.driver:
            kernels = self._prepare(frame)
            if times is None:
                for dispatch in self.dispatches:
                    self._launch(queue, kernels, dispatch)
                return
            queue.finish()
            seconds = [0.0] * launches.tasks
            for dispatch in self.dispatches:
                start = time.perf_counter()
                self._launch(queue, kernels, dispatch).wait()
                seconds[launches.each[dispatch.kernel].task] += time.perf_counter() - start
            times += seconds

    def _launch(self, queue: cl.CommandQueue, kernels: _Kernels, dispatch: Dispatch) -> cl.Event:
        position, groups, phase = dispatch
        kernel, entry = kernels.objects[position], self.recording.launches.each[position].entry
        if entry.phased:
            kernel.set_arg(entry.buffers + 1, struct.pack("i", phase))
        return cl.enqueue_nd_range_kernel(queue, kernel, (groups * entry.group,), (entry.group,))

    def _prepare(self, frame: base.Frame) -> _Kernels:
        """Sets only the arguments that have changed since the workspace's last run."""
        recording, program = self.recording, self.recording.program
        workspace = frame.workspaces[recording.launches.device]
        assert isinstance(workspace, Workspace)
        if (kernels := workspace.kernels.get(recording)) is None:
            objects = [program.kernel(one.entry) for one in recording.launches.each]
            kernels = workspace.kernels[recording] = _Kernels(objects)
        found = workspace.find(recording.launches.changing, frame, program.tables.checks)
        # Weak references, so that memory which a workspace has outgrown is freed.
        if (memories := list(map(weakref.ref, found.values()))) != kernels.memories:
            kernels.memories = []
            for kernel, one in zip(kernels.objects, recording.launches.each, strict=True):
                for position, key in enumerate(one.keys):
                    memory = found.get(key) or program.tables.weights[key[1]]
                    kernel.set_arg(position, buffer_of(memory))
            kernels.memories = memories
        if kernels.words is not self.words:
            kernels.words = None
            for position in {dispatch.kernel for dispatch in self.dispatches}:
                self._set_block(kernels, position, self.words)
            kernels.words = self.words
        return kernels

    def _set_block(self, kernels: _Kernels, position: int, words: Array) -> None:
        kernel, packed = kernels.objects[position], self.recording.launches.each[position]
        entry, block = packed.entry, words[packed.words]
        if entry.by_value:
            kernel.set_arg(entry.buffers, block.tobytes())
            return
        driver = self.recording.program.driver
        if position not in kernels.blocks:
            kernels.blocks[position] = driver.buffer(block.nbytes)
            kernel.set_arg(entry.buffers, kernels.blocks[position])
        cl.enqueue_copy(driver.transfers, kernels.blocks[position], block)
        driver.transfers.finish()


@frozen()
class Rounds(Commands):
    count: int

    def replay(
        self, frame: base.Frame, times: list[float] | None, stream: base.Stream | None
    ) -> None:
        queue, launches = queue_of(stream), self.recording.launches.each
        with self.recording.program.driver:
            kernels = self._prepare(frame)
            if times is not None:
                queue.finish()
            start = time.perf_counter()
            for words in base.rounds_of(self.words.reshape(3, -1), self.count):
                for dispatch in self.dispatches[: len(self.dispatches) // 3]:
                    # The last round may still be reading a block that is not passed by value.
                    if not launches[dispatch.kernel].entry.by_value:
                        queue.finish()
                    self._set_block(kernels, dispatch.kernel, words)
                    self._launch(queue, kernels, dispatch)
            if times is not None:
                queue.finish()
                times.append(time.perf_counter() - start)
