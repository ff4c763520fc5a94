"""One model of a service: what it says of itself, and the way of a request through its queue."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import Error, InvalidArgument
from onnxjit.serving import http, protocol, responses
from onnxjit.serving.batching import Job, Outcome
from onnxjit.serving.metrics import Metrics, ModelMetrics, Stages
from onnxjit.serving.rules import Rules, served_outputs
from onnxjit.serving.runner import Runner, warm_up

_T = TypeVar("_T")

_QUICK_JSON, _QUICK_BINARY = 8 << 10, 1 << 20
"""So many bytes take less time to decode or encode than to hand to another thread."""

_QUICK_RUNS = 0.04
"""If all requests that are held take less than so many seconds, the event loop runs them itself.
Handing a run to the model's thread and back takes about 0.4 ms, and a core from the model."""


async def _off_the_loop(is_quick: bool, work: Callable[[], _T]) -> _T:
    return work() if is_quick else await asyncio.to_thread(work)


class Endpoint:
    def __init__(self, session: InferenceSession, rules: Rules, metrics: Metrics) -> None:
        self.rules, self._state = rules, state_of(session)
        self._outputs = served_outputs(self._state.interface, rules)
        self._names = [port.name for port in self._outputs]
        self._metrics, self._admitted = ModelMetrics(metrics, rules.name), 0
        self._runner = Runner(session, self._names, rules, self._metrics)
        warm_up(session)

    def why_unready(self) -> str | None:
        cause = self._runner.why_stuck()
        return cause and f"The model {self.rules.name!r} is stuck: {cause}."

    def metadata(self) -> dict[str, Any]:
        return {
            "name": self.rules.name,
            "versions": [self.rules.version],
            "platform": "onnx_onnxv1",
            "inputs": list(map(protocol.describe, self._state.interface.inputs)),
            "outputs": list(map(protocol.describe, self._outputs)),
        }

    def configuration(self) -> dict[str, Any]:
        """The model as Triton describes it. With a `max_batch_size` of 0, dims have the batch."""
        about = self.metadata()
        return {"name": about["name"], "platform": about["platform"], "max_batch_size": 0} | {
            side: [
                {"name": x["name"], "data_type": f"TYPE_{kind}", "dims": x["shape"]}
                for x in about[f"{side}s"]
                for kind in [x["datatype"].replace("BYTES", "STRING")]
            ]
            for side in ("input", "output")
        }

    async def infer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """A request holds its place in the queue until its answer has been sent."""
        if self._admitted >= self.rules.max_queue:
            self._metrics.failed(503, 0)
            cause = f"The queue is full, at {self._admitted} requests. Try again."
            await http.deliver(http.error_response(HTTPException(503, cause)), send)
            return
        start, status = time.monotonic(), 408
        self._admitted += 1
        self._metrics.held.inc()
        try:
            try:
                answer, batch_size, stages = await self._respond(scope, receive, start)
            except (HTTPException, Error, MemoryError) as error:
                answer = http.error_response(error)
            except Exception:
                status = 500
                raise
            if await http.deliver(answer, send):  # some servers raise if the client has left
                status = answer.status_code
        finally:
            self._admitted -= 1
            self._metrics.held.dec()
            if status == 200:
                self._metrics.succeeded(time.monotonic() - start, batch_size, stages)
            else:
                self._metrics.failed(status, time.monotonic() - start)

    async def _respond(
        self, scope: Scope, receive: Receive, start: float
    ) -> tuple[Response, int, Stages]:
        """The answer, its batch's size and its times. The tensors are freed before it is sent."""
        asked, decoding = await self._request(Headers(scope=scope), receive)
        job = Job(asked.feed, time.monotonic())
        outcome = await self._outcome(job, asked.timeout, receive, start)
        if isinstance(outcome, Exception):
            raise outcome
        ran, answer = time.monotonic(), await self._answer(asked, outcome)
        stages = Stages(job.started - job.arrival, decoding, job.seconds, time.monotonic() - ran)
        return answer, job.batch_size, stages

    async def _request(self, headers: Headers, receive: Receive) -> tuple[protocol.Request, float]:
        """The request, and the seconds of decoding it. Bad headers are refused before the body."""
        most, length = self.rules.most_bytes, http.header(headers, protocol.HEADER_LENGTH)
        encoding = (http.header(headers, "content-encoding") or "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise HTTPException(
                415, f"The encoding {encoding!r} is not supported. Use gzip or deflate."
            )
        body = await http.read_body(headers, receive, most)

        def decoded() -> tuple[protocol.Request, float]:
            start = time.monotonic()
            plain = body if encoding == "identity" else http.inflate(body, encoding, most)
            asked = protocol.read_request(plain, length, self._state.interface.inputs)
            if unknown := [name for name in asked.outputs if name not in self._names]:
                raise InvalidArgument(f"There is no output {unknown[0]!r}, only {self._names}.")
            asked.feed.update(self._state.check_feed(asked.feed))
            return asked, time.monotonic() - start

        return await _off_the_loop(encoding == "identity" and len(body) <= _QUICK_JSON, decoded)

    async def _outcome(
        self, job: Job, timeout: float | None, receive: Receive, start: float
    ) -> Outcome:
        if not timeout and self._runner.expected_seconds(job.feed) < _QUICK_RUNS:
            await asyncio.sleep(0)  # the requests that came with this one are then counted
            is_quick = self._admitted * self._runner.expected_seconds(job.feed) < _QUICK_RUNS
            if is_quick and (outcome := self._runner.run_here(job)) is not None:
                return outcome
        return await self._queued(job, timeout and start + timeout - time.monotonic(), receive)

    async def _queued(self, job: Job, patience: float | None, receive: Receive) -> Outcome:
        """The job ends if its client goes, or if it has not started in `patience` seconds."""
        loop = asyncio.get_running_loop()
        result: asyncio.Future[Outcome] = loop.create_future()

        def finish(outcome: Outcome) -> None:
            if not result.done():
                result.set_result(outcome)

        def expire() -> None:
            if self._runner.withdraw(job):
                finish(
                    HTTPException(503, "The request's timeout passed while it waited in the queue.")
                )

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            finish(HTTPException(408, "The client left before its answer was ready."))

        leaving = loop.create_task(watch())
        timer = None if patience is None else loop.call_later(patience, expire)
        try:
            self._runner.submit(job, lambda outcome: loop.call_soon_threadsafe(finish, outcome))
            return await result
        finally:  # some servers cancel this task when its client goes
            self._runner.abandon(job)
            leaving.cancel()
            if timer:
                timer.cancel()

    async def _answer(self, asked: protocol.Request, outcome: list[Any]) -> Response:
        every = dict(zip(self._names, outcome, strict=True))
        results, effort = {name: every[name] for name in asked.outputs or every}, 0.0
        for name, result in results.items():
            quick = _QUICK_BINARY if asked.in_binary(name) else _QUICK_JSON
            effort += getattr(result, "nbytes", quick) / quick
        message = self.rules.name, self.rules.version, asked, results
        return await _off_the_loop(effort < 1, lambda: responses.write(*message))
