"""Loads a plan's cubins, and replays its kernels.

A shape's first run launches them one by one, since many shapes never come again. Its second makes a
graph, in which kernels wait only for those that they conflict with. The runs that extend a cache
share one graph, whatever its length.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence

import numpy as np
from cuda.bindings import driver as cu

from onnxjit.devices import base
from onnxjit.devices.cuda import graph
from onnxjit.devices.cuda.driver import Driver, Module
from onnxjit.devices.cuda.graph import CudaGraph, KernelLaunch, KernelParams
from onnxjit.devices.cuda.streams import Event, Stream, own
from onnxjit.devices.cuda.workspace import Workspace
from onnxjit.devices.gpu.launches import Launches
from onnxjit.frozen import frozen
from onnxjit.plan import fences
from onnxjit.plan.records import Array, KernelTask, ModuleCode, Signature, Space

_MOST_NODES = 4096
"""The most nodes of a graph. A longer loop is launched directly, since graphs take memory."""


class Program(base.Program):
    def __init__(self, driver: Driver, code: ModuleCode, tables: base.Tables) -> None:
        self.driver, self.tables = driver, tables
        self._entries = {entry.name: entry for entry in code.functions}
        self._cubins = dict(zip(self._entries, code.objects, strict=True))
        self.modules: list[Module] = []
        self._functions: dict[str, cu.CUfunction] = {}
        self._loading = threading.Lock()

    def function(self, entry: Signature) -> cu.CUfunction:
        """A kernel is loaded when it is first bound, since most alternatives never are."""
        with self._loading:
            if entry.name not in self._functions:
                module = Module(self.driver, self._cubins[entry.name])
                self._functions[entry.name] = module.function(entry.symbol, entry.shared)
                self.modules.append(module)
            return self._functions[entry.name]

    def record(self, tasks: Sequence[KernelTask], row: base.Row) -> Recording:
        return Recording(self, tasks, Launches(tasks, self._entries, row))


class Recording(base.Recording):
    def __init__(self, program: Program, tasks: Sequence[KernelTask], launches: Launches) -> None:
        self.program, self.launches, self.tasks = program, launches, tasks
        count, numbers = (
            launches.each[-1].words.stop,
            {k: n for n, k in enumerate(launches.changing)},
        )
        self._weights = np.zeros(count, np.int64)
        self._sources = np.full(count, -1, np.int32)
        for one in launches.each:
            for word, key in enumerate(one.keys, one.words.start):
                if key[0] is Space.WEIGHT:
                    self._weights[word] = program.tables.weights[key[1]].handle
                else:
                    self._sources[word] = numbers[key]

    @functools.cached_property
    def follows(self) -> list[set[int]]:
        return list(fences.predecessors(map(fences.uses, self.tasks)))

    def bind(self, table: Array) -> Commands:
        words, dispatches = self.launches.bind(table, self.program.driver.name)
        kernels = []
        for position, blocks, phase in dispatches:
            task, entry, _, own = self.launches.each[position]
            shape = blocks, entry.group, entry.shared
            kernels.append(KernelLaunch(task, self.program.function(entry), *shape, own, phase))
        return Commands(self, kernels, words + self._weights, self._sources, rounds=None)

    def bind_rounds(self, table: Array, count: int) -> Commands:
        three = self.bind(table)
        words, sources = (x.reshape(3, -1) for x in (three.words, three.sources))
        first = three.kernels[: len(three.kernels) // 3]
        return Commands(self, first, base.rounds_of(words, count), sources[0], count)


class _Replayed:
    """What a workspace keeps of commands that it has run."""

    graph: CudaGraph | None = None
    addresses: Sequence[int] = ()
    words: Array | None = None


@frozen(eq=False)
class Commands(base.Commands):
    recording: Recording
    kernels: Sequence[KernelLaunch]
    words: Array
    """The arguments, in a row for each round of a loop. Only weights have their addresses yet."""
    sources: Array
    """For each word of a row, which of the changing memories it is an offset into, or -1."""
    rounds: int | None

    def replay(
        self, frame: base.Frame, times: list[float] | None, stream: base.Stream | None
    ) -> None:
        program, launches = self.recording.program, self.recording.launches
        workspace = frame.workspaces[launches.device]
        assert isinstance(workspace, Workspace)
        found = workspace.find(launches.changing, frame, program.tables.checks)
        addresses = [memory.handle for memory in found.values()]
        owner = self.recording if frame.grows and self.rounds is None else self
        with program.driver:
            if times is not None:
                times += self._timed(own(stream), self._arguments(addresses))
            elif replayed := workspace.graphs.get(owner):
                self._graph(replayed, addresses).launch(own(stream).raw)
            else:
                every, arguments = self._every(), self._arguments(addresses)
                for kernel in every:
                    graph.launch(program.driver, own(stream).raw, kernel, arguments)
                if 1 < len(every) <= _MOST_NODES:
                    workspace.graphs[owner] = _Replayed()

    def _arguments(self, addresses: Sequence[int]) -> KernelParams:
        return KernelParams(
            (self.words + np.array([*addresses, 0], np.int64)[self.sources]).ravel()
        )

    def _every(self) -> Sequence[KernelLaunch]:
        """All launches. Those of a loop count as one task's, and so run in order."""
        if self.rounds is None:
            return self.kernels
        return [
            kernel._replace(
                task=0, words=slice(kernel.words.start + start, kernel.words.stop + start)
            )
            for start in range(0, self.words.size, self.sources.size)
            for kernel in self.kernels
        ]

    def _graph(self, replayed: _Replayed, addresses: Sequence[int]) -> CudaGraph:
        existing, replayed.graph = replayed.graph, None  # one that is half updated is dropped
        is_same_shape = replayed.words is self.words
        if existing is None or not (is_same_shape or existing.fits(self._every())):
            program, every = self.recording.program, self._every()
            follows = self.recording.follows if self.rounds is None else [set[int]()]
            arguments = self._arguments(addresses)
            existing = CudaGraph(program.driver, every, follows, arguments, program.modules)
        elif addresses != replayed.addresses or not is_same_shape:
            existing.update(self._every(), self._arguments(addresses))
        replayed.addresses, replayed.words, replayed.graph = addresses, self.words, existing
        return existing

    def _timed(self, stream: Stream, arguments: KernelParams) -> list[float]:
        """Times each task by the device's own clock. A loop is one task."""
        count = self.recording.launches.tasks if self.rounds is None else 1
        parts: list[list[KernelLaunch]] = [[] for _ in range(count)]
        for kernel in self._every():
            parts[kernel.task].append(kernel)
        spans = []
        for part in parts:
            start = Event(stream, timed=True)
            for kernel in part:
                graph.launch(stream.driver, stream.raw, kernel, arguments)
            spans.append((start, Event(stream, timed=True)))
        return [end.seconds_since(start) for start, end in spans]
