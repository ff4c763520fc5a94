"""The model's own log-probabilities, before any penalty, temperature or grammar."""

from __future__ import annotations

import builtins
import math
from typing import NamedTuple

import numpy as np

from onnxjit.generation.text.tokenizer import Tokenizer
from onnxjit.generation.writing.sampling import best_of, likeliest
from onnxjit.plan.records import Array


class Logprob(NamedTuple):
    token: int
    bytes: builtins.bytes
    """The token's text in UTF-8, which may be a part of a character."""
    logprob: float
    top: tuple[Logprob, ...] = ()
    """The likeliest tokens at this place, in falling order."""

    @property
    def text(self) -> str:
        return self.bytes.decode(errors="replace")


def logprob_of(logits: Array, token: int, top: int, tokenizer: Tokenizer | None) -> Logprob:
    logits = np.asarray(logits, np.float32)
    highest = logits[best_of(logits)]
    with np.errstate(over="ignore", under="ignore"):
        weights = logits - highest
        total = float(highest) + math.log(np.exp(weights, out=weights).sum())

    def entry(token: int, others: tuple[Logprob, ...] = ()) -> Logprob:
        spelling = tokenizer.spelling(token) if tokenizer else b""
        return Logprob(token, spelling, float(logits[token]) - total, others)

    if not top:
        return entry(token)
    tokens = likeliest(logits, min(top, logits.size))
    in_order = tokens[np.argsort(-logits[tokens], kind="stable")[:top]]
    return entry(token, tuple(map(entry, in_order.tolist())))
