"""The register tile at the heart of every contraction, and the panels that it reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.dtypes import U8
from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Array, DType

UNROLL = 4

_TALLEST = 8
"""Each row takes a general register for its pointer."""

_IN_FLIGHT = 8
"""Two FMA units with a latency of four cycles need this many independent sums."""


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    dtype: DType

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def short_rows(self) -> int:
        """The height for a last few rows. A lower tile would wait on latency and be no faster."""
        return min(self.rows, max(_IN_FLIGHT // self.vectors, 1))

    def __str__(self) -> str:
        return f"{self.rows}×{self.columns}"


def choose_tile(target: Target, dtype: DType, columns: Dim) -> Tile:
    """The fastest tile per useful column. With 16 registers of 8 lanes that is 4×24 or 6×16:
    twelve sums, the panel's vectors and a broadcast."""
    lanes = target.lanes(dtype)
    options = [
        Tile(min((target.registers - 1 - vectors) // vectors, _TALLEST), vectors, lanes, dtype)
        for vectors in ((2, 3, 1) if target.registers < 32 else (4, 3, 2, 1))
    ]

    def cost(tile: Tile) -> float:
        sums = tile.rows * tile.vectors
        loads = tile.rows + tile.vectors
        cycles = max(sums, loads, _IN_FLIGHT + 1) + loads / 100  # among equals, the fewest loads
        return cycles / sums * dims.hint(dims.round_up(dims.hint(columns), tile.columns))

    return min(options, key=cost)


def pack_constant(b: Array, batch_rank: int, columns: int) -> Array:
    """`[*batch, *depth, n]` as `[*batch, panels, *depth, columns]`, padded with zeros."""
    spare = -b.shape[-1] % columns
    if spare:
        b = np.pad(b, [(0, 0)] * (b.ndim - 1) + [(0, spare)])
    return np.moveaxis(b.reshape(*b.shape[:-1], -1, columns), -2, batch_rank)


def pack_panel(
    k: Code,
    tile: Tile,
    panel: Value,
    b: Value,
    strides: Sequence[Value],
    depth: Value,
    count: Value,
) -> None:
    """Copies `depth` rows of `b`. Columns from `count` on are filled with harmless values."""
    (down, across), lanes = strides, tile.lanes
    done = k.const(0)
    if down.known == 1 and across.known != 1:
        done = depth // lanes * lanes
        for start in k.range(0, tile.columns, lanes):
            sources = [b + (start + i).min(count - 1) * across for i in range(lanes)]
            for row in k.range(0, done, lanes):
                square = _transposed([(source + row).load(Span(lanes)) for source in sources])
                for i, vector in enumerate(square):
                    (panel + ((row + i) * tile.columns + start)).store(vector)

    def copy(ragged: bool) -> None:
        offsets = None if across.known == 1 else k.lane_numbers(lanes) * across
        for row in k.range(done, depth):
            for start in (
                range(0, tile.columns, lanes) if not offsets else k.range(0, tile.columns, lanes)
            ):
                span = Span(lanes, (count - start).max(0) if ragged else None)
                vector = (b + (row * down + across * start)).load(span, offsets)
                (panel + (row * tile.columns + start)).store(vector)

    if across.known != 1:
        copy(ragged=True)
        return
    with k.when(count >= tile.columns):
        copy(ragged=False)
    with k.otherwise():
        copy(ragged=True)


def _transposed(rows: list[Value]) -> list[Value]:
    """Each round swaps one bit of the row number with the same bit of the lane number."""
    lanes, bit = len(rows), 1
    while bit < lanes:
        low = [lanes + lane - bit if lane & bit else lane for lane in range(lanes)]
        high = [lanes + lane if lane & bit else lane + bit for lane in range(lanes)]
        rows = [
            rows[i & ~bit].shuffle(high if i & bit else low, rows[i | bit]) for i in range(lanes)
        ]
        bit *= 2
    return rows


@dataclass(frozen=True)
class Lookahead:
    """Draws the next panel into cache while tiles work on this one, `step` bytes each round."""

    cursor: Var
    step: Value

    @staticmethod
    def over(k: Code, tile: Tile, panel: Value, tiles: Value) -> Lookahead:
        per_round = UNROLL * tile.columns * tile.dtype.itemsize
        step = ((tiles + (per_round - 1)) // tiles).min(per_round // 2)
        return Lookahead(k.var(panel.pointer(U8)), step)

    def advance(self, tile: Tile) -> None:
        cursor = self.cursor.get()
        for offset in range(0, UNROLL * tile.columns * tile.dtype.itemsize // 2, CACHE_LINE):
            (cursor + offset).prefetch()
        self.cursor.set(cursor + self.step)


def accumulate(
    k: Code,
    tile: Tile,
    sums: Sequence[Sequence[Var]],
    rows: Sequence[Value],
    panel: Value,
    depth: Value,
    ragged: bool,
    ahead: Lookahead | None,
) -> None:
    """Adds `rows[i][:depth] @ panel` to the sums. `ragged` is whether `UNROLL` may not divide."""

    def steps(first: Value, count: int) -> None:
        totals = [[total.get() for total in row] for row in sums]
        lefts, right = [row + first for row in rows], panel + first * tile.columns
        for step in range(count):
            b = [
                (right + (step * tile.columns + column)).load(Span(tile.lanes))
                for column in range(0, tile.columns, tile.lanes)
            ]
            for i, left in enumerate(lefts):
                a = (left + step).load().splat(tile.lanes)
                totals[i] = [
                    a.fma(vector, total) for vector, total in zip(b, totals[i], strict=True)
                ]
        for row, new in zip(sums, totals, strict=True):
            for total, updated in zip(row, new, strict=True):
                total.set(updated)

    bulk = depth // UNROLL * UNROLL if ragged else depth
    for first in k.range(0, bulk, UNROLL):
        steps(first, UNROLL)
        if ahead:
            ahead.advance(tile)
    if ragged:
        for first in k.range(bulk, depth):
            steps(first, 1)
