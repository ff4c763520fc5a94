"""The queue of one model, and the thread that takes batches from it."""

from __future__ import annotations

import contextlib
import threading
import time
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from onnxjit import stopping
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import Error
from onnxjit.plan import dims
from onnxjit.plan.records import ENTROPY
from onnxjit.runtime.run import Run
from onnxjit.serving import batching
from onnxjit.serving.metrics import Metrics
from onnxjit.serving.rules import Rules

_IDLE_SECONDS = 60
_WARM_UP_SECONDS = 10


class _Job(NamedTuple):
    feed: batching.Feed
    arrival: float


class Runner:
    """Runs one batch at a time, since a run has all of the session's threads."""

    def __init__(
        self, session: InferenceSession, names: list[str], rules: Rules, metrics: Metrics
    ) -> None:
        self._session, self._names, self._rules = session, names, rules
        watched = metrics.waits, metrics.batches, metrics.runs
        self._waits, self._batches, self._runs = (x.labels(rules.name) for x in watched)
        self._jobs: dict[Future[list[Any]], _Job] = {}
        self._changed, self._has_thread = threading.Condition(), False

    def submit(self, feed: batching.Feed) -> Future[list[Any]]:
        with self._changed:
            if not self._has_thread:
                threading.Thread(target=self._work, name="onnxjit-serve", daemon=True).start()
                self._has_thread = True
            self._jobs[future := Future[list[Any]]()] = _Job(feed, time.monotonic())
            self._changed.notify()
        return future

    def withdraw(self, future: Future[list[Any]]) -> bool:
        """Takes a request out of the queue, and returns whether it was still waiting there."""
        with self._changed:
            return self._jobs.pop(future, None) is not None

    def _work(self) -> None:
        while batch := self._next_batch():
            self._run(batch)
            del batch

    def _next_batch(self) -> dict[Future[list[Any]], _Job]:
        """It is empty when the thread should end, as an idle one would keep the model alive."""
        most, wait = self._rules.max_batch, self._rules.batch_wait_ms / 1e3
        with self._changed:
            while self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                left = next(iter(self._jobs.values())).arrival + wait - time.monotonic()
                self._changed.wait_for(lambda: len(self._jobs) >= most, left)
                taken = {future: self._jobs.pop(future) for future in list(self._jobs)[:most]}
                if batch := {
                    x: job for x, job in taken.items() if x.set_running_or_notify_cancel()
                }:
                    return batch
            self._has_thread = False
            return {}

    def _run(self, batch: dict[Future[list[Any]], _Job]) -> None:
        start, feeds = time.monotonic(), [job.feed for job in batch.values()]
        outcomes: list[Any]
        try:
            outcomes = batching.run_all(self._session, self._names, feeds)
        except Exception as error:  # such as no memory to join the feeds
            outcomes = [error] * len(batch)
        self._runs.observe(time.monotonic() - start)
        self._batches.observe(len(batch))
        for (future, job), outcome in zip(batch.items(), outcomes, strict=True):
            self._waits.observe(start - job.arrival)
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)


def warm_up(session: InferenceSession) -> None:
    """Runs the plan on zeros of its likely shapes, which brings in its weights and starts its
    threads. Nothing is compiled for that feed, and the model may well refuse it."""
    variants, flag = state_of(session).variants, stopping.Flag(None)
    if not (executable := variants.latest) or ENTROPY in executable.plan.inputs:
        return  # a seeded model's first answer would no longer be its first
    inputs = {name: executable.plan.externals[i] for name, i in executable.plan.inputs.items()}
    feed = {
        name: np.full(
            tuple(map(dims.hint, x.shape)),
            0 if x.dtype and x.dtype != object else "",
            x.dtype or object,
        )
        for name, x in inputs.items()
    }
    (timer := threading.Timer(_WARM_UP_SECONDS, setattr, (flag, "cancelled", True))).start()
    resources = variants.pool.take()
    try:
        with contextlib.suppress(Error), stopping.watching(flag):
            executable.run(Run(feed), resources)
    finally:
        timer.cancel()
        variants.pool.idle.append(resources)
