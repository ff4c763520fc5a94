"""Builds a plan's kernels, and launches them.

A kernel takes its buffers, and then a block of int64s: each buffer's offset, and the scalars.
"""

from __future__ import annotations

import functools
import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field

import pyopencl as cl

from onnxjit.devices import base
from onnxjit.devices.gpu.launches import Launches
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

    def bind(self, table: Array, threads: int) -> Commands:
        words, counts = self.launches.bind(table, self.program.driver.name)
        pairs = zip(self.launches.each, counts, strict=True)
        sizes = tuple(((items * one.entry.group,), (one.entry.group,)) for one, items in pairs)
        return Commands(self, words, sizes)

    def bind_rounds(self, table: Array, threads: int, count: int) -> Rounds:
        commands = self.bind(table, threads)
        return Rounds(self, commands.words, commands.sizes, count)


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
    sizes: tuple[tuple[tuple[int], tuple[int]], ...]
    """The global and the local size of each launch."""

    def replay(
        self, frame: base.Frame, times: list[float] | None, stream: base.Stream | None
    ) -> None:
        queue, launch = queue_of(stream), cl.enqueue_nd_range_kernel
        with self.recording.program.driver:
            kernels = self._prepare(frame).objects
            if times is None:
                for kernel, (threads, group) in zip(kernels, self.sizes, strict=True):
                    if threads[0] > 0:
                        launch(queue, kernel, threads, group)
                return
            queue.finish()
            for kernel, (threads, group) in zip(kernels, self.sizes, strict=True):
                start = time.perf_counter()
                if threads[0] > 0:
                    launch(queue, kernel, threads, group).wait()
                times.append(time.perf_counter() - start)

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
            for position, one in enumerate(recording.launches.each):
                self._set_block(kernels, position, self.words[one.words])
            kernels.words = self.words
        return kernels

    def _set_block(self, kernels: _Kernels, position: int, block: Array) -> None:
        kernel, entry = kernels.objects[position], self.recording.launches.each[position].entry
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
                for position, one in enumerate(launches[: len(launches) // 3]):
                    if not one.entry.by_value:  # the last round may still be reading its block
                        queue.finish()
                    self._set_block(kernels, position, words[one.words])
                    if self.sizes[position][0][0] > 0:
                        cl.enqueue_nd_range_kernel(
                            queue, kernels.objects[position], *self.sizes[position]
                        )
            if times is not None:
                queue.finish()
                times.append(time.perf_counter() - start)
