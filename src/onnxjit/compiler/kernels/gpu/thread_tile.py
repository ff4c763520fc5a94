"""Multiplies a tile with FMAs. On a device without fast local memory, threads skip the staging."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxjit.compiler.dtypes import sum_type
from onnxjit.compiler.kernels.gpu.gemm import Gemm
from onnxjit.compiler.kernels.gpu.tile import GroupTile, Line, Put
from onnxjit.compiler.kernels.gpu.tiling import SKEW, Tiling
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import OPERATIONS, cast
from onnxjit.compiler.language.ir import Span, Value


class ThreadTile(GroupTile):
    """A work-group's tile, multiplied with FMAs."""

    def __init__(
        self, k: Code, product: Gemm, batch: Sequence[Value], top: Value, left: Value
    ) -> None:
        super().__init__(k, product, batch, top, left)
        tiling = product.tiling
        assert isinstance(tiling, Tiling)
        self.tiling, self.dtype = tiling, sum_type(product.dtype)
        # A thread's rows are neighbours, and its vectors lie between those of the other threads.
        self.row = k.member() // tiling.across * tiling.rows
        first = k.member() % tiling.across * tiling.lanes
        self.columns = [first + v * tiling.across * tiling.lanes for v in range(tiling.vectors)]
        zero = k.const(0, self.dtype, tiling.lanes)
        self.sums = [[k.var(zero) for _ in self.columns] for _ in range(tiling.rows)]

    def write(self) -> None:
        (self._add_staged if self.tiling.staged else self._add_directly)()
        for i, totals in enumerate(self.sums):
            self.finish(self.row + i, list(zip(self.columns, map(Var.get, totals), strict=True)))

    def widened(self, stored: Value) -> Value:
        same = self.product.dtype == self.dtype
        return stored if same else cast(stored, self.product.dtype, self.dtype)

    def add(self, a: Sequence[Value], b: Sequence[Value]) -> None:
        def update(total: Var, x: Value, y: Value) -> None:
            if x.dtype.kind == "f":
                total.set(x.fma(y, total.get()))
            else:
                total.set(OPERATIONS["add"](OPERATIONS["mul"](x, y), total.get()))

        for x, totals in zip(a, self.sums, strict=True):
            repeated = x.splat(self.tiling.lanes)
            for y, total in zip(b, totals, strict=True):
                update(total, repeated, y)

    def right(self, line: Value, column: Value, present: Value | None = None) -> Value:
        """A vector of one line of `b`. What lies outside `b` reads as 0."""
        k, lanes, product = self.k, self.tiling.lanes, self.product
        ragged = product.ragged_width and not product.packed
        count = self.width - self.left - column if ragged else None
        if present:
            count = present.select(count or lanes, 0)
        offsets = None if self.across.known == 1 else k.lane_numbers(lanes) * self.across
        return (line + column * self.across).load(Span(lanes, count, product.packed), offsets)

    def _add_directly(self) -> None:
        k, zeros = self.k, self.product.zeros
        for b, lines in self.taps([self.row + i for i in range(self.tiling.rows)]):
            starts = [x.select(a, zeros.at(k)) if x and zeros else a for a, x in lines]
            for i in k.range(0, self.depth):
                right = [self.widened(self.right(b + i * self.down, x)) for x in self.columns]
                self.add([self.widened((a + i).load()) for a in starts], right)

    def _add_staged(self) -> None:
        k, tiling = self.k, self.tiling
        tall, wide = tiling.height + SKEW, tiling.width + SKEW
        left = k.shared("rows", tiling.staged * tall, self.dtype)
        right = k.shared("columns", tiling.staged * wide, self.dtype)
        cells = self.distribute(tiling.height, tiling.staged)
        piece, vector = Span(min(tiling.rows, SKEW), aligned=True), Span(tiling.lanes, aligned=True)

        def fetch(lines: Sequence[Line], b: Value, start: Value) -> list[Put]:
            puts: list[Put] = []
            for (row, at), line in zip(cells, lines, strict=True):
                loaded = self.along_depth(line, start, at, self.product.a_aligned)
                puts.append(functools.partial(self._store_column, left + row, tall, at, loaded))
            return puts + self._fetch_right(right, wide, b, start)

        def add() -> None:
            for i in k.range(0, tiling.staged):
                mine = left + (i * tall + self.row)
                pieces = [(mine + j).load(piece) for j in range(0, tiling.rows, piece.lanes)]
                self.add(
                    [_lane(x, lane) for x in pieces for lane in range(piece.lanes)],
                    [(right + (i * wide + column)).load(vector) for column in self.columns],
                )

        self.in_slices([row for row, _ in cells], fetch, add)

    def _fetch_right(self, right: Value, pitch: int, b: Value, start: Value) -> list[Put]:
        tiling, puts = self.tiling, list[Put]()
        if self.down.known == 1 and self.across.known != 1:  # transposed, as attention's keys are
            for column, at in self.distribute(tiling.width, tiling.staged):
                source = b + column.min(self.width - self.left - 1) * self.across
                loaded = self.along_depth((source, None), start, at, False)
                puts.append(
                    functools.partial(self._store_column, right + column, pitch, at, loaded)
                )
            return puts
        for line, column in self.distribute(tiling.staged, tiling.width):
            present = start + line < self.depth if self.product.ragged_depth else None
            within = column.min(tiling.width - tiling.lanes)
            loaded = self.right(b + (start + line) * self.down, within, present)
            puts.append(functools.partial(self._put_across, right + line * pitch, column, loaded))
        return puts

    def _store_column(self, column: Value, pitch: int, at: Value, loaded: Value) -> None:
        """Stores a vector along the depth into a column of local memory."""
        with self.k.when(at < self.tiling.staged):
            vector = self.widened(loaded)
            for lane in range(vector.lanes):
                (column + at * pitch + lane * pitch).store(_lane(vector, lane))

    def _put_across(self, line: Value, column: Value, loaded: Value) -> None:
        with self.k.when(column < self.tiling.width):
            (line + column).store(self.widened(loaded), Span(self.tiling.lanes, aligned=True))


def _lane(vector: Value, lane: int) -> Value:
    return vector.shuffle([lane]) if vector.lanes > 1 else vector
