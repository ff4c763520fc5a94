"""Decides how many proposed tokens a step verifies, from their chances and the cost of a row."""

from __future__ import annotations

import math

from onnxjit.generation.scheduling.proposals import Proposer

MOST_PROPOSED = 15

_CHEAP_ROWS, _CHEAP_ROW, _DEAR_ROW = 4, 0.1, 0.25
"""The first rows of a step mostly wait for the weights, and later ones for the arithmetic. The
costs are shares of a step of one row, with int4 weights."""

_SCALES = 0.25, 4.0
_LARGEST_ERROR = 0.3
"""A step that compiled or lost its core must not count for much."""


def _extra(rows: int) -> float:
    cheap = min(rows, _CHEAP_ROWS)
    return (cheap - 1) * _CHEAP_ROW + (rows - cheap) * _DEAR_ROW


class Speculation:
    """It fits the cost of further rows to the steps' times. No token depends on what it decides."""

    def __init__(self) -> None:
        self._seconds, self._scale = 0.0, 1.0
        """A step takes `_seconds * (1 + _scale * _extra(rows))`."""

    def observe(self, rows: int, seconds: float) -> None:
        """Takes a step of gradient descent on the logarithms. The time of one row follows fast,
        since it changes with the length of the text."""
        cost = 1 + self._scale * _extra(rows)
        if not self._seconds or seconds < self._seconds / 2:
            self._seconds = seconds / cost
            return
        error = math.log(seconds / (self._seconds * cost))
        error = min(max(error, -_LARGEST_ERROR), _LARGEST_ERROR)
        self._seconds *= 1 + 0.3 * error / cost**2
        if rows > 1:
            scale = self._scale * (1 + 0.15 * error)
            self._scale = min(max(scale, _SCALES[0]), _SCALES[1])

    def propose(self, sequences: list[tuple[Proposer, list[int]]]) -> None:
        """Fills each sequence's list. The likeliest tokens are added for as long as each raises
        the tokens that the whole step is expected to give in a second."""
        rows = len(sequences)
        least = rows * self._growth(rows)
        offers = [(x, i) for i, (own, _) in enumerate(sequences) for x in own.chances(least)]
        if not offers:
            return
        expected, counts = float(rows), [0] * rows
        for chance, index in sorted(offers, reverse=True):
            if chance <= expected * self._growth(rows):
                break
            expected, rows = expected + chance, rows + 1
            counts[index] += 1
        for (proposer, proposal), count in zip(sequences, counts, strict=True):
            if count:
                proposal += proposer.proposal(count)

    def _growth(self, rows: int) -> float:
        """The share by which one more row makes a step longer."""
        row = _CHEAP_ROW if rows < _CHEAP_ROWS else _DEAR_ROW
        return self._scale * row / (1 + self._scale * _extra(rows))
