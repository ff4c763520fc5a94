"""Describes a constant by formulas, if it is a stored triangle, a band or a row of positions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from onnxjit.generation.packing.spelled.linear import Linear, Region, split
from onnxjit.plan.records import Array

_MOST_RUNS = 4


class Table(NamedTuple):
    """A vector, or the diagonals of a matrix that is constant along each, from the bottom left."""

    runs: Sequence[tuple[int, float]]
    """Where each run starts, and its first number. The main diagonal has the place 0."""
    step: float = 0
    """By how much each number of a run exceeds the one before."""

    @staticmethod
    def of(values: Array) -> Table | None:
        if (values == (first := values.item(0))).all():
            return Table([(0, first + 0)])
        offset = 0
        if values.ndim == 2 and (values[1:, 1:] == values[:-1, :-1]).all():
            offset, values = 1 - len(values), np.concatenate([values[:0:-1, 0], values[0]])
        if values.ndim != 1:
            return None
        starts = [0, *(np.flatnonzero(values[1:] != values[:-1]) + 1).tolist()]
        if len(starts) <= _MOST_RUNS:
            return Table([(start + offset, values.item(start) + 0) for start in starts])
        first, last, gaps = values.item(0), values.item(-1), len(values) - 1
        if values.dtype.kind in "biu":
            step, error = (last - first) // gaps, 0.0
        else:
            step = (last - first) / gaps
            error = 2 * float(ml_dtypes.finfo(values.dtype).eps) * max(abs(first), abs(last))
        with np.errstate(all="ignore"):
            is_line = (np.abs(first + step * np.arange(len(values)) - values) <= error).all()
        return Table([(offset, first)], step) if is_line else None

    def at(self, index: Sequence[Linear], region: Region) -> Iterator[tuple[Region, Linear]]:
        place = index[1] - index[0] if len(index) == 2 else index[0] if index else Linear()
        for start, number in self.runs[:0:-1]:
            parts = {is_within: part for part, is_within in split(region, place - start)}
            if True in parts:
                yield parts[True], Linear(number)
            if False not in parts:
                return
            region = parts[False]
        start, number = self.runs[0]
        yield region, (place - start) * self.step + number
