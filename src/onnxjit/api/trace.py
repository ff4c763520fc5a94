"""Lays timed tasks out on their queues, and writes them in Chrome's trace format.

Only the durations of tasks are measured. Each is drawn from when its queue and its fences let it
start.
"""

from __future__ import annotations

import json
import os
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from onnxjit.api.explain import Task, describe, tasks_of
from onnxjit.files import saving
from onnxjit.runtime.executable import Executable
from onnxjit.runtime.run import Run

_MOST_SPANS = 1_000_000
_WHOLE = ("read", "reference", "edge", "if", "loop", "scan")
"""The engines of tasks that wait for every queue, and that every queue waits for."""


class TimedTask(NamedTuple):
    """A task with its start and its duration, in seconds."""

    task: Task
    start: float
    seconds: float

    @property
    def end(self) -> float:
        return self.start + self.seconds

    @property
    def lane(self) -> str:
        return f"{self.task.device}, queue {self.task.queue}"


def lay_out(timed: Iterable[tuple[Task, float]], start: float = 0) -> list[TimedTask]:
    spans: list[TimedTask] = []
    free: dict[tuple[str, int], float] = {}
    for task, seconds in timed:
        lane, whole = (task.device, task.queue), task.engine in _WHOLE
        after = free.values() if whole else [free.get(lane, 0), *(spans[i].end for i in task.waits)]
        spans.append(TimedTask(task, max([start, *after]), seconds))
        free[lane] = spans[-1].end
        start = spans[-1].end if whole else start
    return spans


def _events(runs: Sequence[Sequence[TimedTask]]) -> Iterator[dict[str, Any]]:
    lanes = {lane: n for n, lane in enumerate(sorted({x.lane for spans in runs for x in spans}))}
    for lane, number in lanes.items():
        yield {"ph": "M", "name": "thread_name", "pid": 0, "tid": number, "args": {"name": lane}}
    fences = 0

    def at(span: TimedTask, seconds: float) -> dict[str, Any]:
        return {"pid": 0, "tid": lanes[span.lane], "ts": round(seconds * 1e6, 3)}

    for spans in runs:
        for span in spans:
            task, length = span.task, round(span.seconds * 1e6, 3)
            about = {"nodes": task.nodes, "detail": task.detail, "waits": task.waits}
            event = {"ph": "X", "cat": "Node", "name": task.engine, "dur": length, "args": about}
            yield event | at(span, span.start)
            for awaited in (spans[position] for position in task.waits):
                fence = {"cat": "fence", "name": "fence", "id": (fences := fences + 1)}
                yield fence | {"ph": "s"} | at(awaited, awaited.start)
                yield fence | {"ph": "f", "bp": "e"} | at(span, span.start)


def write(path: Path, runs: Sequence[Sequence[TimedTask]]) -> None:
    write_text(path, json.dumps(list(_events(runs))))


def write_text(path: Path, text: str) -> None:
    with saving("the profile", path) as file:
        file.write(text.encode(errors="replace"))


class Recorder:
    """Collects a session's runs under `enable_profiling`."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._origin = os.path.abspath(f"{prefix}_")[:-1], time.perf_counter()
        self._runs: list[list[TimedTask]] = []
        self._count, self._lock = 0, threading.Lock()

    def add(self, run: Run, executable: Executable, devices: Sequence[str], start: float) -> None:
        if run.times and self._count < _MOST_SPANS:
            sizes = executable.sizes(run)
            tasks = (describe(task, devices, sizes) for task in tasks_of(executable.plan))
            spans = lay_out(zip(tasks, run.times, strict=True), start - self._origin)
            with self._lock:
                self._runs.append(spans)
                self._count += len(spans)

    def finish(self) -> str:
        stamp = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.urandom(3).hex()}"
        with self._lock:
            write(Path(path := f"{self._prefix}_{stamp}.json"), self._runs)
        return path
