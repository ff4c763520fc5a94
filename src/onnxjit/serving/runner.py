"""The queue of one model, and the thread that takes batches from it."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from onnxjit import stopping
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import Error
from onnxjit.plan import dims
from onnxjit.plan.records import ENTROPY, CallTask, Plan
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
        self._changed, self._has_thread, self._is_running = threading.Condition(), False, False
        self._last: tuple[object, float] = (None, math.inf)
        """The shapes of the last feed that ran alone, and its seconds if shapes decide them."""

    def expected_seconds(self, feed: batching.Feed) -> float:
        """How long a feed would take from now on, which is known only if nothing else is to run."""
        shapes, seconds = self._last
        is_known = not (self._jobs or self._is_running) and shapes == _shapes(feed)
        return seconds if is_known else math.inf

    def run_here(self, feed: batching.Feed) -> list[Any]:
        """Runs a feed on the caller's thread, past the queue."""
        self._waits.observe(0)
        if isinstance(outcome := self._outcomes([feed])[0], Exception):
            raise outcome
        return outcome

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
            self._is_running = False
            while self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                left = next(iter(self._jobs.values())).arrival + wait - time.monotonic()
                self._changed.wait_for(lambda: len(self._jobs) >= most, left)
                self._is_running = True
                taken = {future: self._jobs.pop(future) for future in list(self._jobs)[:most]}
                if batch := {
                    x: job for x, job in taken.items() if x.set_running_or_notify_cancel()
                }:
                    return batch
                self._is_running = False
            self._has_thread = False
            return {}

    def _run(self, batch: dict[Future[list[Any]], _Job]) -> None:
        for job in batch.values():
            self._waits.observe(time.monotonic() - job.arrival)
        outcomes = self._outcomes([job.feed for job in batch.values()])
        for future, outcome in zip(batch, outcomes, strict=True):
            if isinstance(outcome, Exception):
                future.set_exception(outcome)
            else:
                future.set_result(outcome)

    def _outcomes(self, feeds: list[batching.Feed]) -> Sequence[list[Any] | Exception]:
        start = time.monotonic()
        try:
            outcomes = batching.run_all(self._session, self._names, feeds)
        except Exception as error:  # such as no memory to join the feeds
            return [error] * len(feeds)
        self._runs.observe(seconds := time.monotonic() - start)
        self._batches.observe(len(feeds))
        executable = state_of(self._session).variants.latest
        is_good = self._rules.max_batch == 1 and not isinstance(outcomes[0], Exception)
        is_steady = is_good and executable and _takes_time_by_shapes(executable.plan)
        self._last = _shapes(feeds[0]), seconds if is_steady else math.inf
        return outcomes


def _shapes(feed: batching.Feed) -> object:
    return [(name, x.shape) for name, x in feed.items()]


def _takes_time_by_shapes(plan: Plan) -> bool:
    """Whether no value can make a run compile, loop, or call the user's code."""
    if len(plan.segments) > 1 or plan.fixed or plan.functions:
        return False
    return CallTask not in map(type, plan.segments[0].tasks)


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
