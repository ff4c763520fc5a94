"""Describes a plan's tasks."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from onnxjit.errors import printable
from onnxjit.frozen import frozen
from onnxjit.plan import dims, records
from onnxjit.plan.records import HostTask, Plan, ReferenceTask, SizeRead


@frozen()
class Task:
    """One launch, copy or host task of a plan, as `explain()` shows it."""

    device: str
    """`"cpu"`, `"opencl:0"` and so on, or `"host"` for a node that has no lowering."""
    engine: str
    nodes: tuple[str, ...]
    """The names of the ONNX nodes that it computes."""
    detail: str
    """A description for people: the task's sizes, or why it is a copy or a host task."""
    queue: int = 0
    """The index of the device's queue that runs the task."""
    waits: tuple[int, ...] = ()
    """The positions of the tasks on other queues that it waits for."""


@frozen()
class Explanation:
    """A plan's tasks, in an order in which they can run. It prints as a table."""

    tasks: tuple[Task, ...]

    def __repr__(self) -> str:
        fenced = any(task.waits for task in self.tasks)
        rows = [
            (
                str(index),
                task.device,
                *(str(task.queue), " ".join(map(str, task.waits))) * fenced,
                task.engine,
                task.detail,
                summary(task.nodes),
            )
            for index, task in enumerate(self.tasks)
        ]
        head = ("#", "device", *("queue", "waits") * fenced, "engine", "detail", "nodes")
        hosts = sum(task.device == "host" for task in self.tasks)
        copies = sum(task.engine in ("upload", "download") for task in self.tasks)
        totals = f"Kernels: {len(self.tasks) - hosts - copies}. Host tasks: {hosts}."
        return f"{table(head, rows, right=(0,))}\n{totals}{f' Copies: {copies}.' * bool(copies)}"


def explanation_of(plan: Plan, names: Sequence[str]) -> Explanation:
    return Explanation(tuple(describe(task, names, {}) for task in tasks_of(plan)))


def table(head: Sequence[str], rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Formats rows as plain text. The columns in `right` are right-aligned, and text is escaped."""
    cells = [list(map(printable, row)) for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    justify = [str.rjust if column in right else str.ljust for column in range(len(head))]
    return "\n".join(
        "  ".join(fit(cell, n) for fit, cell, n in zip(justify, row, widths, strict=True)).rstrip()
        for row in cells
    )


def summary(nodes: Sequence[str], most: int = 4) -> str:
    shown = (
        nodes if len(nodes) <= most else (*nodes[: most - 1], f"and {len(nodes) - most + 1} more")
    )
    return ", ".join(shown)


def tasks_of(plan: Plan) -> Iterator[records.Task | HostTask | SizeRead]:
    """All tasks of a plan, with their waits counted from the start of the plan."""
    start = 0
    for segment in plan.segments:
        for task in segment.tasks:
            yield dataclasses.replace(task, waits=tuple(start + at for at in task.waits))
        if segment.host:
            yield segment.host
        start += len(segment.tasks) + 1


def describe(
    task: records.Task | HostTask | SizeRead, devices: Sequence[str], sizes: Mapping[str, int]
) -> Task:
    """Describes one task. A size that depends on a symbol missing from `sizes` shows as `?`."""
    if isinstance(task, SizeRead):
        return Task("cpu", "read", (task.node,), "sizes that depend on data")
    if isinstance(task, ReferenceTask):
        return Task("host", "reference", (task.node,), f"{task.operator}: {task.reason}")
    if isinstance(task, HostTask):
        return Task("cpu", task.operator.lower(), (task.node,), "runs the plans of its bodies")
    parts = (x if isinstance(x, str) else dims.substitute(x, sizes) for x in task.detail)
    detail = "".join("?" if isinstance(part, dims.Expr) else str(part) for part in parts)
    return Task(devices[task.device], task.engine, task.nodes, detail, task.queue, task.waits)
