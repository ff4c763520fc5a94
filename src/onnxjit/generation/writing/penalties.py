"""Shifts the logits of chosen tokens, and of those that have occurred."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxjit.errors import InvalidArgument
from onnxjit.generation.writing.options import Options
from onnxjit.plan.records import Array


class Penalties:
    """Adds `logit_bias`, and then applies the repetition penalty to the tokens of the prompt and
    the answer, as transformers does. The penalties for presence and frequency come last, and count
    only the answer's tokens."""

    def __init__(self, options: Options, prompt: Iterable[int]) -> None:
        self._options = options
        self._biased = np.array(list(options.logit_bias), np.intp)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)
        seen = dict.fromkeys(prompt if options.repetition_penalty != 1 else ())
        self._places = {token: place for place, token in enumerate(seen)}
        self._seen = np.array(list(seen), np.intp)
        self._offsets = np.zeros(len(seen), np.float32)
        self._written: set[int] = set()

    @staticmethod
    def are_asked_by(options: Options) -> bool:
        shifts = options.logit_bias or options.presence_penalty or options.frequency_penalty
        return bool(shifts) or options.repetition_penalty != 1

    def applied(self, logits: Array) -> Array:
        scores, factor = logits.copy(), self._options.repetition_penalty
        try:
            scores[self._biased] += self._biases
            seen = scores.take(self._seen)
        except IndexError:
            raise InvalidArgument(f"A token is beyond the model's {logits.size} logits.") from None
        if factor != 1:
            seen = np.where(seen < 0, seen * factor, seen / factor)
        scores[self._seen] = seen - self._offsets
        return scores

    def count(self, token: int) -> None:
        if (place := self._places.setdefault(token, self._seen.size)) == self._seen.size:
            self._seen = np.append(self._seen, token)
            self._offsets = np.append(self._offsets, np.float32(0))
        self._offsets[place] += self._options.frequency_penalty
        if token not in self._written:
            self._written.add(token)
            self._offsets[place] += self._options.presence_penalty
