"""Packs tasks into the table that the native replay loop walks, and calls that loop."""

from __future__ import annotations

import array
import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from onnxjit import stopping
from onnxjit.devices import base
from onnxjit.devices.cpu import abi
from onnxjit.devices.cpu.linker import link
from onnxjit.devices.cpu.memory import Cell, GrowableBlock, address_of, allocate
from onnxjit.devices.cpu.pool import pool_for
from onnxjit.errors import Fail
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import HOST, Array, KernelTask, ModuleCode, Region, Space

EFFORT_PER_CALL = 4_000_000_000
"""About 50 ms of one thread's time. A run returns to Python that often, to notice Ctrl-C."""

_LONG_TASK = 4
"""A task that takes this many calls' effort is cut into pieces."""


class _Job:
    """The memory that one queue hands to the thread pool."""

    def __init__(self) -> None:
        self.scratch = GrowableBlock()
        words = allocate(8 * (abi.Job.SLOTS + abi.LINE * abi.MOST_THREADS)).view(np.int64)
        self.words, self.address = words.data.cast("B").cast("q"), address_of(words)


class Workspace(base.Workspace):
    def __init__(self) -> None:
        self.arena, self.arena_address = GrowableBlock(), 0
        self.jobs: dict[int, _Job] = defaultdict(_Job)
        self.cells: dict[int, Cell] = defaultdict(Cell)
        self.user: object = None
        """The interpreter that knows where the arena, the scratch memory and the cells are."""

    def reserve(self, arena: Sequence[int], mirrors: Mapping[int, int]) -> None:
        self.arena_address = self.arena.reserve(arena[0])


class BaseSlots:
    """The layout of a run's table of base addresses: the arena, the externals, the fault buffer,
    the native operators and the weights, in that order."""

    def __init__(self, externals: int, functions: int) -> None:
        self.faults = 1 + externals
        self.weights = self.faults + 1 + functions

    def of(self, region: Region) -> tuple[int, Dim]:
        """The slot of a region's allocation, and the region's offset in it."""
        match region.space:
            case Space.ARENA:
                return 0, region.offset
            case Space.EXTERNAL:
                return 1 + region.index, region.offset
            case Space.FAULTS:
                return self.faults, region.offset + 16 * region.index
            case Space.FUNCTION:
                return self.faults + 1 + region.index, 0
            case Space.WEIGHT:
                return self.weights + region.index, region.offset


def task_table(
    tasks: Sequence[KernelTask], slots: BaseSlots, address: Callable[[str], int]
) -> list[Dim]:
    """The words of the tasks' headers, and then those of their arguments."""
    heads: list[Dim] = []
    arguments: list[Dim] = []
    for task, awaited in zip(tasks, _awaited(tasks), strict=True):
        head: dict[int, Dim] = {
            abi.TaskHeader.FUNCTION: address(task.function),
            abi.TaskHeader.ARGUMENTS: abi.TaskHeader.WORDS * len(tasks) + len(arguments),
            abi.TaskHeader.ITEMS: task.items,
            abi.TaskHeader.EFFORT: task.effort,
            abi.TaskHeader.AWAITED: int(awaited),
            abi.TaskHeader.FIRST_ITEM: 0,
        }
        heads += [head[word] for word in range(abi.TaskHeader.WORDS)]
        arguments += [word for region in task.regions for word in slots.of(region)]
        arguments += task.scalars
    return heads + arguments


class Program(base.Program):
    """A plan's linked kernels."""

    def __init__(self, code: ModuleCode, tables: base.Tables) -> None:
        self.pool_code = code.pool
        self._tables = tables
        self._image = link(code.objects, [[entry.symbol] for entry in code.functions])
        self._functions = {
            entry.name: (entry, found[entry.symbol])
            for entry, found in zip(code.functions, self._image.addresses, strict=True)
        }
        self.slots = BaseSlots(tables.externals, len(tables.functions))
        fixed = [*tables.functions, *(weight.handle for weight in tables.weights)]
        self.bases = array.array("q", [0] * (2 + tables.externals) + fixed)
        self.no_faults = array.array("q", [0] * 2 * tables.checks)

    def address(self, function: str) -> int:
        return self._functions[function][1]

    def record(self, tasks: Sequence[KernelTask], row: base.Row) -> Recording:
        for task in tasks:
            entry, _ = self._functions[task.function]
            if (len(task.bindings), len(task.scalars)) != (entry.buffers, entry.scalars):
                raise Fail(f"The plan passes the wrong arguments to its kernel {task.function}.")
        used = {r.index for task in tasks for r in task.regions if r.space is Space.EXTERNAL}
        return Recording(
            self,
            words=np.array(list(map(row, task_table(tasks, self.slots, self.address))), np.intp),
            scratch=np.array([row(task.scratch) for task in tasks], np.intp),
            phases=np.array([row(task.phases) for task in tasks], np.intp),
            queue=tasks[0].queue,
            externals=tuple(used),
        )


def _awaited(tasks: Sequence[KernelTask]) -> Iterator[bool]:
    """Whether threads synchronize after each task.

    Independent neighbours, such as the projections of one input, run as one range of items.
    """
    read: set[tuple[Space, int]] = set()
    written: set[tuple[Space, int]] = set()
    for position, task in enumerate(tasks):
        reads, writes = (
            {
                (r.space, r.index)
                for r in task.regions
                if r.written == side or r.space is Space.FAULTS
            }
            for side in (False, True)
        )
        if meets := not (written.isdisjoint(reads | writes) and read.isdisjoint(writes)):
            read, written = set(), set()
        read |= reads
        written |= writes
        if position:
            yield meets
    yield True


@frozen()
class Recording(base.Recording):
    """The tasks of one queue. Its arrays hold row numbers of the table of sizes."""

    program: Program
    words: Array
    scratch: Array
    phases: Array
    queue: int
    externals: tuple[int, ...]

    def bind(self, table: Array, threads: int) -> Commands:
        return self._commands(table, table[self.words], len(self.scratch), threads)

    def bind_rounds(self, table: Array, threads: int, count: int) -> Commands:
        heads, arguments = np.split(table[self.words], [abi.TaskHeader.WORDS * len(self.scratch)])
        heads, arguments = (
            base.rounds_of(part.reshape(3, -1), count) for part in (heads, arguments)
        )
        tasks = len(self.scratch) // 3
        heads[:, abi.TaskHeader.ARGUMENTS :: abi.TaskHeader.WORDS] += (
            abi.TaskHeader.WORDS * tasks * (count - 3)
        )
        heads[:, abi.TaskHeader.AWAITED :: abi.TaskHeader.WORDS] = 1
        words = np.concatenate([heads.ravel(), arguments.ravel()])
        return self._commands(table, words, tasks * count, threads, as_one=True)

    def _commands(
        self, table: Array, words: Array, count: int, threads: int, as_one: bool = False
    ) -> Commands:
        heads = words[: abi.TaskHeader.WORDS * count].reshape(count, abi.TaskHeader.WORDS)
        items, effort = heads[:, abi.TaskHeader.ITEMS], heads[:, abi.TaskHeader.EFFORT]
        threads = threads if ((effort > abi.LEAST_EFFORT) & (items > 1)).any() else 1
        phases = np.resize(table[self.phases], count)
        budget = EFFORT_PER_CALL * threads
        starts: Sequence[int] = range(count + 1)
        if effort.max(initial=0) > _LONG_TASK * budget or (phases > 1).any():
            # Each piece ends in a wait for the last item, so it should have many.
            pieces = np.maximum(
                np.minimum(effort // (_LONG_TASK * budget), items // (8 * threads)), 1
            )
            pieces = np.where(phases > 1, phases, pieces)
            heads[phases > 1, abi.TaskHeader.AWAITED] = 1
            words, effort = _in_pieces(words, pieces), np.repeat(effort // pieces, pieces)
            starts = [0, *np.cumsum(pieces).tolist()]
        calls = np.cumsum(effort, dtype=np.float64) // budget
        edges = [0, *(np.flatnonzero(calls[1:] != calls[:-1]) + 1).tolist(), starts[-1]]
        scratch = int(table[self.scratch].max(initial=0))
        return Commands(
            self,
            words,
            address_of(words),
            calls=tuple(itertools.pairwise(edges)),
            scratch=scratch + -scratch % abi.SCRATCH_ALIGNMENT,
            threads=threads,
            timed=starts[:: max(count, 1) if as_one else 1],
        )


def _in_pieces(words: Array, pieces: Array) -> Array:
    """The task table with each task split into that many pieces, which share its items."""
    task, (heads, arguments) = abi.TaskHeader, np.split(words, [abi.TaskHeader.WORDS * len(pieces)])
    heads = np.repeat(heads.reshape(-1, task.WORDS), pieces, 0)
    number = np.arange(len(heads)) - np.repeat(np.cumsum(pieces) - pieces, pieces)
    each, spare = np.divmod(heads[:, task.ITEMS], np.repeat(pieces, pieces))
    heads[:, task.FIRST_ITEM] = number * each + np.minimum(number, spare)
    heads[:, task.ITEMS] = each + (number < spare)
    heads[:, task.EFFORT] //= np.repeat(pieces, pieces)
    heads[:, task.ARGUMENTS] += task.WORDS * (len(heads) - len(pieces))
    return np.concatenate([heads.ravel(), arguments])


@frozen()
class Commands(base.Commands):
    """A task table for one shape, and the native calls that it is cut into."""

    recording: Recording
    words: Array
    address: int
    calls: tuple[tuple[int, int], ...]
    scratch: int
    threads: int
    timed: Sequence[int]
    """Where one task's kernels end and those of the next begin."""

    def replay(self, frame: base.Frame, times: list[float] | None, stream: object) -> None:
        workspace, program = frame.workspaces[HOST], self.recording.program
        assert isinstance(workspace, Workspace)
        job = workspace.jobs[self.recording.queue]
        pool, words = pool_for(program.pool_code, self.threads), job.words
        bases, faults = program.bases[:], program.no_faults[:]
        bases[0] = workspace.arena_address
        bases[program.slots.faults] = faults.buffer_info()[0]
        for index in self.recording.externals:
            bases[1 + index] = address_of(frame.values[index])
        words[abi.Job.TABLE], words[abi.Job.BASES] = self.address, bases.buffer_info()[0]
        words[abi.Job.SCRATCH] = job.scratch.reserve(self.scratch * self.threads)
        words[abi.Job.SCRATCH_STRIDE], words[abi.Job.THREADS] = self.scratch, self.threads
        if times is None:
            for words[abi.Job.FIRST], words[abi.Job.END] in self.calls:
                stopping.check()
                pool.replay(pool.address, job.address)
        else:
            for words[abi.Job.FIRST], words[abi.Job.END] in itertools.pairwise(self.timed):
                start = time.perf_counter()
                pool.replay(pool.address, job.address)
                times.append(time.perf_counter() - start)
        if faults != program.no_faults:
            raise base.KernelFault.of(faults)
