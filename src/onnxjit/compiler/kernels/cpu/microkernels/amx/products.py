"""The micro-kernel for bfloat16 and bytes on tiles. Four hold 32 by 32 sums, and four the operands.

A float32 is split into a high and a low bfloat16, unless the precision lets it be rounded. The
parts of an infinity give NaN where FMA gives an infinity, and the unit flushes subnormal numbers.
So a sum that is not finite, or is tiny, is computed again, the direct way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Self

import numpy as np

from onnxjit.compiler.dtypes import BF16, BOOL, F32, I8, U8, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels.amx.unit import (
    ABSENT,
    ROW_BYTES,
    TILE_BYTES,
    TILE_ROWS,
    TileUnit,
)
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Prefetch,
    Sums,
    Tile,
    Use,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry, overlapped
from onnxjit.compiler.kernels.cpu.microkernels.rounding import in_bfloat16
from onnxjit.compiler.kernels.cpu.microkernels.tiles import may_round
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.launch import CACHE_LINE, Arguments
from onnxjit.compiler.kernels.weights import PAIR_RANGE, allows_pairs, exact_types
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import cast, from_bfloat16_pair
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import ceil_div, round_up
from onnxjit.plan.records import Array, DType

_SIDE = 2 * TILE_ROWS

_PART_BYTES = 2 * TILE_BYTES
"""One part of one chunk of the depth, for 32 rows or columns."""

_LEFT, _RIGHT = (4, 5), (6, 7)
"""The tiles of the operands. Tile `2 * i + j` has the sums of left `i` and right `j`."""

_DEEPEST = 1 << 16
"""All of a block's depth is packed at once, so this bounds the scratch memory."""

_TINY = 2.0**-40
"""In a larger sum, nothing that underflows can show."""

# These are for one core of Emerald Rapids whose unit other guests use too, in each cycle.
_PRODUCTS, _PACKED_ELEMENTS, _STREAMED_BYTES, _STORED_SUMS, _VECTOR_FMAS = 160, 6, 4, 8, 1.75

_WORTHWHILE = 0.85

_FEWEST_SPLITS, _NARROW = 4, 256
"""A producer splits the numbers that a convolution would split so many times, if that has no more
than so many columns. Beside the products of a wider one, splitting takes no time."""


@frozen()
class TileProducts(MicroKernel):
    prefix, uses = "amx_", Use.MATMUL | Use.CONV | Use.ATTENTION
    packs_rows, fuses_epilogue = True, False
    rows, vectors, lanes = _SIDE, 2, TILE_ROWS

    dtype: DType
    unit: TileUnit
    left: int
    right: int
    """Into how many bfloat16 numbers each operand is split. Low is never multiplied by low."""
    takes_pairs: bool

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if not target.matrix_unit:
            return ABSENT
        left, is_constant = problem.a.memory.dtype, not isinstance(problem.b, Access)
        faults = {
            "it takes float32, or bfloat16 or uint8 with constant weights": left != F32
            and not (is_constant and left in (BF16, U8)),
            "the precision allows FMA alone, at least for these weights": left == F32
            and not (
                problem.scaling or Format.BFLOAT16 in problem.formats or allows_pairs(problem)
            ),
            "it takes no block-quantized weights": problem.scaling is not None,
            "the product is too deep": is_constant and dims.static(problem.depth) > _DEEPEST,
        }
        return next((fault for fault, found in faults.items() if found), "")

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        tiles = sum(TileProducts.of(shape, target, {})._cycles(shape) for shape in shapes)
        return tiles < _WORTHWHILE * share * sum(_vector_cycles(shape, target) for shape in shapes)

    @staticmethod
    def from_producer(shape: Geometry, target: Target, share: float) -> Format | None:
        problem = shape.problem
        if may_round(problem) and TileProducts.pays([shape], target, share):
            return Format.BFLOAT16
        if not (problem.windows and TileProducts.of(shape, target, {}).left == 2):
            return None
        splits = math.prod(problem.windows.sliding.taps) / math.prod(
            problem.windows.sliding.strides
        )
        gains = splits >= _FEWEST_SPLITS and dims.hint(shape.width) <= _NARROW
        return Format.BFLOAT16_PAIR if gains else None

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> TileProducts:
        problem, b, left, right = shape.problem, shape.problem.b, 1, 1
        if problem.a.memory.dtype == F32 and Format.BFLOAT16 not in problem.formats:
            left, right = 2, 2 if isinstance(b, Access) or BF16 not in exact_types(b, target) else 1
        return cls(problem.dtype, TileUnit.of(target), left, right, problem.takes_pairs)

    def planned(self, args: Arguments) -> Self:
        return replace(self, unit=self.unit.planned(args))

    def _cycles(self, shape: Geometry) -> float:
        """The likely cost of one of the batch's products. Fetching weights does not overlap it."""
        rows, columns = dims.hint(round_up(shape.height, TILE_ROWS)), dims.hint(shape.width)
        chunks, panels = (
            dims.hint(shape.chunks(self.round)),
            dims.hint(ceil_div(shape.width, _SIDE)),
        )
        products = rows * panels * _SIDE * chunks * (ROW_BYTES // 2) * (self.left + self.right - 1)
        moved = rows * chunks * ROW_BYTES // 4 * self.left / _PACKED_ELEMENTS
        if isinstance(shape.problem.b, Access):
            moved += chunks * self.round * columns * 2 / _PACKED_ELEMENTS
        else:
            moved += panels * chunks * self.panel_format.size / _STREAMED_BYTES
        return products / _PRODUCTS + moved + rows * columns / _STORED_SUMS

    @property
    def round(self) -> int:
        return ROW_BYTES // (2 if self.dtype == F32 else 1)

    @property
    def row_format(self) -> Packing:
        return Packing(U8, self.round, self.left * ROW_BYTES, _SIDE, self.left)

    @property
    def panel_format(self) -> Packing:
        """A chunk is `[parts, 2, 16 words of depth, 16 columns, word]`."""
        return Packing(U8, self.round, self.right * _PART_BYTES)

    def pack_row(self, k: Code, to: Value, source: Value, span: Span, table: Value | None) -> None:
        x = source.load(span)
        if self.takes_pairs:
            halves = x.bits(U16)
            parts = [halves.shuffle(range(first, halves.lanes, 2)) for first in (1, 0)]
        else:
            parts = _split(x, self.left) if x.dtype == F32 else [x]
        for number, part in enumerate(parts):
            (to + number * _PART_BYTES).pointer(part.dtype).store(part)

    def pack_weights(self, b: Array, shape: Geometry) -> Array:
        depth, width, step = dims.static(shape.depth), b.shape[-1], self.round
        runs = b.reshape(-1, depth, width)
        parts = [np.pad(runs, [(0, 0), (0, -depth % step), (0, -width % _SIDE)])]
        if b.dtype != I8:
            with np.errstate(all="ignore"):
                high = parts[0].astype(BF16)
                low = [(parts[0] - high.astype(F32)).astype(BF16)] if self.right == 2 else []
            parts = [part.view(U16) for part in (high, *low)]
        batches, panels = math.prod(b.shape[: shape.problem.batch_rank]), -(-width // _SIDE)
        words = (self.right, batches, -1, TILE_ROWS, step // TILE_ROWS, panels, 2, TILE_ROWS)
        tiles = np.stack(parts).reshape(words).transpose(1, 5, 2, 0, 6, 3, 7, 4)
        return np.ascontiguousarray(tiles).view(U8)

    def pack_columns(
        self, k: Code, to: Value, staged: Value, depth: Value, table: Value | None
    ) -> None:
        for half, word in k.grid([2, TILE_ROWS]):
            lines = (staged + ((2 * word + n) * _SIDE + half * TILE_ROWS) for n in (0, 1))
            loaded = (x.load(Span(TILE_ROWS)) for x in lines)
            checked = map(_in_range, loaded) if self.right == 2 else loaded
            even, odd = (_split(x, self.right) for x in checked)
            place = to + (half * TILE_BYTES + word * ROW_BYTES)
            for number, (low, high) in enumerate(zip(even, odd, strict=True)):
                (place + number * _PART_BYTES).pointer(U32).store(low.to(U32) | high.to(U32) << 16)

    def lower(self, finely: bool) -> Sequence[int]:
        return (TILE_ROWS,)

    def running(self, k: Code, height: Value) -> AbstractContextManager[None]:
        return self.unit.configured(k, k.const(1, BOOL))

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch:
        return Prefetch.shared(k, upcoming, tiles, *[self.panel_format.size] * 2)

    def zeros(self, k: Code, height: int) -> Sums:
        return ()

    def accumulate(self, k: Code, tile: Tile) -> None:
        halves = len(tile.rows) // TILE_ROWS
        for number in range(2 * halves):
            self.unit.zero(k, number)
        for chunk in k.range(0, (tile.panel.depth + (self.round - 1)) // self.round):
            a = tile.rows[0] + chunk * (self.left * _PART_BYTES)
            self._chunk(k, a, tile.panel.start + chunk * self.panel_format.size, halves)
            if ahead := tile.panel.ahead:
                for _ in k.range(0, ahead.step, CACHE_LINE):
                    ahead.cursor.get().prefetch()
                    ahead.cursor.set(ahead.cursor.get() + CACHE_LINE)
        for number in range(2 * halves):
            corner = tile.place(number // 2 * TILE_ROWS, number % 2 * TILE_ROWS)
            self.unit.store(k, number, corner, 4 * tile.pitch)

    def _chunk(self, k: Code, a: Value, b: Value, halves: int) -> None:
        """Adds low by high, high by high and high by low, so that each step loads one operand."""

        def load(tiles: Sequence[int], start: Value) -> None:
            for number, tile in enumerate(tiles):
                self.unit.load(k, tile, start + number * TILE_BYTES, streamed=tile in _LEFT)

        def products() -> None:
            types = (BF16, BF16) if self.dtype == F32 else (U8, I8)
            for tile in range(2 * halves):
                self.unit.multiply(k, tile, _LEFT[tile // 2], _RIGHT[tile % 2], types)

        load(_RIGHT, b)
        for part in reversed(range(self.left)):
            load(_LEFT[:halves], a + part * _PART_BYTES)
            products()
        if self.right == 2:
            load(_RIGHT, b + _PART_BYTES)
            products()

    @property
    def is_checked(self) -> bool:
        return self.left == 2

    def trusts(self, sums: Value) -> Value:
        size = sums.apply("abs")
        return (size >= _TINY) & (size < math.inf)

    def number(self, element: Value) -> Value:
        return from_bfloat16_pair(element) if self.takes_pairs else element

    def weights_at(self, chunk: Value, step: Value, column: Value) -> Value:
        line = chunk + (column // TILE_ROWS * TILE_BYTES + step % self.round // 2 * ROW_BYTES)
        shift = ((1 - step % 2) * 16).to(U32)
        high, *low = (
            ((line + n * _PART_BYTES).pointer(U32).load(Span(TILE_ROWS)) << shift & 0xFFFF_0000)
            for n in range(self.right)
        )
        return sum((part.bits(F32) for part in low), high.bits(F32))

    def __str__(self) -> str:
        if self.dtype != F32:
            return "int8 weights"
        count, split = self.left + self.right - 1, ", split by the producer" * self.takes_pairs
        return f"{count} bfloat16 product{'s' * (count > 1)}{split}"


def _vector_cycles(shape: Geometry, target: Target) -> float:
    """The likely cost of one of the batch's products by direct sums on the vector units."""
    size = shape.problem.a.memory.dtype.itemsize
    weights = dims.hint(shape.depth * shape.taps * shape.width)
    work = dims.hint(shape.height) * weights / (target.lanes(F32) * (4 if size == 1 else 1))
    fetched = 0 if isinstance(shape.problem.b, Access) else weights * size
    return overlapped(work, fetched, target) / _VECTOR_FMAS


def _in_range(x: Value) -> Value:
    """NaN takes the place of a computed weight that pairs cannot multiply, so that its sums are
    computed again."""
    size, (least, most) = x.apply("abs"), PAIR_RANGE
    return ((size >= least) & (size <= most) | x.eq(0)).select(x, math.nan)


def _split(x: Value, count: int) -> list[Value]:
    """The bits of the bfloat16 parts."""
    high = in_bfloat16(x)
    return [high] if count == 1 else [high, in_bfloat16(x - cast(high, BF16, F32))]
