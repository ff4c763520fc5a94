"""The micro-kernel of `"half"` on x86, which rounds both operands to int16.

One instruction multiplies twice as many of those as of floats. `short_format.py` has the rounding.
A row's infinities and NaNs are multiplied as floats.

On AMD's cores the products are also paired, as in `paired.py`. With integers that is exact, so it
needs no guard, and a loop that does not pair them gives the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Self

from onnxjit.compiler.dtypes import F32, I16, I32, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import Panel, Tile, Use
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.short_format import ShortFormat
from onnxjit.compiler.kernels.cpu.microkernels.scaled.tile import (
    HEADER,
    SCALE,
    TERM,
    Overheads,
    Row,
    even_chunk,
    kind_of,
)
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.weights import look_trained
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims

_LONGEST_CHUNK = 256
"""The error grows with its root, and is then 1.6e-4."""

_FEWEST_STREAMED = 1 << 14
"""With so many weights, a few rows gain more from reading half the bytes than packing costs."""

_ONE_MULTIPLIER = ("haswell", "broadwell", "bdver4", "znver1", "znver2")
"""These have half as many pipes for products of integers as for FMA."""

_PAIRED = {(6, 3): 2.7, (5, 4): 2.7, (4, 4): 2.65, (10, 2): 2.6}
"""The tiles that pair their products, with their gains."""

_MOST_ZEROS = 0.9
"""Pruned weights are rounded like others, and a selection is not."""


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


class ShortTile(ShortFormat):
    prefix, uses = "int16_", Use.MATMUL | Use.CONV | Use.WINOGRAD | Use.CHAIN | Use.PICKS
    joins_taps, bulk, most_growth = True, 0.5, 4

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
