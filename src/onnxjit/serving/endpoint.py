"""One model of a service: what it says of itself, and the way of a request through its queue."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import InvalidArgument
from onnxjit.serving import http, protocol, responses
from onnxjit.serving.admission import Served, Visit
from onnxjit.serving.batching import Job, Outcome
from onnxjit.serving.metrics import Metrics, Stages
from onnxjit.serving.rules import Rules, served_outputs
from onnxjit.serving.runner import Runner, warm_up

_QUICK_RUNS = 0.04
"""If all requests that are held take less than so many seconds, the event loop runs them itself.
Handing a run to the model's thread and back takes about 0.4 ms, and a core from the model."""


class Endpoint(Served):
    def __init__(self, session: InferenceSession, rules: Rules, metrics: Metrics) -> None:
        super().__init__(rules, metrics)
        self._state = state_of(session)
        self._outputs = served_outputs(self._state.interface, rules)
        self._names = [port.name for port in self._outputs]
        self._runner = Runner(session, self._names, rules, self.metrics)
        warm_up(session)

    def why_stuck(self) -> str | None:
        return self._runner.why_stuck()

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {
            "inputs": list(map(protocol.describe, self._state.interface.inputs)),
            "outputs": list(map(protocol.describe, self._outputs)),
        }

    async def infer(self, scope: Scope, receive: Receive, send: Send) -> None:
        visit = Visit()
        await visit.attend(lambda: self._respond(scope, receive, visit), http.error_response, send)

    async def _respond(self, scope: Scope, receive: Receive, visit: Visit) -> Response:
        """The tensors are freed before the answer is sent."""
        visit.enter(self.places)
        headers = Headers(scope=scope)
        length = http.header(headers, protocol.HEADER_LENGTH)
        asked, decoding = await http.read_request(
            headers, receive, self.rules.most_bytes, lambda body: self._request(body, length)
        )
        job = Job(asked.feed, time.monotonic())
        results = await self.results(job, receive, asked.timeout and visit.start + asked.timeout)
        ran, answer = time.monotonic(), await self._answer(asked, results)
        visit.batch_size, waited = job.batch_size, job.started - job.arrival
        visit.stages = Stages(waited, decoding, job.seconds, time.monotonic() - ran)
        return answer

    def _request(self, body: bytes, header_length: str | None) -> protocol.Request:
        asked = protocol.read_request(body, header_length, self._state.interface.inputs)
        if unknown := [name for name in asked.outputs if name not in self._names]:
            raise InvalidArgument(f"There is no output {unknown[0]!r}, only {self._names}.")
        asked.feed.update(self._state.check_feed(asked.feed))
        return asked

    async def results(
        self, job: Job, receive: Receive, deadline: float | None = None
    ) -> dict[str, Any]:
        """The outputs by name. The job ends if it has not started by the `deadline`."""
        if isinstance(outcome := await self._outcome(job, deadline, receive), Exception):
            raise outcome
        return dict(zip(self._names, outcome, strict=True))

    async def _outcome(self, job: Job, deadline: float | None, receive: Receive) -> Outcome:
        if not deadline and self._runner.expected_seconds(job.feed) < _QUICK_RUNS:
            await asyncio.sleep(0)  # the requests that came with this one are then counted
            is_quick = self.places.taken * self._runner.expected_seconds(job.feed) < _QUICK_RUNS
            if is_quick and (outcome := self._runner.run_here(job)) is not None:
                return outcome
        return await self._queued(job, deadline and deadline - time.monotonic(), receive)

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
            finish(await http.departure(receive))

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

    async def _answer(self, asked: protocol.Request, every: dict[str, Any]) -> Response:
        results, effort = {name: every[name] for name in asked.outputs or every}, 0.0
        for name, result in results.items():
            quick = http.QUICK_BINARY if asked.in_binary(name) else http.QUICK_JSON
            effort += getattr(result, "nbytes", quick) / quick
        message = self.rules.name, self.rules.version, asked, results
        return await http.off_the_loop(effort < 1, lambda: responses.write(*message))
