"""Describes a plan's tasks."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnxjit.errors import printable
from onnxjit.plan import dims
from onnxjit.plan.records import HostTask, KernelTask, Plan


@dataclass(frozen=True)
class Task:
    device: str
    """`"cpu"`, or `"host"` for a node that runs in Python."""
    engine: str
    nodes: tuple[str, ...]
    """The names of the ONNX nodes that it computes."""
    detail: str
    """For people to read: sizes, or why it is a copy or a host task."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """A plan's tasks in the order that they run. It prints as a table."""

    tasks: tuple[Task, ...]

    def __repr__(self) -> str:
        rows = [
            (str(index), task.device, task.engine, task.detail, summary(task.nodes))
            for index, task in enumerate(self.tasks)
        ]
        hosts = sum(task.device == "host" for task in self.tasks)
        text = table(("#", "device", "engine", "detail", "nodes"), rows, right=(0,))
        return f"{text}\nKernels: {len(self.tasks) - hosts}. Host tasks: {hosts}."


def table(head: Sequence[str], rows: Iterable[Sequence[str]], right: Container[int] = ()) -> str:
    """Plain columns, those in `right` aligned so. Control characters are escaped."""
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


def tasks_of(plan: Plan) -> Iterator[KernelTask | HostTask]:
    for segment in plan.segments:
        yield from segment.kernels
        if segment.host:
            yield segment.host


def describe(task: KernelTask | HostTask, device: str, sizes: Mapping[str, int]) -> Task:
    """A size that depends on symbols missing from `sizes` shows as a question mark."""
    if isinstance(task, HostTask):
        return Task("host", "reference", (task.node,), f"{task.operator}: {task.reason}")
    parts = (x if isinstance(x, str) else dims.substitute(x, sizes) for x in task.detail)
    detail = "".join("?" if isinstance(part, dims.Expr) else str(part) for part in parts)
    return Task(device, task.engine, task.nodes, detail)
