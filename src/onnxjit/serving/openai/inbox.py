"""Brings a request's pieces from the thread that runs the model's steps to the event loop.

The model's threads fill the cores and meet at a barrier after each kernel, so any other thread that
wakes stalls them all. The loop is therefore woken for an answer's first piece and its last, and
otherwise on a tick that all requests share. If a tick finds nothing, the next piece goes at once.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Mapping

from onnxjit.generation.scheduling.scheduler import Stream
from onnxjit.generation.writing.writer import Piece

_TICK_SECONDS = 0.04
"""One frame of a film, so that a reader sees no steps."""


class Inbox:
    def __init__(self, streams: Mapping[int, Stream], is_streamed: bool) -> None:
        """`streams` has each choice's. Unless the answer `is_streamed`, there are no ticks."""
        self._loop, self._woken = asyncio.get_running_loop(), asyncio.Event()
        self._open, self._is_streamed = dict(streams), is_streamed
        self._error: Exception | None = None
        self._tick: asyncio.TimerHandle | None = None
        self.first: float | None = None
        """When the first piece came."""

    def start(self) -> None:
        for stream in self._open.values():
            stream.watch(functools.partial(self._notice, stream))

    def close(self) -> None:
        for stream in self._open.values():
            stream.close()
        if self._tick:
            self._tick.cancel()

    def fail(self, error: Exception) -> None:
        """Any thread may call this."""
        self._error = self._error or error
        self._wake()

    @property
    def is_open(self) -> bool:
        return bool(self._open)

    async def take(self) -> list[tuple[int, Piece]]:
        """Waits for the next pieces, and gives each with the index of its choice."""
        while True:
            await self._woken.wait()
            self._woken.clear()
            if self._error:
                raise self._error
            if taken := self._ready() or (self._ready(mute=False) if self._is_streamed else []):
                break
        self.first = self.first or time.monotonic()
        if self._tick:
            self._tick.cancel()
        if self._is_streamed and self._open:
            due = (self._loop.time() // _TICK_SECONDS + 1) * _TICK_SECONDS
            self._tick = self._loop.call_at(due, self._woken.set)
        return taken

    def _ready(self, mute: bool = True) -> list[tuple[int, Piece]]:
        taken: list[tuple[int, Piece]] = []
        for index, stream in list(self._open.items()):
            if not mute:  # before the look, lest a piece come unseen in between
                stream.mute(False)
            pieces = stream.take()
            taken += [(index, piece) for piece in pieces]
            if pieces and pieces[-1].finish:
                del self._open[index]
        return taken

    def _notice(self, stream: Stream) -> None:
        """The stepping thread calls this."""
        stream.mute(True)
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has been closed
            self._loop.call_soon_threadsafe(self._woken.set)
