"""Runs the feeds of several requests as one, and gives each its own rows or its own error."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.plan.interface import Interface
from onnxjit.plan.records import Array

Feed: TypeAlias = Mapping[str, Array]
Outcome: TypeAlias = list[Any] | Exception


@dataclass(eq=False)
class Job:
    """A request, as the model's queue knows it. Its times are those of `time.monotonic`."""

    feed: Feed
    arrival: float
    abandoned: float | None = None
    """When it was no longer waited for."""
    started: float = 0
    seconds: float = 0
    """The time of the run that answered it."""
    batch_size: int = 1
    """The requests in that run."""


RunFor: TypeAlias = Callable[[Sequence[Job], Feed], list[Any]]
"""Runs a feed on behalf of some jobs. It may fail because one of them has been abandoned."""


def check_can_batch(interface: Interface) -> None:
    for port in (*interface.inputs, *interface.outputs):
        if not port.type.startswith("tensor") or port.shape is None:
            continue
        if not port.shape or isinstance(port.shape[0], int):
            raise InvalidArgument(
                f"Requests cannot be batched, because {port.name!r} has the shape "
                f"{list(port.shape)}. Every input and output needs an open first axis."
            )


def run_all(
    run: RunFor, jobs: Sequence[Job], optional: Collection[str]
) -> Iterator[tuple[Job, Outcome]]:
    """Runs several jobs. Only those that differ in nothing but their first axis are joined, and
    that feed no `optional` input. One that has been abandoned may get no outcome."""
    groups: dict[object, list[Job]] = {}
    for job in jobs:
        joins = len(jobs) > 1 and _rows(job.feed) and job.feed.keys().isdisjoint(optional)
        form = joins and frozenset((name, x.dtype, x.shape[1:]) for name, x in job.feed.items())
        groups.setdefault(form or job, []).append(job)
    for group in groups.values():
        yield from _run_group(run, group)


def _rows(feed: Feed) -> int:
    """The number of rows in a feed, or 0 unless all its inputs have the same number."""
    counts = {len(x) if x.ndim else 0 for x in feed.values()}
    return counts.pop() if len(counts) == 1 else 0


def _has_rows(result: Any, count: int) -> bool:
    if isinstance(result, list):  # a classifier's, with a map for each row
        return len(result) == count and isinstance(result[0], dict)
    return isinstance(result, np.ndarray) and result.shape[:1] == (count,)


def _run_group(run: RunFor, jobs: list[Job]) -> Iterator[tuple[Job, Outcome]]:
    while len(jobs := [job for job in jobs if job.abandoned is None]) > 1:
        if (outcomes := _run_joined(run, jobs)) is not None:
            yield from zip(jobs, outcomes, strict=True)
            return
        if all(job.abandoned is None for job in jobs):
            break  # each now runs alone, which shows whose error it is
    for job in jobs:
        if job.abandoned is None:
            yield job, run_one(run, job)


def _run_joined(run: RunFor, jobs: list[Job]) -> list[list[Any]] | None:
    ends = np.cumsum([_rows(job.feed) for job in jobs])
    with contextlib.suppress(Exception):
        joined = {name: np.concatenate([job.feed[name] for job in jobs]) for name in jobs[0].feed}
        results = run(jobs, joined)
        if all(_has_rows(y, ends[-1]) for y in results):
            return [[y[a:b] for y in results] for a, b in itertools.pairwise((0, *ends))]
    return None


def run_one(run: RunFor, job: Job) -> Outcome:
    try:
        return run([job], job.feed)
    except Exception as error:  # the request's own task raises it
        return error
