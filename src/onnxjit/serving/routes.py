"""The ASGI application, which takes each route to its model."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from http import HTTPStatus
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from onnxjit.api.environment import get_version_string
from onnxjit.api.session import InferenceSession
from onnxjit.serving.admission import Served
from onnxjit.serving.endpoint import Endpoint
from onnxjit.serving.http import Json, error_response
from onnxjit.serving.metrics import Metrics
from onnxjit.serving.rules import Rules

_MODEL_PATHS = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]


class _Models(dict[str, Served]):
    """The models by name. As an ASGI application, it has the model that the path names infer and
    answer by itself, since that must know when its answer has been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not isinstance(model := self.named_in(scope), Endpoint):
            raise HTTPException(404, "A language model takes no tensors. Its routes are under /v1.")
        await model.infer(scope, receive, send)

    def named_in(self, request: Mapping[str, Any]) -> Served:
        model = self.get((path := request["path_params"])["name"])
        if not model or path.get("version") not in (None, model.rules.version):
            each = (f"{x!r} in version {one.rules.version}" for x, one in self.items())
            raise HTTPException(404, f"There is only the model {', and '.join(each)}.")
        return model

    def meant_by(self, request: Request) -> Iterable[Served]:
        """The model that the path names, or else all."""
        return [self.named_in(request)] if "name" in request.path_params else self.values()


class Service(Starlette):
    def __init__(self, models: Sequence[tuple[object, Rules]]) -> None:
        """A model is a session, or if its rules say `speaks_openai`, what `loading.load` gives."""
        self._metrics = Metrics()
        self._models = _Models((x.name, _served(one, x, self._metrics)) for one, x in models)
        self._speaks_openai = any(rules.speaks_openai for _, rules in models)
        about = {"name": "onnxjit", "version": get_version_string(), "extensions": _EXTENSIONS}
        routes = [Route(f"{path}/infer", self._models, methods=["POST"]) for path in _MODEL_PATHS]
        routes += [
            Route("/v2", Json(about), methods=["GET"]),
            Route("/v2/health/live", Json({"live": True}), methods=["GET"]),
            Route("/v2/health/ready", self._ready),
            Route("/v2/models", Json({"models": list(self._models)}), methods=["GET"]),
            Route("/v2/repository/index", self._index, methods=["POST"]),
            Route("/metrics", self._prometheus),
        ]
        if "stats" not in self._models:
            routes.append(Route("/v2/models/stats", self._statistics))
        for path in _MODEL_PATHS:
            routes += [
                Route(path, self._metadata),
                Route(f"{path}/config", self._configuration),
                Route(f"{path}/ready", self._ready),
                Route(f"{path}/stats", self._statistics),
            ]
        if self._speaks_openai:  # no other service needs its packages
            from onnxjit.serving.openai import routes as openai

            routes += openai.routes(self._models.values())
        super().__init__(routes=routes, exception_handlers={HTTPException: self._refused})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":  # Starlette would redirect, which few clients of this follow
            scope = {**scope, "path": scope["path"].rstrip("/") or "/", "path_params": {}}
        await super().__call__(scope, receive, send)

    async def _refused(self, request: Request, error: Exception) -> Response:
        """Words the refusals of Starlette's router, which name no cause."""
        assert isinstance(error, HTTPException)
        path = request.scope["path"]
        if error.detail == HTTPStatus.NOT_FOUND.phrase:
            hint = f"A model is at /v2/models/{next(iter(self._models))}."
            if self._speaks_openai:
                hint = "The base of OpenAI's protocol is /v1, and /v1/models lists the models."
            elif path.startswith("/v1/"):
                hint += " For OpenAI's protocol, serve a model's folder, or add --openai."
            error.detail = f"There is no route {path!r}. {hint}"
        elif error.status_code == 405 and error.headers:
            allowed = min(error.headers["Allow"].split(", "))
            error.detail = f"This route takes {allowed}, not {request.method}."
        if self._speaks_openai and not path.removeprefix(
            request.scope.get("root_path", "")
        ).startswith("/v2"):
            from onnxjit.serving.openai import errors

            return errors.response(error)
        return error_response(error)

    async def _metadata(self, request: Request) -> Response:
        return Json(self._models.named_in(request).metadata())

    async def _configuration(self, request: Request) -> Response:
        return Json(self._models.named_in(request).configuration())

    async def _ready(self, request: Request) -> Response:
        about = {key: x for key, x in request.path_params.items() if key == "name"}
        each = (model.why_unready() for model in self._models.meant_by(request))
        if causes := " ".join(filter(None, each)):
            return Json(about | {"ready": False, "error": causes}, 503)
        return Json(about | {"ready": True})

    async def _index(self, request: Request) -> Response:
        return Json(list(map(_listed, self._models.values())))

    async def _statistics(self, request: Request) -> Response:
        rules = [model.rules for model in self._models.meant_by(request)]
        each = (self._metrics.statistics(x.name, x.version) for x in rules)
        return Json({"model_stats": await asyncio.to_thread(lambda: list(each))})

    async def _prometheus(self, request: Request) -> Response:
        text = await asyncio.to_thread(self._metrics.text)
        return Response(text, headers={"content-type": CONTENT_TYPE_LATEST})


def _served(model: object, rules: Rules, metrics: Metrics) -> Served:
    if isinstance(model, InferenceSession):
        return Endpoint(model, rules, metrics)
    from onnxjit.serving.openai.routes import endpoint

    return endpoint(model, rules, metrics)


def _listed(model: Served) -> dict[str, str]:
    cause = model.why_unready()
    state = {"state": "UNAVAILABLE", "reason": cause} if cause else {"state": "READY"}
    return {"name": model.rules.name, "version": model.rules.version} | state
