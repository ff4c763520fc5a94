"""`application`: a model as an ASGI application."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Sequence
from typing import Any

from onnxjit.api.models import hub
from onnxjit.api.options import SessionOptions
from onnxjit.api.session import InferenceSession, session_of
from onnxjit.errors import Unavailable
from onnxjit.execution.device_configs import Provider
from onnxjit.serving.rules import LanguageRules, Rules

_TEXT_FILES = "genai_config.json", "tokenizer.json", "config.json"


def require(*modules: str, text: bool = False) -> None:
    """With `text`, also what OpenAI's protocol needs."""
    further = ("pydantic", "tokenizers", "jinja2", "llguidance") if text else ()
    for name in ("orjson", "prometheus_client", "starlette", *modules, *further):
        if not importlib.util.find_spec(name):
            extras = "serve,generate" if text else "serve"
            raise Unavailable(
                f'{name} is missing. Install the extra: pip install "onnxjit[{extras}]".'
            )


def is_text_folder(model: object) -> bool:
    """Whether this names a folder with a model of text, on disk or on the Hub."""
    if isinstance(model, str) and model.startswith(hub.SCHEME):
        if model.endswith(".onnx") or (slashes := model.count("/")) < 3:
            return False
        return slashes == 3 or model.endswith("/") or not hub.find(model)
    if not isinstance(model, str | os.PathLike):
        return False
    return any(os.path.lexists(os.path.join(model, x)) for x in _TEXT_FILES)


def open_text_model(*arguments: Any) -> object:
    """It pickles without importing what it needs, which the supervisor can do without."""
    from onnxjit.serving.openai.loading import load

    return load(*arguments)


def application(
    model: Any,
    sess_options: SessionOptions | None = None,
    providers: Sequence[Provider] | None = None,
    *,
    name: str = "model",
    max_batch: int | None = None,
    batch_wait_ms: float = 2,
    max_queue: int = 64,
    max_request_mb: float = 64,
    stuck_after_s: float = 60,
    cache_mb: float | None = None,
    speculate: bool = True,
) -> Any:
    """An ASGI application that speaks the Open Inference Protocol (KServe v2) over HTTP.

    `model` is a session, or what a session takes. It is loaded and warmed up before this returns.
    For the folder of a language model or an embedding model, it speaks OpenAI's protocol.
    """
    batch, text = 1 if max_batch is None else max_batch, is_text_folder(model)
    limits = batch, batch_wait_ms, max_queue, max_request_mb, stuck_after_s
    rules, own = (
        Rules(name, *limits, speaks_openai=text),
        LanguageRules(max_batch, cache_mb, speculate),
    )
    require(text=text)
    from onnxjit.serving.routes import Service

    if text:
        model = open_text_model(model, sess_options, providers, own)
    elif sess_options or providers or not isinstance(model, InferenceSession):
        model = session_of(model, sess_options, providers)
    return Service([(model, rules)])
