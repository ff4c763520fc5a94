"""Fits a segment's tasks to the queues that exist, and cuts them into what is submitted at once."""

from __future__ import annotations

import dataclasses
import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from onnxjit.errors import InvalidGraph
from onnxjit.plan.fences import find_race, predecessors, uses
from onnxjit.plan.records import HOST, CopyTask, Task
from onnxjit.runtime.resources import SessionDevice


@dataclass(eq=False, repr=False)
class Batch:
    """Consecutive tasks of one kind on one queue.

    Only the first waits, and only the last is awaited.
    """

    tasks: list[Task] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    waits: list[Batch] = field(default_factory=list)


def fit(tasks: Sequence[Task], devices: Sequence[SessionDevice]) -> list[Task]:
    """Moves the tasks onto queues that exist, and checks them for races."""
    fitted = []
    for position, task in enumerate(tasks):
        device, label = devices[task.device], f"Task {position} ({task.engine}) of the plan"
        if device.queues == 1:
            task = dataclasses.replace(task, queue=0) if task.queue else task
        elif not 0 <= task.queue < device.queues:
            raise InvalidGraph(
                f"{label} names queue {task.queue} of {device.backend.name}, which has only "
                f"the queues 0 to {device.queues - 1}."
            )
        if not all(0 <= earlier < position for earlier in task.waits):
            raise InvalidGraph(f"{label} waits for a task that does not come before it.")
        fitted.append(task)
    if len({task.lane for task in fitted}) > 1 and (race := find_race(fitted)):
        raise InvalidGraph("Tasks {} and {} of the plan race: no fence orders them.".format(*race))
    return fitted


def _kind(task: Task) -> object:
    return type(task), isinstance(task, CopyTask) and task.upward


def cut(tasks: Sequence[Task], devices: Sequence[SessionDevice]) -> list[Batch]:
    """The batches in the order in which to submit them."""
    if len({task.lane for task in tasks}) == 1 and tasks[0].device != HOST:
        return _with_kernels_together(tasks)
    waits = [[w for w in task.waits if tasks[w].lane != task.lane] for task in tasks]
    awaited = {earlier for own in waits for earlier in own}
    batches: list[Batch] = []
    home: list[Batch] = []
    tails: dict[Hashable, Batch] = {}
    needs: dict[Batch, set[Batch]] = {}
    for position, task in enumerate(tasks):
        batch = tail = tails.get(task.lane)
        if (
            batch is None
            or waits[position]
            or batch.positions[-1] in awaited
            or _kind(batch.tasks[0]) != _kind(task)
        ):
            batch = tails[task.lane] = Batch(waits=[home[w] for w in waits[position]])
            batches.append(batch)
            needs[batch] = {*batch.waits, *filter(None, [tail])}
        batch.tasks.append(task)
        batch.positions.append(position)
        home.append(batch)

    # The caller does the host's share itself, so the devices get all that they can have before.
    def urgency(batch: Batch) -> tuple[bool, int]:
        return _blocks(batch.tasks[0], devices), batch.positions[0]

    followers = defaultdict(list)
    for batch in batches:
        for earlier in needs[batch]:
            followers[earlier].append(batch)
    ready, order = sorted(urgency(batch) for batch in batches if not needs[batch]), []
    while ready:
        order.append(batch := home[heapq.heappop(ready)[1]])
        for follower in followers[batch]:
            needs[follower].remove(batch)
            if not needs[follower]:
                heapq.heappush(ready, urgency(follower))
    return order


def _with_kernels_together(tasks: Sequence[Task]) -> list[Batch]:
    """The batches of a single queue. Where no other task is in their way, uploads go first and
    downloads last, so that the kernels between them are submitted at once."""
    earlier = list(predecessors(map(uses, tasks)))
    followed = set[int]().union(*earlier)

    def stage(position: int) -> int:
        if not isinstance(task := tasks[position], CopyTask):
            return 0
        return -(not earlier[position]) if task.upward else position not in followed

    order = sorted(range(len(tasks)), key=stage)
    runs = (list(run) for _, run in itertools.groupby(order, lambda x: _kind(tasks[x])))
    return [Batch([tasks[position] for position in run], run) for run in runs]


def _blocks(task: Task, devices: Sequence[SessionDevice]) -> bool:
    if isinstance(task, CopyTask):
        return not task.upward
    return task.lane == (HOST, 0)
