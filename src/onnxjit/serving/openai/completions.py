"""A language model of the service, and the way of a request for text through its scheduler."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import time
import weakref
from collections.abc import Callable, Hashable

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Send

from onnxjit.generation.language_model import LanguageModel
from onnxjit.generation.writing.writer import Piece
from onnxjit.serving import http
from onnxjit.serving.admission import FAULTS, Served, Visit
from onnxjit.serving.metrics import Metrics, Stages, StepMetrics
from onnxjit.serving.openai.answers import Answer, Usage, error_event
from onnxjit.serving.openai.inbox import Inbox
from onnxjit.serving.openai.orders import Order, Orders
from onnxjit.serving.openai.requests import Generation
from onnxjit.serving.openai.steps import Steps
from onnxjit.serving.rules import STALL_SECONDS, Rules

_QUICK_PIECES = 1000
"""So many pieces, or log-probabilities, are quicker to encode than to hand to another thread."""

_KEYS = "authorization", "api-key", "x-api-key"
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]


class LanguageEndpoint(Served):
    def __init__(self, model: LanguageModel, rules: Rules, metrics: Metrics) -> None:
        super().__init__(rules, metrics)
        self.limit, self._scheduler, self._orders = model.limit, model.scheduler, Orders(model)
        self._orders.warm_up()
        self._steps = Steps(model.scheduler, StepMetrics(metrics, rules.name, self.metrics))
        weakref.finalize(self, self._steps.stop)

    def why_stuck(self) -> str | None:
        since = self._scheduler.busy_since
        if since is not None and (seconds := time.monotonic() - since) > self.rules.stuck_after_s:
            return f"one step has taken {seconds:.0f} s so far"
        return None

    async def complete(
        self, asked: Generation, headers: Headers, visit: Visit, receive: Receive, send: Send
    ) -> Response | None:
        """A request that is refused gets its error before any stream begins."""
        orders = await asyncio.to_thread(self._orders.of, asked)
        answer = Answer(asked, self.rules.name, [x.choice for x in orders])
        scope, start = _scope(asked, headers), time.monotonic()
        streams = {
            index: self._scheduler.submit(x.prompt[: 1 if x.scorer else None], writer, scope)
            for index, x in enumerate(orders)
            if (writer := x.scorer or x.writer).remaining
        }
        inbox = Inbox(streams, asked.stream)

        async def watch() -> None:
            inbox.fail(await http.departure(receive))

        def usage() -> Usage:
            """A prompt counts once, however many choices it has."""
            firsts = range(0, len(orders), asked.n)
            return Usage(
                sum(len(orders[i].prompt) for i in firsts),
                sum(streams[i].cached_tokens for i in firsts if i in streams),
                sum(x.writer.written for x in orders),
            )

        leaving = asyncio.create_task(watch())
        try:
            with self._steps.serving(inbox):
                if asked.stream:
                    visit.status = await _stream(answer, orders, inbox, usage, send)
                    return None
                pieces = _known(orders)
                while inbox.is_open:
                    pieces += await inbox.take()
        finally:  # some servers cancel this task when its client goes
            leaving.cancel()
            first, end = inbox.first or start, time.monotonic()
            visit.stages = Stages(first - start, start - visit.start, end - first, 0)
            self._steps.metrics.count(*usage())
        effort = sum(2 + len(x.logprob.top) if x.logprob else 1 for _, x in pieces)
        body = await http.off_the_loop(
            effort <= _QUICK_PIECES, lambda: answer.whole(pieces, usage())
        )
        return Response(body, media_type="application/json")


def _scope(asked: Generation, headers: Headers) -> Hashable:
    """A kept prefix shows in an answer's time and usage, so it could betray another client's
    prompt. Requests share prefixes only if they agree on all that can tell clients apart."""
    keys = [http.header(headers, name) for name in _KEYS]
    fields = asked.cache_salt, asked.prompt_cache_key, asked.user, asked.safety_identifier
    return hashlib.sha256(orjson.dumps([keys, fields])).digest()


def _known(orders: list[Order]) -> list[tuple[int, Piece]]:
    return [(index, piece) for index, order in enumerate(orders) for piece in order.known]


async def _stream(
    answer: Answer, orders: list[Order], inbox: Inbox, usage: Callable[[], Usage], send: Send
) -> int:
    """Returns the status that the metrics count."""

    async def write(body: bytes, has_more: bool) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            await send({"type": "http.response.body", "body": body, "more_body": has_more})

    await send({"type": "http.response.start", "status": 200, "headers": _EVENTS})
    with contextlib.suppress(TimeoutError):
        events = answer.opening() + answer.events(_known(orders))
        try:
            while inbox.is_open:
                await write(events, True)
                events = answer.events(await inbox.take())
        except FAULTS as error:
            if (status := http.diagnosis(error)[0]) != 408:
                await write(error_event(error), False)
            return status
        await write(events + answer.closing(usage()), False)
        return 200
    return 408
