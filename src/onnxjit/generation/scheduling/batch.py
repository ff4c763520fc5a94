"""One step: who is admitted, who gives way, and who gets which logits."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from onnxjit.errors import Error, Fail
from onnxjit.generation.scheduling.caches import Caches, Share
from onnxjit.generation.scheduling.request import Request


class Batch:
    """Requests are admitted in the order of their arrival, and only a younger or a paused one
    gives way to another. So the oldest always advances, and nobody starves."""

    def __init__(self, caches: Caches, most_running: int) -> None:
        self.requests: list[Request] = []
        """Any thread may append to it."""
        self.on_step: Callable[[int, float], object] | None = None
        self._caches, self._most_running = caches, min(most_running, caches.most_running)
        self._is_torn = False
        """The records are being changed. If a step finds this set, the last one was interrupted,
        by Ctrl-C or by a fork."""

    def step(self) -> bool:
        """Returns whether any request wanted it."""
        if self._is_torn:
            self._caches.clear()
            for request in self.requests[:]:
                request.recover()
        self._is_torn = True
        running = self._running()
        shares = self._plan(running) if running else []
        self._is_torn = False
        if shares:
            self._run(shares)
        return bool(running)

    def _running(self) -> list[Request]:
        running: list[Request] = []
        waiting: list[Request] = []
        for request in self.requests[:]:
            if request.has_ended:
                self._retire(request)
            elif request.wants_a_step():
                (running if request.hold else waiting).append(request)
        if not waiting:
            return running
        for request in waiting:
            if len(running) >= self._most_running or not self._admit(request, running):
                break
        admitted = set(running)
        return [x for x in self.requests[:] if x in admitted]

    def _admit(self, request: Request, running: list[Request]) -> bool:
        """Returns whether the requests after it may be admitted."""
        try:
            self._check_length(request)
            if self._caches.awaits(request, running):
                return True
            while not self._caches.admit(request, running):
                if not self._release_one([x for x in self.requests[:] if x not in running]):
                    return False
        except Exception as error:
            self._fail([request], error)
            return True
        if request.cached_tokens is None:
            request.cached_tokens = request.read
        running.append(request)
        return True

    def _check_length(self, request: Request) -> None:
        if (length := len(request.tokens)) > (longest := self._caches.longest):
            raise Fail(f"The text has {length} tokens, but cache_bytes has room for {longest}.")

    def _plan(self, running: list[Request]) -> list[Share]:
        for request in running:
            if request.runs_alone:
                running, request.runs_alone = [request], False
                break
        shares, prepared = self._caches.choose(running), []
        for share in shares:
            request = share[0]
            try:
                while request.hold:
                    if self._caches.prepare(share, len(shares) - 1):
                        prepared.append(share)
                        break
                    self._check_length(request)
                    if not self._make_way(request, shares):
                        break
            except Exception as error:
                self._fail([request], error)
        return prepared

    def _make_way(self, request: Request, shares: list[Share]) -> bool:
        everyone, chosen = self.requests[:], {x for x, _, _ in shares}
        paused = [x for x in everyone if x not in chosen and not x.wants_a_step()]
        younger = everyone[everyone.index(request) + 1 :]
        return self._release_one(paused) or self._release_one(younger)

    def _release_one(self, requests: list[Request]) -> bool:
        """Takes the cache of the youngest that has one. Its tokens are read again later."""
        for request in reversed(requests):
            if request.hold:
                self._caches.release(request)
                return True
        return False

    def _run(self, shares: list[Share]) -> None:
        try:
            start = time.perf_counter() if self.on_step else 0
            logits = self._caches.run(shares)
            if start and self.on_step:
                self.on_step(len(shares), time.perf_counter() - start)
        except Exception as error:
            self._fail([x for x, _, _ in shares], error)
            return
        if logits is None:
            return
        self._is_torn, row = True, 0
        for request, end, proposal in shares:
            if end < len(request.tokens):
                self._caches.advance(request, end)
                continue
            self._caches.advance(request, end + request.write(logits, row, proposal))
            row += 1 + len(proposal)
            if request.watcher:
                request.notify()
            if request.has_ended:
                self._retire(request)
        self._is_torn = False

    def _fail(self, requests: list[Request], error: Exception) -> None:
        """Ends the request that an error belongs to. If it could be any of several, each tries
        alone. An error that a signal's handler may have raised is the calling thread's own."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and not isinstance(error, Error | MemoryError):
            raise error
        for request in requests:
            request.runs_alone = True
        if len(requests) == 1:
            requests[0].fail(error)
            requests[0].notify()

    def _retire(self, request: Request) -> None:
        if request.hold:
            self._caches.release(request)
        self.requests.remove(request)
