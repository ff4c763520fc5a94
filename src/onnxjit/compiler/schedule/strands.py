"""Finds the strands of a `repeat`, and lays out the task that runs each on a thread of its own.

A short round gains nothing from being shared among threads, which would wait for each other after
every kernel. `kernels/cpu/strands.py` has the task's kernel. Longer rounds are ordinary tasks.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxjit.compiler.kernels.launch import is_positive
from onnxjit.compiler.problems import Problem, Work, buffers_read, buffers_written
from onnxjit.compiler.schedule.task_table import arguments_of, header
from onnxjit.compiler.walk import postorder
from onnxjit.devices.cpu.abi import EFFORT_PER_PIECE, LEAST_EFFORT, LINE, Call, TaskHeader
from onnxjit.devices.cpu.program import BaseSlots
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import ROUND, THREADS, KernelTask, RepeatTask

ROUNDS = 256
"""The rounds of one such task, after which a run can be stopped. The number must be even."""

SHARED_ROUNDS = 8
"""The rounds in one table of tasks that threads share. Workers join and leave once for each."""

_SHORT = 4 * LEAST_EFFORT // 3
"""The effort of a round below which sharing it saves less than the waits cost. Several strands
wait in turn."""


def strands_of(steps: Sequence[Work]) -> list[int]:
    """For each step of a round, the position of the first step of its strand."""
    read = [set(buffers_read(x)) for x in steps]
    written = [buffers_written(x) if isinstance(x, Problem) else set() for x in steps]

    def neighbours(i: int) -> list[int]:
        return [j for j in range(len(steps)) if read[i] & written[j] or written[i] & read[j]]

    firsts: dict[int, int] = {}
    for step in range(len(steps)):
        if step not in firsts:
            firsts.update(dict.fromkeys(postorder([step], neighbours), step))
    return [firsts[step] for step in range(len(steps))]


def _by_strand(task: RepeatTask, number: Dim) -> list[list[KernelTask]]:
    kernels = list(zip(task.round(number), task.strands, strict=True))
    return [[x for x, own in kernels if own == strand] for strand in sorted(set(task.strands))]


def excess(task: RepeatTask) -> Dim:
    """A dim that is positive where threads should share each round, and not each take a strand."""
    efforts = [sum(x.effort for x in strand) for strand in _by_strand(task, 0)]
    longest = functools.reduce(dims.maximum, efforts)
    idle = dims.minimum(longest - _SHORT * len(efforts), THREADS - len(efforts))
    return dims.maximum(idle, longest - EFFORT_PER_PIECE // ROUNDS)


def shared_rounds(task: RepeatTask) -> Iterator[KernelTask]:
    """The kernels of the rounds from `ROUND * SHARED_ROUNDS` on. Past the last they are empty."""
    for number in range(SHARED_ROUNDS):
        is_due = is_positive(task.count - (own := ROUND * SHARED_ROUNDS + number))
        for kernel in task.round(own):
            yield replace(kernel, items=kernel.items * is_due)


def strands_table(task: RepeatTask, slots: BaseSlots) -> tuple[list[Dim], dict[int, str]]:
    """The words of the task for `ROUNDS` rounds from `ROUND * ROUNDS` on, and the function that
    each of some words must hold."""
    rounds = dims.minimum(task.count - ROUND * ROUNDS, ROUNDS)
    strands = list(zip(*(_by_strand(task, ROUND * ROUNDS + n) for n in range(4)), strict=True))
    words: list[Dim] = [0] * (2 * len(strands))
    functions = {TaskHeader.FUNCTION: task.function}
    for index, (even, odd, *later) in enumerate(strands):
        words += [0] * LINE  # each thread writes to its own calls
        first = len(words)
        words[2 * index : 2 * index + 2] = rounds * len(even), first
        pairs = list(zip((*even, *odd), (*later[0], *later[1]), strict=True))
        for number, (now, then) in enumerate(pairs, 1):
            start, call = len(words), _call(now, then, slots)
            call[Call.NEXT] = first if number == len(pairs) else start + len(call)
            functions[TaskHeader.WORDS + start + Call.FUNCTION] = now.function
            words += call
    effort = rounds * sum(kernel.effort for kernel, _ in task.kernels)
    return [*header(TaskHeader.WORDS, len(strands), effort), *words, *[0] * LINE], functions


def _call(now: KernelTask, then: KernelTask, slots: BaseSlots) -> list[Dim]:
    """The `Call` of a kernel, which two rounds later has become `then`."""
    arguments = arguments_of(now, slots)
    steps = (b - a for a, b in zip(arguments, arguments_of(then, slots), strict=True))
    moves = [word for at, step in enumerate(steps) if step != 0 for word in (at, step)]
    head: dict[int, Dim] = {
        Call.ITEMS: now.items,
        Call.MOVES: len(moves) // 2,
        Call.ARGUMENTS: Call.WORDS + len(moves),
    }
    return [*(head.get(word, 0) for word in range(Call.WORDS)), *moves, *arguments]
