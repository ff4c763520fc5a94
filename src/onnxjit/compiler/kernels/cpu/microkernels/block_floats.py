"""The micro-kernel for block-quantized weights and float32 activations.

It decodes a vector of weights in a register, and multiplies all rows of a tile by it. So the tile
is tall and narrow, and a few rows read the packed weights once, as a single token does. Each sum
is added in the register tile's order, and has the same bits.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Sums,
    Tile,
    Use,
    heights_up_to,
)
from onnxjit.compiler.kernels.cpu.microkernels.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array

_HEIGHTS = (1, 2, 3, 4, 6, 8, 12, 16)

_VECTORS = (1, 2, 4)
"""With the last, a single row has enough sums to hide the latency of an FMA."""

_SPARE_REGISTERS = 4
"""For a word of codes, its weights, an element of a row, and a mask."""


@frozen()
class BlockFloats(MicroKernel):
    prefix, uses = "decoding_", Use.PROJECTIONS | Use.PROJECTION
    packs_rows, fuses_epilogue = True, False
    dtype = F32

    rows: int
    vectors: int
    lanes: int
    codes: BlockQuantized
    most_sums: int
    """A tile takes as many of a panel's vectors at a time as give it no more sums than this."""

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        is_taken = problem.scaling and not problem.batch_rank
        return "" if is_taken else "it takes one matrix of block-quantized weights"

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        """Only AVX-512 has the registers, and an FMA that loads and repeats a row's element."""
        return target.has("avx512f")

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> BlockFloats:
        scaling, lanes = shape.problem.scaling, target.lanes(F32)
        assert scaling
        fitting = [n for n in _HEIGHTS if n + _SPARE_REGISTERS <= target.registers]
        rows = heights_up_to(dims.bounds(shape.height)[1], fitting)[-1]
        vectors = heights_up_to(dims.static(shape.width) / lanes, _VECTORS)[-1]
        codes = BlockQuantized.of(scaling, target, vectors * lanes, lanes)
        return cls(rows, vectors, lanes, codes, target.registers // 2)

    @property
    def row_format(self) -> Packing:
        return Packing(F32, self.codes.block, self.codes.block, self.rows)

    @property
    def panel_format(self) -> Packing:
        return self.codes.format

    def pack_weights(self, b: Array, shape: Geometry) -> Array:
        return self.codes.pack(b, shape.problem.scaling)

    def lower(self, finely: bool) -> Sequence[int]:
        return _HEIGHTS

    def zeros(self, k: Code, height: int) -> Sums:
        return ()

    def accumulate(self, k: Code, tile: Tile) -> None:
        height, together = len(tile.rows), self.vectors
        while together > 1 and together * height > self.most_sums:
            together //= 2
        if height > 1 and height - 1 not in _HEIGHTS:
            self._clear_spare_rows(k, tile)
        for first in k.range(0, self.columns, together * self.lanes):
            self._multiply(k, tile, [first + n * self.lanes for n in range(together)])

    def _clear_spare_rows(self, k: Code, tile: Tile) -> None:
        """Scratch memory may hold subnormal numbers, which Intel's cores multiply very slowly."""
        block = self.codes.block
        for row in k.range(k.const(tile.height) - tile.row, len(tile.rows)):
            for step in k.range(0, tile.panel.depth, block):
                (tile.rows[0] + (step * self.rows + row * block)).store(0, Span(block))

    def _multiply(self, k: Code, tile: Tile, columns: Sequence[Value]) -> None:
        """Computes and stores the sums of the vectors that start at those columns."""
        codes, zero = self.codes, k.const(0, F32, self.lanes)
        sums = [[k.var(zero) for _ in columns] for _ in tile.rows]
        stored, packed = k.var(tile.panel.start), k.var(tile.rows[0])
        for _ in k.range(0, tile.panel.depth, codes.block):
            codes.prefetch(block := stored.get())
            factors = [codes.factors(block, column) for column in columns]
            for line in k.range(0, codes.words):
                words = (codes.word(block, line, column) for column in columns)
                steps = (codes.weights(x, *own) for x, own in zip(words, factors, strict=True))
                left = packed.get() + line * (32 // codes.bits)
                for step, vectors in enumerate(zip(*steps, strict=True)):
                    for row, totals in enumerate(sums):
                        x = (left + (row * codes.block + step)).load()
                        for weights, total in zip(vectors, totals, strict=True):
                            total.set(weights.fma(x, total.get()))
            stored.set(block + codes.size)
            packed.set(packed.get() + self.rows * codes.block)
        for row, totals in enumerate(sums):
            for column, total in zip(columns, totals, strict=True):
                tile.place(row, column).store(total.get())

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}, {self.codes.bits}-bit weights"
