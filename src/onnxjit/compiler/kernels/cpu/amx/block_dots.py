"""The product of block-quantized weights and int8 activations on tiles, for prompts.

    for each panel of 32 columns             unpack its codes to bytes
        for each 16 rows
            for each block of 32             the unit multiplies this block,
                                             while the vector units scale the one before

The integer sums are exact and the floats are added in the vector kernel's order, so both have the
same bits. Up to four rows stay with that kernel, which reads the weights as they are packed.
"""

from __future__ import annotations

import dataclasses

from onnxjit.compiler.dtypes import I8, I32, U8
from onnxjit.compiler.kernels.cpu.amx.unit import (
    ROW_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    TileShape,
    TileUnit,
)
from onnxjit.compiler.kernels.cpu.gemm.block_dots import BLOCK, RECORD, BlockDots, DotBlocking
from onnxjit.compiler.kernels.cpu.gemm.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.gemm.blocking import FEW_ROWS
from onnxjit.compiler.kernels.cpu.gemm.product import Block
from onnxjit.compiler.kernels.launch import Arguments, Local, value
from onnxjit.compiler.kernels.windows import rows_and_depth
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim, round_up

_SUMS, _ROWS, _WEIGHTS = (0, 1), 2, (3, 4)
_QUADS = BLOCK // 4
_SHAPES = (*[TileShape()] * 2, TileShape(row_bytes=BLOCK), *[TileShape(rows=_QUADS)] * 2)

_COLUMNS = len(_SUMS) * TILE_ROWS
_UNPACKED = BLOCK * _COLUMNS
"""The bytes of one block of a panel, with a byte for each weight."""


def blocking_of(problem: Contraction, target: Target) -> DotBlocking:
    assert problem.scaling
    codes = BlockQuantized.of(problem.scaling, target, _COLUMNS, TILE_ROWS)
    return DotBlocking(problem, *rows_and_depth(problem), codes, TILE_ROWS)


@frozen()
class TileDots(BlockDots):
    unit: TileUnit
    unpacked: Local
    """One panel, as `[blocks, 2, 8 quads of depth, 16 columns, 4]`."""
    dots: Local
    """The integer sums of the latest two blocks."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        blocking: DotBlocking,
        height: Dim,
        width: Dim,
        records: Local,
    ) -> TileDots:
        vectors = BlockDots.plan(args, target, blocking, height, width, records)
        return TileDots(
            **vars(dataclasses.replace(vectors, heights=(1, 2, FEW_ROWS, TILE_ROWS))),
            unit=TileUnit.plan(args, target, _SHAPES),
            unpacked=args.local(round_up(blocking.depth, BLOCK) * _COLUMNS, U8),
            dots=args.local(2 * len(_SUMS) * TILE_BYTES, U8),
        )

    def write(self, k: Code, block: Block) -> None:
        top, bottom = block.rows
        with k.when(bottom - top <= FEW_ROWS):
            for column in k.range(*block.columns, _COLUMNS):
                self.multiply_rows(k, block, top, column, self.heights[:-1])
        with k.otherwise(), self.unit.configured(k):
            for column in k.range(*block.columns, _COLUMNS):
                panel = self.codes.at(block.b, column, 0, value(k, self.depth))
                self._unpack(k, panel)
                for row in k.range(top, bottom, TILE_ROWS):
                    self._sweep(k, block, panel, row, column)
        self.finish_rows(k, block)

    def _unpack(self, k: Code, panel: Value) -> None:
        """Where the middle code stands for 0, the bytes are signed, and so need no correction."""
        codes = self.codes
        for index in k.range(0, self.blocks(k)):
            codes.prefetch(stored := panel + index * codes.size)
            to = self.unpacked.pointer(k) + index * _UNPACKED
            words = (
                codes.word(stored, line, start)
                for start in range(0, _COLUMNS, TILE_ROWS)
                for line in range(codes.words)
            )
            for number, quad in enumerate(quad for word in words for quad in codes.quads(word)):
                line = quad.bits(U8) if codes.has_offsets else quad.bits(U8) - codes.middle
                (to + number * ROW_BYTES).store(line)

    def _sweep(self, k: Code, block: Block, panel: Value, row: Value, column: Value) -> None:
        count, corner = (block.rows[1] - row).min(TILE_ROWS), self.sums_at(k, block, row, column)
        records = self.first_record(k, row - block.rows[0])
        for line in k.range(0, count):
            (corner + line * value(k, self.pitch)).store(0, Span(_COLUMNS))
        for index in k.range(0, self.blocks(k) + 1):
            with k.when(index < self.blocks(k)):
                self._multiply_block(k, records, index)
            with k.when(index > 0):
                self._scale(k, records, panel, index - 1, corner, count)

    def _dots(self, k: Code, index: Value, half: int) -> Value:
        return self.dots.pointer(k) + ((index & 1) * len(_SUMS) + half) * TILE_BYTES

    def _multiply_block(self, k: Code, records: Value, index: Value) -> None:
        unit, weights = self.unit, self.unpacked.pointer(k) + index * _UNPACKED
        unit.load(k, _ROWS, records + index * (TILE_ROWS * RECORD), stride=RECORD)
        for half, (sums, right) in enumerate(zip(_SUMS, _WEIGHTS, strict=True)):
            unit.zero(k, sums)
            unit.load(k, right, weights + half * _QUADS * ROW_BYTES)
            unit.multiply(k, sums, _ROWS, right, (I8, U8 if self.codes.has_offsets else I8))
        for half, sums in enumerate(_SUMS):
            unit.store(k, sums, self._dots(k, index, half))

    def _scale(
        self, k: Code, records: Value, panel: Value, index: Value, corner: Value, count: Value
    ) -> None:
        starts, span = range(0, _COLUMNS, TILE_ROWS), Span(TILE_ROWS)
        factors = [self.codes.factors(panel + index * self.codes.size, x) for x in starts]
        for line in k.range(0, count):
            record = records + (index * TILE_ROWS + line) * RECORD
            for half, start in enumerate(starts):
                dots = (self._dots(k, index, half) + line * ROW_BYTES).pointer(I32).load(span)
                place = corner + (line * value(k, self.pitch) + start)
                place.store(self.scaled(dots, record, factors[half], place.load(span)))
