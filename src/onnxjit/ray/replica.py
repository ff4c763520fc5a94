"""One replica of Ray Serve, which hands each request to the application of `onnxjit.serving`."""

from __future__ import annotations

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from onnxjit.ray.ports import bind_to_the_node
from onnxjit.ray.workers import open_session
from onnxjit.serving.routes import Service
from onnxjit.serving.rules import Rules


class _Handing(Response):
    """Serve calls a response as an ASGI application, with the request's own channels."""

    def __init__(self, service: Service) -> None:
        super().__init__()
        self._service = service

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._service(scope, receive, send)


class Endpoint:
    def __init__(self, model: Any, options: Any, providers: Any, rules: Rules) -> None:
        bind_to_the_node()
        self._service = Service([(open_session(model, options, providers), rules)])

    async def __call__(self, request: Request) -> Response:
        return _Handing(self._service)
