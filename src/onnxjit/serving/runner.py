"""The queue of one model, and the thread that takes batches from it."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxjit import stopping
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import Error
from onnxjit.plan import dims
from onnxjit.plan.records import ENTROPY, CallTask, Plan
from onnxjit.runtime.run import Run
from onnxjit.serving import batching
from onnxjit.serving.batching import Feed, Job, Outcome
from onnxjit.serving.metrics import ModelMetrics
from onnxjit.serving.rules import Rules

_IDLE_SECONDS = 60
_WARM_UP_SECONDS = 10

_STOPPING_SECONDS = 5
"""A run that goes on for so long after it was told to stop is stuck in a step that cannot."""

_BORROWED_SECONDS = 0.25
"""A run on the event loop that takes so long was misjudged. It starts again on the thread."""

Finish: TypeAlias = Callable[[Outcome], object]


class _Watch:
    """The `RunOptions` of a run, which stop it when it is no longer worth finishing."""

    def __init__(self, jobs: Sequence[Job], is_bounded: Callable[[], bool], seconds: float) -> None:
        self.start, self._jobs, self._is_bounded = time.monotonic(), jobs, is_bounded
        self._deadline = self.start + seconds

    @property
    def stop(self) -> float:
        """The time from which the run should stop. Unless shapes bound its time, the request of a
        client that has left may be what keeps the others of its batch waiting."""
        left = [job.abandoned for job in self._jobs if job.abandoned is not None]
        if left and (len(left) == len(self._jobs) or not self._is_bounded()):
            return max(left)
        return self._deadline

    @property
    def terminate(self) -> bool:
        return time.monotonic() >= self.stop


class Runner:
    """Runs one batch at a time, since a run has all of the session's threads."""

    def __init__(
        self, session: InferenceSession, names: list[str], rules: Rules, metrics: ModelMetrics
    ) -> None:
        self._session, self._names, self._rules, self._metrics = session, names, rules, metrics
        self._optional = {port.name for port in state_of(session).interface.overridable}
        self._jobs: dict[Job, Finish] = {}
        self._changed, self._has_thread, self._is_running = threading.Condition(), False, False
        self._watch: _Watch | None = None
        self._last: tuple[object, float] = (None, math.inf)
        """The shapes of the last feed that ran alone, and its seconds if shapes decide them."""

    def expected_seconds(self, feed: Feed) -> float:
        """How long a feed would take from now on, which is known only if nothing else is to run."""
        shapes, seconds = self._last
        is_known = not (self._jobs or self._is_running) and shapes == _shapes(feed)
        return seconds if is_known else math.inf

    def why_stuck(self) -> str | None:
        if watch := self._watch:
            now, most = time.monotonic(), self._rules.stuck_after_s
            if now - watch.stop > min(_STOPPING_SECONDS, most):
                return f"a run that nobody waits for has not stopped in {now - watch.stop:.0f} s"
            if now - watch.start > most:
                return f"one run has taken {now - watch.start:.0f} s so far"
        return None

    def run_here(self, job: Job) -> Outcome | None:
        """Runs a job on the caller's thread, past the queue, or gives up if it takes too long."""
        job.started = time.monotonic()
        outcome = batching.run_one(functools.partial(self._run, most=_BORROWED_SECONDS), job)
        is_late = time.monotonic() - job.started >= _BORROWED_SECONDS
        return None if is_late and isinstance(outcome, Exception) else outcome

    def submit(self, job: Job, finish: Finish) -> None:
        """The model's thread will call `finish`, unless the job is withdrawn or abandoned."""
        with self._changed:
            if not self._has_thread:
                threading.Thread(target=self._work, name="onnxjit-serve", daemon=True).start()
                self._has_thread = True
            self._jobs[job] = finish
            self._changed.notify()

    def withdraw(self, job: Job) -> bool:
        """Takes a job out of the queue, and returns whether it was still waiting there."""
        with self._changed:
            return self._jobs.pop(job, None) is not None

    def abandon(self, job: Job) -> None:
        """Ends the work for a job, wherever that has got to."""
        job.abandoned = time.monotonic()
        self.withdraw(job)

    def _work(self) -> None:
        while batch := self._next_batch():
            self._answer(batch)
            del batch

    def _next_batch(self) -> dict[Job, Finish]:
        """It is empty when the thread should end, as an idle one would keep the model alive."""
        most, wait = self._rules.max_batch, self._rules.batch_wait_ms / 1e3
        with self._changed:
            self._is_running = False
            while self._changed.wait_for(lambda: self._jobs, _IDLE_SECONDS):
                left = next(iter(self._jobs)).arrival + wait - time.monotonic()
                self._changed.wait_for(lambda: len(self._jobs) >= most, left)
                if self._jobs:
                    self._is_running = True
                    return {job: self._jobs.pop(job) for job in list(self._jobs)[:most]}
            self._has_thread = False
            return {}

    def _answer(self, batch: dict[Job, Finish]) -> None:
        for job, outcome in batching.run_all(self._run, list(batch), self._optional):
            with contextlib.suppress(RuntimeError):  # its event loop has been closed
                batch[job](outcome)

    def _run(self, jobs: Sequence[Job], feed: Feed, most: float = math.inf) -> list[Any]:
        self._watch = watch = _Watch(jobs, self._is_bounded, most)
        self._last = None, math.inf
        for job in jobs:
            job.started = watch.start
        try:
            results = self._session.run(self._names, feed, watch)
        finally:
            self._watch = None
        self._metrics.ran(len(jobs), seconds := time.monotonic() - watch.start)
        for job in jobs:
            job.seconds, job.batch_size = seconds, len(jobs)
        executable = state_of(self._session).variants.latest
        if self._rules.max_batch == 1 and executable and _takes_time_by_shapes(executable.plan):
            self._last = _shapes(feed), seconds
        return results

    def _is_bounded(self) -> bool:
        return all(_takes_time_by_shapes(x.plan) for x in state_of(self._session).variants.loaded)


def _shapes(feed: Feed) -> object:
    return [(name, x.shape) for name, x in feed.items()]


def _takes_time_by_shapes(plan: Plan) -> bool:
    """Whether no value can make a run compile, loop, or call the user's code."""
    if len(plan.segments) > 1 or plan.segments[0].host or plan.fixed or plan.functions:
        return False
    return CallTask not in map(type, plan.segments[0].tasks)


def warm_up(session: InferenceSession) -> None:
    """Runs the plan on zeros of its likely shapes, which brings in its weights and starts its
    threads. Nothing is compiled for that feed, and the model may well refuse it."""
    variants, flag = state_of(session).variants, stopping.Flag(None)
    if not (executable := variants.latest) or ENTROPY in executable.plan.inputs:
        return  # a seeded model's first answer would no longer be its first
    feed = {}
    for name, index in executable.plan.inputs.items():
        dtype = (tensor := executable.plan.externals[index]).dtype or np.dtype(object)
        feed[name] = np.full(tuple(map(dims.hint, tensor.shape)), "" if dtype == "O" else 0, dtype)
    (timer := threading.Timer(_WARM_UP_SECONDS, setattr, (flag, "cancelled", True))).start()
    resources = variants.pool.take()
    try:
        with contextlib.suppress(Error), stopping.watching(flag):
            executable.run(Run(feed), resources)
    finally:
        timer.cancel()
        variants.pool.idle.append(resources)
