"""Picks the next token from its logits, without sorting the vocabulary."""

from __future__ import annotations

import math

import numpy as np

from onnxjit.errors import Fail
from onnxjit.generation.writing.options import Options
from onnxjit.plan.records import Array

_BLOCK = 512
"""A running sum is slow, so a draw finds its block by the blocks' sums, and then its token."""

_ROWS = 32
"""So many logits share a maximum in the search for the likeliest few."""


class Sampler:
    """Divides by the temperature, keeps the `top_k` likeliest tokens, of those the fewest whose
    probabilities reach `top_p`, and of those the ones at least `min_p` as likely as the best.
    That is the order of transformers. Tokens that tie with the last one kept stay too."""

    def __init__(self, options: Options, seed: np.random.SeedSequence) -> None:
        self._top_k, self._top_p, self._min_p = options.top_k, options.top_p, options.min_p
        self._random = np.random.default_rng(seed) if options.temperature else None
        # Within these bounds, float32 meets no product of zero and infinity.
        self._scale = 1 / min(max(options.temperature, 1e-37), 1e37)
        self.truncates = bool(self._random and options.truncates)
        """Whether ruling some tokens out can bring others into the choice."""

    def pick(self, logits: Array) -> int:
        best = best_of(logits)
        if not self._random:
            return best
        highest, tokens = logits[best], None
        with np.errstate(over="ignore", under="ignore"):
            if 0 < self._top_k < logits.size:
                tokens = likeliest(logits, self._top_k)
            elif self._min_p and self._top_p == 1:
                tokens = (logits >= highest + math.log(self._min_p) / self._scale).nonzero()[0]
            weights = (logits if tokens is None else logits[tokens]) - highest
            if self._scale != 1:
                weights *= self._scale
            picked = self._in_nucleus(self._random, np.exp(weights, out=weights))
        return picked if tokens is None else int(tokens[picked])

    def _in_nucleus(self, random: np.random.Generator, weights: Array) -> int:
        """Draws until the likelier tokens leave room for the drawn one. A token that is refused
        rules out all that are no likelier, so each round halves the rest on average."""
        sums, places = _running_sums(weights), None
        room = self._top_p * sums[-1]
        if self._min_p:
            places = (weights >= self._min_p).nonzero()[0]
            sums = _running_sums(weights := weights[places])
        while True:
            drawn = _draw(weights, sums, 1 - random.random())
            picked, weight = drawn if places is None else int(places[drawn]), weights[drawn]
            if weight == 1 or sums[-1] - weight < room or self._top_p == 1:
                return picked
            likelier = (weights > weight).nonzero()[0]
            if (sums := _running_sums(weights := weights.take(likelier)))[-1] < room:
                return picked
            places = likelier if places is None else places[likelier]


def best_of(logits: Array) -> int:
    best = int(logits.argmax())
    if not math.isfinite(logits[best]):
        raise Fail(f"The model's logits hold {logits[best]}, so no token can be picked.")
    return best


def likeliest(logits: Array, count: int) -> Array:
    """The ids of the `count` greatest logits and of those that tie with them, in rising order."""
    columns = logits.size // _ROWS
    if columns < 2 * count:
        return _reaching(logits, logits, count)
    # At least `count` logits reach the `count`th greatest of the columns' maxima.
    maxima = logits[: columns * _ROWS].reshape(_ROWS, columns).max(0)
    tokens = _reaching(logits, maxima, count)
    return tokens.take(_reaching(few := logits.take(tokens), few, count))


def _reaching(logits: Array, among: Array, count: int) -> Array:
    places: Array = (logits >= np.partition(among, -count)[-count]).nonzero()[0]
    return places


def _running_sums(weights: Array) -> Array:
    """The sum of the weights up to the end of each block."""
    sums: Array = np.add.reduceat(weights, np.arange(0, weights.size, _BLOCK))
    return sums.cumsum(dtype=np.float64)


def _draw(weights: Array, sums: Array, fraction: float) -> int:
    """The first place where the running sum reaches this fraction, above 0, of the whole."""
    goal = sums[-1] * fraction
    block = int(sums.searchsorted(goal))
    inner = weights[block * _BLOCK : (block + 1) * _BLOCK].cumsum(dtype=np.float64)
    rest = min(goal - sums[block - 1] if block else goal, inner[-1])  # the two sums round apart
    return block * _BLOCK + int(inner.searchsorted(rest))
