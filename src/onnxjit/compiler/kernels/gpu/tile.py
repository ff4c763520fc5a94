"""What the two ways of multiplying a work-group's tile share: its addresses, staging and epilogue.

    for each tap of the window
        for each slice of the depth
            each thread puts its share of the slice into local memory
            each thread adds the slice to its own sums
    each thread applies the epilogue to its sums

A convolution's rows are read where they lie, so it needs no im2col.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from onnxjit.compiler.dtypes import BOOL
from onnxjit.compiler.kernels.gpu import maps
from onnxjit.compiler.kernels.gpu.gemm import Gemm
from onnxjit.compiler.kernels.gpu.stencil import locate
from onnxjit.compiler.kernels.launch import value, values
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value

Line = tuple[Value, Value | None]
"""Where a contiguous run of the depth starts, and a flag that is false if it is padding."""

Cell = tuple[Value, Value]
"""A thread's vector of a block: a line, and a start on it."""

Put = Callable[[], None]
"""Writes a vector that has been loaded to local memory."""


class GroupTile:
    """The output tile of a work-group, whose corner is at the row `top` and the column `left`."""

    def __init__(
        self, k: Code, product: Gemm, batch: Sequence[Value], top: Value, left: Value
    ) -> None:
        self.k, self.product, self.batch, self.top, self.left = k, product, batch, top, left
        self.height, self.width, self.depth = values(
            k, (product.height, product.width, product.depth)
        )
        self.down, self.across = values(k, product.b.strides[-2:])
        self.a = product.a.at(k, batch)
        column = self.depth * value(k, product.taps) if product.packed else self.across
        self.b = product.b.at(k, batch) + left * column

    def taps(self, rows: Sequence[Value]) -> Iterator[tuple[Value, list[Line]]]:
        """For each tap, where it starts in `b`, and what these rows of the tile read. Rows past
        the end repeat the last."""
        k, axes = self.k, self.product.axes
        sizes = [value(k, axis.positions) for axis in axes]
        places = [k.unravel((self.top + row).min(self.height - 1), sizes) for row in rows]
        start = k.var(self.b)
        for taps in k.grid([value(k, axis.taps) for axis in axes]):
            found = (locate(k, axes, place, taps) for place in places)
            yield start.get(), [(self.a + offset, inside) for offset, inside in found]
            start.set(start.get() + self.depth * self.down)

    def distribute(self, lines: int, length: int) -> list[Cell]:
        """Distributes a block's vectors over the threads, so that neighbours read neighbouring
        memory.

        Where there are more threads than vectors, the spare threads get a start past the end.
        """
        k, tiling = self.k, self.product.tiling
        each = length // tiling.lanes
        line, start = k.member() // each, k.member() % each * tiling.lanes
        if lines * each < tiling.group:
            return [(line.min(lines - 1), (line < lines).select(start, length))]
        cells = (k.member() + first for first in range(0, lines * each, tiling.group))
        return [(cell // each, cell % each * tiling.lanes) for cell in cells]

    def along_depth(
        self, line: Line, start: Value, at: Value, aligned: bool, stride: Value | None = None
    ) -> Value:
        """Loads the vector at offset `at` of the slice from `start`. Missing elements read as 0."""
        (source, inside), tiling = line, self.product.tiling
        count = self.depth - start - at if self.product.ragged_depth else None
        if inside:
            count = inside.select(count or tiling.lanes, 0)
        first = start + at.min(tiling.staged - tiling.lanes)
        if stride is None or stride.known == 1:
            return (source + first).load(Span(tiling.lanes, count, aligned))
        offsets = self.k.lane_numbers(tiling.lanes) * stride
        return (source + first * stride).load(Span(tiling.lanes, count), offsets)

    def in_slices(
        self,
        rows: Sequence[Value],
        fetch: Callable[[Sequence[Line], Value, Value], Sequence[Put]],
        add: Callable[[], None],
    ) -> None:
        """Loops over slices of the depth.

        `fetch` takes the lines of `rows`, `b` and the slice's start.
        """
        k, tiling = self.k, self.product.tiling
        waiting = k.var(k.const(0, BOOL))

        def add_the_slice_before() -> None:
            if tiling.ahead:
                with k.when(waiting.get()):
                    add()

        for b, lines in self.taps(rows):
            for start in k.range(0, self.depth, tiling.staged):
                puts = fetch(lines, b, start)
                add_the_slice_before()
                if tiling.ahead:
                    k.barrier()
                    waiting.set(1)
                for put in puts:
                    put()
                k.barrier()
                if not tiling.ahead:
                    add()
                    k.barrier()
        add_the_slice_before()

    def finish(self, row: Value, sums: Sequence[tuple[Value, Value]]) -> None:
        """The epilogue for one row of the tile. Each vector of sums comes after its column."""
        k, product, rank = self.k, self.product, len(self.batch)
        with k.when((row := self.top + row) < self.height):
            where = k.unravel(row, values(k, product.result_rows))
            starts = [x.moved(k, x.at(k, self.batch), where, rank) for x in product.operands]
            for offset, total in sums:
                column = self.left + offset
                span = Span(total.lanes, self.width - column if product.ragged_width else None)
                with k.when(column < self.width):
                    maps.apply(k, product.formula, product.operands, starts, column, span, total)
