"""The product of block-quantized weights and activations that are rounded to int8.

Each block of 32 activations gets a scale of its own. A block's products are summed exactly, and
then scaled into float32 sums. One kernel serves a prompt and a single token, and never widens a
weight.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32, I8, I32, U4, U8, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.gemm.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.gemm.blocking import Geometry
from onnxjit.compiler.kernels.cpu.gemm.product import Block, Product, Projection
from onnxjit.compiler.kernels.launch import Arguments, Local, divides, merge_axes, value
from onnxjit.compiler.kernels.windows import rows_and_depth
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div

BLOCK = 32

RECORD = BLOCK + 8
"""The bytes of a block of one row: its codes, their scale, and their sum."""

_VECTORS = 2

_ROUNDS = 1.5 * 2**23

_LEAST_PEAK = 2.0**-120
"""Under this, the factor that takes a block to codes would overflow."""


@frozen()
class DotBlocking(Geometry):
    codes: BlockQuantized
    tile_rows: int

    @property
    def corner(self) -> tuple[int, int]:
        return self.tile_rows, self.codes.columns

    def __str__(self) -> str:
        return f"tile {self.tile_rows}x{self.codes.columns}, {self.codes.bits}-bit weights by int8"


@frozen()
class BlockDots(Projection):
    codes: BlockQuantized
    heights: tuple[int, ...]
    """The heights of the tiles, rising. The last is the usual one."""
    ragged_depth: bool

    @staticmethod
    def records_for(args: Arguments, blocking: Geometry, height: Dim) -> Local:
        """They are `[tiles, blocks, rows of a tile]`."""
        return args.local(height * ceil_div(blocking.depth, BLOCK) * RECORD, U8)

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        blocking: DotBlocking,
        height: Dim,
        width: Dim,
        records: Local,
    ) -> BlockDots:
        problem, rows = blocking.problem, blocking.tile_rows
        batch = merge_axes(problem.body.shape, blocking.batch_strides(), ())
        assert problem.scaling and not isinstance(problem.b, Access)
        weights = blocking.codes.deferred(problem.b, problem.scaling)
        heights = sorted({rows, *(n for n in (1, 2, 4) if n < rows)})
        most = dims.bounds(blocking.height)[1]
        return BlockDots(
            **vars(Product.plan_common(args, target, blocking, batch, height, width, weights)),
            codes=blocking.codes,
            heights=tuple(
                n for n, below in zip(heights, (0, *heights), strict=False) if below < most
            ),
            ragged_depth=not divides(BLOCK, blocking.depth),
            records=records,
        )

    def write(self, k: Code, block: Block) -> None:
        for column in k.range(*block.columns, self.codes.columns):
            for row in k.range(*block.rows, self.heights[-1]):
                self.multiply_rows(k, block, row, column, self.heights)
        self.finish_rows(k, block)

    def multiply_rows(
        self, k: Code, block: Block, row: Value, column: Value, heights: Sequence[int]
    ) -> None:
        """Multiplies one panel by the rows from `row` on, with the lowest tile that has them."""
        count = (block.rows[1] - row).min(heights[-1])
        for below, height in zip((0, *heights), heights, strict=False):
            with k.when((count > below) & (count <= height)):
                self._multiply(k, block, row, column, height)

    def blocks(self, k: Code) -> Value:
        return (value(k, self.depth) + (BLOCK - 1)) // BLOCK

    def first_record(self, k: Code, row: Value) -> Value:
        usual, blocks = self.heights[-1], self.blocks(k)
        return self.records.pointer(k) + (row // usual * usual * blocks + row % usual) * RECORD

    def take(self, k: Code, row: Value, source: Value) -> None:
        depth, record = value(k, self.depth), k.var(self.first_record(k, row))
        for start in k.range(0, depth, BLOCK):
            x = (source + start).load(Span(BLOCK, depth - start if self.ragged_depth else None))
            largest = (x.bits(U32) & 0x7FFF_FFFF).fold(Value.max).bits(F32)  # or NaN, if one is
            largest = largest.eq(0).select(0, largest.max(_LEAST_PEAK))
            scale = largest / 127
            codes = x.fma((scale > 0).select(127 / largest, 0), _ROUNDS).bits(I32) - 0x4B40_0000
            record.get().pointer(I8).store(codes.to(I8).shuffle(self.codes.quad_order))
            total, ends = codes.fold(Value.__add__), record.get() + BLOCK
            ends.pointer(F32).store(scale)
            if self.codes.has_offsets:
                (ends + 4).pointer(F32).store(total.to(F32) * scale)
            else:
                (ends + 4).pointer(I32).store(total * -self.codes.middle)
            record.set(record.get() + self.heights[-1] * RECORD)

    def scaled(
        self, dots: Value, record: Value, factors: tuple[Value, Value], total: Value
    ) -> Value:
        """The total, with one block's integer sums added at their scales."""
        (scale, offset), ends = factors, (record + BLOCK).pointer(F32)
        total = (dots.to(F32) * ends.load()).fma(scale, total)
        return offset.fma((ends + 1).load(), total) if self.codes.has_offsets else total

    def _multiply(self, k: Code, block: Block, row: Value, column: Value, height: int) -> None:
        codes, depth, lanes = self.codes, value(k, self.depth), self.codes.lanes
        starts, left = range(0, codes.columns, lanes), U8 if codes.bits == 8 else U4
        sums = [[k.var(k.const(0, F32, lanes)) for _ in starts] for _ in range(height)]
        stored = k.var(codes.at(block.b, column, 0, depth))
        first = k.var(self.first_record(k, row - block.rows[0]))
        for _ in k.range(0, depth, BLOCK):
            codes.prefetch(weights := stored.get())
            records = [first.get() + n * RECORD for n in range(height)]
            zeros = (
                k.const(0, I32) if codes.has_offsets else (x + (BLOCK + 4)).pointer(I32).load()
                for x in records
            )
            dots, step = [[zero.splat(lanes)] * _VECTORS for zero in zeros], 0
            for line in range(codes.words):
                words = (codes.word(weights, line, start) for start in starts)
                for quads in zip(*map(codes.quads, words), strict=True):
                    for record, own in zip(records, dots, strict=True):
                        x = (record.pointer(I32) + step).load().splat(lanes).bits(I8)
                        own[:] = (a.dot(quad, x, left) for a, quad in zip(own, quads, strict=True))
                    step += 1
            for vector, start in enumerate(starts):
                factors = codes.factors(weights, start)
                for record, own, line_sums in zip(records, dots, sums, strict=True):
                    total = line_sums[vector]
                    total.set(self.scaled(own[vector], record, factors, total.get()))
            stored.set(weights + codes.size)
            first.set(first.get() + self.heights[-1] * RECORD)
        self.store_sums(k, block, row, column, sums)


def objection(problem: Contraction, target: Target) -> str:
    if not (scaling := problem.scaling) or not scaling.takes_int8 or scaling.block != BLOCK:
        return "it takes blocks of 32 weights, where the model allows int8 activations"
    if problem.batch_rank:
        return "it takes one matrix of weights"
    if Format.INT8_BLOCKS not in problem.formats:
        return "the precision allows FMA alone"
    has_dots = target.has("ssse3") or target.has("dotprod")
    fits = target.has("avx512vnni") or target.has("avxvnni") if scaling.bits == 8 else has_dots
    return "" if fits else "the processor has no dot product for these weights"


def blocking_of(problem: Contraction, target: Target) -> DotBlocking:
    assert problem.scaling
    lanes = target.lanes(F32)
    codes = BlockQuantized.of(problem.scaling, target, _VECTORS * lanes, lanes)
    rows = (target.registers - 8) // (2 * _VECTORS)  # each sum is an integer and a float
    return DotBlocking(problem, *rows_and_depth(problem), codes, rows)
