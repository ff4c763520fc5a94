"""One replica of the service: the protocol's routes, and the bounds on what it takes in."""

from __future__ import annotations

import asyncio
import json
import re
import zlib
from typing import Any

from ray import serve
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from onnxjit.api.environment import get_version_string
from onnxjit.api.session import InferenceSession
from onnxjit.api.state import state_of
from onnxjit.errors import Error, InvalidArgument
from onnxjit.ray import batching, protocol
from onnxjit.ray.rules import Rules, served_outputs
from onnxjit.ray.workers import open_session

_MODEL_ROUTE = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?(|/ready|/config|/infer)")
_UPLOAD_SECONDS = 60
"""The time limit of an upload. A request holds its place in the queue while it arrives."""


class _Refusal(Exception):
    def __init__(self, status: int, cause: str) -> None:
        super().__init__(cause)
        self.status = status


def _json(content: object, status: int = 200) -> Response:
    headers = {"Retry-After": "1"} if status == 503 else None
    return Response(json.dumps(content), status, headers, "application/json")


class Endpoint:
    def __init__(self, model: Any, options: Any, providers: Any, rules: Rules) -> None:
        self._session: InferenceSession = open_session(model, options, providers)
        self._rules, self._admitted, self._turn = rules, 0, asyncio.Lock()
        self._outputs = served_outputs(state_of(self._session).interface, rules)
        self._names = [port.name for port in self._outputs]

        async def run_all(feeds: list[batching.Feed]) -> list[batching.Outcome]:
            return await batching.run_all(self._session, self._names, feeds)

        gather = serve.batch(
            max_batch_size=rules.max_batch, batch_wait_timeout_s=rules.batch_wait_ms / 1e3
        )
        self._run = gather(run_all) if rules.max_batch > 1 else self._run_alone

    async def _run_alone(self, feed: batching.Feed) -> batching.Outcome:
        async with self._turn:  # a run has all of the replica's threads
            return await batching.run_one(self._session, self._names, feed)

    async def __call__(self, request: Request) -> Response:
        try:
            return await self._route(request)
        except _Refusal as refusal:
            return _json({"error": str(refusal)}, refusal.status)
        except Error as error:
            return _json({"error": str(error)}, 400 if isinstance(error, InvalidArgument) else 500)

    async def _route(self, request: Request) -> Response:
        whole, own = request.scope["path"], self._rules.name
        path = whole.removeprefix(request.scope.get("root_path", "")).rstrip("/")
        found = _MODEL_ROUTE.fullmatch(path)
        if not found and path not in ("/v2", "/v2/health/live", "/v2/health/ready"):
            raise _Refusal(404, f"There is no route {whole!r}. The model is at /v2/models/{own}.")
        if found and (found[1] != own or found[2] not in (None, "1")):
            raise _Refusal(404, f"There is only the model {own!r}, in version 1.")
        action = found[3] if found else path
        if request.method not in (methods := ["POST"] if action == "/infer" else ["GET", "HEAD"]):
            raise _Refusal(405, f"This route takes {methods[0]}, not {request.method}.")
        match action:
            case "/infer":
                return await self._admit(request)
            case "/v2":
                extensions = ["binary_tensor_data", "model_configuration"]
                return _json(
                    {"name": "onnxjit", "version": get_version_string(), "extensions": extensions}
                )
            case "" | "/config":
                return _json(self._configuration() if action else self._metadata())
        return Response()

    def _metadata(self) -> dict[str, Any]:
        return {
            "name": self._rules.name,
            "versions": ["1"],
            "platform": "onnx_onnxv1",
            "inputs": list(map(protocol.describe, state_of(self._session).interface.inputs)),
            "outputs": list(map(protocol.describe, self._outputs)),
        }

    def _configuration(self) -> dict[str, Any]:
        """The model's configuration as Triton has it.

        With a `max_batch_size` of 0, dims include the batch.
        """
        about = self._metadata()
        return {"name": about["name"], "platform": about["platform"], "max_batch_size": 0} | {
            side: [
                {"name": x["name"], "data_type": f"TYPE_{kind}", "dims": x["shape"]}
                for x in about[f"{side}s"]
                for kind in [x["datatype"].replace("BYTES", "STRING")]
            ]
            for side in ("input", "output")
        }

    async def _admit(self, request: Request) -> Response:
        if self._admitted >= self._rules.max_queue:
            raise _Refusal(503, f"The queue is full, at {self._admitted} requests. Try again.")
        self._admitted += 1
        try:
            return await self._infer(request)
        finally:
            self._admitted -= 1

    async def _infer(self, request: Request) -> Response:
        length = request.headers.get(protocol.HEADER_LENGTH)
        asked = protocol.read_request(await self._body(request), length)
        if unknown := [name for name in asked.outputs if name not in self._names]:
            raise InvalidArgument(f"There is no output {unknown[0]!r}, only {self._names}.")
        outcome = await self._run(state_of(self._session).check_feed(asked.feed))
        if isinstance(outcome, Error):
            raise outcome
        every = dict(zip(self._names, outcome, strict=True))
        results = {name: every[name] for name in asked.outputs or every}
        body, head = protocol.write_response(self._rules.name, asked, results)
        if head is None:
            return Response(body, media_type="application/json")
        return Response(body, 200, {protocol.HEADER_LENGTH: str(head)}, "application/octet-stream")

    async def _body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        parts, size = [], 0
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for part in request.stream():
                    self._check_size(size := size + len(part))
                    parts.append(part)
        except (TimeoutError, ClientDisconnect):
            raise _Refusal(408, f"The request did not arrive in {_UPLOAD_SECONDS} s.") from None
        return self._decoded(b"".join(parts), request.headers.get("content-encoding", "identity"))

    def _decoded(self, body: bytes, encoding: str) -> bytes:
        if encoding.lower() == "identity":
            return body
        if encoding.lower() not in ("gzip", "deflate"):
            raise _Refusal(415, f"The encoding {encoding!r} is not supported. Use gzip or deflate.")
        inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # it tells the two apart
        try:
            body = inflater.decompress(body, self._rules.most_bytes + 1)
        except zlib.error as error:
            raise InvalidArgument(f"The request is not {encoding}: {error}.") from None
        self._check_size(len(body))
        if not inflater.eof:
            raise InvalidArgument(f"The request's {encoding} data is cut short.")
        return body

    def _check_size(self, size: int) -> None:
        if size > (most := self._rules.most_bytes):
            raise _Refusal(413, f"The request is too large. The limit is {most:,} bytes.")
