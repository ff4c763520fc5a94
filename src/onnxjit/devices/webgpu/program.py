"""Makes pipelines of a plan's kernels, and dispatches them.

A run in which no memory and no size has changed sends the worker a single number.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from onnxjit.devices import base
from onnxjit.devices.gpu.launches import Launches
from onnxjit.devices.webgpu import bindings, memory
from onnxjit.devices.webgpu.adapters import Adapter
from onnxjit.devices.webgpu.dispatches import Blocks, Dispatches
from onnxjit.devices.webgpu.driver import Driver
from onnxjit.devices.webgpu.shader import Array as ShaderArray
from onnxjit.devices.webgpu.shader import Kernel, Shader
from onnxjit.devices.webgpu.workspace import Workspace
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, KernelTask, ModuleCode

_KEPT_PIPELINES = 512


class Pipeline:
    """A shader that the worker compiles in the background."""

    def __init__(self, driver: Driver, shader: Shader) -> None:
        self.number = driver.number_for(self)
        driver.post("compile", self.number, shader)


def pipeline_cache(driver: Driver) -> Callable[[Shader], Pipeline]:
    """Compiles each shader once for all sessions on a device."""
    return functools.lru_cache(_KEPT_PIPELINES)(functools.partial(Pipeline, driver))


class Program(base.Program):
    def __init__(
        self,
        driver: Driver,
        adapter: Adapter,
        pipelines: Callable[[Shader], Pipeline],
        code: ModuleCode,
        tables: base.Tables,
    ) -> None:
        self.driver, self.adapter, self.tables = driver, adapter, tables
        self.kernels = {
            entry.name: Kernel(entry, text.decode(), adapter.has_loop_limit)
            for entry, text in zip(code.functions, code.objects, strict=True)
        }
        self._compiled = pipelines
        self._pipelines: dict[tuple[Kernel, tuple[ShaderArray, ...]], Pipeline] = {}

    def pipeline(self, kernel: Kernel, arrays: tuple[ShaderArray, ...]) -> Pipeline:
        if (key := (kernel, arrays)) not in self._pipelines:
            self._pipelines[key] = self._compiled(kernel.shader(arrays, self.adapter.page_bytes))
        return self._pipelines[key]

    def record(self, tasks: Sequence[KernelTask], row: base.Row) -> Recording:
        launches = Launches(tasks, {name: x.entry for name, x in self.kernels.items()}, row)
        return Recording(self, launches, Blocks(launches, tasks, row, self.adapter))


@frozen(eq=False)
class Recording(base.Recording):
    program: Program
    launches: Launches
    blocks: Blocks

    def bind(self, table: Array) -> Commands:
        return Commands(self, self.blocks.bind(table, self.program.driver.name))

    def bind_rounds(self, table: Array, count: int) -> Commands:
        return Commands(self, self.blocks.bind(table, self.program.driver.name, count))


class _Bound:
    """What the worker has of one recording in one workspace."""

    def __init__(self, driver: Driver) -> None:
        self.number = driver.number_for(self)
        self.dispatches: Dispatches | None = None
        self.memories: list[int] = []
        self.kernels: dict[int, tuple[list[int], bindings.Bindings]] = {}
        """For each kernel that has run, the numbers of its operands' memory, and its bindings."""


@frozen()
class Commands(base.Commands):
    recording: Recording
    dispatches: Dispatches

    def replay(
        self, frame: base.Frame, times: list[float] | None, stream: base.Stream | None
    ) -> None:
        recording, program = self.recording, self.recording.program
        workspace = frame.workspaces[recording.launches.device]
        assert isinstance(workspace, Workspace)
        bound = self._prepare(frame, workspace)
        workspace.may_be_cut = program.adapter.has_loop_limit
        if times is None:
            program.driver.post("run", bound.number)
            return
        seconds = program.driver.call("time", bound.number)
        dispatches = self.dispatches
        times += np.bincount(dispatches.timed_as, seconds, dispatches.timings).tolist()

    def _prepare(self, frame: base.Frame, workspace: Workspace) -> _Bound:
        """Sends only what has changed since the workspace's last run."""
        recording, dispatches = self.recording, self.dispatches
        program, driver = recording.program, recording.program.driver
        if (bound := workspace.bound.get(recording)) is None:
            bound = workspace.bound[recording] = _Bound(driver)
        found = workspace.find(recording.launches.changing, frame, program.tables.checks)
        memories = [memory.on(driver, x).number for x in found.values()]
        if memories == bound.memories and dispatches is bound.dispatches:
            return bound
        stale = dispatches.kernels
        if memories == bound.memories:
            stale = [position for position in stale if position not in bound.kernels]
        else:
            bound.kernels = {x: bound.kernels[x] for x in stale if x in bound.kernels}
        bound.memories, bound.dispatches, changed = [], None, {}
        for position in stale:
            one = recording.launches.each[position]
            operands = [
                memory.on(driver, found.get(key) or program.tables.weights[key[1]])
                for key in one.keys
            ]
            numbers, kernel = [x.number for x in operands], program.kernels[one.entry.name]
            if position not in bound.kernels or bound.kernels[position][0] != numbers:
                operands += [workspace.cut_loops] if len(operands) in kernel.uses else []
                fitted = bindings.fit(kernel, operands, program.adapter, workspace.allocate)
                changed[position] = numbers, fitted, program.pipeline(kernel, fitted.arrays)
        if changed:
            for position in changed:  # an interrupt leaves it open which of the two the worker has
                bound.kernels.pop(position, None)
            groups = {n: (x.number, y.memories, y.spills) for n, (_, y, x) in changed.items()}
            driver.call("bind", bound.number, groups)
            bound.kernels.update({position: x[:2] for position, x in changed.items()})
        blocks = dispatches.moved({n: x.starts for n, (_, x) in bound.kernels.items() if x.starts})
        driver.post("arrange", bound.number, dispatches.steps, blocks.shape, sent=[blocks])
        bound.memories, bound.dispatches = memories, dispatches
        return bound
