"""Weights of 2, 4 or 8 bits with a scale for each block. They stay so in memory, and a slice of a
panel at a time becomes floats in the first-level cache.

A panel is lines of 32-bit words, one for each column. A block has a line of scales, a line of
offsets, and then its codes, with neighbours along the depth in one word.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, U8, U32
from onnxjit.compiler.graph.primitives import BlockScales
from onnxjit.compiler.kernels.cpu.tiles import RegisterTile
from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.plan.records import Array, Deferred

_BYTES_AHEAD = 4096


@dataclass(frozen=True)
class BlockQuantized:
    """The storage format of weights with a few bits each and a scale for each block."""

    bits: int
    block: int

    @property
    def lines(self) -> int:
        return 2 + self.block * self.bits // 32

    def deferred(self, codes: Array, scaling: BlockScales, columns: int) -> Deferred:
        width = codes.shape[1] + -codes.shape[1] % columns
        size = width * len(scaling.scales) * self.lines
        return Deferred(U32, size, lambda: self._pack(codes, scaling, columns))

    def _pack(self, codes: Array, scaling: BlockScales, columns: int) -> Array:
        """Packs the codes and scales as `[panels, blocks, lines, columns]`."""
        (depth, width), blocks = codes.shape, len(scaling.scales)
        whole = np.zeros((width + -width % columns, blocks * self.block), U8)
        whole[:width, :depth] = codes.T
        fields = 8 // self.bits
        packed = sum(whole[:, i::fields] << i * self.bits for i in range(fields))
        words = np.zeros((len(whole), blocks, self.lines), U32)
        words[..., 2:] = np.asarray(packed).view("<u4").reshape(len(whole), blocks, -1)
        words.view(F32)[:width, :, 0] = scaling.scales.T
        words.view(F32)[:width, :, 1] = (-scaling.zeros * scaling.scales).T
        return np.moveaxis(words.reshape(-1, columns, blocks, self.lines), 1, -1)

    def offset(self, tile: RegisterTile, column: Value, done: Value, depth: Value) -> Value:
        """Where the panel at `column` has the block that starts at the row `done`."""
        blocks = (depth + (self.block - 1)) // self.block
        return (column * blocks + done // self.block * tile.columns) * self.lines

    def decode(
        self, k: Code, tile: RegisterTile, panel: Value, stored: Value, depth: Value
    ) -> None:
        span, each, columns = Span(tile.lanes), 32 // self.bits, tile.columns
        for row in k.range(0, depth, self.block):
            block = stored + row // self.block * (self.lines * columns)
            for byte in k.range(0, self.lines * columns * 4, CACHE_LINE):
                (block.pointer(U8) + (byte + _BYTES_AHEAD)).prefetch()
            for column in k.range(0, columns, tile.lanes):
                scale, offset = ((block + (column + i * columns)).load(span) for i in (0, 1))
                scale, offset = scale.bits(F32), offset.bits(F32)
                for line in k.range(0, self.lines - 2):
                    word = (block + ((line + 2) * columns + column)).load(span)
                    target = panel + ((row + line * each) * columns + column)
                    for i in range(each):
                        code = ((word >> i * self.bits) & (1 << self.bits) - 1).bits(I32)
                        (target + i * columns).store(code.to(F32).fma(scale, offset))
