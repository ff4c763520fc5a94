"""Shows on a terminal how far a compile has got, once it has taken a while."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from typing import TextIO

_QUIET_SECONDS, _SECONDS_PER_UPDATE = 2.0, 0.2


class Progress:
    """One line on standard error, which is erased at the end."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._step = quiet, ""

    def show(self, step: str) -> None:
        self._step = step

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        """A program that has replaced `sys.stderr` draws its own display, and gets none."""
        stream, done, drawing = sys.stderr, threading.Event(), None
        is_own = id(stream) == id(sys.__stderr__)
        self._step = "reading the model"
        if not self._quiet and stream and is_own:
            with contextlib.suppress(RuntimeError, ValueError):  # no thread, or a closed stream
                if stream.isatty():
                    (thread := threading.Thread(target=self._draw, args=(stream, done))).start()
                    drawing = thread
        try:
            yield
        finally:
            done.set()
            if drawing:
                drawing.join()

    def _draw(self, stream: TextIO, done: threading.Event) -> None:
        start, width = time.monotonic(), 0
        with contextlib.suppress(OSError, ValueError):
            while not done.wait(_SECONDS_PER_UPDATE if width else _QUIET_SECONDS):
                text = f"onnxjit: compiling, {time.monotonic() - start:.0f} s: {self._step}"
                print(text.ljust(width := max(width, len(text))), end="\r", file=stream, flush=True)
            if width:
                print(" " * width, end="\r", file=stream, flush=True)
