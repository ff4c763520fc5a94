"""Translates a plan's segments to bytecode: their guards, memory, tasks, reads and jumps.

Bytecode takes no time to compile. It evaluates each distinct dim once, straight into the tasks'
arguments, and not at all if the inputs have the shapes of the last run. All that the CPU does for
a plan is in it. Where a segment has GPUs or several queues, the host orders its tasks, and starts
each of the CPU's at an instruction of its own.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxjit.compiler.schedule import strands
from onnxjit.compiler.schedule.assembler import Assembler, Label
from onnxjit.compiler.schedule.task_table import task_table
from onnxjit.devices.cpu.abi import (
    SCRATCH_ALIGNMENT,
    Block,
    Exit,
    Op,
    Register,
    Service,
    TaskHeader,
    Tensor,
)
from onnxjit.devices.cpu.program import BaseSlots
from onnxjit.plan import dims
from onnxjit.plan.control import ALLOCATIONS, UNSET, Bytecode, Jump, Junction, Step
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import (
    ENTROPY,
    HOST,
    ROUND,
    THREADS,
    CallTask,
    CopyTask,
    HostTask,
    KernelTask,
    Plan,
    RepeatTask,
    Segment,
    SizeRead,
    Space,
    Task,
)

_BROKEN = {"==": Op.IF_UNEQUAL, "!=": Op.IF_EQUAL, ">=": Op.IF_LESS}
"""For each relation of a guard, the jump that is taken when the guard fails."""


def with_bytecode(plan: Plan) -> Plan:
    return dataclasses.replace(plan, bytecode=_Translation(plan).run())


def _dims_of(task: Task) -> Iterator[Dim]:
    """The dims that Python needs to hand the task to a GPU."""
    if isinstance(task, RepeatTask):
        yield task.count
        yield from (dim for n in range(3) for kernel in task.round(n) for dim in _dims_of(kernel))
        return
    yield from (region.offset for region in task.regions)
    if isinstance(task, KernelTask):
        yield from (*task.scalars, *task.extents, task.items, task.phases, task.choice)
        yield task.effort
    elif isinstance(task, CopyTask):
        yield task.size


def _kernels_of(tasks: Iterable[Task]) -> Iterator[KernelTask]:
    for task in tasks:
        if isinstance(task, RepeatTask):
            yield from (kernel for kernel, _ in task.kernels)
        elif isinstance(task, KernelTask):
            yield task


def _resolved(step: Step) -> Step:
    """The step with instructions in place of labels."""
    if step.kind != "queues":
        return step
    *others, starts = step.operands
    return step._replace(operands=(*others, {at: label.position for at, label in starts.items()}))


class _Translation:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._slots = plan, BaseSlots(len(plan.externals), len(plan.functions))
        self._fed = [x for index in plan.inputs.values() for x in plan.externals[index].symbols]
        later = (x for one in plan.segments for x in (*one.symbols, *self._given_by(one)))
        bases = self._slots.weights + len(plan.devices[HOST].weights)
        self._a = a = Assembler(Register.BASES + bases, [*self._fed, *later])
        self._symbols = dict(a.symbols)
        self._faults = a.fresh(2 * len(plan.checks))
        self._blocks: dict[int, int] = {}
        self._starts, self._positions = [Label() for _ in plan.segments], plan.positions()
        self._kernels: list[tuple[int, str]] = []
        self._steps: list[Step] = []
        self._exits: dict[int, Label] = {}
        """The exits that end a run early. They lie behind all other instructions."""

    def _given_by(self, segment: Segment) -> Sequence[str]:
        """The symbols that the segment's last step defines."""
        if isinstance(step := segment.host, HostTask):
            return [x for index in step.outputs for x in self._plan.externals[index].symbols]
        return step.symbols if isinstance(step, SizeRead) else ()

    def run(self) -> Bytecode:
        a = self._a
        self._begin()
        for number, segment in enumerate(self._plan.segments):
            a.place(self._starts[number])
            a.define(segment.symbols)
            self._segment(number, segment)
        a.emit(Op.EXIT, Exit.END)
        for exit, label in self._exits.items():
            a.place(label)
            a.emit(Op.EXIT, exit)
        instructions, registers = a.finish(), np.array(a.registers, np.int64).tobytes()
        return Bytecode(
            instructions,
            registers,
            tuple(self._kernels),
            a.library,
            self._symbols,
            self._blocks,
            self._faults,
            tuple(map(_resolved, self._steps)),
        )

    def _exit(self, kind: int, segment: int = 0, guard: int = 0) -> Label:
        return self._exits.setdefault(Exit.result(kind, segment, guard, len(self._starts)), Label())

    def _begin(self) -> None:
        """Clears what the last run has left, and binds the inputs."""
        a, plan, changed, bound = self._a, self._plan, Label(), Label()
        for name in list(self._symbols)[len(self._fed) :]:
            a.emit(Op.MOVE, a.symbols[name], a[UNSET])
        for check in range(len(plan.checks)):
            a.emit(Op.MOVE, self._faults + 2 * check, a[0])
        moves = [(a.fresh(), a[1])]  # so that the first run counts as changed
        for index in (*plan.inputs.values(), *plan.constants):
            tensor, rank = self._bind(index, moves), len(plan.externals[index].symbols)
            if tensor and index not in plan.constants and index != plan.inputs.get(ENTROPY):
                a.emit(Op.IF_UNEQUAL, self._exit(Exit.GUARD), tensor + Tensor.RANK, a[rank])
        for symbol, size in moves:
            a.emit(Op.IF_UNEQUAL, changed, symbol, size)
        a.jump(bound)
        a.place(changed)
        a.assign(moves)
        a.define(self._fed)
        a.place(bound)

    def _bind(self, index: int, moves: list[tuple[int, int]]) -> int | None:
        """Asks for an external that is a tensor, and adds the moves that define its symbols."""
        a, external = self._a, self._plan.externals[index]
        if external.dtype is None:
            return None
        tensor = self._ask_for(Service.BIND, index, [0] * len(external.symbols))
        moves += ((a.symbols[x], r) for r, x in enumerate(external.symbols, tensor + Tensor.SIZES))
        return tensor

    def _ask_for(self, service: int, index: int, shape: Sequence[Dim]) -> int:
        tensor = self._a.table([index, len(shape), len(shape), *shape])
        self._a.emit(Op.ASK, service, tensor)
        return tensor

    def _leave_to_host(self, step: Step) -> None:
        self._a.emit(Op.ASK, Service.STEP, len(self._steps))
        self._steps.append(step)

    def _segment(self, number: int, segment: Segment) -> None:
        a = self._a
        for place, guard in enumerate(segment.guards, 1):
            retry = segment.retry and self._starts[segment.retry]
            failure = retry or self._exit(Exit.GUARD, number, place)
            a.emit(_BROKEN[guard.relation], failure, a[guard.dim], a[0])
        self._reserve(Block.ARENA, a[sum(segment.arenas[HOST])], Register.BASES)
        for device, cell, size, extends in segment.reservations:
            if device == HOST:
                self._reserve(cell, a[size], Register.EXTERNALS + cell, extends)
        if segment.is_native:
            self._allocate(segment)
            self._tasks(number, range(len(segment.tasks)), self._scratch(segment, 0))
        else:
            self._queues(number, segment)
        self._step(number, segment)
        for jump in segment.jumps:
            self._jump(number, jump)

    def _allocate(self, segment: Segment) -> None:
        for device, index in segment.allocations:
            if device == HOST:
                self._ask_for(Service.ALLOCATE, index, self._plan.externals[index].shape)

    def _block(self, number: int) -> int:
        if number not in self._blocks:
            self._blocks[number] = self._a.table([0, number, 0, 0, 0])
        return self._blocks[number]

    def _reserve(self, number: int, size: int, base: int = 0, keeps: bool = False) -> None:
        """Asks for a block unless it is large enough, and gives its address to any `base`."""
        a, block, onward = self._a, self._block(number), Label()
        if number < 0 and size == a[0]:
            return
        a.emit(Op.IF_LESS, onward, size, block + Block.LIMIT)
        a.assign([(block + Block.SIZE, size), (block + Block.KEEPS, a[int(keeps)])])
        a.emit(Op.ASK, Service.RESERVE, block)
        if base:
            a.emit(Op.MOVE, base, block + Block.ADDRESS)
        a.place(onward)

    def _scratch(self, segment: Segment, queue: int) -> tuple[int, int]:
        """Reserves a queue's scratch memory. Gives the registers of its stride and its address."""
        a, number = self._a, Block.SCRATCH - queue
        kernels = _kernels_of(task for task in segment.tasks if task.lane == (HOST, queue))
        most = a.greatest(dims.round_up(x.scratch, SCRATCH_ALIGNMENT) for x in kernels)
        if most != a.value(0):
            size = a.compute(Op.MULTIPLY_ADD, most, a.value(THREADS), a.value(0))
            self._reserve(number, size.register)
        return most.register, self._block(number) + Block.ADDRESS

    def _queues(self, number: int, segment: Segment) -> None:
        """Leaves the order of the tasks to the host, with the registers of the dims for GPUs."""
        a, externals, after = self._a, self._plan.externals, Label()
        wanted = [dim for task in segment.tasks if task.device != HOST for dim in _dims_of(task)]
        wanted += (size for arena in segment.arenas[HOST + 1 :] for size in arena)
        wanted += (one.size for one in segment.reservations)
        wanted += (size for _, index in segment.allocations for size in externals[index].shape)
        rows = {dim: a[dim] for dim in wanted if not isinstance(dim, int)}
        symbols = tuple(a[dims.symbol(x)] for x in sorted(dims.symbols(*rows)))
        own = {at: task.queue for at, task in enumerate(segment.tasks) if task.device == HOST}
        scratch = {queue: self._scratch(segment, queue) for queue in sorted(set(own.values()))}
        starts = {position: Label() for position in (*own, ALLOCATIONS)}
        self._leave_to_host(Step("queues", number, (rows, symbols, starts)))
        a.jump(after)
        a.place(starts[ALLOCATIONS])
        self._allocate(segment)
        a.emit(Op.EXIT, Exit.END)
        for position, queue in own.items():
            a.place(starts[position])
            self._tasks(number, [position], scratch[queue])
            a.emit(Op.EXIT, Exit.END)
        a.place(after)

    def _tasks(self, number: int, positions: Iterable[int], scratch: tuple[int, int]) -> None:
        """Runs consecutive tasks of a segment."""
        a, tasks = self._a, self._plan.segments[number].tasks
        runs = itertools.groupby(positions, lambda x: -1 if isinstance(tasks[x], KernelTask) else x)
        for group in (list(run) for _, run in runs):
            own = [tasks[position] for position in group]
            first = self._positions[number] + group[0]
            match own[0]:
                case RepeatTask() as task:
                    self._repeat(task, scratch)
                    a.emit(Op.MARK, first)
                case CallTask() as task:
                    self._leave_to_host(Step("call", number, (group[0], self._places(task))))
                    a.emit(Op.MARK, first)
                case _:
                    self._run(list(_kernels_of(own)), scratch, first)
            checks = {r.index for x in own for r in x.regions if r.space is Space.FAULTS}
            for index in sorted(checks):
                a.emit(Op.IF_UNEQUAL, self._exit(Exit.FAULT), self._faults + 2 * index, a[0])

    def _places(self, task: CallTask) -> tuple[int, ...]:
        """For each binding, the register of its offset, which those of its shape follow."""
        pairs = zip(task.bindings, task.tensors, strict=True)
        return tuple(self._a.table([r.offset, *x.shape]) if r and x else 0 for r, x in pairs)

    def _run(
        self, tasks: Sequence[KernelTask], scratch: tuple[int, int], first: int | None
    ) -> None:
        table = self._a.table(task_table(tasks, self._slots, first))
        places = itertools.count(table + TaskHeader.FUNCTION, TaskHeader.WORDS)
        self._kernels += zip(places, (task.function for task in tasks), strict=False)
        self._a.emit(Op.RUN, table, len(tasks), *scratch)

    def _repeat(self, task: RepeatTask, scratch: tuple[int, int]) -> None:
        a, shared, end = self._a, Label(), Label()
        excess = strands.excess(task) if task.function else 1
        least, most = dims.bounds(excess)
        if least <= 0:
            a.emit(Op.IF_LESS, shared, a[0], a[excess])
            with self._rounds(dims.ceil_div(task.count, strands.ROUNDS)):
                words, functions = strands.strands_table(task, self._slots)
                table = a.table(words)
                self._kernels += ((table + at, name) for at, name in functions.items())
                a.emit(Op.RUN, table, 1, *scratch)
            a.jump(end)
        a.place(shared)
        if most > 0:
            with self._rounds(dims.ceil_div(task.count, strands.SHARED_ROUNDS)):
                self._run(list(strands.shared_rounds(task)), scratch, None)
        a.place(end)

    @contextlib.contextmanager
    def _rounds(self, count: Dim) -> Iterator[None]:
        """Repeats the instructions of its body, in which `ROUND` counts."""
        a, again, end = self._a, Label(), Label()
        counter = a.symbols[str(ROUND)] = a.fresh()  # its own, since queues repeat side by side
        a.emit(Op.MOVE, counter, a[0])
        a.emit(Op.IF_LESS, end, a[count], a[1])
        a.place(again)
        a.define([str(ROUND)])
        yield
        a.emit(Op.MULTIPLY_ADD, counter, counter, a[1], a[1])
        a.emit(Op.IF_LESS, again, counter, a[count])
        a.place(end)

    def _step(self, number: int, segment: Segment) -> None:
        a, moves = self._a, list[tuple[int, int]]()
        match step := segment.host:
            case HostTask():
                self._leave_to_host(Step("host", number))
                for index in step.outputs:
                    external = self._plan.externals[index]
                    if external.symbols or external.dtype != object:  # no kernel reads strings
                        self._bind(index, moves)
                a.assign(moves)
                a.emit(Op.MARK, self._positions[number + 1] - 1)
            case SizeRead():
                slot, offset = self._slots.of(step.source)
                for position, name in enumerate(step.symbols):
                    place = Register.BASES + slot, a[offset + 8 * position]
                    a.emit(Op.LOAD, a.symbols[name], *place)
            case Junction() if step.rejection:
                a.jump(self._exit(Exit.REJECT, number))
        a.define(self._given_by(segment))

    def _jump(self, number: int, jump: Jump) -> None:
        a, onward = self._a, Label()
        if jump.condition != 1:
            a.emit(Op.IF_LESS, onward, a[jump.condition], a[1])
        symbols = self._plan.segments[jump.target].symbols
        moves = [(a.symbols[x], a[size]) for x, size in zip(symbols, jump.sizes, strict=True)]
        for device, *pair in jump.swaps:
            if device == HOST:
                one, other = (
                    (Register.EXTERNALS + i, block + Block.LIMIT, block + Block.NUMBER)
                    for i, block in zip(pair, map(self._block, pair), strict=True)
                )
                moves += zip((*one, *other), (*other, *one), strict=True)
        a.assign(moves)
        if elsewhere := tuple(swap for swap in jump.swaps if swap[0] != HOST):
            self._leave_to_host(Step("swap", number, elsewhere))
        a.jump(self._starts[jump.target])
        a.place(onward)
