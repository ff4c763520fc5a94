"""The answer to a request for text: one message, or a stream of server-sent events."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import orjson

from onnxjit.generation.writing.writer import Piece
from onnxjit.serving.openai import errors
from onnxjit.serving.openai.choices import Choice, Json
from onnxjit.serving.openai.requests import Chat, Generation


class Usage(NamedTuple):
    prompt: int
    cached: int
    completion: int

    def described(self) -> Json:
        return {
            "prompt_tokens": self.prompt,
            "completion_tokens": self.completion,
            "total_tokens": self.prompt + self.completion,
            "prompt_tokens_details": {"cached_tokens": self.cached},
        }


class Answer:
    def __init__(self, asked: Generation, model: str, choices: Sequence[Choice]) -> None:
        self._choices, self._sends_usage = choices, asked.stream_options.include_usage
        prefix, kind = "cmpl", "text_completion"
        if isinstance(asked, Chat):
            prefix, kind = "chatcmpl", "chat.completion" + ".chunk" * asked.stream
        self._head: Json = {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind}
        self._head |= {"created": int(time.time()), "model": model}
        usage = {"usage": None} if self._sends_usage else {}
        self._chunk = b"data: " + orjson.dumps(self._head | usage)[:-1] + b',"choices":['

    def whole(self, pieces: Iterable[tuple[int, Piece]], usage: Usage) -> bytes:
        own: list[list[Piece]] = [[] for _ in self._choices]
        for index, piece in pieces:
            own[index].append(piece)
        choices = [x.whole(each) for x, each in zip(self._choices, own, strict=True)]
        return orjson.dumps(self._head | {"choices": choices, "usage": usage.described()})

    def opening(self) -> bytes:
        return self._chunks(x for choice in self._choices for x in choice.opening())

    def events(self, pieces: Iterable[tuple[int, Piece]]) -> bytes:
        """Each token has an event of its own, since clients count them."""
        return self._chunks(x for i, piece in pieces for x in self._choices[i].deltas(piece))

    def closing(self, usage: Usage) -> bytes:
        last = self._head | {"choices": [], "usage": usage.described()}
        return _event(last) * self._sends_usage + b"data: [DONE]\n\n"

    def _chunks(self, choices: Iterable[Json]) -> bytes:
        return b"".join([self._chunk + orjson.dumps(x) + b"]}\n\n" for x in choices])


def error_event(error: Exception) -> bytes:
    return _event(errors.described(error))


def _event(message: Json) -> bytes:
    return b"data: " + orjson.dumps(message) + b"\n\n"
