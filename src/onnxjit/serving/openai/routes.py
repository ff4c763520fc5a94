"""The routes under `/v1`, which take each request to the model that its body names."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterable
from typing import Any, TypeAlias

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from onnxjit.serving import http
from onnxjit.serving.admission import Places, Served, Visit
from onnxjit.serving.metrics import Metrics
from onnxjit.serving.openai import errors, requests
from onnxjit.serving.openai.completions import LanguageEndpoint
from onnxjit.serving.openai.embedder import Embedder
from onnxjit.serving.openai.embeddings import EmbeddingEndpoint
from onnxjit.serving.openai.errors import Refusal
from onnxjit.serving.rules import Rules

_Model: TypeAlias = LanguageEndpoint | EmbeddingEndpoint


def endpoint(model: Any, rules: Rules, metrics: Metrics) -> Served:
    """`model` is a `LanguageModel` or an `Embedder`."""
    kind = EmbeddingEndpoint if isinstance(model, Embedder) else LanguageEndpoint
    return kind(model, rules, metrics)


def routes(served: Iterable[Served]) -> list[Route]:
    models = _Models((x.rules.name, x) for x in served if isinstance(x, _Model))
    return [
        Route("/v1/chat/completions", _Task(models, requests.Chat), methods=["POST"]),
        Route("/v1/completions", _Task(models, requests.Completion), methods=["POST"]),
        Route("/v1/embeddings", _Task(models, requests.Embedding), methods=["POST"]),
        Route("/v1/models", http.Json(models.listed()), methods=["GET"]),
        Route("/v1/models/{name:path}", models.retrieve),
    ]


class _Models(dict[str, _Model]):
    created = int(time.time())

    def named(self, name: str) -> _Model:
        if name not in self:
            cause = f"The model {name[:200]!r} does not exist. This service has {list(self)}."
            raise Refusal(cause, "model", "model_not_found", 404)
        return self[name]

    def listed(self) -> dict[str, Any]:
        return {"object": "list", "data": list(map(self._described, self.values()))}

    async def retrieve(self, request: Request) -> Response:
        return http.Json(self._described(self.named(request.path_params["name"])))

    def _described(self, model: _Model) -> dict[str, Any]:
        about = {"id": model.rules.name, "object": "model", "created": self.created}
        return about | {"owned_by": "onnxjit", "max_model_len": model.limit}


class _Task:
    """An ASGI application for one kind of request."""

    def __init__(self, models: _Models, kind: type[requests.Request]) -> None:
        self._models, self._parse = models, functools.partial(requests.parsed, kind)
        self._kind = EmbeddingEndpoint if kind is requests.Embedding else LanguageEndpoint
        able = [x for x in models.values() if isinstance(x, self._kind)]
        self._only = able[0] if len(able) == 1 else None
        self._rules = next(iter(models.values())).rules
        self._arriving = self._only.places if self._only else Places(self._rules.max_queue)
        """Where a request waits until its body has named a model."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond() -> Response | None:
            visit.enter(self._arriving)
            headers = Headers(scope=scope)
            asked, _ = await http.read_request(
                headers, receive, self._rules.most_bytes, self._parse
            )
            visit.enter((model := self._model(asked.model)).places)
            if isinstance(model, EmbeddingEndpoint):
                assert isinstance(asked, requests.Embedding)
                return await model.embed(asked, visit, receive)
            assert isinstance(asked, requests.Generation)
            return await model.complete(asked, headers, visit, receive, send)

        await (visit := Visit()).attend(respond, errors.response, send)

    def _model(self, name: str | None) -> _Model:
        if not (model := self._models.named(name) if name else self._only):
            cause = f"The request must name a model. This service has {list(self._models)}."
            raise Refusal(cause, "model", "missing_required_parameter")
        if not isinstance(model, self._kind):
            does = "embeds text" if self._kind is LanguageEndpoint else "writes text"
            raise Refusal(f"The model {name!r} only {does}.", "model", "model_not_supported")
        return model
