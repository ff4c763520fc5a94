"""All the state of one request that picks its tokens and makes its text."""

from __future__ import annotations

import dataclasses
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np

from onnxjit.generation.text.calls import ToolCall
from onnxjit.generation.text.marks import Watch
from onnxjit.generation.text.replies import Reader
from onnxjit.generation.text.tokenizer import TextStream, Tokenizer
from onnxjit.generation.writing.logprobs import Logprob, logprob_of
from onnxjit.generation.writing.options import Options
from onnxjit.generation.writing.penalties import Penalties
from onnxjit.generation.writing.sampling import Sampler
from onnxjit.plan.records import Array

if TYPE_CHECKING:
    from onnxjit.generation.writing.constraint import Constraint

FinishReason = Literal["stop", "length", "context", "tool_calls"]


class Piece(NamedTuple):
    """What one row of logits adds to an answer."""

    token: int | None
    """None for a stop token, which is no part of the answer."""
    text: str = ""
    finish: FinishReason | None = None
    """Only the last piece has a reason."""
    logprob: Logprob | None = None
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    """Only the last piece has calls."""


@dataclasses.dataclass(frozen=True)
class Request:
    """A prompt, and all that its writers share."""

    prompt: list[int]
    options: Options
    stop_tokens: frozenset[int]
    room: int
    """The most tokens that can follow the prompt."""
    tokenizer: Tokenizer | None = None
    """Without one, the pieces have no text."""
    constraint: Constraint | None = None
    reader: Callable[[], Reader] | None = None
    """Makes what splits the text of a chat's answer into its parts."""
    continues: bool = True
    """Whether the text goes on from the prompt's, or stands alone."""

    def writer(self, choice: int = 0) -> Writer:
        """Each choice has a random stream of its own."""
        seed = self.options.seed
        return Writer(self, secrets.randbits(128) if seed is None else seed, choice)


class Writer:
    def __init__(self, request: Request, seed: int, choice: int) -> None:
        self._request, self._seeds, options = request, (seed, choice), request.options
        most = options.max_new_tokens
        self.remaining = request.room if most is None else min(most, request.room)
        """How often `write` may still be called. The last of those calls finishes the answer."""
        self.written = 0
        self._limit: FinishReason = "length" if self.remaining == most else "context"
        self._sampler = Sampler(options, seed, choice)
        is_penalized = Penalties.are_asked_by(options)
        self._penalties = Penalties(options, request.prompt) if is_penalized else None
        self._constraint = request.constraint.copy() if request.constraint else None
        self._reader = request.reader() if request.reader else None
        self._stops = Watch(options.stop) if options.stop else None
        self._stream = None
        if request.tokenizer:
            before = request.prompt if request.continues else []
            markup = self._reader.markup if self._reader else ""
            self._stream = TextStream(request.tokenizer, before, markup)

    def anew(self) -> Writer:
        """A writer that has written nothing, and will pick what this one picked."""
        return Writer(self._request, *self._seeds)

    def write(self, logits: Array) -> Piece:
        """Picks the next token from a row of logits, which it neither keeps nor changes."""
        request, constraint = self._request, self._constraint
        logits = np.asarray(logits, np.float32)
        scores = self._penalties.applied(logits) if self._penalties else logits
        if constraint:
            token = constraint.advance(self._sampler, scores)
        elif (token := self._sampler.pick(scores)) in request.stop_tokens:
            token = None
        if token is None:
            return self._piece(None, "stop", None)
        self.remaining -= 1
        self.written += 1
        if self._penalties:
            self._penalties.count(token)
        top = request.options.logprobs
        logprob = None if top is None else logprob_of(logits, token, top, request.tokenizer)
        if constraint and constraint.is_complete():
            return self._piece(token, "stop", logprob)
        return self._piece(token, None if self.remaining else self._limit, logprob)

    def _piece(
        self, token: int | None, finish: FinishReason | None, logprob: Logprob | None
    ) -> Piece:
        text = reasoning = ""
        calls: tuple[ToolCall, ...] = ()
        if self._stream:
            text = "" if token is None else self._stream.add(token)
            text += self._stream.end() if finish else ""
        if self._reader:
            reasoning, text, calls = self._reader.read(text, is_last=bool(finish))
        if self._stops:
            text, rest = self._stops.add(text)
            if rest is not None:
                finish = "stop"
            elif finish:
                text += self._stops.end()
        if finish:
            self.remaining = 0
            finish = "tool_calls" if calls and finish == "stop" else finish
        return Piece(token, text, finish, logprob, reasoning, calls)
