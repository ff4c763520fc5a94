"""`application`: a model as an ASGI application."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import Any

from onnxjit.api.options import SessionOptions
from onnxjit.api.session import InferenceSession, session_of
from onnxjit.errors import Unavailable
from onnxjit.execution.device_configs import Provider
from onnxjit.serving.rules import Rules


def require(*modules: str) -> None:
    for name in ("orjson", "prometheus_client", "starlette", *modules):
        if not importlib.util.find_spec(name):
            raise Unavailable(
                f'{name} is missing. Install the extra: pip install "onnxjit[serve]".'
            )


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
) -> Any:
    """An ASGI application that speaks the Open Inference Protocol (KServe v2) over HTTP.

    `model` is a session, or what a session takes. It is loaded and warmed up before this returns.
    """
    rules = Rules(name, max_batch, batch_wait_ms, max_queue, max_request_mb, stuck_after_s)
    require()
    from onnxjit.serving.routes import Service

    if sess_options or providers or not isinstance(model, InferenceSession):
        model = session_of(model, sess_options, providers)
    return Service([(model, rules)])
