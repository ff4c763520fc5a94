"""Multiplies one block of rows by one block of columns on tiles.

    pack the block's rows, split into their parts
    for each panel of 32 columns
        for each 32 rows                     four tiles hold the sums,
            for each chunk of the depth      and four the operands
    for each row                             apply the epilogue

The parts of an infinity give NaN where FMA gives an infinity, and the unit flushes subnormal
numbers. So a sum that is not finite, or is tiny, is computed again, the direct way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from onnxjit.compiler.dtypes import BF16, F32, I8, I32, U8, U16, U32
from onnxjit.compiler.kernels.cpu.amx.blocking import PART_BYTES, SIDE, Parts, TileBlocking
from onnxjit.compiler.kernels.cpu.amx.unit import ROW_BYTES, TILE_BYTES, TILE_ROWS, TileUnit
from onnxjit.compiler.kernels.cpu.gemm import panels
from onnxjit.compiler.kernels.cpu.gemm.product import Block, Product
from onnxjit.compiler.kernels.cpu.gemm.tiles import RegisterTile
from onnxjit.compiler.kernels.launch import (
    CACHE_LINE,
    Arguments,
    Axes,
    Local,
    Size,
    divides,
    value,
    values,
)
from onnxjit.compiler.kernels.weights import PAIR_RANGE
from onnxjit.compiler.kernels.windows import fill_padding
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.elements import cast, from_bfloat16_pair
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Access
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim

_LEFT, _RIGHT = (4, 5), (6, 7)
"""The tiles of the operands. Tile `2 * i + j` has the sums of left `i` and right `j`."""

_TINY = 2.0**-40
"""In a larger sum, nothing that underflows can show."""

_STAGED = RegisterTile(1, 2, TILE_ROWS, F32, F32, F32)
"""The form in which a chunk of a computed `b` is gathered, before it is split."""


@frozen()
class TileGemm(Product):
    unit: TileUnit
    parts: Parts
    step: int
    chunks: Size
    ragged_depth: bool
    takes_pairs: bool
    packed_rows: Local
    """They are `[rows / 32, chunks, parts, 32, 64 bytes]`."""
    packed_columns: tuple[Local, Local] | None
    """If `b` is not constant, its panels, and room for one chunk of one of them as float32."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        blocking: TileBlocking,
        batch: Axes,
        height: Dim,
        width: Dim,
        keeps: Dim = 0,
    ) -> TileGemm:
        """Plans the GEMM for blocks of at most `height` by `width`, both multiples of 32."""
        problem, packed_columns = blocking.problem, None
        weights = None if isinstance(problem.b, Access) else blocking.packed_weights()
        if not weights:
            room = args.local(width // SIDE * blocking.panel_bytes, U8)
            packed_columns = room, args.local(SIDE * SIDE, F32)
        return TileGemm(
            **vars(Product.plan_common(args, target, blocking, batch, height, width, weights, 1)),
            unit=TileUnit.plan(args, target),
            parts=blocking.parts,
            step=blocking.step,
            chunks=args.size(blocking.chunks),
            ragged_depth=not divides(blocking.step, blocking.depth),
            takes_pairs=problem.takes_pairs,
            packed_rows=args.local(height * blocking.chunks * blocking.parts.a * ROW_BYTES, U8),
            packed_columns=packed_columns,
        )

    def write(self, k: Code, block: Block) -> None:
        top, bottom = block.rows
        padding = fill_padding(k, self.padding, value(k, self.depth), 0)
        self.table.fill(k, block.a, top, bottom, padding)
        for row in k.range(0, bottom - top):
            self._pack_row(k, row)
        if self.packed_columns:
            with k.when(~block.packed) if block.packed else nullcontext():
                for column in k.range(*block.columns, SIDE):
                    self._pack_panel(k, block, column, self.packed_columns[1].pointer(k))
        with self.unit.configured(k):
            for column in k.range(*block.columns, SIDE):
                self._sweep(k, block, column)
        for row in k.range(top, bottom) if self.parts.a == 2 else ():
            self._repair(k, block, row)
        self.finish_rows(k, block)

    def _rows(self, k: Code, row: Value) -> Value:
        """The first chunk of the 32 packed rows that have this row of the block."""
        size = value(k, self.chunks) * (self.parts.a * PART_BYTES)
        return self.packed_rows.pointer(k) + row // SIDE * size

    def _panel(self, k: Code, block: Block, column: Value) -> Value:
        size = value(k, self.chunks) * (self.parts.b * PART_BYTES)
        if self.packed_columns:
            return self.packed_columns[0].pointer(k) + (column - block.columns[0]) // SIDE * size
        return block.b + column // SIDE * size

    def _runs(self, k: Code, row: Value) -> Iterator[tuple[Value, Value]]:
        """Each tap, with the elements of a row of the block that lie under it."""
        for tap in k.range(0, value(k, self.taps)):
            yield tap, self.table.rows(k, tap, row, 1)[0].pointer(self.a.dtype)

    def _pack_row(self, k: Code, row: Value) -> None:
        depth, cursor = value(k, self.depth), k.var(self._rows(k, row) + row % SIDE * ROW_BYTES)

        def pack(x: Value) -> None:
            if self.takes_pairs:
                halves = x.bits(U16)
                parts = [halves.shuffle(range(first, halves.lanes, 2)) for first in (1, 0)]
            else:
                parts = _split(x, self.parts.a) if x.dtype == F32 else [x]
            for number, part in enumerate(parts):
                (cursor.get() + number * PART_BYTES).pointer(part.dtype).store(part)
            cursor.set(cursor.get() + self.parts.a * PART_BYTES)

        whole = depth // self.step * self.step
        for _, run in self._runs(k, row):
            for start in k.range(0, whole, self.step):
                pack((run + start).load(Span(self.step)))
            if self.ragged_depth:
                with k.when(whole < depth):
                    pack((run + whole).load(Span(self.step, depth - whole)))

    def _pack_panel(self, k: Code, block: Block, column: Value, staged: Value) -> None:
        depth, strides = value(k, self.depth), values(k, self.b.strides[-2:])
        cursor, span = k.var(self._panel(k, block, column)), Span(TILE_ROWS)
        for tap in k.range(0, value(k, self.taps)):
            for start in k.range(0, depth, self.step):
                source = block.b + dot((tap * depth + start, column), strides)
                count, width = (depth - start).min(self.step), block.columns[1] - column
                panels.pack_panel(k, _STAGED, staged, source, strides, count, width)
                for line in k.range(count, self.step):
                    (staged + line * SIDE).store(0, Span(SIDE))
                for half, word in k.grid([2, TILE_ROWS]):
                    lines = (staged + ((2 * word + n) * SIDE + half * TILE_ROWS) for n in (0, 1))
                    loaded = (x.load(span) for x in lines)
                    checked = map(_in_range, loaded) if self.parts.b == 2 else loaded
                    even, odd = (_split(x, self.parts.b) for x in checked)
                    to = cursor.get() + (half * TILE_BYTES + word * ROW_BYTES)
                    for number, (low, high) in enumerate(zip(even, odd, strict=True)):
                        pairs = low.to(U32) | high.to(U32) << 16
                        (to + number * PART_BYTES).pointer(U32).store(pairs)
                cursor.set(cursor.get() + self.parts.b * PART_BYTES)

    def _sweep(self, k: Code, block: Block, column: Value) -> None:
        """Runs down the block's rows with one panel, and fetches the next one meanwhile."""
        (top, bottom), panel = block.rows, self._panel(k, block, column)
        ahead = k.var(self._panel(k, block, column + SIDE))
        rounds = (bottom - top + (SIDE - 1)) // SIDE
        lines = (rounds + (self.parts.b * PART_BYTES // CACHE_LINE - 1)) // rounds

        def multiply(row: Value, halves: int) -> None:
            sums = range(2 * halves)
            for tile in sums:
                self.unit.zero(k, tile)
            rows = self._rows(k, row - top)
            for chunk in k.range(0, value(k, self.chunks)):
                a = rows + chunk * (self.parts.a * PART_BYTES)
                self._chunk(k, a, panel + chunk * (self.parts.b * PART_BYTES), halves)
                for _ in () if self.packed_columns else k.range(0, lines):
                    ahead.get().prefetch()
                    ahead.set(ahead.get() + CACHE_LINE)
            for tile in sums:
                corner = row + tile // 2 * TILE_ROWS, column + tile % 2 * TILE_ROWS
                self.unit.store(k, tile, self.sums_at(k, block, *corner), 4 * value(k, self.pitch))

        for row in k.range(top, bottom, SIDE):
            with k.when(bottom - row > TILE_ROWS):
                multiply(row, halves=2)
            with k.otherwise():
                multiply(row, halves=1)

    def _chunk(self, k: Code, a: Value, b: Value, halves: int) -> None:
        """Adds low by high, high by high and high by low, so that each step loads one operand."""

        def load(tiles: Sequence[int], start: Value) -> None:
            for number, tile in enumerate(tiles):
                self.unit.load(k, tile, start + number * TILE_BYTES, streamed=tile in _LEFT)

        def products() -> None:
            types = (BF16, BF16) if self.is_float else (U8, I8)
            for tile in range(2 * halves):
                self.unit.multiply(k, tile, _LEFT[tile // 2], _RIGHT[tile % 2], types)

        load(_RIGHT, b)
        for part in reversed(range(self.parts.a)):
            load(_LEFT[:halves], a + part * PART_BYTES)
            products()
        if self.parts.b == 2:
            load(_RIGHT, b + PART_BYTES)
            products()

    def _repair(self, k: Code, block: Block, row: Value) -> None:
        def are_kept(column: Value) -> tuple[Value, Value]:
            sums = self.sums_at(k, block, row, column).load(Span(TILE_ROWS))
            size, is_spare = sums.apply("abs"), lanes >= (block.columns[1] - column).to(I32)
            return (size >= _TINY) & (size < math.inf) | is_spare, sums

        lanes = k.lane_numbers(TILE_ROWS).to(I32)
        all_kept = k.var(lanes >= 0)
        for column in k.range(*block.columns, TILE_ROWS):
            all_kept.set(all_kept.get() & are_kept(column)[0])
        with k.when(~all_kept.get().fold(Value.__and__)):
            for column in k.range(*block.columns, TILE_ROWS):
                kept, sums = are_kept(column)
                with k.when(~kept.fold(Value.__and__)):
                    direct = self._direct_sums(k, block, row, column)
                    self.sums_at(k, block, row, column).store(kept.select(sums, direct))

    def _direct_sums(self, k: Code, block: Block, row: Value, column: Value) -> Value:
        depth, total = value(k, self.depth), k.var(k.const(0, F32, TILE_ROWS))
        padded_depth = (depth + (self.step - 1)) // self.step * self.step
        for tap, run in self._runs(k, row - block.rows[0]):
            for index in k.range(0, depth):
                if self.packed_columns:
                    down, across = values(k, self.b.strides[-2:])
                    line = block.b + ((tap * depth + index) * down + column * across)
                    span = Span(TILE_ROWS, block.columns[1] - column)
                    weights = line.load(span, k.lane_numbers(TILE_ROWS) * across)
                else:
                    panel = self._panel(k, block, column) + column % SIDE // TILE_ROWS * TILE_BYTES
                    weights = self._weights(panel, tap * padded_depth + index)
                x = (run + index).load()
                total.set(
                    weights.fma(from_bfloat16_pair(x) if self.takes_pairs else x, total.get())
                )
        return total.get()

    def _weights(self, panel: Value, index: Value) -> Value:
        """The weights of 16 columns at one depth, put together from their parts."""
        chunk, within = index // self.step, index % self.step
        line = panel + (chunk * (self.parts.b * PART_BYTES) + within // 2 * ROW_BYTES)
        shift = ((1 - within % 2) * 16).to(U32)
        high, *low = (
            ((line + n * PART_BYTES).pointer(U32).load(Span(TILE_ROWS)) << shift & 0xFFFF_0000)
            for n in range(self.parts.b)
        )
        return sum((part.bits(F32) for part in low), high.bits(F32))


def _in_range(x: Value) -> Value:
    """NaN takes the place of a computed weight that pairs cannot multiply, so that its sums are
    computed again."""
    size, (least, most) = x.apply("abs"), PAIR_RANGE
    return ((size >= least) & (size <= most) | x.eq(0)).select(x, math.nan)


def _split(x: Value, count: Index) -> list[Value]:
    """The bits of the bfloat16 parts."""
    high = panels.in_bfloat16(x)
    return [high] if count == 1 else [high, panels.in_bfloat16(x - cast(high, BF16, F32))]
