"""`application`: a model as a deployment of Ray Serve."""

from __future__ import annotations

import importlib
from collections.abc import Mapping, Sequence
from typing import Any

from onnxjit.api.options import SessionOptions
from onnxjit.errors import Unavailable
from onnxjit.execution.device_configs import Provider
from onnxjit.serving.opening import require
from onnxjit.serving.rules import Rules

_HEADROOM = 64
"""Requests that Serve lets through to a replica whose queue is full, so that health checks get an
answer. As many again may wait in each proxy, which answers 503 to the rest."""


def application(
    model: Any,
    sess_options: SessionOptions | None = None,
    providers: Sequence[Provider] | None = None,
    *,
    name: str = "model",
    max_batch: int = 1,
    batch_wait_ms: float = 2,
    max_queue: int = 64,
    max_request_mb: float = 64,
    stuck_after_s: float = 60,
    deployment: Mapping[str, Any] | None = None,
) -> Any:
    """For `ray.serve.run`. It speaks the Open Inference Protocol (KServe v2) over HTTP.

    `deployment` has options of `ray.serve.deployment`, such as `num_replicas`.
    """
    try:
        serve = importlib.import_module("ray.serve")
    except ImportError as error:
        raise Unavailable(
            f'Ray Serve is missing ({error}). Install the extra: pip install "onnxjit[ray]".'
        ) from None
    rules = Rules(name, max_batch, batch_wait_ms, max_queue, max_request_mb, stuck_after_s)
    require()
    from onnxjit.ray.replica import Endpoint

    bounds = {"max_ongoing_requests": max_queue + _HEADROOM, "max_queued_requests": _HEADROOM}
    declared = serve.deployment(Endpoint, **{**bounds, **(deployment or {})})
    return declared.bind(model, sess_options, providers, rules)
