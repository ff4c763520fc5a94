"""The micro-kernel for block-quantized weights and activations that are rounded to int8.

Each block of 16 or 32 activations gets a scale of its own. A block's products are summed exactly,
and then scaled into float32 sums. One kernel serves a prompt and a single token, and never widens a
weight.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32, I8, I16, I32, U4, U8, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Prefetch,
    Tile,
    Use,
    heights_up_to,
)
from onnxjit.compiler.kernels.cpu.microkernels.block_quantized import BYTES_AHEAD, BlockQuantized
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array

_BLOCKS = (16, 32)

_VECTORS, _LOWER = 2, (1, 2, 4)

_SPACING = 256
"""With VNNI, one row is so fast that its loads keep the hardware's prefetcher going, and asking for
every line makes it a tenth slower on Zen 4. More rows, or one in pairs, are slower without that."""

_ROUNDS = 1.5 * 2**23

_LEAST_PEAK = 2.0**-120
"""Under this, the factor that takes a block to codes would overflow."""


@frozen()
class BlockDots(MicroKernel):
    prefix, uses = "block_", Use.PROJECTIONS | Use.PROJECTION
    packs_rows, fuses_epilogue = True, False
    vectors, dtype = _VECTORS, F32

    rows: int
    lanes: int
    codes: BlockQuantized
    sums_pairs: bool
    """Whether a block is added up in pairs of int16, which 4-bit weights cannot overflow. Without
    an instruction for four bytes, that saves widening each product."""

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if (
            not (scaling := problem.scaling)
            or not scaling.takes_int8
            or scaling.block not in _BLOCKS
        ):
            return "it takes blocks of 16 or 32 weights, where the model allows int8 activations"
        if problem.batch_rank:
            return "it takes one matrix of weights"
        if Format.INT8_BLOCKS not in problem.formats:
            return "the precision allows FMA alone"
        has_dots = target.has("ssse3") or target.has("dotprod")
        fits = _has_vnni(target) if scaling.bits == 8 else has_dots
        return "" if fits else "the processor has no dot product for these weights"

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> BlockDots:
        scaling, lanes = shape.problem.scaling, target.lanes(F32)
        assert scaling
        tallest = (target.registers - 8) // (2 * _VECTORS)  # each sum is an integer and a float
        if sums_pairs := target.is_x86 and not _has_vnni(target):
            tallest = max(tallest, _LOWER[-1])  # sharing the unpacked weights outweighs the spills
        heights = [*(n for n in _LOWER if n < tallest), tallest]
        rows = heights_up_to(dims.bounds(shape.height)[1], heights)[-1]
        codes = BlockQuantized.of(scaling, target, _VECTORS * lanes, lanes)
        return cls(rows, lanes, codes, sums_pairs)

    @property
    def record(self) -> int:
        """The bytes of a block of one row: its codes, their scale, and their sum."""
        return self.codes.block + 8

    @property
    def row_format(self) -> Packing:
        content = f"for {self.codes.bits} bits{' with offsets' * self.codes.has_offsets}"
        return Packing(U8, self.codes.block, self.record, self.rows, content=content)

    @property
    def panel_format(self) -> Packing:
        return self.codes.format

    def pack_weights(self, b: Array, shape: Geometry) -> Array:
        return self.codes.pack(b, shape.problem.scaling)

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        x, ends = source.load(span), to + self.codes.block
        largest = (x.bits(U32) & 0x7FFF_FFFF).fold(Value.max).bits(F32)  # or NaN, if one is
        largest = largest.eq(0).select(0, largest.max(_LEAST_PEAK))
        scale = largest / 127
        codes = x.fma((scale > 0).select(127 / largest, 0), _ROUNDS).bits(I32) - 0x4B40_0000
        to.pointer(I8).store(codes.to(I8).shuffle(self.codes.quad_order))
        total = codes.fold(Value.__add__)
        ends.pointer(F32).store(scale)
        if self.codes.has_offsets:
            (ends + 4).pointer(F32).store(total.to(F32) * scale)
        else:
            (ends + 4).pointer(I32).store(total * -self.codes.middle)

    def lower(self, finely: bool) -> Sequence[int]:
        return _LOWER

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch:
        """One tile stays ahead in its own panel. Several share the next, so that memory is busy
        while each of them computes."""
        size, own = self.codes.size, panel.address() + BYTES_AHEAD
        start = (tiles > 1).select(upcoming.address(), own)
        return Prefetch.shared(k, start, tiles, size, size)

    def scaled(
        self, dots: Value, record: Value, factors: tuple[Value, Value], total: Value
    ) -> Value:
        """The total, with one block's integer sums added at their scales."""
        (scale, offset), ends = factors, (record + self.codes.block).pointer(F32)
        total = (dots.to(F32) * ends.load()).fma(scale, total)
        return offset.fma((ends + 1).load(), total) if self.codes.has_offsets else total

    def accumulate(self, k: Code, tile: Tile) -> None:
        codes, lanes = self.codes, self.lanes
        stored, first = k.var(tile.panel.start), k.var(tile.rows[0])
        starts, left = range(0, codes.columns, lanes), U8 if codes.bits == 8 else U4
        ahead = tile.panel.ahead
        assert ahead
        if len(tile.rows) == 1 and not self.sums_pairs:
            ahead = ahead._replace(spacing=codes.size // max(codes.size // _SPACING, 1))
        for _ in k.range(0, tile.panel.depth, codes.block):
            weights = stored.get()
            ahead.advance(k)
            records = [first.get() + n * self.record for n in range(len(tile.rows))]
            zeros = [
                k.const(0, I32)
                if codes.has_offsets
                else (x + (codes.block + 4)).pointer(I32).load()
                for x in records
            ]
            pairs = k.const(0, I16, 2 * lanes)
            dots = [[pairs if self.sums_pairs else x.splat(lanes)] * _VECTORS for x in zeros]
            step = 0
            for line in range(codes.words):
                words = (codes.word(weights, line, start) for start in starts)
                for quads in zip(*map(codes.quads, words), strict=True):
                    for record, own in zip(records, dots, strict=True):
                        x = (record.pointer(I32) + step).load().splat(lanes).bits(I8)
                        own[:] = (a.dot(quad, x, left) for a, quad in zip(own, quads, strict=True))
                        if self.sums_pairs:  # or LLVM regroups the additions, and spills the sums
                            own[:] = map(Value.pinned, own)
                    step += 1
            for zero, own in zip(zeros, dots, strict=True) if self.sums_pairs else ():
                ones = k.const(1, I16, 2 * lanes)
                own[:] = (zero.splat(lanes).dot(x.bits(I32), ones, I16) for x in own)
            for vector, start in enumerate(starts):
                factors = codes.factors(weights, start)
                for record, own, line_sums in zip(records, dots, tile.sums, strict=True):
                    total = line_sums[vector]
                    total.set(self.scaled(own[vector], record, factors, total.get()))
            stored.set(weights + codes.size)
            first.set(first.get() + self.rows * self.record)

    def __str__(self) -> str:
        return f"tile {self.rows}x{self.columns}, {self.codes.bits}-bit weights by int8"


def _has_vnni(target: Target) -> bool:
    return target.has("avx512vnni") or target.has("avxvnni")
