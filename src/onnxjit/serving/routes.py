"""The ASGI application, which takes each route of the protocol to its model."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable, Sequence

from prometheus_client import CONTENT_TYPE_LATEST

from onnxjit.api.environment import get_version_string
from onnxjit.api.session import InferenceSession
from onnxjit.serving.endpoint import Endpoint
from onnxjit.serving.http import Answer, Receive, Refusal, Scope, Send, headers_of, or_error
from onnxjit.serving.metrics import Metrics
from onnxjit.serving.rules import Rules

_MODEL_ROUTE = re.compile(
    r"/v2/models/([^/]+)(?:/versions/([^/]+))?(|/ready|/config|/stats|/infer)"
)
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]


class Service:
    def __init__(self, models: Sequence[tuple[InferenceSession, Rules]]) -> None:
        self._metrics = Metrics()
        self._models = {rules.name: Endpoint(x, rules, self._metrics) for x, rules in models}
        self._fixed: dict[str, object] = {
            "/v2": {"name": "onnxjit", "version": get_version_string(), "extensions": _EXTENSIONS},
            "/v2/health/live": {"live": True},
            "/v2/models": {"models": list(self._models)},
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            for stage in ("startup", "shutdown"):
                await receive()
                await send({"type": f"lifespan.{stage}.complete"})
        elif scope["type"] == "http":
            found = await or_error(self._route(scope))
            if isinstance(found, Endpoint):
                await found.infer(headers_of(scope), receive, send)
            else:
                await found.send(send)

    async def _route(self, scope: Scope) -> Answer | Endpoint:
        """The answer, or the model that has to infer it."""
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
        if path in self._fixed:
            _allow(scope)
            return Answer.of(self._fixed[path])
        if path == "/v2/health/ready":
            _allow(scope)
            return _readiness(self._models.values())
        if path == "/v2/repository/index":
            _allow(scope, is_post=True)
            return Answer.of(list(map(_listed, self._models.values())))
        if path == "/metrics":
            _allow(scope)
            return Answer(await asyncio.to_thread(self._metrics.text), type=CONTENT_TYPE_LATEST)
        if path == "/v2/models/stats" and "stats" not in self._models:
            _allow(scope)
            return await self._statistics(list(self._models.values()))
        if not (found := _MODEL_ROUTE.fullmatch(path)):
            first = f"/v2/models/{next(iter(self._models))}"
            raise Refusal(404, f"There is no route {scope['path']!r}. A model is at {first}.")
        name, version, action = found.groups()
        if not (model := self._models.get(name)) or version not in (None, model.rules.version):
            each = (f"{x!r} in version {one.rules.version}" for x, one in self._models.items())
            raise Refusal(404, f"There is only the model {', and '.join(each)}.")
        _allow(scope, is_post=action == "/infer")
        match action:
            case "/infer":
                return model
            case "/stats":
                return await self._statistics([model])
            case "/ready":
                return _readiness([model], name=name)
        return Answer.of(model.configuration() if action else model.metadata())

    async def _statistics(self, models: Sequence[Endpoint]) -> Answer:
        each = (self._metrics.statistics(x.rules.name, x.rules.version) for x in models)
        return Answer.of({"model_stats": await asyncio.to_thread(list, each)})


def _readiness(models: Iterable[Endpoint], **about: str) -> Answer:
    if causes := " ".join(filter(None, (x.why_unready() for x in models))):
        return Answer.of(about | {"ready": False, "error": causes})._replace(status=503)
    return Answer.of(about | {"ready": True})


def _listed(model: Endpoint) -> dict[str, str]:
    cause = model.why_unready()
    state = {"state": "UNAVAILABLE", "reason": cause} if cause else {"state": "READY"}
    return {"name": model.rules.name, "version": model.rules.version} | state


def _allow(scope: Scope, is_post: bool = False) -> None:
    if scope["method"] not in (methods := ["POST"] if is_post else ["GET", "HEAD"]):
        raise Refusal(405, f"This route takes {methods[0]}, not {scope['method']}.")
