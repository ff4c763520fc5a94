"""Multiplies a tile on tensor cores. Rows and columns are both staged as lines along the depth.

An instruction wants words `t` and `t + 4` of a line from the thread that is `t`th of four. A sum
does not care which term is where, so the thread reads words `4t` to `4t + 3` of rows and columns
alike, in one load that meets no other in a bank. They serve two instructions.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxjit.compiler.dtypes import F32, U32
from onnxjit.compiler.kernels.gpu.gemm import Gemm
from onnxjit.compiler.kernels.gpu.tile import Cell, GroupTile, Line, Put
from onnxjit.compiler.kernels.gpu.warps import (
    FRAGMENT_COLUMNS,
    FRAGMENT_ROWS,
    LINE_WORDS,
    WARP,
    WarpTiling,
    kind_of,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value

_WORDS = Span(4, aligned=True)
_HALF = FRAGMENT_ROWS // 2


class WarpTile(GroupTile):
    """A work-group's tile, multiplied on tensor cores."""

    def __init__(
        self, k: Code, product: Gemm, batch: Sequence[Value], top: Value, left: Value
    ) -> None:
        super().__init__(k, product, batch, top, left)
        tiling = product.tiling
        assert isinstance(tiling, WarpTiling)
        self.tiling = tiling
        warp, self.line, self.quarter = k.member() // WARP, k.member() % WARP // 4, k.member() % 4
        row = warp // tiling.across * (tiling.rows * FRAGMENT_ROWS)
        column = warp % tiling.across * (tiling.columns * FRAGMENT_COLUMNS)
        self.rows = [row + i * FRAGMENT_ROWS for i in range(tiling.rows)]
        self.columns = [column + j * FRAGMENT_COLUMNS for j in range(tiling.columns)]
        self.sums = [[k.var(k.const(0, F32, 4)) for _ in self.columns] for _ in self.rows]
        self.staged_rows = k.shared("rows", tiling.height * LINE_WORDS, U32)
        self.staged_columns = k.shared("columns", tiling.width * LINE_WORDS, U32)

    def write(self) -> None:
        cells = self.distribute(self.tiling.height, self.tiling.staged)
        self.in_slices([row for row, _ in cells], functools.partial(self._fetch, cells), self._add)
        # A thread has two neighbouring sums of its line, and two of the line 8 further down.
        columns = [column + 2 * self.quarter for column in self.columns]
        for row, totals in zip(self.rows, self.sums, strict=True):
            for down, lanes in ((0, (0, 1)), (_HALF, (2, 3))):
                sums = (total.get().shuffle(lanes) for total in totals)
                self.finish(row + self.line + down, list(zip(columns, sums, strict=True)))

    def _fetch(
        self, cells: Sequence[Cell], lines: Sequence[Line], b: Value, start: Value
    ) -> list[Put]:
        product, puts = self.product, list[Put]()
        for cell, line in zip(cells, lines, strict=True):
            loaded = self.along_depth(line, start, cell[1], product.a_aligned)
            puts.append(functools.partial(self._put, self.staged_rows, cell, loaded))
        for cell in self._cells_of_columns():
            source = b + cell[0].min(self.width - self.left - 1) * self.across
            loaded = self.along_depth((source, None), start, cell[1], False, self.down)
            puts.append(functools.partial(self._put, self.staged_columns, cell, loaded))
        return puts

    def _cells_of_columns(self) -> list[Cell]:
        """Distributes the loads of `b`, so that neighbouring threads read neighbouring memory."""
        tiling, member = self.tiling, self.k.member()
        if self.down.known == 1:
            return self.distribute(tiling.width, tiling.staged)
        count = tiling.width * tiling.staged // tiling.lanes
        numbers = (member + first for first in range(0, count, tiling.group))
        return [(n % tiling.width, n // tiling.width * tiling.lanes) for n in numbers]

    def _put(self, block: Value, cell: Cell, loaded: Value) -> None:
        line, at = cell
        with self.k.when(at < self.tiling.staged):
            vector = loaded.round_tf32() if loaded.dtype == F32 else loaded
            place = (block + line * LINE_WORDS).pointer(vector.dtype) + at
            place.store(vector, Span(vector.lanes, aligned=True))

    def _add(self) -> None:
        mine, kind = self.line * LINE_WORDS + self.quarter * 4, kind_of(self.tiling.dtype)

        def words(block: Value, first: Value) -> Value:
            return (block + (first * LINE_WORDS + mine)).load(_WORDS)

        columns = [words(self.staged_columns, column) for column in self.columns]
        for row, totals in zip(self.rows, self.sums, strict=True):
            upper, lower = (words(self.staged_rows, row + down) for down in (0, _HALF))
            for first in (0, 2):
                a = upper.shuffle((first, 4 + first, first + 1, 5 + first), lower)
                for b, total in zip(columns, totals, strict=True):
                    total.set(total.get().mma(a, b.shuffle((first, first + 1)), kind))
