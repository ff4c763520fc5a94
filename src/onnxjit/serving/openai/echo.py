"""Gives the log-probabilities of a prompt's own tokens, which `echo` asks for."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.logprobs import Logprob, logprob_of
from onnxjit.generation.writing.writer import Piece, Writer
from onnxjit.plan.records import Array


def echo_of(text: str, first: int, tokenizer: Tokenizer) -> Piece:
    """The piece with all of a prompt's text. Its first token has no probability."""
    return Piece(first, text, logprob=Logprob(first, tokenizer.spelling(first), math.nan, ()))


class Scorer:
    """A writer that follows a prompt's first token. It picks the others whatever the logits are,
    and then leaves the rest to the answer's writer."""

    def __init__(
        self, prompt: Sequence[int], writer: Writer, top: int, tokenizer: Tokenizer
    ) -> None:
        self._prompt, self._writer, self._top, self._tokenizer = prompt, writer, top, tokenizer
        self._position = 1

    @property
    def remaining(self) -> int:
        return len(self._prompt) - self._position + self._writer.remaining

    def anew(self) -> Scorer:
        return Scorer(self._prompt, self._writer.anew(), self._top, self._tokenizer)

    def write(self, logits: Array) -> Piece:
        if self._position == len(self._prompt):
            return self._writer.write(logits)
        token = self._prompt[self._position]
        self._position += 1
        logprob = logprob_of(logits, token, self._top, self._tokenizer)
        return Piece(token, finish=None if self.remaining else "length", logprob=logprob)
