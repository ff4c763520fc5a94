"""The eight tile registers and their instructions, and the same spelled with plain vectors.

A tile has up to 16 rows of 64 bytes. A row of the right operand has, for each of 16 columns, the
four bytes of depth that one lane of a dot product takes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onnxjit.compiler.dtypes import BF16, F32, I8, I32, I64, U8, U16, U32
from onnxjit.compiler.kernels.launch import Arguments, Local
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Type, Value
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.records import DType

TILE_ROWS, ROW_BYTES = 16, 64
TILE_BYTES = TILE_ROWS * ROW_BYTES
_TILES = 8

ABSENT = "the processor has no AMX, or it is turned off"

_PRODUCTS = {
    (BF16, BF16): "tdpbf16ps",
    (U8, I8): "tdpbusd",
    (I8, U8): "tdpbsud",
    (I8, I8): "tdpbssd",
}


class TileShape(NamedTuple):
    rows: int = TILE_ROWS
    row_bytes: int = ROW_BYTES


@frozen()
class TileUnit:
    """AMX itself."""

    shapes: tuple[TileShape, ...]
    memory: Local = Local(0, U8)
    """It is a stand-in until the unit is `planned`."""

    @staticmethod
    def of(target: Target, shapes: tuple[TileShape, ...] = (TileShape(),) * _TILES) -> TileUnit:
        return TileUnit(shapes) if target.matrix_unit == "amx" else PlainTiles(shapes)

    def planned(self, args: Arguments) -> TileUnit:
        size = _TILES * TILE_BYTES if isinstance(self, PlainTiles) else ROW_BYTES
        return type(self)(self.shapes, args.local(size, U8))

    def configuration(self) -> bytes:
        """The palette, then each of 16 tiles' bytes in a row, and then each one's rows."""
        rows, widths = zip(*self.shapes, *[(0, 0)] * (16 - len(self.shapes)), strict=True)
        return struct.pack("<B15x16H16B", 1, *widths, *rows)

    @contextmanager
    def configured(self, k: Code, is_used: Value) -> Iterator[None]:
        """Each thread has its own configuration, which any other library may have changed."""
        with k.when(is_used):
            for index, word in enumerate(struct.unpack("<8q", self.configuration())):
                (self.memory.pointer(k).pointer(I64) + index).store(word)
            self._instruction(k, "ldtilecfg", (), self.memory.pointer(k))
        yield
        with k.when(is_used):
            self._instruction(k, "tilerelease", ())

    def _instruction(self, k: Code, name: str, tiles: tuple[int, ...], *operands: Index) -> None:
        k.emit("tile", Type(I64), *map(k.const, operands), detail=(name, tiles))

    def zero(self, k: Code, tile: int) -> None:
        self._instruction(k, "tilezero", (tile,))

    def load(
        self, k: Code, tile: int, source: Value, streamed: bool = False, stride: int = ROW_BYTES
    ) -> None:
        """`streamed` rows do not stay in the first-level cache. `stride` is in bytes."""
        name = "tileloaddt164" if streamed else "tileloadd64"
        self._instruction(k, name, (tile,), source, stride)

    def store(self, k: Code, tile: int, to: Value, stride: Index = ROW_BYTES) -> None:
        self._instruction(k, "tilestored64", (tile,), to, stride)

    def multiply(self, k: Code, sums: int, a: int, b: int, types: tuple[DType, DType]) -> None:
        """Adds a product of those types: of bfloat16 to float32 sums, or of bytes to int32 ones."""
        rows, depth = self.shapes[a]
        assert self.shapes[sums] == (rows, ROW_BYTES) and self.shapes[b] == (depth // 4, ROW_BYTES)
        self._instruction(k, _PRODUCTS[types], (sums, a, b))


@frozen()
class PlainTiles(TileUnit):
    """The tiles lie in scratch memory. It is slow, and lets any processor test the engines."""

    def _instruction(self, k: Code, name: str, tiles: tuple[int, ...], *operands: Index) -> None:
        pass

    def _row(self, k: Code, tile: int, row: Value) -> Value:
        return self.memory.pointer(k) + (row * ROW_BYTES + tile * TILE_BYTES)

    def _rows(self, k: Code, tile: int) -> Iterator[tuple[Value, Value, Span]]:
        """Each row's number, place and bytes."""
        for row in k.range(0, self.shapes[tile].rows):
            yield row, self._row(k, tile, row), Span(self.shapes[tile].row_bytes)

    def zero(self, k: Code, tile: int) -> None:
        for _, place, span in self._rows(k, tile):
            place.store(0, span)

    def load(
        self, k: Code, tile: int, source: Value, streamed: bool = False, stride: int = ROW_BYTES
    ) -> None:
        for row, place, span in self._rows(k, tile):
            place.store((source + row * stride).load(span))

    def store(self, k: Code, tile: int, to: Value, stride: Index = ROW_BYTES) -> None:
        for row, place, span in self._rows(k, tile):
            (to.pointer(U8) + row * stride).store(place.load(span))

    def multiply(self, k: Code, sums: int, a: int, b: int, types: tuple[DType, DType]) -> None:
        super().multiply(k, sums, a, b, types)  # which checks the shapes
        for row, start, _ in self._rows(k, sums):
            place = start.pointer(F32 if types[0] == BF16 else I32)
            total = k.var(place.load(Span(TILE_ROWS)))
            for step, line, _ in self._rows(k, b):
                left = (self._row(k, a, row).pointer(U32) + step).load().splat(TILE_ROWS)
                right = line.pointer(U32).load(Span(TILE_ROWS))
                if types[0] == BF16:
                    total.set(total.get().dot(left, right.bits(U16), U16))
                elif types[1] == I8:
                    total.set(total.get().dot(left, right.bits(I8), types[0]))
                else:
                    total.set(total.get().dot(right, left.bits(I8), U8))
            place.store(total.get())
