"""How rows and constant weights are rounded to int16.

A chunk is scaled by its L2 norm, so that no sum of 32 bits can overflow. A row with an infinity or
a NaN keeps just those elements, as bfloat16.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import F32, I16, I32, U8, U16, U32
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import Balanced, inverse
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    KIND,
    SCALE,
    TERM,
    ScaledTile,
    loaded,
    summed,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array

_ROW_NORM, _COLUMN_NORM, _LARGEST = 32750, 65500, 32767
"""The norms' product is under 2³¹, with room for what rounding adds. No element of a row can pass
its norm, and a column with a large element gets a smaller one."""

_INVERSE_ROOT = 0x66B0_8000
"""Less half the bits of a sum of squares, it gives the bits of a factor that takes the norm to at
most `_ROW_NORM`, and at least 93% of it. A root and a division would keep a short row waiting."""

SQUARES, _RESCUES = (2.0**-100, 2.0**120), (2.0**90, 2.0**-70)
"""A row whose sum of squares is outside that range is first scaled by one of these."""

ROUNDS = 1.5 * 2**23
"""Added to a float, it leaves the nearest integer in the low bits."""

_PAIRED_NORM, _PAIRED_PEAK = 46300, 22000
"""Paired rows and columns have one norm. An element of each must add up within int16, and a row
gets the larger part of that, since activations have more outliers than weights do."""

_Pieces: TypeAlias = Iterable[tuple[Index, list[Value]]]
"""A chunk of a row, as places with the one or two vectors that start there."""


@frozen()
class ShortFormat(ScaledTile):
    """A word holds two neighbouring elements of a chunk."""

    takes_whole_chunks: ClassVar[bool] = True
    """Whether the inner loop runs on to the end of a last chunk."""

    is_paired: bool = False

    @property
    def rounds(self) -> int:
        return self._words - 2 * self._triples

    @property
    def _words(self) -> int:
        return self.chunk // 2

    @property
    def _triples(self) -> int:
        """The first rounds, which take three words each. Two of those are a pair."""
        return self._words // 3 * self.is_paired

    @property
    def _padded(self) -> int:
        """The chunk, as whole vectors."""
        return -(-self.chunk // self.lanes) * self.lanes

    @property
    def record_words(self) -> int:
        return HEADER + -(-self._padded // (2 * HEADER)) * HEADER

    @property
    def panel_format(self) -> Packing:
        """The columns' terms come after the words."""
        size = 4 * self.columns * (1 + self._words + self.is_paired)
        return Packing(U8, self.chunk, size, table=4 * self._padded)

    @property
    def _column_limits(self) -> tuple[int, int]:
        """The largest norm of a chunk of a column, and its largest element."""
        return (
            (_PAIRED_NORM, _LARGEST - _PAIRED_PEAK) if self.is_paired else (_COLUMN_NORM, _LARGEST)
        )

    def _packed(self, weights: Balanced) -> tuple[Sequence[Array], Array]:
        factors, rest, sizes, norms, spare = weights
        peaks = np.abs(rest, out=spare).max(1)
        steps = np.maximum(*map(np.divide, (norms, peaks), self._column_limits))
        rest *= inverse(steps)[:, None]
        whole = np.rint(rest, out=spare)
        lost = np.nonzero(whole == 0)  # an infinity would give NaN there
        whole[lost] = np.sign(rest[lost])
        pairs = np.empty((len(rest), self._words, rest.shape[2], 2), I16)
        pairs[..., 0], pairs[..., 1] = whole[:, ::2], whole[:, 1::2]
        table = np.pad(factors, [(0, 0), (0, self._padded - self.chunk)])
        parts = [(steps * sizes)[:, None], pairs]
        if self.is_paired:
            first, second = (pairs[:, n : 3 * self._triples : 3] for n in (0, 1))
            terms = np.multiply(first, second, dtype=I32).sum(1, I32)
            parts.append(-(terms[:, None, :, 0] + terms[:, None, :, 1]))
        return parts, table

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        lanes, codes = self.lanes, (to + HEADER).pointer(U16)

        if span.active and self.takes_whole_chunks:
            for at in k.range(span.active // lanes * lanes, self.chunk, lanes):
                (codes + at).store(0, Span(lanes))

        def scaled(at: Index, x: Value) -> Value:
            return x * (table.pointer(F32) + at).load(Span(lanes)) if table else x

        def unrolled() -> Iterator[tuple[Index, list[Value]]]:
            for at in range(0, self.chunk, 2 * lanes):
                starts = range(at, self.chunk, lanes)[:2]
                yield at, [scaled(n, loaded(source, span, lanes, n, self.chunk)) for n in starts]

        def looped(rescue: Value | None = None) -> Iterator[tuple[Index, list[Value]]]:
            for at in k.range(0, end := k.const(span.active or self.chunk), lanes):
                x = scaled(at, (source + at).load(Span(lanes, end - at)))
                yield at, [x * rescue if rescue else x]

        def sum_of_squares(pieces: _Pieces) -> Value:
            sums = [k.var(k.const(0, F32, lanes)) for _ in range(2)]
            for _, vectors in pieces:
                for x, total in zip(vectors, sums, strict=False):
                    total.set(x.fma(x, total.get()))
            whole = summed(halves := [total.get() for total in sums])
            if not self.is_paired:
                return whole
            peak = halves[0].max(halves[1]).fold(Value.max)  # no square is larger than its lane's
            norm, most = ((_ROW_NORM / x) ** 2 for x in (_PAIRED_NORM, _PAIRED_PEAK))
            return (whole * norm).max(peak * most)

        def write(pieces: _Pieces, step: Value, growth: Value) -> None:
            for at, vectors in pieces:
                low, *high = (x.fma(growth, ROUNDS).bits(U16) for x in vectors)
                (codes + at).store(low.shuffle(range(0, 2 * lanes * len(vectors), 2), *high))
            (to + SCALE).store(step)
            (to + KIND).pointer(I32).store(-1)

        # A chunk stays in registers if it fits, and a last one may be far shorter than the others.
        first: _Pieces = looped() if span.active else unrolled()
        again: _Pieces = looped() if span.active else unrolled()
        if not span.active and self.chunk <= lanes * lanes:
            first = again = list(first)
        squares = sum_of_squares(first)
        with k.when(~(is_small := squares < SQUARES[0]) & (squares < SQUARES[1])):
            growth = (_INVERSE_ROOT - (squares.splat(lanes).bits(U32) >> 1)).bits(F32)
            write(again, 1 / growth.lane(0), growth)
        with k.otherwise():
            rescue = is_small.select(k.const(_RESCUES[0], F32), _RESCUES[1])
            with k.when((squares := sum_of_squares(looped(rescue))) < np.inf):
                step = squares.apply("sqrt") * (1 / _ROW_NORM) / rescue
                step = squares.eq(0).select(1, step + np.finfo(F32).smallest_subnormal)
                write(looped(rescue), step, 1 / (step * rescue))
            with k.otherwise():
                self._pack_not_finite(to, looped())
        if self.is_paired:
            paired = None if self.takes_whole_chunks else span.active
            (to + TERM).pointer(I32).store(self._term(k, (to + HEADER).pointer(I32), paired))

    def _paired_words(self, depth: Value) -> Value | int:
        """The words of so much of a chunk that lie in rounds of three."""
        if self.takes_whole_chunks or not self.is_paired:
            return 3 * self._triples
        return (depth + 1) // 2 // 3 * 3

    def _term(self, k: Code, words: Value, depth: Value | None) -> Value:
        total, span = k.const(0, I32, self.lanes), Span(self.lanes)
        for at in range(0, end := 3 * self._triples - 2, self.lanes):
            firsts = k.vector([-(n % 3 == 0 and n < end) for n in range(at, at + self.lanes)])
            following = (words + (at + 1)).load(span).bits(I16)
            own = Span(self.lanes, depth and (k.const(self._paired_words(depth)) - at).max(0))
            total = total.dot((words + at).load(own) & firsts.to(I32), following, I16)
        return summed([total])

    def _pack_not_finite(self, to: Value, pieces: _Pieces) -> None:
        for at, (x,) in pieces:
            kept = (x.apply("abs") < np.inf).select(0, x.bits(U32) >> 16)
            ((to + HEADER).pointer(U16) + at).store(kept.to(U16))
        (to + SCALE).store(1)
        (to + KIND).pointer(I32).store(0)
