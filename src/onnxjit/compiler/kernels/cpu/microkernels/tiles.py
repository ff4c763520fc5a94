"""The register tile: the micro-kernel that takes every product, by FMA or by dot products."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxjit.compiler.dtypes import BF16, F16, F32, F64, HALVES, I16, I32, U8, U32, U64, sum_type
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.microkernels import byte_pairs
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Prefetch,
    Sums,
    Tile,
)
from onnxjit.compiler.kernels.cpu.microkernels.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.microkernels.byte_pairs import BytePairs
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS, Geometry, likely_width
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.launch import divides
from onnxjit.compiler.kernels.operands import pack_constant
from onnxjit.compiler.kernels.weights import exact_types, stored_bits
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.language.shuffles import concatenated
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Array, DType

UNROLL = 4

_LONG_STEP = 20
"""With so many sums, one step hides the loop's own instructions. It also spreads the prefetches
more evenly than a round of several steps does, and compiles sooner."""

_SLICE_KB: tuple[int, ...] = (24, 12, 48, 96, 192)
"""How much of a panel the tiles work through at a time. 24 KB is most of a first-level cache."""

_TALLEST = 8
"""The most rows of a tile. Each row takes a general register for its pointer."""

_IN_FLIGHT = 8
"""Two FMA units with a latency of four cycles need this many independent sums."""

_MOST_OFFERED, _CHUNK = 5, 32

_PAIR_BYTES = 8
"""The depth that Arm's matrix instructions take of each row."""

_SHALLOWEST = 16
"""A shallower product waits for memory, and would only lose accuracy by rounding."""

_DOT_SHARE = 0.55
"""The time of a product of bfloat16 pairs, as a part of that of float32."""


@frozen()
class RegisterTile(MicroKernel):
    """Rows and columns of sums in vector registers. It reads the rows where they lie."""

    slice_kb = _SLICE_KB

    rows: int
    vectors: int
    lanes: int
    dtype: DType
    weights: DType
    """The type in which a panel stores the weights."""
    left: DType
    """The type of the rows."""
    group: int = 1
    """How many steps of the depth lie side by side for each column. Narrow numbers go into one lane
    by a dot product. Others take a lane each, which fills the registers at few columns."""
    ragged: bool = False
    """Whether the depth may not be whole rounds. It is always whole groups."""
    codes: BlockQuantized | None = None
    compact: bool = False
    """Whether nothing is unrolled, for code that seldom runs."""
    pairs: BytePairs | None = None
    unused: int = 0
    """The last vectors of a panel, which it leaves out."""
    chunk: int = 1
    """The depth of a computed `b` that is arranged in groups at a time."""

    @staticmethod
    def from_producer(shape: Geometry, target: Target, share: float) -> Format | None:
        gains = target.multiplies_bfloat16 and not target.is_x86 and share > _DOT_SHARE
        return Format.BFLOAT16 if gains and may_round(shape.problem) else None

    @classmethod
    def options(cls, shape: Geometry, target: Target) -> Options:
        b = shape.problem.b
        types = [
            (
                b if isinstance(b, Access) and shape.problem.dtype == I32 else shape.problem.a
            ).memory.dtype
        ]
        if not (isinstance(b, Access) or shape.problem.scaling or shape.transformed):
            types = exact_types(b, target)
        weights = {} if shape.transformed else {"weights": tuple(x.name for x in types)}
        return {"tile": tuple(_tiles(shape, target, types[0])), **weights}

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> RegisterTile:
        weights = np.dtype(knobs.get("weights", shape.problem.a.memory.dtype))
        tile, scaling = _tiles(shape, target, weights)[knobs["tile"]], shape.problem.scaling
        codes = BlockQuantized.of(scaling, target, tile.columns, tile.lanes) if scaling else None
        b = shape.problem.b
        if tile.left == U8 and byte_pairs.serves(target) and not isinstance(b, Access):
            tile = replace(tile, pairs=BytePairs.of(b, tile.columns, tile.lanes))
        if isinstance(b, Access) and tile.group > 1:
            tile = replace(tile, chunk=_CHUNK)
        return replace(tile, ragged=not divides(tile.round, shape.depth), codes=codes)

    @property
    def row_format(self) -> Packing:
        return Packing(self.left, self.lanes, self.lanes)

    @property
    def panel_format(self) -> Packing:
        own = self.codes or self.pairs
        return own.format if own else Packing(self.weights, self.chunk, self.chunk * self.columns)

    @property
    def expansion(self) -> tuple[Packing, int] | None:
        """A low tile alone widens weights of 16 bits in registers."""
        floats, alone = Packing(self.dtype, 1, self.columns), self.short_rows % self.rows
        return (floats, 0) if self.codes else (floats, alone) if self.widens else None

    def pack_weights(self, b: Array, shape: Geometry) -> Array:
        if self.codes:
            return self.codes.pack(b, shape.problem.scaling)
        if self.pairs:
            return self.pairs.pack(b.reshape(-1, shape.taps, dims.static(shape.depth), b.shape[-1]))
        stored = stored_bits(b, self.weights)
        return pack_constant(stored, shape.problem.batch_rank, self.columns, self.group)

    def pack_columns(
        self, k: Code, to: Value, staged: Value, depth: Value, table: Value | None
    ) -> None:
        span, group = Span(self.lanes), self.group
        picks = [i % group * self.lanes + i // group for i in range(group * self.lanes)]
        for line in k.range(0, self.chunk * self.columns, group * self.columns):
            for first in range(0, self.columns, self.lanes):
                lines = [
                    (staged + (line + (i * self.columns + first))).load(span) for i in range(group)
                ]
                (to + (line + group * first)).store(concatenated(lines).shuffle(picks))

    def expand(self, k: Code, to: Value, stored: Value, depth: Value) -> None:
        if self.codes:
            self.codes.decode(k, to, stored, depth)
            return
        span = Span(self.lanes * self.group)
        for start in k.range(0, depth * self.columns, self.vectors * span.lanes):
            for offset in range(0, self.vectors * span.lanes, span.lanes):
                vector = (stored + (start + offset)).load(span)
                (to + (start + offset)).store(widened(vector, self.weights, self.dtype))

    @property
    def widens(self) -> bool:
        """Whether weights of 16 bits are multiplied as float32."""
        return self.weights in HALVES and self.left == F32

    @property
    def in_pairs(self) -> bool:
        """Whether one instruction multiplies two rows by two columns."""
        return self.left != self.dtype and self.group * self.left.itemsize == _PAIR_BYTES

    @property
    def spread(self) -> int:
        """The lanes of one sum."""
        return self.group if self.left == self.dtype else 1

    @property
    def round(self) -> int:
        if self.pairs:
            return self.pairs.format.step
        if self.rows * self.vectors >= _LONG_STEP and self.dtype.kind == "f" and not self.in_pairs:
            return self.group
        # LLVM regroups a longer run of integer additions, and spills the sums.
        pairs = self.dtype == I32 and self.group == 2
        return self.group * (UNROLL // 2 if pairs or self.in_pairs else UNROLL)

    @property
    def step(self) -> int:
        return self.group

    @property
    def short_rows(self) -> int:
        """The tile height for the last few rows.

        A lower tile would be bound by latency, and no faster, unless it only adds integers.
        """
        if self.pairs:
            return 1
        return min(self.rows, max(_IN_FLIGHT // self.vectors, 1 + self.in_pairs))

    @property
    def round_bytes(self) -> int:
        return self.round * self.columns * self.weights.itemsize

    @property
    def thin(self) -> tuple[MicroKernel, int, int] | None:
        most = min(self.rows * self.vectors // _IN_FLIGHT, self.vectors - 1)
        if not most or self.pairs or self.codes:
            return None
        return replace(self, unused=self.vectors - 1), most * self.lanes, self.group

    def lower(self, finely: bool) -> Sequence[int]:
        return (self.short_rows, 2 * self.short_rows)[: 1 + finely]

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch | None:
        size = self.round_bytes
        return None if self.codes else Prefetch.shared(k, upcoming, tiles, size, size // 2)

    def zeros(self, k: Code, height: int) -> Sums:
        zero = k.const(0, self.dtype, self.lanes * self.spread)
        return [[k.var(zero) for _ in range(self.vectors - self.unused)] for _ in range(height)]

    def total(self, sums: Value) -> Value:
        while sums.lanes > self.lanes:
            if self.dtype == F32:
                # Shuffles would become a horizontal add, which reaches only 16 of the registers.
                pairs = sums + (sums.bits(U64) >> 32).bits(F32)
                sums = pairs.bits(U64).to(U32).bits(F32)
            else:
                even, odd = (sums.shuffle(range(first, sums.lanes, 2)) for first in (0, 1))
                sums = even + odd
        return sums

    def resumed(self, totals: Value) -> Value:
        if self.spread == 1:
            return totals
        lanes = range(self.lanes * self.spread)
        if self.lanes == 1:
            totals = totals.splat(2)
        picks = [totals.lanes if lane % self.spread else lane // self.spread for lane in lanes]
        return totals.shuffle(picks, totals.like(0).splat(totals.lanes))

    def accumulate(self, k: Code, tile: Tile) -> None:
        if self.pairs:
            self.pairs.accumulate(k, tile)
            return
        start, depth, expanded, ahead, *_ = tile.panel
        start = expanded if expanded and (self.codes or len(tile.rows) == self.rows) else start
        whole = depth // self.round * self.round if self.ragged else depth
        bulk = 0 if self.compact else whole
        if self.in_pairs:
            _exchange_halves(tile.sums)
        for first in k.range(0, bulk, self.round):
            self._steps(tile, start, first, self.round)
            if ahead:
                ahead.advance(k)
        if self.ragged or self.compact:
            for first in k.range(bulk, depth, self.group):
                self._steps(tile, start, first, self.group)
        if self.in_pairs:
            _exchange_halves(tile.sums)

    def _steps(self, tile: Tile, panel: Value, first: Value, length: int) -> None:
        span, totals = Span(self.lanes * self.group), [[x.get() for x in row] for row in tile.sums]
        lefts, right = [row + first for row in tile.rows], panel + first * self.columns
        for step in range(0, length, self.group):
            starts = (step * self.columns + i * span.lanes for i in range(len(totals[0])))
            b = [widened((right + x).load(span), self.weights, lefts[0].dtype) for x in starts]
            if self.in_pairs:
                totals = _multiply_pairs([x + step for x in lefts], b, totals)
            else:
                rows = zip(lefts, totals, strict=True)
                totals = [self._multiply(x + step, b, old) for x, old in rows]
        for row, new in zip(tile.sums, totals, strict=True):
            for total, updated in zip(row, new, strict=True):
                total.set(updated)

    def _multiply(self, left: Value, b: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        pairs, narrow = zip(b, totals, strict=True), left.dtype
        if narrow != self.dtype:
            words = left.pointer(I32).load().splat(self.lanes)
            return [total.dot(words, vector, narrow) for vector, total in pairs]
        a = left.load(Span(self.group))
        if self.group * narrow.itemsize == 8:  # as one number, which a load can repeat
            a = left.pointer(F64).load().splat(self.lanes).bits(narrow)
        elif self.group > 1 and self.lanes > 1:
            a = a.shuffle([*range(self.group)] * self.lanes)
        return [a.splat(vector.lanes).fma(vector, total) for vector, total in pairs]

    @property
    def name(self) -> str:
        return f"{self.rows}x{self.columns}" + (f"x{self.group}" if self.group > 1 else "")

    def __str__(self) -> str:
        stored = f", {self.weights} weights" * (self.weights != self.dtype)
        stored = ", bfloat16 products" if self.left == BF16 else stored
        stored += f", {self.codes.bits}-bit weights" if self.codes else ""
        return f"tile {self.name}{stored}"


def widened(stored: Value, weights: DType, left: DType) -> Value:
    """Converts stored weights of that type to the type that they are multiplied in."""
    if stored.dtype.itemsize >= left.itemsize:
        return stored
    if weights == F16:
        return stored.widen_half()
    return cast(stored, BF16, F32) if weights == BF16 else stored.to(left)


def may_round(problem: Contraction) -> bool:
    """Whether the operands may be stored as bfloat16, which is multiplied in pairs."""
    depth = dims.static(problem.depth)
    return Format.BFLOAT16 in problem.formats and depth % 2 == 0 and depth >= _SHALLOWEST


def _tiles(shape: Geometry, target: Target, weights: DType) -> Mapping[str, RegisterTile]:
    problem, height = shape.problem, shape.height
    if not problem.windows and dims.bounds(height)[1] <= FEW_ROWS:
        height = dims.symbol("rows")  # so that a plan for one token shares the panels of a prompt
    lanes, packed = target.lanes(problem.dtype), 1
    if not (isinstance(problem.b, Access) or problem.scaling):
        packed = dims.static(shape.depth)
    elif isinstance(shape.depth, int) and 4 * dims.bounds(shape.width)[1] <= lanes:
        packed = 1 if problem.scaling else math.gcd(shape.depth, lanes // 2)
    sizes = height, shape.depth * shape.taps, shape.width
    return best_tiles(target, problem.a.memory.dtype, weights, sizes, packed)


@functools.lru_cache(256)
def best_tiles(
    target: Target,
    left: DType,
    weights: DType,
    shape: tuple[Dim, Dim, Dim],
    run: int = 1,
) -> Mapping[str, RegisterTile]:
    """The tiles by name, with the fastest first.

    With 16 registers of 8 lanes that is 4x24 or 6x16: twelve sums, the panel's vectors and a
    broadcast. `shape` has the rows, the depth and the columns. A group of floats must divide `run`.
    """
    height, depth, width = *map(dims.likely, shape[:2]), likely_width(shape[2])
    dtype = sum_type(left)
    full, dot = target.lanes(dtype), dtype.itemsize // left.itemsize
    spreads = [n for n in (1, 2, 4, 8, 16) if full % n == 0 and run % n == 0]
    spare = 2 if left == I16 else 1  # a product of pairs is added in a second step
    held = 1  # the registers that each vector of the panel takes
    if left == U8 and byte_pairs.serves(target):
        spare, held = 4, 2
    paired = target.multiplies_matrices(left) and run % (2 * dot) == 0
    tiles = [
        RegisterTile(rows, vectors, full // spread, dtype, weights, left, dot * spread << paired)
        for spread in (spreads if left.kind == "f" and width < 4 * full else [1])
        for vectors in ((2, 3, 1) if target.registers < 32 else (4, 3, 2, 1, 5))
        for rows in [
            min((target.registers - spare - held * vectors) // vectors, _TALLEST)
            >> paired
            << paired
        ]
    ]

    def cost(tile: RegisterTile) -> float:
        def cycles(rows: int) -> float:
            sums, loads = rows * tile.vectors, rows + tile.vectors
            step = max(sums, loads, _IN_FLIGHT + 1) + loads / 100  # among equals, the fewest loads
            step += tile.vectors * (left == I16)  # which widens the weights
            return step * depth / tile.group + sums * (4 + 3 * math.log2(tile.spread))

        down = cycles(tile.rows) / tile.rows
        if isinstance(shape[0], int):
            whole, left_over = divmod(height, tile.rows)
            low = tile.short_rows if left_over <= tile.short_rows else tile.rows
            last = cycles(low) if left_over else 0
            down = whole * cycles(tile.rows) + last
        down *= 1 + 0.3 / tile.vectors  # each panel reads the rows again
        panels, rest = float(-(-width // tile.columns)), width % tile.columns
        if isinstance(shape[2], int) and tile.thin and 0 < rest <= tile.thin[1] < width:
            panels -= 1 - -(-rest // tile.lanes) * (_IN_FLIGHT + 1) / (tile.rows * tile.vectors)
            panels *= 1.03  # it is more code, so it must gain more than a little
        # A last panel that is not full takes the slow way to its epilogue.
        return down * panels * (1 + 8 / depth / width * rest)

    tiles.sort(key=cost)
    surplus = [tile for tile in tiles if tile.spread > 1][_MOST_OFFERED // 2 :]
    return {tile.name: tile for tile in [x for x in tiles if x not in surplus][:_MOST_OFFERED]}


def _exchange_halves(sums: Sums) -> None:
    """Turns two rows of four sums into two squares of 2 by 2, or those back into rows."""
    for upper, lower in zip(sums[::2], sums[1::2], strict=True):
        for first, second in zip(upper, lower, strict=True):
            x, y = first.get(), second.get()
            first.set(x.shuffle([0, 1, 4, 5], y))
            second.set(x.shuffle([2, 3, 6, 7], y))


def _multiply_pairs(
    rows: Sequence[Value], b: Sequence[Value], squares: Sequence[Sequence[Value]]
) -> list[list[Value]]:
    """The sums of each even row are the squares of a vector's first two columns."""
    depth, results = b[0].lanes // 4, []
    for top in range(0, len(rows), 2):
        upper, lower = (row.load(Span(depth)) for row in rows[top : top + 2])
        pair = upper.shuffle(range(2 * depth), lower)
        for half in (0, 1):
            columns = (x.shuffle(range(2 * half * depth, 2 * (half + 1) * depth)) for x in b)
            totals = zip(squares[top + half], columns, strict=True)
            results.append([total.matrix_product(pair, x) for total, x in totals])
    return results
