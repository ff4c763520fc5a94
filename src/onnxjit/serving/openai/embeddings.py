"""`/v1/embeddings`. A request's texts go through the model's queue in batches."""

from __future__ import annotations

import base64
import time
from collections.abc import Iterator

import numpy as np
import orjson
from starlette.responses import Response
from starlette.types import Receive

from onnxjit.errors import Fail
from onnxjit.plan.records import Array
from onnxjit.serving import http
from onnxjit.serving.admission import Visit
from onnxjit.serving.batching import Job
from onnxjit.serving.endpoint import Endpoint
from onnxjit.serving.metrics import Metrics, Stages
from onnxjit.serving.openai.embedder import Embedder
from onnxjit.serving.openai.errors import TOO_LONG, Refusal
from onnxjit.serving.openai.requests import Embedding
from onnxjit.serving.rules import Rules

_QUICK_CHARACTERS = 1000
"""So much text takes less time to tokenize than to hand to another thread."""


class EmbeddingEndpoint(Endpoint):
    """It also takes tensors, as any model does."""

    def __init__(self, embedder: Embedder, rules: Rules, metrics: Metrics) -> None:
        super().__init__(embedder.session, rules, metrics)
        self._embedder, self.limit = embedder, embedder.limit

    async def embed(self, asked: Embedding, visit: Visit, receive: Receive) -> Response:
        embedder, start = self._embedder, time.monotonic()
        if (asked.dimensions or 0) > embedder.dimensions:
            raise Refusal(f"The model has only {embedder.dimensions} dimensions.", "dimensions")
        is_quick = sum(map(len, asked.input)) <= _QUICK_CHARACTERS
        texts = await http.off_the_loop(is_quick, lambda: list(self._tokens(asked)))
        vectors: dict[int, Array] = {}
        read, running = time.monotonic(), 0.0
        for indices in embedder.batches(texts):
            batch = [texts[i] for i in indices]
            results = await self.results(
                job := Job(embedder.feed(batch), time.monotonic()), receive
            )
            vectors.update(
                zip(indices, embedder.vectors(results, batch, asked.dimensions), strict=True)
            )
            visit.batch_size, running = job.batch_size, running + job.seconds
        ran, count = time.monotonic(), sum(map(len, texts))
        is_quick = len(texts) * vectors[0].nbytes <= http.QUICK_JSON
        body = await http.off_the_loop(is_quick, lambda: self._body(asked, vectors, count))
        visit.stages = Stages(ran - read - running, read - start, running, time.monotonic() - ran)
        return Response(body, media_type="application/json")

    def _tokens(self, asked: Embedding) -> Iterator[list[int]]:
        size = self._embedder.vocabulary or 1 << 31
        for index, text in enumerate(asked.input):
            ids = self._embedder.tokens(text) if isinstance(text, str) else text
            if not (text and ids):
                raise Refusal(f"Input {index} is empty.", "input")
            if self.limit and len(ids) > self.limit:
                cause = f"Input {index} is longer than the model's context of {self.limit} tokens."
                raise Refusal(cause, "input", TOO_LONG)
            if not 0 <= min(ids) <= max(ids) < size:
                raise Refusal(
                    f"Input {index} has a token id that is not from 0 to {size - 1}. Send text, or "
                    "the ids of this model's own tokenizer.",
                    "input",
                )
            yield ids

    def _body(self, asked: Embedding, vectors: dict[int, Array], tokens: int) -> bytes:
        data = []
        for index, vector in sorted(vectors.items()):
            if not np.isfinite(vector).all():
                raise Fail(f"The model's embedding of input {index} is not finite.")
            in_base64 = asked.encoding_format == "base64"
            embedding = base64.b64encode(vector.tobytes()).decode() if in_base64 else vector
            data.append({"object": "embedding", "index": index, "embedding": embedding})
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        message = {"object": "list", "data": data, "model": self.rules.name, "usage": usage}
        return orjson.dumps(message, option=orjson.OPT_SERIALIZE_NUMPY)
