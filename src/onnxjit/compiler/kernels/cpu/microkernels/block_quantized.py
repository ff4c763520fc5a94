"""Weights of 2, 4 or 8 bits with a scale for each block. They stay so in memory.

A block of a panel has a line of scales, perhaps a line of offsets, and then lines of 32-bit words,
one for each column. A word has neighbours along the depth, in the order of the model's file.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxjit.compiler.dtypes import BF16, F16, F32, I32, U8, U16, U32
from onnxjit.compiler.graph.primitives import BlockScales
from onnxjit.compiler.kernels.cpu.microkernels.base import Packing
from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.kernels.weights import exact_types
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.records import Array, DType

BYTES_AHEAD = 6144


@frozen()
class BlockQuantized:
    """The storage format of weights with a few bits each and a scale for each block."""

    bits: int
    block: int
    columns: int
    lanes: int
    scale_type: DType
    """The narrowest type that holds the scales exactly."""
    has_offsets: bool
    """Whether some zero point is not the middle code."""
    levels: tuple[float, ...]
    """What each code stands for, if that is looked up."""
    permutes: bool
    """Whether one instruction looks up a vector of levels in a register."""

    @staticmethod
    def of(scaling: BlockScales, target: Target, columns: int, lanes: int) -> BlockQuantized:
        scale_type = exact_types(scaling.scales, target)[0]
        permutes = target.has("avx512f" if lanes == 16 else "avx2") and lanes in (8, 16)
        how = scale_type, scaling.zeros is not None, scaling.levels, permutes
        return BlockQuantized(scaling.bits, scaling.block, columns, lanes, *how)

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def words(self) -> int:
        return self.block * self.bits // 32

    @property
    def _head(self) -> int:
        return self.columns * (self.scale_type.itemsize + 4 * self.has_offsets)

    @property
    def size(self) -> int:
        """The bytes of one block of a panel."""
        return self._head + 4 * self.words * self.columns

    @property
    def format(self) -> Packing:
        return Packing(U8, self.block, self.size)

    def pack(self, packed: Array, scaling: BlockScales | None) -> Array:
        assert scaling
        spare, blocks = -packed.shape[-2] % self.columns, scaling.scales.shape[-1]

        def in_panels(x: Array) -> Array:
            """`[..., columns, blocks * lines]` as bytes of `[panels, blocks, lines, columns]`."""
            x = np.pad(x, [*[(0, 0)] * (x.ndim - 2), (0, spare), (0, 0)]) if spare else x
            lines = x.reshape(-1, self.columns, x.shape[-1]).swapaxes(1, 2)
            return np.ascontiguousarray(lines).reshape(len(lines), blocks, -1).view(U8)

        parts = [scaling.scales.astype(self.scale_type)]
        parts += [] if scaling.zeros is None else [-scaling.zeros * scaling.scales]
        parts += [np.ascontiguousarray(packed).view("<u4")]
        return np.concatenate(list(map(in_panels, parts)), 2)

    def prefetch(self, block: Value) -> None:
        for byte in range(0, self.size, CACHE_LINE):
            (block + (byte + BYTES_AHEAD)).prefetch()

    def factors(self, block: Value, column: Index) -> tuple[Value, Value]:
        """The scales of a vector of columns, and the weights that their code 0 stands for."""
        span = Span(self.lanes)
        scale = (block.pointer(F32 if self.scale_type == F32 else U16) + column).load(span)
        if self.scale_type != F32:
            scale = scale.widen_half() if self.scale_type == F16 else cast(scale, BF16, F32)
        if not self.has_offsets:
            return scale, scale * -self.middle
        offsets = block + self.columns * self.scale_type.itemsize
        return scale, (offsets.pointer(F32) + column).load(span)

    def word(self, block: Value, line: Index, column: Index) -> Value:
        return ((block + self._head).pointer(U32) + (line * self.columns + column)).load(
            Span(self.lanes)
        )

    @property
    def quad_order(self) -> list[int]:
        """The steps of a block's depth, in the order in which `quads` has them."""
        return np.arange(self.block).reshape(self.words, 4, -1).swapaxes(1, 2).ravel().tolist()

    def quads(self, word: Value) -> Iterator[Value]:
        """The word's codes as bytes, four at a time."""
        mask = 0x0101_0101 * ((1 << self.bits) - 1)
        return ((word >> shift & mask).bits(I32) for shift in range(0, 8, self.bits))

    def weights(self, word: Value, scale: Value, offset: Value) -> Iterator[Value]:
        """The word's weights, one step of the depth at a time."""
        for shift in range(0, 32, self.bits):
            if self.levels:
                yield self._level((word >> shift).bits(I32), self.levels) * scale
            else:
                yield (word >> shift & (1 << self.bits) - 1).bits(I32).to(F32).fma(scale, offset)

    def add_products(
        self, block: Value, line: Value, column: Index, rows: Sequence[Value], sums: Sequence[Var]
    ) -> None:
        """Multiplies a vector of words by the elements that each of `rows` points at."""
        word, factors = self.word(block, line, column), self.factors(block, column)
        for step, weights in enumerate(self.weights(word, *factors)):
            for row, total in zip(rows, sums, strict=True):
                total.set(weights.fma((row + step).load(), total.get()))

    def _level(self, codes: Value, levels: Sequence[float]) -> Value:
        """Looks up the lowest bits of each lane, as many as count these levels."""
        k, half = codes.function, len(levels) // 2
        if not half:
            return k.const(levels[0], F32, self.lanes)
        if self.permutes and len(levels) == self.lanes:
            assert isinstance(k, Code)
            words = np.array(levels, F32).view(I32).tolist() * (self.lanes // 8)
            return k.vector(words).to(I32).permute(codes).bits(F32)
        low, high = (self._level(codes, x) for x in (levels[:half], levels[half:]))
        return (codes << 32 - half.bit_length() < 0).select(high, low)

    def decode(self, k: Code, panel: Value, stored: Value, depth: Value) -> None:
        """Writes a slice of a panel as floats, which the first-level cache then holds."""
        for row in k.range(0, depth, self.block):
            self.prefetch(block := stored + row // self.block * self.size)
            for column in k.range(0, self.columns, self.lanes):
                factors = self.factors(block, column)
                for line in k.range(0, self.words):
                    target = panel + ((row + line * (32 // self.bits)) * self.columns + column)
                    for i, weights in enumerate(
                        self.weights(self.word(block, line, column), *factors)
                    ):
                        (target + i * self.columns).store(weights)
