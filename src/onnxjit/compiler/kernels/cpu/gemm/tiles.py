"""The register tile at the heart of every contraction."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from onnxjit.compiler.dtypes import BF16, F16, F32, F64, HALVES, I16, I32, U8, U32, U64, sum_type
from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import cast
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

UNROLL = 4

_TALLEST = 8
"""The most rows of a tile. Each row takes a general register for its pointer."""

_IN_FLIGHT = 8
"""Two FMA units with a latency of four cycles need this many independent sums."""

_MOST_OFFERED = 5

_PAIR_BYTES = 8
"""The depth that Arm's matrix instructions take of each row."""


@frozen()
class RegisterTile:
    """The rows and columns of sums that a GEMM's microkernel keeps in registers."""

    rows: int
    vectors: int
    lanes: int
    """The columns of one vector."""
    dtype: DType
    """The type of the sums."""
    weights: DType
    """The type in which a panel stores the weights."""
    left: DType
    """The type of the rows."""
    group: int = 1
    """How many steps of the depth lie side by side for each column. Narrow numbers go into one lane
    by a dot product. Others take a lane each, which fills the registers at few columns."""

    @property
    def widens(self) -> bool:
        """Whether weights of 16 bits are multiplied as float32."""
        return self.weights in HALVES and self.left == F32

    @property
    def in_pairs(self) -> bool:
        """Whether one instruction multiplies two rows by two columns."""
        return self.left != self.dtype and self.group * self.left.itemsize == _PAIR_BYTES

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def spread(self) -> int:
        """The lanes of one sum."""
        return self.group if self.left == self.dtype else 1

    @property
    def round(self) -> int:
        """The depth that one iteration of the inner loop covers."""
        # LLVM regroups a longer run of integer additions, and spills the sums.
        pairs = self.dtype == I32 and self.group == 2
        return self.group * (UNROLL // 2 if pairs or self.in_pairs else UNROLL)

    @property
    def short_rows(self) -> int:
        """The tile height for the last few rows.

        A lower tile would be bound by latency, and no faster.
        """
        return min(self.rows, max(_IN_FLIGHT // self.vectors, 1 + self.in_pairs))

    def cover(
        self, k: Code, top: Value, bottom: Value, finely: bool = False
    ) -> Iterator[tuple[Value, int]]:
        """The first row and the height of each tile. The last may reach past the bottom.
        `finely` wastes fewer rows, for more code."""
        lower = [n for n in (self.short_rows, 2 * self.short_rows)[: 1 + finely] if n < self.rows]
        rest = max(lower, default=0)
        end = top + (bottom - top + (self.rows - rest - 1)) // self.rows * self.rows
        for row in k.range(top, end, self.rows):
            yield row, self.rows
        for least, height in zip((0, *lower), lower, strict=False):
            with k.when((bottom - end > least) & (bottom - end <= height)):
                yield end, height

    def zeros(self, k: Code, height: int) -> list[list[Var]]:
        zero = k.const(0, self.dtype, self.lanes * self.spread)
        return [[k.var(zero) for _ in range(self.vectors)] for _ in range(height)]

    def widened(self, stored: Value, left: DType) -> Value:
        """Converts stored weights to the type that they are multiplied in."""
        if stored.dtype.itemsize >= left.itemsize:
            return stored
        if self.weights == F16:
            return stored.widen_half()
        return cast(stored, BF16, F32) if self.weights == BF16 else stored.to(left)

    def total(self, sums: Value) -> Value:
        """A vector of sums with one lane for each column."""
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
        """The reverse of `total`."""
        if self.spread == 1:
            return totals
        lanes = range(self.lanes * self.spread)
        if self.lanes == 1:
            totals = totals.splat(2)
        picks = [totals.lanes if lane % self.spread else lane // self.spread for lane in lanes]
        return totals.shuffle(picks, totals.like(0).splat(totals.lanes))

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}" + (f"x{self.group}" if self.group > 1 else "")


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
    height, depth, width = (max(dims.hint(size), 1) for size in shape)
    dtype = sum_type(left)
    full, dot = target.lanes(dtype), dtype.itemsize // left.itemsize
    spreads = [n for n in (1, 2, 4, 8, 16) if full % n == 0 and run % n == 0]
    spare = 2 if left == I16 else 1  # a product of pairs is added in a second step
    paired = target.multiplies_matrices(left) and run % (2 * dot) == 0
    tiles = [
        RegisterTile(rows, vectors, full // spread, dtype, weights, left, dot * spread << paired)
        for spread in (spreads if left.kind == "f" and width < 4 * full else [1])
        for vectors in ((2, 3, 1) if target.registers < 32 else (4, 3, 2, 1, 5))
        for rows in [
            min((target.registers - spare - vectors) // vectors, _TALLEST) >> paired << paired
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
            whole, rest = divmod(height, tile.rows)
            last = cycles(tile.short_rows if rest <= tile.short_rows else tile.rows) if rest else 0
            down = whole * cycles(tile.rows) + last
        down *= 1 + 0.3 / tile.vectors  # each panel reads the rows again
        # A last panel that is not full takes the slow way to its epilogue.
        return down * -(-width // tile.columns) * (1 + 8 / depth / width * (width % tile.columns))

    tiles.sort(key=cost)
    surplus = [tile for tile in tiles if tile.spread > 1][_MOST_OFFERED // 2 :]
    return {str(tile): tile for tile in [x for x in tiles if x not in surplus][:_MOST_OFFERED]}


@frozen()
class PanelPrefetch:
    """Prefetches the next panel while tiles work on this one, by `step` bytes in each iteration."""

    cursor: Var
    step: Value
    reach: int
    """The bytes that each iteration asks for."""

    @staticmethod
    def over(k: Code, tile: RegisterTile, panel: Value, tiles: Value) -> PanelPrefetch:
        per_round = _bytes_per_round(tile)
        step = ((tiles + (per_round - 1)) // tiles).min(per_round // 2)
        return PanelPrefetch(k.var(panel.pointer(U8)), step, per_round // 2)

    @staticmethod
    def streaming(k: Code, tile: RegisterTile, panel: Value, ahead: int) -> PanelPrefetch:
        """For one tile alone, it stays so many bytes ahead in the panel itself."""
        per_round = _bytes_per_round(tile)
        return PanelPrefetch(k.var(panel.pointer(U8) + ahead), k.const(per_round), per_round)

    def advance(self) -> None:
        cursor = self.cursor.get()
        for offset in range(0, self.reach, CACHE_LINE):
            (cursor + offset).prefetch()
        self.cursor.set(cursor + self.step)


def _bytes_per_round(tile: RegisterTile) -> int:
    return tile.round * tile.columns * tile.weights.itemsize


def accumulate(
    k: Code,
    tile: RegisterTile,
    sums: Sequence[Sequence[Var]],
    rows: Sequence[Value],
    panel: Value,
    depth: Value,
    ragged: bool = False,
    ahead: PanelPrefetch | None = None,
    compact: bool = False,
) -> None:
    """Adds `rows[i][:depth] @ panel` to the sums. `ragged` is whether the depth may not be whole
    rounds. It is always whole groups. `compact` unrolls nothing, for code that seldom runs."""
    span, narrow = Span(tile.lanes * tile.group), rows[0].dtype

    def multiply(left: Value, b: Sequence[Value], totals: Sequence[Value]) -> list[Value]:
        pairs = zip(b, totals, strict=True)
        if narrow != tile.dtype:
            words = left.pointer(I32).load().splat(tile.lanes)
            return [total.dot(words, vector, narrow) for vector, total in pairs]
        a = left.load(Span(tile.group))
        if tile.group * narrow.itemsize == 8:  # as one number, which a load can repeat
            a = left.pointer(F64).load().splat(tile.lanes).bits(narrow)
        elif 1 < tile.group < span.lanes:
            a = a.shuffle([*range(tile.group)] * tile.lanes)
        return [a.splat(span.lanes).fma(vector, total) for vector, total in pairs]

    def steps(first: Value, length: int) -> None:
        totals = [[total.get() for total in row] for row in sums]
        lefts, right = [row + first for row in rows], panel + first * tile.columns
        for step in range(0, length, tile.group):
            start = step * tile.columns
            stored = ((right + (start + i * span.lanes)).load(span) for i in range(tile.vectors))
            b = [tile.widened(vector, narrow) for vector in stored]
            if tile.in_pairs:
                totals = _multiply_pairs([x + step for x in lefts], b, totals)
            else:
                totals = [multiply(x + step, b, old) for x, old in zip(lefts, totals, strict=True)]
        for row, new in zip(sums, totals, strict=True):
            for total, updated in zip(row, new, strict=True):
                total.set(updated)

    bulk = 0 if compact else depth // tile.round * tile.round if ragged else depth
    if tile.in_pairs:
        _exchange_halves(sums)
    for first in k.range(0, bulk, tile.round):
        steps(first, tile.round)
        if ahead:
            ahead.advance()
    if ragged or compact:
        for first in k.range(bulk, depth, tile.group):
            steps(first, tile.group)
    if tile.in_pairs:
        _exchange_halves(sums)


def _exchange_halves(sums: Sequence[Sequence[Var]]) -> None:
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
