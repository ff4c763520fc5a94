"""One model of a service: what it says of itself, and the way of a request through its queue."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import InvalidArgument
from onnxjit.serving import http, protocol, responses
from onnxjit.serving.http import Answer, Receive, Refusal
from onnxjit.serving.metrics import Metrics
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
        self._runner, self._admitted = Runner(session, self._names, rules, metrics), 0
        self._held = metrics.held.labels(rules.name)
        self._latency = metrics.latency.labels(rules.name)
        warm_up(session)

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

    async def infer(self, headers: Mapping[str, str], receive: Receive) -> Answer:
        """Whatever the headers allow is refused before any of the body is read."""
        if self._admitted >= self.rules.max_queue:
            raise Refusal(503, f"The queue is full, at {self._admitted} requests. Try again.")
        http.check_size(int(headers.get("content-length", 0)), self.rules.most_bytes)
        encoding = headers.get("content-encoding", "identity").lower()
        if encoding not in ("identity", "gzip", "deflate"):
            raise Refusal(415, f"The encoding {encoding!r} is not supported. Use gzip or deflate.")
        self._admitted += 1
        self._held.inc()
        try:
            start = time.monotonic()
            asked = await self._request(
                receive, headers.get(protocol.HEADER_LENGTH.lower()), encoding
            )
            answer = await self._answer(asked, await self._outcome(asked, receive, start))
            self._latency.observe(time.monotonic() - start)
            return answer
        finally:
            self._admitted -= 1
            self._held.dec()

    async def _request(
        self, receive: Receive, length: str | None, encoding: str
    ) -> protocol.Request:
        most = self.rules.most_bytes
        body = await http.read_body(receive, most)

        def decoded() -> protocol.Request:
            plain = body if encoding == "identity" else http.inflate(body, encoding, most)
            asked = protocol.read_request(plain, length, self._state.interface.inputs)
            if unknown := [name for name in asked.outputs if name not in self._names]:
                raise InvalidArgument(f"There is no output {unknown[0]!r}, only {self._names}.")
            return asked._replace(feed=self._state.check_feed(asked.feed))

        return await _off_the_loop(encoding == "identity" and len(body) <= _QUICK_JSON, decoded)

    async def _outcome(self, asked: protocol.Request, receive: Receive, start: float) -> list[Any]:
        """A request leaves the queue if its client goes, or its time is up, before it has run."""
        if not asked.timeout and self._runner.expected_seconds(asked.feed) < _QUICK_RUNS:
            await asyncio.sleep(0)  # the requests that came with this one are then counted
            if self._admitted * self._runner.expected_seconds(asked.feed) < _QUICK_RUNS:
                return self._runner.run_here(asked.feed)
        result = asyncio.wrap_future(queued := self._runner.submit(asked.feed))
        if self._admitted == 1 and self.rules.max_batch == 1:
            return await result
        leaving = asyncio.ensure_future(receive())  # all that can still come is the disconnection
        left = asked.timeout and max(start + asked.timeout - time.monotonic(), 0)
        try:
            await asyncio.wait((result, leaving), timeout=left, return_when=asyncio.FIRST_COMPLETED)
            if not self._runner.withdraw(queued):
                return await result
            if leaving.done():
                raise Refusal(408, "The client left before its request had run.")
            raise Refusal(503, "The request's timeout passed while it waited in the queue.")
        finally:
            leaving.cancel()
            self._runner.withdraw(queued)

    async def _answer(self, asked: protocol.Request, outcome: list[Any]) -> Answer:
        every = dict(zip(self._names, outcome, strict=True))
        results = {name: every[name] for name in asked.outputs or every}
        is_quick = (
            sum(
                getattr(x, "nbytes", _QUICK_BINARY)
                / (_QUICK_BINARY if asked.in_binary(name) else _QUICK_JSON)
                for name, x in results.items()
            )
            < 1
        )
        write = functools.partial(
            responses.write, self.rules.name, self.rules.version, asked, results
        )
        body, head = await _off_the_loop(is_quick, write)
        if head is None:
            return Answer(body)
        return Answer(body, 200, "application/octet-stream", [(protocol.HEADER_LENGTH, str(head))])
