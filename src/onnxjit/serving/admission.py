"""What every served model has: a limit on the requests that it holds, and a count of their ends."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Send

from onnxjit.errors import Error
from onnxjit.serving import http
from onnxjit.serving.metrics import Metrics, ModelMetrics, Stages
from onnxjit.serving.rules import Rules

FAULTS = HTTPException, Error, MemoryError
"""The errors whose cause a client is told. Any other is a bug, which the server logs."""


class Places:
    """The places of a queue. Without metrics it is for requests whose model is not yet known."""

    def __init__(self, most: int, metrics: ModelMetrics | None = None) -> None:
        self.most, self.metrics, self.taken = most, metrics, 0

    def count(self, change: int) -> None:
        self.taken += change
        if self.metrics:
            self.metrics.held.inc(change)


class Served:
    """A model of the service."""

    def __init__(self, rules: Rules, metrics: Metrics) -> None:
        self.rules, self.metrics = rules, ModelMetrics(metrics, rules.name)
        self.places = Places(rules.max_queue, self.metrics)

    def why_stuck(self) -> str | None:
        raise NotImplementedError

    def why_unready(self) -> str | None:
        cause = self.why_stuck()
        return cause and f"The model {self.rules.name!r} is stuck: {cause}."

    def metadata(self) -> dict[str, Any]:
        about = {"name": self.rules.name, "versions": [self.rules.version]}
        return about | {"platform": "onnx_onnxv1", "inputs": [], "outputs": []}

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


class Visit:
    """A request, which holds a place in a queue until its answer has been sent."""

    def __init__(self) -> None:
        self.start, self._places, self._has_place = time.monotonic(), Places(0), False
        self.status = 408
        """What the metrics will count. Until an answer has been sent, the client has left."""
        self.batch_size, self.stages = 1, Stages(0, 0, 0, 0)

    def enter(self, places: Places) -> None:
        """Takes a place there, and gives up the one that it had."""
        self._leave()
        self._places = places
        if places.taken >= places.most:
            raise HTTPException(503, f"The queue is full, at {places.taken} requests. Try again.")
        places.count(1)
        self._has_place = True

    def _leave(self) -> None:
        self._places.count(-self._has_place)
        self._has_place = False

    async def attend(
        self,
        respond: Callable[[], Awaitable[Response | None]],
        refusal: Callable[[Exception], Response],
        send: Send,
    ) -> None:
        """`respond` returns the answer, or sends it by itself and sets the status."""
        try:
            try:
                answer = await respond()
            except FAULTS as error:
                answer = refusal(error)
            except Exception:
                self.status = 500
                raise
            if answer and await http.deliver(answer, send):  # some servers raise if the client left
                self.status = answer.status_code
        finally:
            self._leave()
            if metrics := self._places.metrics:
                seconds = time.monotonic() - self.start
                if self.status == 200:
                    metrics.succeeded(seconds, self.batch_size, self.stages)
                else:
                    metrics.failed(self.status, seconds)
