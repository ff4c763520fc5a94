"""The eight tile registers and their instructions, and the same spelled with plain vectors.

Every tile has 16 rows of 64 bytes. A row of the right operand has, for each of 16 columns, the
four bytes of depth that one lane of a dot product takes.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from onnxjit.compiler.dtypes import F32, I8, I32, I64, U8, U16, U32
from onnxjit.compiler.kernels.launch import Arguments, Local
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Type, Value
from onnxjit.compiler.target import Target
from onnxjit.plan.records import DType

TILE_ROWS, ROW_BYTES = 16, 64
TILE_BYTES = TILE_ROWS * ROW_BYTES
_TILES = 8

_CONFIGURATION = [1, 0, *[0x0040_0040_0040_0040] * 2, 0, 0, 0x1010_1010_1010_1010, 0]
"""The palette, then each tile's bytes in a row as 16 bits, and then each tile's rows as 8."""


@dataclass(frozen=True)
class TileUnit:
    """AMX itself."""

    memory: Local

    @staticmethod
    def plan(args: Arguments, target: Target) -> TileUnit:
        if target.matrix_unit == "amx":
            return TileUnit(args.local(ROW_BYTES, U8))
        return PlainTiles(args.local(_TILES * TILE_BYTES, U8))

    @contextmanager
    def configured(self, k: Code) -> Iterator[None]:
        """Each thread has its own configuration, which any other library may have changed."""
        for index, word in enumerate(_CONFIGURATION):
            (self.memory.pointer(k).pointer(I64) + index).store(word)
        self._instruction(k, "ldtilecfg", (), self.memory.pointer(k))
        yield
        self._instruction(k, "tilerelease", ())

    def _instruction(self, k: Code, name: str, tiles: tuple[int, ...], *operands: Index) -> None:
        k.emit("tile", Type(I64), *map(k.const, operands), detail=(name, tiles))

    def zero(self, k: Code, tile: int) -> None:
        self._instruction(k, "tilezero", (tile,))

    def load(self, k: Code, tile: int, source: Value, streamed: bool = False) -> None:
        """Loads rows that lie end to end. `streamed` ones do not stay in the first-level cache."""
        name = "tileloaddt164" if streamed else "tileloadd64"
        self._instruction(k, name, (tile,), source, ROW_BYTES)

    def store(self, k: Code, tile: int, to: Value, stride: Value) -> None:
        """`stride` is in bytes."""
        self._instruction(k, "tilestored64", (tile,), to, stride)

    def multiply(self, k: Code, sums: int, a: int, b: int, dtype: DType) -> None:
        """Adds a product: of bfloat16 to float32 sums, or of uint8 by int8 to int32 ones."""
        self._instruction(k, "tdpbf16ps" if dtype == F32 else "tdpbusd", (sums, a, b))


@dataclass(frozen=True)
class PlainTiles(TileUnit):
    """The tiles lie in scratch memory. It is slow, and lets any processor test the engines."""

    @contextmanager
    def configured(self, k: Code) -> Iterator[None]:
        yield

    def _row(self, k: Code, tile: int, row: Value) -> Value:
        return self.memory.pointer(k) + (row * ROW_BYTES + tile * TILE_BYTES)

    def zero(self, k: Code, tile: int) -> None:
        for row in k.range(0, TILE_ROWS):
            self._row(k, tile, row).store(0, Span(ROW_BYTES))

    def load(self, k: Code, tile: int, source: Value, streamed: bool = False) -> None:
        for row in k.range(0, TILE_ROWS):
            self._row(k, tile, row).store((source + row * ROW_BYTES).load(Span(ROW_BYTES)))

    def store(self, k: Code, tile: int, to: Value, stride: Value) -> None:
        for row in k.range(0, TILE_ROWS):
            (to.pointer(U8) + row * stride).store(self._row(k, tile, row).load(Span(ROW_BYTES)))

    def multiply(self, k: Code, sums: int, a: int, b: int, dtype: DType) -> None:
        left, right = (U16, U16) if dtype == F32 else (U8, I8)
        for row in k.range(0, TILE_ROWS):
            place = self._row(k, sums, row).pointer(dtype)
            total = k.var(place.load(Span(TILE_ROWS)))
            for step in k.range(0, TILE_ROWS):
                words = (self._row(k, a, row).pointer(I32) + step).load().splat(TILE_ROWS)
                weights = self._row(k, b, step).pointer(U32).load(Span(TILE_ROWS)).bits(right)
                total.set(total.get().dot(words, weights, left))
            place.store(total.get())
