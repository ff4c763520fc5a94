"""All the state of one request that picks its tokens and makes its text."""

from __future__ import annotations

from typing import Literal, NamedTuple

from onnxjit.generation.text.tokenizer import TextStream
from onnxjit.generation.writing.sampling import Sampler
from onnxjit.plan.records import Array

FinishReason = Literal["stop", "length", "context"]


class Piece(NamedTuple):
    """What one row of logits adds to an answer."""

    token: int | None
    """None for a stop token, which is no part of the answer."""
    text: str = ""
    finish: FinishReason | None = None
    """Only the last piece has a reason."""


class Writer:
    def __init__(
        self,
        sampler: Sampler,
        stop_tokens: frozenset[int],
        most: int,
        room: int | None = None,
        text: TextStream | None = None,
    ) -> None:
        """It writes at most `most` tokens, and at most the `room` that the context has."""
        self._sampler, self._stop_tokens, self._text = sampler, stop_tokens, text
        self.remaining = most if room is None else min(most, room)
        """How often `write` may still be called. The last of those calls finishes the answer."""
        self._limit: FinishReason = "length" if self.remaining == most else "context"

    def write(self, logits: Array) -> Piece:
        """Picks the next token from a row of logits, which it neither keeps nor changes."""
        token, stream = self._sampler.pick(logits), self._text
        if token in self._stop_tokens:
            self.remaining = 0
            return Piece(None, stream.end() if stream else "", finish="stop")
        self.remaining -= 1
        text = stream.add(token) if stream else ""
        if self.remaining:
            return Piece(token, text)
        return Piece(token, text + stream.end() if stream else "", finish=self._limit)
