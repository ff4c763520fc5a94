"""Describes a plan's tasks."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from onnxjit.errors import printable
from onnxjit.frozen import frozen
from onnxjit.plan import dims, records
from onnxjit.plan.control import Junction
from onnxjit.plan.records import ControlFlowTask, FallbackTask, HostTask, Plan, SizeRead
from onnxjit.storage.bundle import Notice


class Stage(enum.StrEnum):
    """How far along the compiler a model is shown."""

    lowered = "lowered"
    simplified = "simplified"
    fused = "fused"
    plan = "plan"
    source = "source"


@frozen()
class Task:
    """One launch, copy or host task of a plan, as `explain()` shows it."""

    device: str
    """`"cpu"`, `"opencl:0"` and so on, or `"host"` for a node that could not be compiled."""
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
    notes: tuple[str, ...] = ()
    """Sentences on the work that the plan leaves out, and on the options that would save more."""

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
        totals += f" Copies: {copies}." * bool(copies)
        return "\n".join((table(head, rows, right=(0,)), totals, *map(printable, self.notes)))


def explanation_of(plan: Plan, names: Sequence[str], notices: Iterable[Notice] = ()) -> Explanation:
    """The host tasks among `notices` come last, if they lie in a body and not in the plan."""
    tasks = [describe(task, names, {}) for task in tasks_of(plan)]
    listed = {node for task in tasks if task.device == "host" for node in task.nodes}
    tasks += (
        Task("host", "reference", (x.node,), f"{x.operator}, in a body or branch: {x.reason}")
        for x in notices
        if x.node not in listed
    )
    return Explanation(tuple(tasks), plan.notes)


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


def tasks_of(plan: Plan) -> Iterator[records.Task | HostTask | SizeRead | Junction]:
    """All tasks of a plan, with their waits counted from the start of the plan."""
    start = 0
    for segment in plan.segments:
        for task in segment.tasks:
            yield dataclasses.replace(task, waits=tuple(start + at for at in task.waits))
        if segment.host:
            yield segment.host
        start += len(segment.tasks) + bool(segment.host)


def describe(
    task: records.Task | HostTask | SizeRead | Junction,
    devices: Sequence[str],
    sizes: Mapping[str, int],
) -> Task:
    """Describes one task. A size that depends on a symbol missing from `sizes` shows as `?`."""
    if isinstance(task, SizeRead):
        return Task("cpu", "read", (task.node,), "sizes that depend on data")
    if isinstance(task, Junction):
        return Task("cpu", task.engine, (task.node,), task.detail)
    if isinstance(task, FallbackTask):
        engine = task.operator.lower() if isinstance(task, ControlFlowTask) else "reference"
        return Task("host", engine, (task.node,), f"{task.operator}: {task.reason}")
    if isinstance(task, HostTask):
        nodes = (task.node,) if task.node else ()
        return Task("cpu", "edge", nodes, "Python's strings, lists or maps")
    parts = (x if isinstance(x, str) else dims.substitute(x, sizes) for x in task.detail)
    detail = "".join("?" if isinstance(part, dims.Expr) else str(part) for part in parts)
    return Task(devices[task.device], task.engine, task.nodes, detail, task.queue, task.waits)
