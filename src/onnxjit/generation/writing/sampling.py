"""Picks the next token from its logits, without sorting the vocabulary.

A step of the model leaves the processor's caches cold, and then even a small call of NumPy takes
several microseconds. So this makes few calls, and few kinds of them.
"""

from __future__ import annotations

import contextvars
import math
from bisect import bisect_left
from collections.abc import Iterator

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

    def __init__(self, options: Options, seed: int, choice: int) -> None:
        self._top_k, self._top_p, self._min_p = options.top_k, options.top_p, options.min_p
        self._is_greedy = not options.temperature
        self.truncates = options.truncates and not self._is_greedy
        """Whether ruling some tokens out can bring others into the choice."""
        # Within these bounds, float32 meets no product of zero and infinity.
        self._scale = 1 / min(max(options.temperature, 1e-37), 1e37)
        self._fractions = _fractions(seed, choice)
        self._starts = np.arange(0)
        self._quiet = contextvars.Context()  # entering it is far quicker than `np.errstate`
        self._quiet.run(np.seterr, over="ignore", under="ignore")

    def pick(self, logits: Array) -> int:
        best = best_of(logits)
        return best if self._is_greedy else self._quiet.run(self._sample, logits, logits.item(best))

    def _sample(self, logits: Array, highest: float) -> int:
        tokens = None
        if 0 < self._top_k < logits.size:
            tokens = likeliest(logits, self._top_k)
        elif self._min_p and self._top_p == 1:
            tokens = (logits >= highest + math.log(self._min_p) / self._scale).nonzero()[0]
        scores = logits if tokens is None else logits.take(tokens)
        if 0 <= highest * self._scale < 64:  # no sum overflows, so one pass is enough
            weights, top = scores * self._scale, math.exp(highest * self._scale)
        else:
            weights, top = scores - highest, 1
            weights *= self._scale
        floor = top * min(self._min_p, 1 - 1e-4)  # rounding must not rule out the best token
        picked = self._in_nucleus(np.exp(weights, weights), floor)
        return picked if tokens is None else tokens.item(picked)

    def _in_nucleus(self, weights: Array, floor: float) -> int:
        """Draws until the likelier tokens leave room for the drawn one. A token that is refused
        rules out all that are no likelier, so each round halves the rest on average."""
        sums, places = self._running_sums(weights), None
        room = self._top_p * sums.item(-1)
        while True:
            weight = weights.item(drawn := self._draw(weights, sums))
            picked = drawn if places is None else places.item(drawn)
            is_likely = weight >= floor
            if is_likely and (self._top_p == 1 or sums.item(-1) - weight < room):
                return picked
            kept = (weights > weight if is_likely else weights >= floor).nonzero()[0]
            if is_likely and not kept.size:
                return picked
            sums = self._running_sums(weights := weights.take(kept))
            if is_likely and sums.item(-1) < room:
                return picked
            places = kept if places is None else places.take(kept)

    def _running_sums(self, weights: Array) -> Array:
        """The sum of the weights up to each one, or if they are many, up to each block's end."""
        if weights.size > _BLOCK:
            blocks = -(-weights.size // _BLOCK)
            if self._starts.size < blocks:
                self._starts = np.arange(0, weights.size, _BLOCK)
            weights = np.add.reduceat(weights, self._starts[:blocks])
        sums: Array = np.add.accumulate(weights.astype(np.float64))
        return sums

    def _draw(self, weights: Array, sums: Array) -> int:
        """The first place where the running sum reaches a random fraction of the whole."""
        place = bisect_left(sums.data, goal := sums.item(-1) * next(self._fractions))
        if weights.size <= _BLOCK:
            return place
        inner = self._running_sums(weights[place * _BLOCK : (place + 1) * _BLOCK])
        rest = goal - sums.item(place - 1) if place else goal
        return place * _BLOCK + bisect_left(inner.data, min(rest, inner.item(-1)))


def _fractions(seed: int, choice: int) -> Iterator[float]:
    """Random numbers above 0. Greedy decoding asks for none, and so imports no `numpy.random`."""
    key = (choice,) if choice else ()
    random = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))
    while True:
        yield from (1 - random.random(64)).tolist()


def best_of(logits: Array) -> int:
    best = int(logits.argmax())
    if not math.isfinite(logits.item(best)):
        raise Fail(f"The model's logits hold {logits[best]}, so no token can be picked.")
    return best


def likeliest(logits: Array, count: int) -> Array:
    """The ids of the `count` greatest logits and of those that tie with them, in rising order."""
    columns = logits.size // _ROWS
    if columns < 2 * count:
        return _reaching(logits, logits, count)
    # At least `count` logits reach the `count`th greatest of the columns' maxima.
    maxima = np.maximum.reduce(logits[: columns * _ROWS].reshape(_ROWS, columns))
    tokens = _reaching(logits, maxima, count)
    return tokens.take(_reaching(few := logits.take(tokens), few, count))


def _reaching(logits: Array, among: Array, count: int) -> Array:
    (among := among.copy()).partition(-count)
    places: Array = (logits >= among.item(-count)).nonzero()[0]
    return places
