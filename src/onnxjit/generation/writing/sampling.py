"""Picks the next token from its logits, without sorting the vocabulary."""

from __future__ import annotations

import math
import numbers

import numpy as np

from onnxjit.errors import Fail, InvalidArgument
from onnxjit.plan.records import Array


def count_of(name: str, given: object) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < 0:
        raise InvalidArgument(f"{name} must be a whole number from 0 on, not {given!r}.")
    return int(given)


def _number(given: object) -> float:
    return float(given) if isinstance(given, numbers.Real) else math.nan


class Sampler:
    """Divides by the temperature, keeps the `top_k` likeliest tokens, and of those the fewest
    whose probabilities reach `top_p`. Tokens that tie with the last one kept stay too."""

    def __init__(
        self, temperature: float | None, top_k: int, top_p: float, seed: int | None
    ) -> None:
        self._top_k = count_of("top_k", top_k)
        if temperature is None:
            temperature = 1 if self._top_k or _number(top_p) < 1 else 0
        if not 0 <= _number(temperature) < math.inf:
            raise InvalidArgument(f"temperature must be a number from 0 on, not {temperature!r}.")
        if not 0 < _number(top_p) <= 1:
            raise InvalidArgument(f"top_p must be above 0 and at most 1, not {top_p!r}.")
        self._temperature, self._top_p = float(temperature), float(top_p)
        seed = None if seed is None else count_of("seed", seed)
        self._random = np.random.default_rng(seed) if self._temperature else None

    def pick(self, logits: Array) -> int:
        best = int(logits.argmax())
        if not math.isfinite(logits[best]):
            raise Fail(f"The model's logits hold {logits[best]}, so no token can be picked.")
        if not self._random:
            return best
        tokens = None
        if 0 < self._top_k < logits.size:
            tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        scores = (logits if tokens is None else logits[tokens]).astype(np.float64)
        with np.errstate(over="ignore"):
            weights = np.exp((scores - float(logits[best])) / self._temperature)
        picked = self._in_nucleus(self._random, weights)
        return picked if tokens is None else int(tokens[picked])

    def _in_nucleus(self, random: np.random.Generator, weights: Array) -> int:
        """Draws until the likelier tokens leave room for the drawn one. A token that is refused
        rules out all that are no likelier, so each round halves the rest on average."""
        places, room = np.arange(weights.size), self._top_p * weights.sum()
        while True:
            sums = weights.cumsum()
            drawn = sums.searchsorted(sums[-1] * (1 - random.random()))
            likelier = np.flatnonzero(weights > weights[drawn]) if self._top_p < 1 else places[:0]
            if (weights := weights[likelier]).sum() < room:
                return int(places[drawn])
            places = places[likelier]
