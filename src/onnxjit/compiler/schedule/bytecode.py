"""Translates a plan's segments to bytecode: their guards, memory, tasks, reads and jumps."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from onnxjit.compiler.schedule.assembler import Assembler, Label
from onnxjit.devices.cpu.abi import SCRATCH_ALIGNMENT, Op, Register, TaskHeader
from onnxjit.devices.cpu.commands import BaseSlots, task_table
from onnxjit.plan import dims
from onnxjit.plan.control import Bytecode, Exit, ExitKind, Jump, Junction
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import (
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
    """The dims that Python needs when it has to run the task."""
    if isinstance(task, RepeatTask):
        yield task.count
        yield from (dim for n in range(3) for kernel in task.round(n) for dim in _dims_of(kernel))
        return
    yield from (region.offset for region in task.regions)
    if isinstance(task, KernelTask):
        yield from (*task.scalars, *task.extents, task.items, task.phases, task.choice)
        yield from (task.scratch, task.effort)
    elif isinstance(task, CopyTask):
        yield task.size
    elif isinstance(task, CallTask):
        yield from (size for tensor in task.tensors if tensor for size in tensor.shape)


def _kernels_of(tasks: Sequence[Task]) -> Iterator[KernelTask]:
    for task in tasks:
        if isinstance(task, RepeatTask):
            yield from (kernel for kernel, _ in task.kernels)
        elif isinstance(task, KernelTask):
            yield task


class _Translation:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._slots = plan, BaseSlots(len(plan.externals), len(plan.functions))
        self._fed = [x for index in plan.inputs.values() for x in plan.externals[index].symbols]
        later = (x for one in plan.segments for x in (*one.symbols, *self._given_by(one)))
        bases = self._slots.weights + len(plan.devices[HOST].weights)
        self._a = a = Assembler(Register.BASES + bases, [*self._fed, *later])
        self._symbols = dict(a.symbols)
        a.symbols[str(ROUND)] = a.fresh()
        self._faults = a.fresh(2 * len(plan.checks))
        cells = (i for i, external in enumerate(plan.externals) if external.is_cell)
        self._cells = {index: a.fresh(2) for index in cells}
        self._starts = [Label() for _ in plan.segments]
        self._kernels: list[tuple[int, str]] = []
        self._rare: list[tuple[Label, Exit]] = []
        """The exits that end a run early. They lie behind all other instructions."""

    def _given_by(self, segment: Segment) -> Sequence[str]:
        """The symbols that the segment's last step defines."""
        if isinstance(step := segment.host, HostTask):
            return [x for index in step.outputs for x in self._plan.externals[index].symbols]
        return step.symbols if isinstance(step, SizeRead) else ()

    def run(self) -> Bytecode:
        a, rows = self._a, []
        a.define(self._fed)
        a.place(bound := Label())
        for number, segment in enumerate(self._plan.segments):
            a.place(self._starts[number])
            a.define(segment.symbols)
            rows.append(self._segment(number, segment))
        a.leave(Exit(ExitKind.END))
        for label, exit in self._rare:
            a.place(label)
            a.leave(exit)
        instructions, registers = a.finish(), np.array(a.registers, np.int64).tobytes()
        return Bytecode(
            instructions,
            registers,
            tuple(self._kernels),
            self._symbols,
            self._cells,
            self._faults,
            bound.position,
            tuple(rows),
            tuple(a.exits),
        )

    def _rarely(self, exit: Exit) -> Label:
        self._rare.append((label := Label(), exit))
        return label

    def _segment(self, number: int, segment: Segment) -> dict[Dim, int]:
        a, externals = self._a, self._plan.externals
        if segment.guards:
            retry = segment.retry and self._starts[segment.retry]
            failure = retry or self._rarely(Exit(ExitKind.GUARD, number))
            for guard in segment.guards:
                a.emit(_BROKEN[guard.relation], failure, a[guard.dim], a[0])
        wanted = [dim for task in segment.tasks for dim in _dims_of(task)]
        wanted += (size for arena in segment.arenas for size in arena)
        wanted += (one.size for one in segment.reservations)
        wanted += (size for _, index in segment.allocations for size in externals[index].shape)
        rows: dict[Dim, int] = {dim: a[dim] for dim in wanted if not isinstance(dim, int)}
        self._reserve(segment)
        self._tasks(number, segment, tuple(a[dims.symbol(x)] for x in sorted(dims.symbols(*rows))))
        self._step(number, segment)
        a.define(self._given_by(segment))
        for jump in segment.jumps:
            self._jump(number, jump)
        return rows

    def _reserve(self, segment: Segment) -> None:
        a = self._a
        if (size := sum(segment.arenas[HOST])) != 0:
            exit = Exit(ExitKind.ARENA, operands=(a[size],))
            a.leave_unless(Op.IF_LESS, a[size], Register.ARENA_LIMIT, exit)
        for device, cell, size, extends in segment.reservations:
            if device == HOST:
                exit = Exit(ExitKind.CELL, operands=(cell, a[size], extends))
                a.leave_unless(Op.IF_LESS, a[size], self._cells[cell], exit)

    def _tasks(self, number: int, segment: Segment, symbols: tuple[int, ...]) -> None:
        """Runs the tasks natively if they are the CPU's kernels and take no more than one call."""
        a, tasks, kernels = self._a, segment.tasks, list(_kernels_of(segment.tasks))
        native = segment.is_native
        most = a.fold(Op.MAX, (dims.round_up(x.scratch, SCRATCH_ALIGNMENT) for x in kernels))
        if native and most != a.value(0):
            size = a.compute(Op.MULTIPLY_ADD, most, a.value(THREADS), a.value(0)).register
            exit = Exit(ExitKind.SCRATCH, operands=(size,))
            a.leave_unless(Op.IF_LESS, size, Register.SCRATCH_LIMIT, exit)
        arrays = tuple(
            (device, index, tuple(a[size] for size in self._plan.externals[index].shape))
            for device, index in segment.allocations
        )
        if arrays:
            a.leave(Exit(ExitKind.ALLOCATE, number, arrays))
        if not tasks:
            return
        by_python, after = Label(), Label()
        if native:
            phased = [(x.phases - 1) * (1 << 50) for x in kernels]
            effort = a.fold(Op.MULTIPLY_ADD, [*(x.effort for x in kernels), *phased])
            a.emit(Op.IF_LESS, by_python, Register.LONGEST, effort.register)
            for repeats, run in itertools.groupby(tasks, lambda x: isinstance(x, RepeatTask)):
                if not repeats:
                    self._run(list(_kernels_of(list(run))), most.register)
                for task in run if repeats else ():
                    assert isinstance(task, RepeatTask)
                    self._repeat(task, most.register)
            checks = {r.index for x in tasks for r in x.regions if r.space is Space.FAULTS}
            fault = self._rarely(Exit(ExitKind.FAULT, number))
            for index in sorted(checks):
                a.emit(Op.IF_UNEQUAL, fault, self._faults + 2 * index, a[0])
            a.jump(after)
        a.place(by_python)
        a.leave(Exit(ExitKind.TASKS, number, symbols))
        a.place(after)

    def _run(self, tasks: Sequence[KernelTask], scratch: int) -> None:
        table = self._a.table(task_table(tasks, self._slots, lambda _: 0))
        places = itertools.count(table + TaskHeader.FUNCTION, TaskHeader.WORDS)
        self._kernels += zip(places, (task.function for task in tasks), strict=False)
        self._a.emit(Op.RUN, table, len(tasks), scratch)

    def _repeat(self, task: RepeatTask, scratch: int) -> None:
        a, again, end = self._a, Label(), Label()
        a.emit(Op.MOVE, counter := a.symbols[str(ROUND)], a[0])
        a.emit(Op.IF_LESS, end, a[task.count], a[1])
        a.place(again)
        a.define([str(ROUND)])
        self._run(list(task.round(ROUND)), scratch)
        a.emit(Op.MULTIPLY_ADD, counter, counter, a[1], a[1])
        a.emit(Op.IF_LESS, again, counter, a[task.count])
        a.place(end)

    def _step(self, number: int, segment: Segment) -> None:
        a = self._a
        match step := segment.host:
            case HostTask():
                a.leave(Exit(ExitKind.HOST, number))
            case SizeRead():
                slot, offset = self._slots.of(step.source)
                for position, name in enumerate(step.symbols):
                    place = Register.BASES + slot, a[offset + 8 * position]
                    a.emit(Op.LOAD, a.symbols[name], *place)
            case Junction() if step.rejection:
                a.leave(Exit(ExitKind.REJECT, number))

    def _jump(self, number: int, jump: Jump) -> None:
        a, onward = self._a, Label()
        if jump.condition != 1:
            a.emit(Op.IF_LESS, onward, a[jump.condition], a[1])
        symbols = self._plan.segments[jump.target].symbols
        moves = [(a.symbols[x], a[size]) for x, size in zip(symbols, jump.sizes, strict=True)]
        for device, *pair in jump.swaps:
            if device == HOST:
                one, other = (
                    (Register.EXTERNALS + i, self._cells[i], self._cells[i] + 1) for i in pair
                )
                moves += zip((*one, *other), (*other, *one), strict=True)
        a.assign(moves)
        if elsewhere := tuple(swap for swap in jump.swaps if swap[0] != HOST):
            a.leave(Exit(ExitKind.SWAP, number, elsewhere))
        a.jump(self._starts[jump.target])
        a.place(onward)
