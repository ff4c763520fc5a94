"""What the micro-kernels with scaled chunks share: their formats, and the loop over chunks."""

from __future__ import annotations

import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, TypeAlias

import numpy as np

from onnxjit.compiler.dtypes import F32, I32, I64, U8
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Panel,
    Prefetch,
    Sums,
    Tile,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS, Geometry, likely_width
from onnxjit.compiler.kernels.cpu.microkernels.scaled.balance import Balanced, balanced, in_chunks
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.launch import CACHE_LINE
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.records import Array

SCALE, KIND, TERM, HEADER = 0, 1, 2, CACHE_LINE // 4
"""The words of a row's record: its scale, an integer that is negative unless the row needs a
loop of its own, and its term of paired products. The elements come after the header."""

_LOW_TILES = (2, 4)
"""Their rows. One row would take as long as two, which wait for the second-level cache."""

_THIN = 0.4
"""What a vector of columns takes in addition, in a tile of its own."""

_COPY = 4
"""The time that a vector takes to be joined to the others of its row."""

_ALONE = 1.6
"""The time of a row that is multiplied by itself, as a part of that in a tile."""

_WORTHWHILE = 0.92


Overheads: TypeAlias = tuple[float, float, float]
"""In the time of vector FMAs: adding a vector of a chunk's sums, packing a record, and packing each
of its vectors."""


class Row(NamedTuple):
    """One chunk of a row, and where its sums come from and go to."""

    record: Value
    source: Value
    kept: Value
    """The lanes of each vector that count in `source`, which are all or none."""
    to: Value
    counts: Value | None = None
    """Whether a tile's sums for it are wanted. Otherwise they are if it is ordinary."""


class Rows(NamedTuple):
    """The first row of a tile, and the elements from each row to the next."""

    first: Row
    pitches: tuple[int, Value, Value]

    def at(self, row: Value | int) -> Row:
        (record, source, kept, to, _), (words, from_pitch, pitch) = self
        return Row(record + words * row, source + from_pitch * row, kept, to + pitch * row)


@frozen()
class ScaledTile(MicroKernel):
    """A chunk of a panel starts with each column's scale. A chunk of a row is a *record*."""

    packs_rows, dtype = True, F32
    slice_kb: ClassVar[tuple[int, ...]] = (56, 28, 112)

    rows: int
    vectors: int
    lanes: int
    chunk: int
    unused: int
    """The last vectors of a panel, which it leaves out."""

    # What a kind of product says

    @classmethod
    @abstractmethod
    def tiles(cls, target: Target) -> dict[tuple[int, int], float]:
        """The rows and vectors of each, and how many times as fast as FMA its inner loop is."""

    @classmethod
    @abstractmethod
    def overheads(cls, shape: Geometry, target: Target, tile: tuple[int, int]) -> Overheads: ...

    @staticmethod
    @abstractmethod
    def chunk_of(shape: Geometry, columns: int) -> int: ...

    @property
    @abstractmethod
    def record_words(self) -> int: ...

    @property
    @abstractmethod
    def rounds(self) -> int:
        """The iterations of the inner loop for one chunk."""

    @abstractmethod
    def _packed(self, weights: Balanced) -> tuple[Sequence[Array], Array]:
        """The parts of each chunk, as `[chunks, lines, columns, ...]`, and its table of factors."""

    @abstractmethod
    def _together(self, k: Code, rows: Sequence[Row], panel: Panel) -> None:
        """Adds one chunk of ordinary rows to the sums."""

    @abstractmethod
    def _apart(self, k: Code, row: Row, panel: Value) -> None:
        """Adds one chunk of a row that needs a loop of its own."""

    # Which products it takes

    @classmethod
    def pays(cls, shapes: Sequence[Geometry], target: Target, share: float) -> bool:
        return all(
            (dims.likely(x.height) > FEW_ROWS or cls.streams(x))
            and cls.time(x, target) < _WORTHWHILE * share
            for x in shapes
        )

    @staticmethod
    def streams(shape: Geometry) -> bool:
        """Whether it is also the faster one for very few rows."""
        return False

    @classmethod
    def time(cls, shape: Geometry, target: Target) -> float:
        return min(cls.costs(shape, target).values())

    @classmethod
    def costs(cls, shape: Geometry, target: Target) -> dict[str, float]:
        """The likely time with each tile, as a part of that of FMA."""
        lanes, costs = target.lanes(F32), {}
        shape = shape.joined() if cls.joins_taps else shape
        width, depth = -(-likely_width(shape.width) // lanes), dims.likely(shape.depth)
        # With few columns, FMA fills its vectors with several steps of the depth.
        direct = width if width > 3 else -(-2 * likely_width(shape.width) // lanes) / 2
        for (rows, vectors), gain in cls.tiles(target).items():
            finish, record, vector = cls.overheads(shape, target, (rows, vectors))
            vector += _COPY * (shape.joined_taps > 1)
            chunk = cls.chunk_of(shape, vectors * lanes)
            products = (chunk / gain + finish) * (width + _THIN * (width % vectors))
            if shape.transformed:  # it has few rows, and no thin tile
                whole, rest = divmod(height := dims.likely(shape.height), rows)
                covered = whole * rows + (rows if rest > rows // 2 else _ALONE * rest)
                products = (chunk / gain + finish) * (width + -width % vectors) * covered / height
            packing = record + vector * chunk / lanes
            costs[f"{rows}x{vectors * lanes}"] = (
                (products + packing) * -(-depth // chunk) / (depth * direct)
            )
        return costs

    @classmethod
    def options(cls, shape: Geometry, target: Target) -> Options:
        costs = cls.costs(shape, target)
        return {"tile": tuple(sorted(costs, key=costs.__getitem__))}

    @classmethod
    def sizes(cls, shape: Geometry, target: Target, knobs: Knobs) -> tuple[int, int, int, int, int]:
        """The fields that all kinds have."""
        (rows, columns), lanes = map(int, knobs["tile"].split("x")), target.lanes(F32)
        return rows, columns // lanes, lanes, cls.chunk_of(shape, columns), 0

    # Formats

    @property
    def row_format(self) -> Packing:
        return Packing(F32, self.chunk, self.record_words, self.rows, content=self.prefix)

    @property
    @abstractmethod
    def panel_format(self) -> Packing: ...

    def pack_weights(self, b: Array, shape: Geometry) -> Array:
        batches, width = math.prod(b.shape[: shape.problem.batch_rank]), b.shape[-1]
        panels, form = -(-width // self.columns), self.panel_format
        runs = b.reshape(batches, -1, dims.static(shape.depth), width)
        chunks = runs.shape[1] * -(-runs.shape[2] // self.chunk)
        packed = np.empty((batches, chunks * (panels * form.size + form.table)), U8)
        for own, to in zip(runs, packed, strict=True):
            body, tables = np.split(to, [panels * chunks * form.size])
            for numbers, piece in in_chunks(own, self.chunk, panels * self.columns):
                parts, table = self._packed(balanced(piece))
                tables.view(F32).reshape(chunks, -1)[numbers] = table
                left = body.reshape(panels, chunks, -1)[:, numbers]
                for part in parts:
                    cut = part.reshape(*part.shape[:2], panels, -1).transpose(2, 0, 1, 3)
                    room, left = np.split(left, [cut[0, 0].nbytes], -1)
                    room.view(part.dtype).reshape(cut.shape)[...] = cut
        return packed

    # The product

    @property
    def round(self) -> int:
        return self.chunk

    @property
    def used(self) -> range:
        """The first column of each vector of sums."""
        return range(0, (self.vectors - self.unused) * self.lanes, self.lanes)

    @property
    def thin(self) -> tuple[MicroKernel, int, int] | None:
        narrow = replace(self, unused=self.vectors - 1)
        return (narrow, (self.vectors - 1) * self.lanes, 4) if self.vectors > 1 else None

    def zeros(self, k: Code, height: int) -> Sums:
        return ()

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch:
        size = -(-self.panel_format.size // self.rounds)
        return Prefetch(k.var(upcoming.pointer(U8)), (tiles + (size - 1)) // tiles)

    def accumulate(self, k: Code, tile: Tile) -> None:
        assert tile.corner
        panel, height = tile.panel, len(tile.rows)
        count = (k.const(tile.height) - tile.row).min(height)
        lower = (0, *(n for n in _LOW_TILES if n + 1 < height))
        depth, pitch = k.const(self.chunk), k.const(tile.pitch)
        for chunk in k.range(0, (panel.depth + (self.chunk - 1)) // self.chunk):
            record = tile.rows[0] + chunk * (self.rows * self.record_words)
            stored, expanded = panel.start + chunk * self.panel_format.size, panel.expanded
            if expanded and self.expansion:
                expanded += chunk * self.expansion[0].size
            adds = (chunk > 0) | tile.resumes if tile.resumes else chunk > 0
            # A load of no lanes is slow too, if its page has never been touched.
            earlier = (chunk > 0).select(tile.corner, tile.earlier or tile.corner)
            source = adds.select(earlier, stored.pointer(F32))
            first = Row(record, source, adds.select(self.lanes, 0), tile.corner)
            rows = Rows(first, (self.record_words, adds.select(pitch, 0), pitch))
            # The records past a block's last row hold anything, and count as ordinary.
            records = (record + n * self.record_words for n in range(height))
            kinds = [(count > n).select(kind_of(x), -1) for n, x in enumerate(records)]
            ordinary = count - height - sum((x >> 31).to(I64) for x in kinds)
            with k.when(ordinary > lower[-1]):
                whole = Panel(stored, depth, expanded, panel.ahead)
                self._together(k, list(map(rows.at, range(height))), whole)
            with k.otherwise():
                self._low_tile(k, lower, rows, count, ordinary, stored, panel.ahead)
            with k.when(functools.reduce(Value.__and__, kinds).ne(-1)):
                self._row_by_row(k, rows, count, stored)

    @routine
    def _low_tile(
        self,
        k: Code,
        heights: tuple[int, ...],
        rows: Rows,
        count: Value,
        few: Value,
        start: Value,
        ahead: Prefetch | None,
    ) -> None:
        """Takes a tile's `few` ordinary rows together. They get the same bits as in a whole one."""
        numbers = k.var(0)  # a hexadecimal digit for each
        for number in k.range(0, count):
            is_ordinary = kind_of(rows.at(number).record) < 0
            numbers.set(is_ordinary.select(numbers.get() * 16 + number, numbers.get()))
        for least, height in itertools.pairwise(heights):
            with k.when((few > least) & (few <= height)):
                own = (rows.at(numbers.get() >> 4 * n & 15) for n in range(height))
                counted = [row._replace(counts=few > n) for n, row in enumerate(own)]
                self._together(k, counted, Panel(start, k.const(self.chunk), ahead=ahead))
        if ahead:
            for _ in k.range(0, few.eq(0).select(self.rounds, 0)):
                ahead.advance(k)

    @routine
    def _row_by_row(self, k: Code, rows: Rows, count: Value, start: Value) -> None:
        """Adds what the tiles have left."""
        for row in map(rows.at, k.range(0, count)):
            with k.when(kind_of(row.record) >= 0):
                self._apart(k, row, start)
        self._amend(k, rows, count, start)

    def _amend(self, k: Code, rows: Rows, count: Value, panel: Value) -> None:
        """Adds what the ordinary rows of a kind below -1 have besides."""

    def _add_all(
        self, k: Code, rows: Sequence[Row], panel: Value, sums: Iterable[Iterable[Value]]
    ) -> None:
        """Adds the sums of those rows that count."""
        for row, line in zip(rows, sums, strict=True):
            with k.when(row.counts or kind_of(row.record) < 0):
                self._add(row, panel, line)

    def _add(self, row: Row, panel: Value, sums: Iterable[Value]) -> None:
        """Adds one row's sums of a chunk, at their scales."""
        scale = (row.record + SCALE).load()
        for column, total in zip(self.used, sums, strict=True):
            total *= (panel.pointer(F32) + column).load(Span(self.lanes))
            earlier = (row.source + column).load(Span(self.lanes, row.kept))
            (row.to + column).store(total.fma(scale, earlier))


def loaded(source: Value, span: Span, lanes: int, start: int, end: int) -> Value:
    """A vector of a row's chunk from `start` on, with zeros from `end` or from the span's end."""
    count = source.function.const(end - start) if end - start < lanes else None
    if span.active:
        count = (span.active.min(end) - start).max(0)
    return (source + start).load(Span(lanes, count))


def kind_of(record: Value) -> Value:
    return (record + KIND).pointer(I32).load()


def summed(vectors: Sequence[Value]) -> Value:
    """The sum of all lanes of all vectors."""
    while len(vectors) > 1:
        half = len(vectors) // 2
        vectors = [*map(Value.__add__, vectors[:half], vectors[half:]), *vectors[2 * half :]]
    return vectors[0].fold(Value.__add__)


def even_chunk(depth: int, most: int) -> int:
    """The length of a few equal chunks, which divides the depth where that takes few more."""
    fewest = -(-depth // most)
    count = next((n for n in range(fewest, fewest * 3 // 2 + 1) if depth % n == 0), fewest)
    return -(-depth // count)
