"""Packs a chunk of a row for paired products, and decides which of its elements they may take.

Their error follows the L2 norms of the two chunks, and that of a direct sum follows its own terms.
So the packer bounds the sum of |a·b| from below, for all columns at once. With clips r and w,

    Σ |a·b|  ≥  w · Σ min(|a|, r)  −  r · Σ (w − min(|b|, w))

The weights give the last sum for their worst column. A row whose bound is too small has its few
*outliers* taken out, for a direct sum. If the rest fails too, as beside an infinity or a NaN, the
row is *listed*: all its elements that are not 0 get a direct sum. So is a row of mostly zeros,
as after a ReLU, since that is faster.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, U16, U32
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import Balanced
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    KIND,
    SCALE,
    TERM,
    loaded,
    summed,
)
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array

NORM_BITS = 12
"""A chunk's norm is about two to this power, at which weights from float16 still fit that type."""

LISTED_AT_ONCE = 4

_ROW_CLIP, _WEIGHT_CLIP, _LEAST_SUM = 0.625, 0.05, 1 / 256
"""In units of a chunk's root mean square: the two clips, and the mean of |a·b| that keeps the error
under 1e-5 of their sum. Normal numbers have 0.64."""

_SQUARES, _RESCUE = (2.0**-100, 2.0**120), 2.0**32
"""A row whose sum of squares is outside that range is listed, and scaled by this on the way."""

_OUTLYING, _TRIMS, _MOST_OUTLIERS = 4, 3, 32
"""An outlier is so many times the root mean square of the rest, which is trimmed so many times."""

_LEAST_REST = 2.0**-40
"""The squares of a scaled row's rest. Beside less, its outliers could overflow."""


@frozen()
class Records:
    """A record has its header, its elements up to `padded`, and its list or its outliers.

    Its kind is the length of its list, or -1 less the number of its outliers.
    """

    chunk: int
    lanes: int
    sparse: int
    """Up to so many elements that are not 0, a list is faster."""

    @property
    def rounds(self) -> int:
        return -(-self.chunk // 3)

    @property
    def lines(self) -> int:
        """The lines of a panel's chunk. A list is filled up with the first line past the chunk."""
        return max(3 * self.rounds, self.chunk + 1)

    @property
    def padded(self) -> int:
        return -(-self.lines // self.lanes) * self.lanes

    @property
    def words(self) -> int:
        tail = max(self.padded // 2 + 2 * self.lanes, 2 * (_MOST_OUTLIERS + self.lanes))
        return HEADER + -(-(self.padded + tail) // HEADER) * HEADER

    @property
    def unit(self) -> float:
        """The root mean square of a scaled chunk."""
        return (1 << NORM_BITS) / math.sqrt(self.chunk)

    def numbers(self, record: Value) -> Value:
        """Which elements a row has listed."""
        return (record + (HEADER + self.padded)).pointer(U16)

    def outliers(self, record: Value) -> tuple[Value, Value]:
        """Their numbers and their values."""
        tail = record + (HEADER + self.padded)
        return tail.pointer(I32), tail + (_MOST_OUTLIERS + self.lanes)

    def least_share(self, weights: Balanced) -> Array:
        """The mean that a row's clipped elements must reach in each chunk, as a part of the clip.

        The weights have their norm. Dead features and columns do not count.
        """
        sizes, clip = np.abs(weights.rest, out=weights.spare), _WEIGHT_CLIP * self.unit
        reached = np.einsum("cfn->cn", np.minimum(sizes, clip, out=sizes)) / clip
        lacking = np.count_nonzero(weights.factors, 1)[:, None] - reached
        worst: Array = np.where(weights.norms > 0, lacking, 0).max(1)
        return _LEAST_SUM / (_ROW_CLIP * _WEIGHT_CLIP) + worst / self.chunk

    def pack(self, k: Code, to: Value, source: Value, span: Span, table: Value) -> None:
        """The table has each feature's factor, and at `padded` the `least_share`."""
        elements, whole, starts = to + HEADER, Span(self.lanes), range(0, self.chunk, self.lanes)
        zero = k.const(0, F32, self.lanes)

        def given(at: int, end: int, growth: Value | None = None) -> Value:
            factor = (table + at).load(whole)
            x = loaded(source, span, self.lanes, at, end)
            return x * (factor * growth if growth else factor)

        sums, filled = [zero] * 3, k.const(0)
        for at in starts:
            (elements + at).store(x := given(at, self.chunk))
            sums.append(x.fma(x, sums.pop(0)))
            filled += x.ne(0).bit_mask().apply("popcount")
        for at in range(len(starts) * self.lanes, self.padded, self.lanes):
            (elements + at).store(zero)
        squares = summed(sums)
        is_small, is_finite = squares < _SQUARES[0], squares < _SQUARES[1]
        (to + SCALE).store(1)
        with k.when(is_small | ~is_finite):
            growth = is_small.select(k.const(_RESCUE, F32), 1 / _RESCUE)
            for at in starts:
                (elements + at).store(given(at, self.chunk, growth))
            (to + SCALE).store(1 / growth)
        with k.when(is_small | ~is_finite | (filled <= self.sparse)):
            self._list(k, to)
        with k.otherwise():
            scale, growth = _scales(squares)
            sums = [zero] * 3
            for at in starts:
                (elements + at).store(x := (elements + at).load(whole) * growth)
                sums.append(sums.pop(0) + self._clipped(x))
            (to + SCALE).store(scale)
            (to + KIND).pointer(I32).store(-1)
            # Loads from the record would lie across those stores, and wait for them.
            (to + TERM).store(self._term(k, given) * growth * growth)
            least = (table + self.padded).load() * (self.chunk * _ROW_CLIP * self.unit)
            with k.when(summed(sums) < least):
                self._split(k, to, least)

    def _clipped(self, x: Value) -> Value:
        return x.like(_ROW_CLIP * self.unit).min(x.apply("abs"))

    def _term(self, k: Code, vector: Callable[[int, int], Value]) -> Value:
        """`vector` gives the elements from a start, and zeros from an end."""
        term, rounds = k.const(0, F32, self.lanes), self.rounds
        for at in range(0, min(rounds, self.chunk - rounds), self.lanes):
            term = vector(at, rounds).fma(vector(rounds + at, min(2 * rounds, self.chunk)), term)
        return summed([term])

    def _list(self, k: Code, record: Value) -> None:
        count, numbers, step = k.var(0), self.numbers(record), 2 * self.lanes
        for at in k.range(0, self.chunk, step):
            own = k.lane_numbers(step).to(U16) + at.to(U16)
            are_there = (record + HEADER + at).load(Span(step)).ne(0) & (own < self.chunk)
            (numbers + count.get()).store(own.compress(are_there))
            count.set(count.get() + are_there.bit_mask().apply("popcount"))
        (numbers + count.get()).store(self.chunk, Span(LISTED_AT_ONCE))
        (record + KIND).pointer(I32).store(count.get().to(I32))

    @routine
    def _split(self, k: Code, record: Value, least: Value) -> None:
        """Takes the outliers out of a scaled row and scales the rest again, or else lists it."""
        elements, whole = record + HEADER, Span(self.lanes)

        def total(term: Callable[[Value], Value], limit: Value, others: float = 0) -> Value:
            """A sum over the elements, in which those above the limit count as `others`."""
            sums = k.var(k.const(0, F32, self.lanes))
            for at in k.range(0, self.chunk, self.lanes):
                x = (elements + at).load(whole)
                sums.set(sums.get() + (x.apply("abs") <= limit).select(term(x), others))
            return summed([sums.get()])

        limit, squares = k.var(k.const(0, F32)), k.var(k.const(4**NORM_BITS, F32))
        for _ in k.range(0, _TRIMS):
            limit.set((squares.get() * (_OUTLYING**2 / self.chunk)).apply("sqrt"))
            squares.set(total(lambda x: x * x, limit.get()))
        scale, growth = _scales(squares.get().max(_LEAST_REST))
        passes = total(lambda x: self._clipped(x * growth), limit.get()) >= least
        are_few = total(lambda x: x.like(0), limit.get(), 1) <= _MOST_OUTLIERS
        with k.when(passes & are_few):
            count, (numbers, values) = k.var(0), self.outliers(record)
            for at in k.range(0, self.chunk, self.lanes):
                x = (elements + at).load(whole)
                are_out, x = x.apply("abs") > limit.get(), x * growth
                own = k.lane_numbers(self.lanes).to(I32) + at.to(I32)
                (numbers + count.get()).store(own.compress(are_out))
                (values + count.get()).pointer(I32).store(x.bits(I32).compress(are_out))
                (elements + at).store(are_out.select(0, x))
                count.set(count.get() + are_out.bit_mask().apply("popcount"))
            (record + SCALE).store((record + SCALE).load() * scale)
            (record + KIND).pointer(I32).store((-1 - count.get()).to(I32))
            term = self._term(k, lambda at, end: loaded(elements, whole, self.lanes, at, end))
            (record + TERM).store(term)
        with k.otherwise():
            self._list(k, record)


def _scales(squares: Value) -> tuple[Value, Value]:
    """The power of two that is left when a chunk with that sum of squares has its norm, and the
    inverse of it."""
    exponent = (((squares.bits(U32) >> 23) + 128) >> 1) - NORM_BITS
    return (exponent << 23).bits(F32), ((254 - exponent) << 23).bits(F32)
