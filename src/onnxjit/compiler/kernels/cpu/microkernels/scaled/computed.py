"""The micro-kernel of `int16_attention`, which rounds both operands as the kernel packs them.

Each query and each key has a scale of its own. Each value is first divided by its L1 norm, and
its weight in every row is multiplied by that. So a value counts for as much as it adds to the
result, and one under a mask cannot take the digits of the others.

A row or a column that int16 cannot stand for gets NaN as its scale, and the GEMM then computes its
sums the direct way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.dtypes import F32, I16, I32, U32
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing, Panel, Tile, Use
from onnxjit.compiler.kernels.cpu.microkernels.geometry import KEYS_PER_ROUND, Geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.short_format import ROUNDS, SQUARES
from onnxjit.compiler.kernels.cpu.microkernels.scaled.shorts import (
    ShortTile,
    gain_of,
    objection_to_int16,
)
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import SCALE, Row, Rows
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_OPEN_CHUNK = 128

_PER_SCORES, _PER_VECTOR = 176, 46
"""What it takes in addition, in the time of vector FMAs: for a square of scores, and for a vector
of a token's query, key and value."""

_NEVER = 1 << 30


@frozen()
class ComputedShorts(ShortTile):
    uses, slice_kb, fuses_epilogue = Use.ATTENTION, (), False
    takes_whole_chunks, joins_taps, distrusts_lines = False, False, True

    is_one_chunk: bool = False
    weighs_lines: bool = False
    """Whether the rows take a factor from each line of `b`."""

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        return objection_to_int16(problem, target)

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        longest = min(dims.bounds(x)[1] for x in shapes[0].problem.body.shape[-2:])
        return cls.fewest_tokens(shapes[0], target) <= min(longest, _NEVER - 1)

    @staticmethod
    def fewest_tokens(scores: Geometry, target: Target) -> int:
        depth = dims.likely(scores.depth)
        saved = 2 * depth * (1 - 1 / gain_of(target)) - _PER_SCORES / target.lanes(F32)
        return math.ceil(_PER_VECTOR * depth / saved) if saved > 0 else _NEVER

    @staticmethod
    def chunk_of(shape: Geometry, columns: int) -> int:
        if shape.problem.horizon is not None:  # no chunk may depend on where a tile's keys end
            return KEYS_PER_ROUND
        is_fixed = isinstance(shape.depth, int)
        return ShortTile.chunk_of(shape, columns) if is_fixed else _OPEN_CHUNK

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> ComputedShorts:
        tile = super().of(shape, target, knobs)
        return replace(tile, is_one_chunk=dims.bounds(shape.depth)[1] <= tile.chunk)

    def for_weighted_sums(self) -> ComputedShorts:
        return replace(self, weighs_lines=True)

    # Formats

    @property
    def round(self) -> int:
        return 2

    @property
    def panel_format(self) -> Packing:
        """A table has the factors, and then their inverses."""
        return super().panel_format._replace(table=8 * self._padded * self.weighs_lines)

    def pack_table(self, table: Value, line: Value, norms: Value) -> None:
        factors = (norms * 0.25).max(SQUARES[0])  # so that both are normal numbers
        (table.pointer(F32) + line).store(norms.eq(0).select(0, factors))
        (table.pointer(F32) + (line + self._padded)).store(1 / factors)

    def pack_columns(
        self, k: Code, to: Value, staged: Value, depth: Value, table: Value | None
    ) -> None:
        span, starts = Span(self.lanes), range(0, self.columns, self.lanes)

        def line_at(line: Value) -> list[Value]:
            vectors = [(staged + (line * self.columns + at)).load(span) for at in starts]
            factor = table and (table.pointer(F32) + (line + self._padded)).load()
            return [x * factor for x in vectors] if factor else vectors

        sums, peaks = ([k.var(k.const(0, x, self.lanes)) for _ in starts] for x in (F32, U32))
        for line in k.range(0, depth):
            for x, total, peak in zip(line_at(line), sums, peaks, strict=True):
                total.set(x.fma(x, total.get()))
                peak.set(peak.get().max(x.apply("abs").bits(U32)))
        growths = []
        for at, total, peak in zip(starts, sums, peaks, strict=True):
            squares, largest = total.get(), peak.get().bits(F32)
            norm, most = self._column_limits
            step = (squares.apply("sqrt") * (1 / norm)).max(largest * (1 / most))
            fits = (squares >= SQUARES[0]) & (squares < SQUARES[1])
            (to.pointer(F32) + at).store((fits | largest.eq(0)).select(step, np.nan))
            growths.append(1 / fits.select(step, 1))
        for line in k.range(0, depth, 2):
            pairs, lines = to.pointer(U32) + (line // 2 + 1) * self.columns, (line, line + 1)
            for at, growth, *two in zip(starts, growths, *map(line_at, lines), strict=True):
                even, odd = (x.fma(growth, ROUNDS).bits(U32) for x in two)
                (pairs + at).store(even & 0xFFFF | odd << 16)
        if self.is_paired:
            self._pack_terms(k, to.pointer(I32) + self.columns, depth)

    def _pack_terms(self, k: Code, words: Value, depth: Value) -> None:
        span, starts = Span(self.lanes), range(0, self.columns, self.lanes)
        terms = [k.var(k.const(0, I32, self.lanes)) for _ in starts]
        for line in k.range(0, self._paired_words(depth), 3):
            for at, term in zip(starts, terms, strict=True):
                x, y = ((words + ((line + n) * self.columns + at)).load(span) for n in (0, 1))
                term.set(term.get().dot(x, y.bits(I16), I16))
        for at, term in zip(starts, terms, strict=True):
            (words + (self._words * self.columns + at)).store(0 - term.get())

    def _pack_not_finite(self, to: Value, pieces: object) -> None:
        (to + SCALE).store(np.nan)

    # The product

    def lower(self, finely: bool) -> Sequence[int]:
        return (self.rows // 2,)

    def accumulate(self, k: Code, tile: Tile) -> None:
        assert tile.corner
        depth, pitch = tile.panel.depth, k.const(tile.pitch)
        last = (depth - 1).max(0) // self.chunk
        for chunk in [k.const(0)] if self.is_one_chunk else k.range(0, last + 1):
            record = tile.rows[0] + chunk * (self.rows * self.record_words)
            first = Row(record, tile.corner, chunk.min(1) * self.lanes, tile.corner)
            rows = Rows(first, (self.record_words, pitch, pitch))
            start = tile.panel.start + chunk * self.panel_format.size
            panel = Panel(start, (depth - chunk * self.chunk).min(self.chunk))
            self._together(k, list(map(rows.at, range(len(tile.rows)))), panel)

    def _add_all(
        self, k: Code, rows: Sequence[Row], panel: Value, sums: Iterable[Iterable[Value]]
    ) -> None:
        for row, line in zip(rows, sums, strict=True):
            self._add(row, panel, line)

    @property
    def is_checked(self) -> bool:
        return True

    def trusts(self, sums: Value) -> Value:
        return sums.eq(sums)
