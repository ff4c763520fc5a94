"""The micro-kernel of `"half"` on x86, which rounds both operands to int16.

One instruction multiplies twice as many of those as of floats. A chunk is scaled by its L2 norm, so
that no sum of 32 bits can overflow. A row with an infinity or a NaN keeps just those elements, and
multiplies them as floats.

On AMD's cores the products are also paired, as in `paired.py`. With integers that is exact, so it
needs no guard, and a loop that does not pair them gives the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar, Self, TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import F32, I16, I32, U8, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing, Panel, Tile, Use
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import Balanced, inverse
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    KIND,
    SCALE,
    TERM,
    Overheads,
    Row,
    ScaledTile,
    even_chunk,
    kind_of,
    loaded,
    summed,
)
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.weights import look_trained
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array

_ROW_NORM, _COLUMN_NORM, _LARGEST = 32750, 65500, 32767
"""The norms' product is under 2³¹, with room for what rounding adds. No element of a row can pass
its norm, and a column with a large element gets a smaller one."""

_INVERSE_ROOT = 0x66B0_8000
"""Less half the bits of a sum of squares, it gives the bits of a factor that takes the norm to at
most `_ROW_NORM`, and at least 93% of it. A root and a division would keep a short row waiting."""

_LONGEST_CHUNK = 256
"""The error grows with its root, and is then 1.6e-4."""

SQUARES, _RESCUES = (2.0**-100, 2.0**120), (2.0**90, 2.0**-70)
"""A row whose sum of squares is outside that range is first scaled by one of these."""

ROUNDS = 1.5 * 2**23
"""Added to a float, it leaves the nearest integer in the low bits."""

_FEWEST_STREAMED = 1 << 14
"""With so many weights, a few rows gain more from reading half the bytes than packing costs."""

_ONE_MULTIPLIER = ("haswell", "broadwell", "bdver4", "znver1", "znver2")
"""These have half as many pipes for products of integers as for FMA."""

_PAIRED = {(6, 3): 2.7, (5, 4): 2.7, (4, 4): 2.65, (10, 2): 2.6}
"""The tiles that pair their products, with their gains."""

_PAIRED_NORM, _PAIRED_PEAK = 46300, 22000
"""Their rows and columns have one norm. An element of each must add up within int16, and a row gets
the larger part of that, since activations have more outliers than weights do."""

_MOST_ZEROS = 0.9
"""Pruned weights are rounded like others, and a selection is not."""


_Pieces: TypeAlias = Iterable[tuple[Index, list[Value]]]
"""A chunk of a row, as places with the one or two vectors that start there."""


def objection_to_int16(problem: Contraction, target: Target) -> str:
    if problem.a.memory.dtype != F32 or problem.scaling:
        return "it takes float32"
    if not (target.has("avx2") and target.has("fma")):
        return "it takes x86 with AVX2"
    return "the precision does not allow int16" * (Format.INT16_BLOCKS not in problem.formats)


def gain_of(target: Target) -> float:
    """How many times as fast as FMA the inner loop is."""
    if _has_dots(target):
        return 1.95
    if target.adds_beside_fma:
        return 1.6
    # Intel adds integers on a third port, except with 512 bits.
    return 1 if target.vector_bytes == 64 or target.cpu in _ONE_MULTIPLIER else 1.3


def _has_dots(target: Target) -> bool:
    return target.has("avx512vnni") or (target.has("avxvnni") and target.vector_bytes < 64)


@frozen()
class ShortTile(ScaledTile):
    """A round takes two neighbouring elements of the chunk."""

    prefix, uses = "int16_", Use.MATMUL | Use.CONV | Use.WINOGRAD | Use.CHAIN | Use.PICKS
    joins_taps, bulk, most_growth = True, 0.5, 4
    takes_whole_chunks: ClassVar[bool] = True
    """Whether the inner loop runs on to the end of a last chunk."""

    is_paired: bool = False

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if isinstance(problem.b, Access):
            return "it takes constant weights"
        if fault := objection_to_int16(problem, target):
            return fault
        is_fit = look_trained(problem.b, problem.batch_rank, _MOST_ZEROS)
        return "" if is_fit else "these weights get direct sums"

    @classmethod
    def tiles(cls, target: Target) -> dict[tuple[int, int], float]:
        gain = gain_of(target)
        if target.registers < 32:  # a product that is added in a second step takes a register
            return {(4, 3): gain, (6, 2): gain} if _has_dots(target) else {(6, 2): gain}
        plain = {(6, 4): gain, (8, 3): gain, (8, 2): 0.97 * gain, (4, 4): 0.95 * gain}
        return plain | _PAIRED if cls._pairs(target) else plain

    @classmethod
    def overheads(cls, shape: Geometry, target: Target, tile: tuple[int, int]) -> Overheads:
        is_one_chunk = shape.taps == 1 and dims.likely(shape.depth) <= _LONGEST_CHUNK
        finish = 1.5 if is_one_chunk and not shape.transformed else 5
        is_paired = cls._pairs(target) and tile in _PAIRED
        finish, record, vector = (finish + 3, 38, 6) if is_paired else (finish, 20, 5)
        return finish * target.fmas_per_cycle, record * target.fmas_per_cycle, vector

    @classmethod
    def _pairs(cls, target: Target) -> bool:
        return target.adds_beside_fma and _has_dots(target)

    @staticmethod
    def streams(shape: Geometry) -> bool:
        weights = dims.likely(shape.depth * shape.taps * shape.width)
        return weights >= _FEWEST_STREAMED and not shape.transformed

    @staticmethod
    def chunk_of(shape: Geometry, columns: int) -> int:
        return 2 * even_chunk(-(-dims.static(shape.depth) // 2), _LONGEST_CHUNK // 2)

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> Self:
        sizes = cls.sizes(shape, target, knobs)
        return cls(*sizes, cls._pairs(target) and sizes[:2] in _PAIRED)

    # Formats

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

    # The product

    @property
    def deepest_in_registers(self) -> int:
        return self.chunk * self.fuses_epilogue

    def are_ordinary(self, records: Sequence[Value]) -> Value:
        return functools.reduce(Value.__and__, map(kind_of, records)) < 0

    def accumulate(self, k: Code, tile: Tile) -> None:
        if tile.corner:
            super().accumulate(k, tile)
            return
        panel, span = tile.panel._replace(depth=k.const(self.chunk)), Span(self.lanes)
        for record, line, totals in zip(
            tile.rows, self._sums(k, tile.rows, panel), tile.sums, strict=True
        ):
            for at, x, total in zip(self.used, line, totals, strict=True):
                x *= (panel.start.pointer(F32) + at).load(span)
                total.set(x.fma((record + SCALE).load(), 0))

    def _together(self, k: Code, rows: Sequence[Row], panel: Panel) -> None:
        self._add_all(k, rows, panel.start, self._sums(k, [x.record for x in rows], panel))

    def _sums(self, k: Code, rows: Sequence[Value], panel: Panel) -> Iterator[Iterator[Value]]:
        """Those of one chunk of these records, before their scales."""
        span, b = Span(self.lanes), k.var(panel.start.pointer(I32) + self.columns)
        terms = [k.const(0, I32, self.lanes)] * len(self.used)
        # A low or a thin tile waits for its loads, and would wait for memory to bring the terms.
        if pairs := self.is_paired and len(rows) > 2 and len(self.used) > 1:
            terms = [(b.get() + (self._words * self.columns + at)).load(span) for at in self.used]
        sums = [[k.var(x) for x in terms] for _ in rows]

        def line(ahead: int) -> list[Value]:
            start = b.get() + ahead * self.columns
            return [(start + at).load(span).bits(I16) for at in self.used]

        def word(row: Value, step: Value) -> Value:
            return (row.pointer(I32) + step + HEADER).load().splat(self.lanes)

        def end_round(step: Value, words: range) -> None:
            """Adds the plain products of a round's last words."""
            for number in words:
                own = line(number)
                for row, totals in zip(rows, sums, strict=True):
                    a = word(row, step + number)
                    for total, weights in zip(totals, own, strict=True):
                        total.set(total.get().dot(a, weights, I16).pinned())
                self._after_line(own, len(rows))
            b.set(b.get() + words.stop * self.columns)
            if panel.ahead:
                panel.ahead.advance(k)

        for step in k.range(0, paired := self._paired_words(panel.depth), 3):
            if pairs:
                first, second = line(0), line(1)
                for row, totals in zip(rows, sums, strict=True):
                    a0, a1 = (word(row, step + n).bits(I16) for n in (0, 1))
                    for total, b0, b1 in zip(totals, first, second, strict=True):
                        total.set(total.get().dot((a0 + b1).bits(I32), a1 + b0, I16).pinned())
            end_round(step, range(2 * pairs, 3))
        for step in k.range(paired, (panel.depth + 1) // 2):
            end_round(step, range(1))

        def finished(row: Value, totals: Sequence[Var]) -> Iterator[Value]:
            term = word(row, k.const(TERM - HEADER)) if pairs else None
            yield from ((x.get() - term if term else x.get()).to(F32) for x in totals)

        return map(finished, rows, sums)

    def _after_line(self, line: Sequence[Value], rows: int) -> None:
        """Follows the plain products of a line of the panel."""

    def _apart(self, k: Code, row: Row, panel: Value) -> None:
        sums = [k.var(k.const(0, F32, self.lanes)) for _ in self.used]
        for step in k.range(0, self.chunk):
            x = ((row.record + HEADER).pointer(U16) + step).load().to(U32) << 16
            with k.when(x.ne(0)):
                line = panel.pointer(I32) + (step // 2 + 1) * self.columns
                for total, at in zip(sums, self.used, strict=True):
                    pairs = (line + at).load(Span(self.lanes))
                    weights = (pairs << ((1 - step % 2) * 16).to(I32) >> 16).to(F32)
                    total.set(weights.fma(x.bits(F32), total.get()))
        self._add(row, panel, (x.get() for x in sums))

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}, int16 products{', paired' * self.is_paired}"
