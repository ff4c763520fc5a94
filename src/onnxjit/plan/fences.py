"""Orders the tasks of different queues, and checks such an order by another method.

A reader waits for the last write. A writer waits for that and for all reads since. A slot of the
arena counts as one piece of memory whatever it holds, so reuse is ordered too, at any shape.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from onnxjit.plan.records import Space, Task

MemoryUse = tuple[Hashable, bool]
"""A piece of memory, and whether a task writes it."""


def uses(task: Task) -> list[MemoryUse]:
    changing = (Space.ARENA, Space.EXTERNAL)
    return [(region.home, region.written) for region in task.regions if region.space in changing]


def predecessors(every: Iterable[Sequence[MemoryUse]]) -> Iterator[set[int]]:
    """Given the uses of each task, the positions of the tasks that it must directly follow."""
    writer: dict[Hashable, int] = {}
    readers: dict[Hashable, list[int]] = defaultdict(list)
    for position, own in enumerate(every):
        before = {writer[home] for home, _ in own if home in writer}
        for home, written in own:
            if written:
                before.update(readers.pop(home, ()))
                writer[home] = position
            else:
                readers[home].append(position)
        yield before - {position}


def with_waits(tasks: Sequence[Task]) -> tuple[Task, ...]:
    """The tasks with the fewest waits that order them: none that others imply."""
    result = []
    clocks: list[
        dict[Hashable, int]
    ] = []  # for each task, the latest on each queue that it follows
    latest: dict[Hashable, dict[Hashable, int]] = {}
    for position, before in enumerate(predecessors(map(uses, tasks))):
        task, waits = tasks[position], []
        clock = latest.get(task.lane, {}) | {task.lane: position}
        for earlier in sorted(before, reverse=True):  # only a later task can imply an earlier one
            if clock.get(tasks[earlier].lane, -1) < earlier:
                waits.append(earlier)
                for lane, reached in clocks[earlier].items():
                    clock[lane] = max(clock.get(lane, -1), reached)
        clocks.append(clock)
        latest[task.lane] = clock
        result.append(dataclasses.replace(task, waits=tuple(waits)) if waits else task)
    return tuple(result)


def find_race(tasks: Sequence[Task]) -> tuple[int, int] | None:
    """Two tasks that conflict, and that nothing orders. Sets of tasks are bits of an integer."""
    follows: list[int] = []
    tails: dict[Hashable, int] = defaultdict(int)
    touched: dict[Hashable, int] = defaultdict(int)
    changed: dict[Hashable, int] = defaultdict(int)
    for position, task in enumerate(tasks):
        own = 1 << position
        ordered = tails[task.lane] | own
        for earlier in task.waits:
            ordered |= follows[earlier]
        follows.append(ordered)
        tails[task.lane] = ordered
        for home, written in uses(task):
            if loose := (touched if written else changed)[home] & ~ordered:
                return loose.bit_length() - 1, position
            touched[home] |= own
            changed[home] |= own * written
    return None
