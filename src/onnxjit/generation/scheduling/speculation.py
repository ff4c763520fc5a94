"""Decides how many proposed tokens a step verifies, from their chances and the cost of a row."""

from __future__ import annotations

from onnxjit.generation.scheduling.proposals import Proposer

MOST_PROPOSED = 15

_FIRST_ROWS, _ROW, _SURCHARGE = 4, 0.1, 0.15
"""The first rows of a step mostly wait for the weights, and later ones also for the arithmetic.
The costs are shares of a step of one row, with int4 weights. With experts every row is dear."""

_SCALES = 0.25, 7.0
_FIRST_GAIN, _LAST_GAIN = 20.0, 2.0
"""The first steps move the estimate most, since the model may be far from the usual one."""


class Speculation:
    """It fits the cost of further rows to the steps' times. No token depends on what it decides."""

    def __init__(self) -> None:
        self._seconds, self._scale = 0.0, 1.0
        """The time of a step of one row, and a factor on the usual cost of further rows."""
        self._gain = _FIRST_GAIN
        self._usual_cost = 1.0
        """That of the recent steps, on which the time of one row rests."""

    def _cost(self, rows: int) -> float:
        surcharge = max(rows - _FIRST_ROWS, 0) * _SURCHARGE * min(self._scale, 1)
        return 1 + (rows - 1) * _ROW * self._scale + surcharge

    def _growth(self, rows: int) -> float:
        """The share by which one more row makes a step longer."""
        return self._cost(rows + 1) / self._cost(rows) - 1

    def observe(self, rows: int, seconds: float) -> None:
        """The time of one row follows the steps closely, since it changes with the length of the
        text. Only the contrast between steps of different widths tells what a further row costs."""
        cost = self._cost(rows) if rows > 1 else 1
        expected = self._seconds * cost
        if not expected / 2 < seconds < expected * 2:  # as after a compile, or with another text
            self._seconds, self._usual_cost = seconds / cost, cost
            return
        error = (seconds - expected) / (seconds + expected)
        contrast = (cost - self._usual_cost) / (cost + self._usual_cost)
        self._seconds *= 1 + 0.6 * error
        self._usual_cost += 0.3 * (cost - self._usual_cost)
        if abs(contrast) > 0.02:
            change = min(max(self._gain * error * contrast, -0.3), 0.4)
            self._scale = min(max(self._scale * (1 + change), _SCALES[0]), _SCALES[1])
            self._gain += 0.05 * (_LAST_GAIN - self._gain)

    def least_chance(self, rows: int) -> float:
        """The chance that a proposed token must exceed in a step of so many sequences."""
        return rows * self._growth(rows) if rows > 1 else self._scale * _ROW

    def propose(self, rows: int, offers: list[tuple[Proposer, int, list[int]]]) -> None:
        """Fills each offer's list with at most its count of tokens. The likeliest are added for as
        long as each raises the tokens that the whole step is expected to give in a second."""
        least, expected, counts = self.least_chance(rows), float(rows), [0] * len(offers)
        ranked = [
            (chance, index)
            for index, (proposer, most, _) in enumerate(offers)
            for chance in proposer.chances(least, most)
        ]
        for chance, index in sorted(ranked, reverse=True):
            if chance <= expected * self._growth(rows):
                break
            expected, rows = expected + chance, rows + 1
            counts[index] += 1
        for (proposer, _, proposal), count in zip(offers, counts, strict=True):
            proposal += proposer.proposal(count)
