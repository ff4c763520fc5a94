"""The micro-kernel for block-quantized weights and int8 activations on tiles, for prompts.

    for each panel of 32 columns             unpack its codes to bytes
        for each 16 rows
            for each block of 32             the unit multiplies this block,
                                             while the vector units scale the one before

The integer sums are exact and the floats are added in the vector kernel's order, so both have the
same bits. Up to four rows stay with that kernel, which reads the weights as they are packed.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Self

from onnxjit.compiler.dtypes import I8, I32, U8
from onnxjit.compiler.kernels.cpu.microkernels.amx.unit import (
    ABSENT,
    ROW_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    TileShape,
    TileUnit,
)
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing, Sums, Tile
from onnxjit.compiler.kernels.cpu.microkernels.block_dots import BlockDots
from onnxjit.compiler.kernels.cpu.microkernels.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS, Geometry
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.launch import Arguments, Local
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_BLOCK = 32
_SUMS, _ROWS, _WEIGHTS = (0, 1), 2, (3, 4)
_QUADS = _BLOCK // 4
_SHAPES = (*[TileShape()] * 2, TileShape(row_bytes=_BLOCK), *[TileShape(rows=_QUADS)] * 2)

_COLUMNS = len(_SUMS) * TILE_ROWS
_UNPACKED = _BLOCK * _COLUMNS
"""The bytes of one block of a panel, with a byte for each weight."""

_FEWEST_ROWS = 8
"""Half a tile of rows pays for unpacking the weights."""


@frozen()
class TileDots(BlockDots):
    prefix = "amx_block_"

    unit: TileUnit
    dots: Local | None = None
    """The integer sums of the latest two blocks."""

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if not target.matrix_unit:
            return ABSENT
        if problem.scaling and problem.scaling.block != _BLOCK:
            return "it takes blocks of 32 weights"
        return BlockDots.objection(problem, target)

    @staticmethod
    def pays(shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        return dims.bounds(shapes[0].height)[1] >= _FEWEST_ROWS

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> TileDots:
        assert shape.problem.scaling
        codes = BlockQuantized.of(shape.problem.scaling, target, _COLUMNS, TILE_ROWS)
        return cls(TILE_ROWS, TILE_ROWS, codes, False, TileUnit.of(target, _SHAPES))

    def planned(self, args: Arguments) -> Self:
        dots = args.local(2 * len(_SUMS) * TILE_BYTES, U8)
        return replace(self, unit=self.unit.planned(args), dots=dots)

    @property
    def expansion(self) -> tuple[Packing, int]:
        """A block is `[2, 8 quads of depth, 16 columns, 4]`."""
        return Packing(U8, _BLOCK, _UNPACKED), FEW_ROWS

    def expand(self, k: Code, to: Value, stored: Value, depth: Value) -> None:
        """Where the middle code stands for 0, the bytes are signed, and so need no correction."""
        codes = self.codes
        for index in k.range(0, _blocks(depth)):
            codes.prefetch(block := stored + index * codes.size)
            words = (
                codes.word(block, line, start)
                for start in range(0, _COLUMNS, TILE_ROWS)
                for line in range(codes.words)
            )
            for number, quad in enumerate(quad for word in words for quad in codes.quads(word)):
                line = quad.bits(U8) if codes.has_offsets else quad.bits(U8) - codes.middle
                (to + (index * _UNPACKED + number * ROW_BYTES)).store(line)

    def running(self, k: Code, height: Value) -> AbstractContextManager[None]:
        return self.unit.configured(k, height > FEW_ROWS)

    def zeros(self, k: Code, height: int) -> Sums:
        return super().zeros(k, height) if height < TILE_ROWS else ()

    def accumulate(self, k: Code, tile: Tile) -> None:
        if tile.sums:
            super().accumulate(k, tile)
            return
        assert tile.panel.expanded
        count, blocks = k.const(tile.height - tile.row).min(TILE_ROWS), _blocks(tile.panel.depth)
        for line in k.range(0, count):
            tile.place(line, 0).store(0, Span(_COLUMNS))
        for index in k.range(0, blocks + 1):
            with k.when(index < blocks):
                self._multiply_block(k, tile.rows[0], tile.panel.expanded, index)
            with k.when(index > 0):
                self._scale(k, tile, index - 1, count)

    def _dots(self, k: Code, index: Value, half: int) -> Value:
        assert self.dots
        return self.dots.pointer(k) + ((index & 1) * len(_SUMS) + half) * TILE_BYTES

    def _multiply_block(self, k: Code, records: Value, panel: Value, index: Value) -> None:
        unit, weights = self.unit, panel + index * _UNPACKED
        unit.load(k, _ROWS, records + index * (TILE_ROWS * self.record), stride=self.record)
        for half, (sums, right) in enumerate(zip(_SUMS, _WEIGHTS, strict=True)):
            unit.zero(k, sums)
            unit.load(k, right, weights + half * _QUADS * ROW_BYTES)
            unit.multiply(k, sums, _ROWS, right, (I8, U8 if self.codes.has_offsets else I8))
        for half, sums in enumerate(_SUMS):
            unit.store(k, sums, self._dots(k, index, half))

    def _scale(self, k: Code, tile: Tile, index: Value, count: Value) -> None:
        starts, span = range(0, _COLUMNS, TILE_ROWS), Span(TILE_ROWS)
        stored = tile.panel.start + index * self.codes.size
        factors = [self.codes.factors(stored, start) for start in starts]
        for line in k.range(0, count):
            record = tile.rows[0] + (index * TILE_ROWS + line) * self.record
            for half, start in enumerate(starts):
                dots = (self._dots(k, index, half) + line * ROW_BYTES).pointer(I32).load(span)
                place = tile.place(line, start)
                place.store(self.scaled(dots, record, factors[half], place.load(span)))


def _blocks(depth: Value) -> Value:
    return (depth + (_BLOCK - 1)) // _BLOCK
