"""Runs the steps of all requests to one model, in the threads of their readers."""

from __future__ import annotations

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from onnxjit.errors import InvalidCall
from onnxjit.generation.scheduling.batch import Batch
from onnxjit.generation.scheduling.caches import Caches
from onnxjit.generation.scheduling.request import Request, Writes
from onnxjit.generation.writing.writer import Piece


class Census(NamedTuple):
    running: int
    """The requests that hold a cache."""
    waiting: int
    held_bytes: int


class Scheduler:
    """It starts no thread. A reader who needs a piece runs the next step for everybody, and those
    who come meanwhile wait for the end of that step."""

    def __init__(self, caches: Caches, most_sequences: int) -> None:
        self._caches, self._batch = caches, Batch(caches, most_sequences)
        self._is_stopped = False
        self._reset_locks()
        _schedulers.add(self)

    def _reset_locks(self) -> None:
        self._turn = threading.RLock()
        self.busy_since: float | None = None
        """The `time.monotonic()` at which the step under way began."""
        self._step_end = threading.Lock()
        """Each step holds a lock of its own, so the next step cannot overtake those who wait."""
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()

    def submit(self, prompt: Sequence[int], writer: Writes, scope: Hashable = None) -> Stream:
        """Nothing runs until the stream is read or watched. Only requests of one scope share
        their prefixes."""
        hash(scope)  # so that a wrong one fails here, and not in somebody else's step
        return Stream(self, Request(prompt, writer, scope))

    def step(self) -> bool:
        """Runs a step, or waits for the one that is running. False means that none was wanted."""
        with (end := threading.Lock()):
            try:
                if self._turn.acquire(blocking=False):
                    return self._step(end)
            finally:
                # Ctrl-C may come before any flag could tell that the turn is ours. The lock knows.
                try:  # noqa: SIM105
                    self._turn.release()
                except RuntimeError:
                    pass
        with self._step_end:
            return True

    def _step(self, end: threading.Lock) -> bool:
        if self.busy_since is not None:
            raise InvalidCall("A generator cannot be read from inside one of its own steps.")
        try:
            self.busy_since, self._step_end = time.monotonic(), end
            return self._batch.step()
        finally:
            self.busy_since = None

    def run(self) -> None:
        """Runs steps for the streams that are watched, and sleeps in between, until `stop`."""
        while not self._is_stopped:
            try:
                if not self.step():
                    self._bell.get()
            except Exception as error:  # no reader is here to get it, and none must wait for ever
                for request in self._batch.requests[:]:
                    request.fail(error)
                    request.notify()

    def stop(self) -> None:
        self._is_stopped = True
        self.wake()

    def wake(self) -> None:
        """Tells `run` that a request has changed. It takes no lock, so a finalizer may call it."""
        if self._bell.empty():
            self._bell.put(None)

    def want(self, request: Request) -> None:
        if request not in self._batch.requests:
            self._batch.requests.append(request)
        request.is_wanted = True

    def observe(self, on_step: Callable[[int, float], object]) -> None:
        """Has each run of the model report its count of sequences and its seconds."""
        self._batch.on_step = on_step

    def census(self) -> Census:
        live = [x for x in self._batch.requests[:] if not x.has_ended]
        running = sum(x.hold is not None for x in live)
        return Census(running, len(live) - running, self._caches.held_bytes())

    def after_fork(self) -> None:
        """The other threads are gone, so their requests rest unless this one reads them."""
        self._reset_locks()
        for request in self._batch.requests:
            request.is_wanted = False


class Stream:
    """The pieces of one request. It has one reader at a time, and any thread may close it."""

    def __init__(self, scheduler: Scheduler, request: Request) -> None:
        self._scheduler, self._request = scheduler, request

    @property
    def cached_tokens(self) -> int:
        """How many tokens of the prompt were not read again. It is known with the first piece."""
        return self._request.cached_tokens or 0

    def __iter__(self) -> Stream:
        return self

    def __next__(self) -> Piece:
        request = self._request
        try:
            while request.taken == len(request.pieces) and not request.has_ended:
                if not request.is_wanted:
                    self._scheduler.want(request)
                self._scheduler.step()
        except BaseException:
            request.is_wanted = False  # so that others do not go on reading its prompt
            raise
        if request.is_closed or request.taken == len(request.pieces):
            self._raise_error()
            raise StopIteration
        request.taken += 1
        return request.pieces[request.taken - 1]

    def watch(self, callback: Callable[[], object]) -> None:
        """Starts the request. Each step that leaves something to `take` calls back."""
        self._request.watcher = callback
        self._scheduler.want(self._request)
        self._scheduler.wake()

    def mute(self, is_muted: bool) -> None:
        """A muted stream calls back only at its end, and does not pause for its reader."""
        self._request.is_muted = is_muted

    def take(self) -> list[Piece]:
        """The pieces that are ready, at once. An error comes after the pieces before it."""
        request = self._request
        has_failed = request.error is not None
        pieces = [] if request.is_closed else request.pieces[request.taken :]
        request.taken += len(pieces)
        if has_failed and not pieces:
            self._raise_error()
        elif has_failed:
            request.notify()
        self._scheduler.wake()
        return pieces

    def _raise_error(self) -> None:
        if not self._request.is_closed and self._request.error:
            self.close()
            raise self._request.error

    def close(self) -> None:
        """Ends the request without waiting. The next step frees its place."""
        self._request.is_closed = self._request.has_ended = True
        self._scheduler.wake()

    __del__ = close


_schedulers: weakref.WeakSet[Scheduler] = weakref.WeakSet()


def _after_fork() -> None:
    for scheduler in _schedulers:
        scheduler.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
