"""In-order queues and their fences, for every back end.

A driver can only wait for events of its own that already exist. So work goes straight into the
driver's stream when that covers its waits. Any other work, and all that follows it, is held until a
thread has waited for it on the host. The CPU has no stream, so there that thread does the work.
Devices of different vendors can thus wait for each other, and no failure passes through a driver.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias

from onnxjit.devices.base import Event, Stream
from onnxjit.errors import Error, Fail, printable
from onnxjit.frozen import frozen

Work: TypeAlias = Callable[[Any], object]
"""A piece of work on a queue. It takes the timeline's stream."""


@frozen()
class Fence:
    """A point on a queue's timeline. It is reached when all the work before it has ended."""

    _timeline: Timeline
    _count: int

    def done(self) -> bool:
        """Whether it has been reached, with or without a failure. This never waits."""
        return self._timeline.finished() >= self._count

    def wait(self) -> None:
        """Blocks until it is reached, and raises an `Error` if any of that work failed."""
        refuse_deadlock([self])
        self._timeline.settle(self._count)
        self._timeline.check(self._count)

    def __repr__(self) -> str:
        return f"<Fence {self._count} of a queue on {self._timeline.name}>"


class _Thread(threading.local):
    inside: tuple[Fence, ...] = ()
    """The fences of the work that this thread is in the middle of."""


_thread = _Thread()


def refuse_deadlock(fences: Iterable[Fence]) -> None:
    """Raises if the caller is a task, and one of these fences comes after that task."""
    if not _thread.inside:
        return
    pending, seen = list(fences), set()
    while pending:
        fence = pending.pop()
        for held in fence._timeline._held.copy():
            if held.fence._count <= fence._count and held.fence not in seen:
                if held.fence in _thread.inside:
                    raise Fail("A task waited for itself, or for work that comes after it.")
                seen.add(held.fence)
                pending += held.waits


class _Submission(NamedTuple):
    fence: Fence
    work: Work
    waits: tuple[Fence, ...]
    on_host: bool


class Timeline:
    """An in-order queue of work. With `inline`, the submitter does the waiting, with no thread."""

    def __init__(self, name: str, stream: Stream | None, inline: bool = False) -> None:
        self.name, self.inline, self.stream = name, inline, stream
        self._changed = threading.Condition()
        self._held: deque[_Submission] = deque()
        # The work is kept too, since it owns the host memory that the driver is using.
        self._running: deque[tuple[int, Event, Work]] = deque()
        self._submitted = self._started = self._finished = 0
        self._failure: tuple[int, Error] | None = None
        self._feeder: int | None = None
        """The ID of the process whose thread is taking work from `_held`, if there is one."""

    @property
    def failed(self) -> bool:
        return self._failure is not None

    def must_follow(self, fence: Fence) -> bool:
        """Whether a fence of another timeline is still pending, or has a failure to pass on."""
        return fence._timeline is not self and (not fence.done() or fence._timeline.failed)

    def end(self) -> Fence:
        return Fence(self, self._submitted)

    def submit(self, work: Work, waits: Iterable[Fence] = (), on_host: bool = False) -> Fence:
        fence = self.add(work, waits, on_host)
        self.flush()
        return fence

    def add(self, work: Work, waits: Iterable[Fence], on_host: bool) -> Fence:
        """Gives work its place without starting it. `flush` must follow.

        Work `on_host` starts once everything before it has ended, and has ended when it returns.
        """
        foreign = tuple(fence for fence in waits if fence._timeline is not self)
        with self._changed:
            self._submitted += 1
            fence = Fence(self, self._submitted)
            self._held.append(_Submission(fence, work, foreign, on_host or self.stream is None))
        return fence

    def flush(self) -> None:
        with self._changed:
            if self._feeder is not None:
                return
            self._feeder = os.getpid()
        self._feed(may_block=self.inline)

    def _feed(self, may_block: bool) -> None:
        interrupt: BaseException | None = None
        while True:
            with self._changed:
                if not self._held:
                    self._feeder = None
                    break
                submission = self._held[0]
            if not may_block and not self._is_ready(submission) and self._hand_over():
                break
            interrupt = self._start(submission) or interrupt
        if interrupt:
            raise interrupt

    def _hand_over(self) -> bool:
        """Starts a thread for the held work.

        It ends when nothing is held, so an idle queue has none.
        """
        try:
            threading.Thread(target=self._feed, args=(True,), name="onnxjit-queue").start()
        except RuntimeError:  # the system has no thread to spare, or Python is exiting
            return False
        return True

    def _is_native(self, other: Timeline) -> bool:
        mine, theirs = self.stream, other.stream
        return bool(mine and theirs and mine.backend is theirs.backend)

    def _is_ready(self, submission: _Submission) -> bool:
        return not (submission.on_host or self.failed) and all(
            (other._started >= fence._count if self._is_native(other) else fence.done())
            and not other.failed
            for fence in submission.waits
            for other in [fence._timeline]
        )

    def _start(self, submission: _Submission) -> BaseException | None:
        """Starts one piece of work. Returns an interrupt that it met, for the caller to raise."""
        fence, work, waits, on_host = submission
        previous, stream = Fence(self, fence._count - 1), self.stream
        event, failure, interrupt = None, None, None
        outer = _thread.inside
        try:
            self.check(previous._count)
            if on_host or stream is None:
                for earlier in (previous, *waits):
                    earlier.wait()
                _thread.inside = (*outer, fence)
                work(stream)
            else:
                stream.follow([e for earlier in waits if (e := self._event_for(earlier))])
                work(stream)
                event = stream.mark()
        except BaseException as error:
            failure = self._as_error(error)
            interrupt = None if isinstance(error, Exception) else error
            # A fence that is done promises that the memory of all it follows is free.
            try:
                for earlier in (previous, *waits):
                    earlier._timeline.settle(earlier._count)
                if stream:
                    stream.finish()
            except Error:
                pass
            except BaseException as again:
                interrupt = again
        _thread.inside = outer
        with self._changed:
            self._held.popleft()
            self._started = fence._count
            if failure and not self._failure:
                self._failure = fence._count, failure
            if event:
                self._running.append((fence._count, event, work))
            else:
                self._finished = fence._count
            self._changed.notify_all()
        if len(self._running) > 8:
            self.finished()
        return interrupt

    def _as_error(self, error: BaseException) -> Error:
        if isinstance(error, Error):
            return error
        cause = printable(f"{type(error).__name__}: {error}")
        failure = Fail(f"A task on {self.name} failed with {cause}")
        failure.__cause__ = error
        return failure

    def _event_for(self, fence: Fence) -> Event | None:
        """What this timeline's stream must wait for, after any waiting on the host."""
        other = fence._timeline
        if not self._is_native(other):
            fence.wait()
            return None
        event = other._event(fence._count)
        other.check(fence._count)
        return event

    def _event(self, count: int) -> Event | None:
        """Waits for work to be started. It has no event if it has also ended."""
        with self._changed:
            if self._started < count and self._feeder not in (None, os.getpid()):
                raise Fail(f"Work on {self.name} was pending at a fork, and stays with the parent.")
            self._changed.wait_for(lambda: self._started >= count)
            return next((event for at, event, _ in reversed(self._running) if at == count), None)

    def finished(self) -> int:
        """The count up to which all work has ended."""
        with self._changed:
            while self._running:
                count, event, _ = self._running[0]
                try:
                    if not event.done():
                        break
                except Error as error:
                    if not self._failure or count < self._failure[0]:
                        self._failure = count, error
                self._running.popleft()
                self._finished = max(self._finished, count)
            return self._finished

    def settle(self, count: int) -> None:
        """Waits for the work up to `count` to end, in whatever way."""
        while self.finished() < count:
            if event := self._event(count):
                with contextlib.suppress(Error):  # `finished` meets it again, and keeps it
                    event.wait()

    def abandon(self) -> None:
        """Waits until nothing runs, also where an interrupt has cut a submission short."""
        with contextlib.suppress(Error):
            if not self.inline:
                self.flush()
                self.settle(self._submitted)
            elif self.stream:
                self.stream.finish()

    def check(self, count: int) -> None:
        """Raises a failure that is known at or before `count`. Each waiter gets its own copy."""
        if self._failure and self._failure[0] <= count:
            error = self._failure[1]
            raise type(error)(*error.args) from error.__cause__


def hold_across_fork(lock: threading.Lock | threading.RLock) -> None:
    """Makes a fork wait for the lock, so that the child finds it released."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
        )
