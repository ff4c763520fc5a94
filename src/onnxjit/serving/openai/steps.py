"""The thread that runs a language model's steps, so that the event loop stays free."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from onnxjit.errors import Fail
from onnxjit.generation.scheduling.scheduler import Scheduler
from onnxjit.serving.metrics import StepMetrics
from onnxjit.serving.openai.inbox import Inbox

_RETRY_SECONDS = 0.1

_REPORT_SECONDS = 0.5
"""Steps are counted together, since counting each one would slow a small model."""


class Steps:
    def __init__(self, scheduler: Scheduler, metrics: StepMetrics) -> None:
        self._scheduler, self.metrics, self.stop = scheduler, metrics, scheduler.stop
        self._inboxes: set[Inbox] = set()
        self._uncounted: list[tuple[int, float]] = []
        self._due, self._counting = 0.0, threading.Lock()
        self._thread: threading.Thread | None = None
        scheduler.observe(self._note)

    @contextlib.contextmanager
    def serving(self, inbox: Inbox) -> Iterator[None]:
        """The inbox's streams run within the block, and give up their caches at its end."""
        if not self._thread:  # not sooner, since a server may fork once it has the application
            self._thread = threading.Thread(target=self._run, name="onnxjit-serve", daemon=True)
            self._thread.start()
        self._inboxes.add(inbox)
        try:
            inbox.start()
            yield
        finally:
            inbox.close()
            self._inboxes.remove(inbox)
            self._report()

    def _run(self) -> None:
        """The scheduler gives each error to its request. If it fails itself, none may hang."""
        while True:
            try:
                return self._scheduler.run()
            except Exception as error:
                for inbox in self._inboxes.copy():
                    inbox.fail(Fail(f"A step of the model failed: {error!r}"))
                logging.getLogger(__name__).exception("A step of the language model failed.")
                time.sleep(_RETRY_SECONDS)

    def _note(self, sequences: int, seconds: float) -> None:
        self._uncounted.append((sequences, seconds))
        if time.monotonic() > self._due:
            self._report()

    def _report(self) -> None:
        with self._counting:
            self._due, steps = time.monotonic() + _REPORT_SECONDS, self._uncounted[:]
            del self._uncounted[: len(steps)]
            census = self._scheduler.census()
            self.metrics.stepped(steps, census.running, census.waiting)
