"""Multiplies one block of rows by one block of columns. Matmul, convolution and attention use it.

    for each slice of the depth              the slice of a panel stays in the first-level cache,
        for each panel of columns            the block's rows in the second,
            for each tile of rows            and the tile's sums in registers

Rows are read where they lie, through a table of addresses, so a convolution needs no im2col.
Between slices the sums wait in scratch memory, and so each is added up in one fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from onnxjit.compiler.kernels.cpu.gemm import panels, tiles
from onnxjit.compiler.kernels.cpu.gemm.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.gemm.product import Block, Product
from onnxjit.compiler.kernels.cpu.gemm.tiles import PanelPrefetch, RegisterTile
from onnxjit.compiler.kernels.launch import (
    CACHE_LINE,
    Arguments,
    Axes,
    Local,
    Size,
    divides,
    value,
    values,
)
from onnxjit.compiler.kernels.windows import fill_padding
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Access
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Dim


@frozen()
class Gemm(Product):
    """The template of a cache-blocked GEMM on the vector units."""

    tile: RegisterTile
    depth_slice: Size
    tap_slice: Size
    ragged_depth: bool
    panel: Local | None
    """Where a slice of `b` is packed, unless it is a constant that tiles can read as it is."""
    codes: BlockQuantized | None
    prefetch_distance: Size
    """How far ahead of a tile's rows the kernel prefetches, in elements."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        blocking: Blocking,
        batch: Axes,
        height: Dim,
        width: Dim,
        keeps: Dim = 0,
    ) -> Gemm:
        """Plans the GEMM for blocks of at most `height` by `width`, both whole numbers of tiles."""
        problem, tile = blocking.problem, blocking.tile
        dtype, b = tile.dtype, problem.b
        panel, scaling = None, problem.scaling
        codes = BlockQuantized.of(scaling, target, tile.columns, tile.lanes) if scaling else None
        if isinstance(b, Access) or codes or tile.widens:
            one = blocking.depth_slice * blocking.tap_slice * tile.columns
            panel = args.local(one + keeps * blocking.depth * blocking.taps * width, dtype)
        packed = None
        if not isinstance(b, Access) and codes and scaling:
            packed = codes.deferred(b, scaling)
        elif not isinstance(b, Access):
            packed = panels.deferred(b, problem.batch_rank, tile)
        common = Product.plan_common(
            args, target, blocking, batch, height, width, packed, keeps, True
        )
        return Gemm(
            **vars(common),
            tile=tile,
            prefetch_distance=args.simple(blocking.prefetch_distance),
            depth_slice=args.size(blocking.depth_slice),
            tap_slice=1 if blocking.taps == 1 else args.size(blocking.tap_slice),
            ragged_depth=not divides(tile.round, blocking.depth),
            panel=panel,
            codes=codes,
        )

    def write(self, k: Code, block: Block) -> None:
        depth, depth_slice, taps, tap_slice = values(
            k, (self.depth, self.depth_slice, self.taps, self.tap_slice)
        )
        self.table.fill(k, block.a, *block.rows, fill_padding(k, self.padding, depth, 0))
        reach = block.reach or depth
        for tap in k.range(0, taps, tap_slice):
            for start in k.range(0, reach, depth_slice):
                end, count = (tap + tap_slice).min(taps), (reach - start).min(depth_slice)
                done, length = tap * depth + start, (end - tap) * count
                part = _Slice((tap, end), start, count, done, length, taps * depth, taps * reach)
                for column in k.range(*block.columns, self.tile.columns):
                    self._sweep(k, block, part, column)
        self._finish(k, block)

    def _panel(
        self, k: Code, block: Block, part: _Slice, column: Value
    ) -> tuple[Value, PanelPrefetch | None]:
        """The slice of the panel at `column`, and if `b` is constant, a prefetcher for the next
        one."""
        tile, (top, bottom), (left, right) = self.tile, block.rows, block.columns

        def offset(column: Value, done: Index) -> Value:
            return column * part.total + done * tile.columns

        if self.panel and self.codes:
            stored = self.codes.at(block.b, column, part.done, part.total)
            self.codes.decode(k, self.panel.pointer(k), stored, part.length)
            return self.panel.pointer(k), None
        if self.panel and not tile.widens:
            panel = self.panel.pointer(k) + offset(column, part.done) * value(k, self.keeps)
            strides = values(k, self.b.strides[-2:])
            with k.when(~block.packed) if block.packed else nullcontext():
                source = block.b + dot((part.done, column), strides)
                panels.pack_panel(k, tile, panel, source, strides, part.length, right - column)
            return panel, None

        # After the block's last panel comes its next slice, or else likely the next block.
        beyond = part.last.select(offset(right, 0), offset(left, part.done + part.length))
        beside = column + tile.columns
        upcoming = block.b + (beside < right).select(offset(beside, part.done), beyond)
        tile_count = (bottom - top + (tile.rows - 1)) // tile.rows
        return block.b + offset(column, part.done), PanelPrefetch.over(
            k, tile, upcoming, tile_count
        )

    def _sweep(self, k: Code, block: Block, part: _Slice, column: Value) -> None:
        """Runs tiles down the block's rows, over one slice of one panel."""
        tile, (top, bottom), (left, right) = self.tile, block.rows, block.columns
        span, pitch, last = Span(tile.lanes), value(k, self.pitch), part.last
        stored, ahead = self._panel(k, block, part, column)
        panel = stored
        if self.panel and tile.widens:
            panel = self.panel.pointer(k)
            with k.when(bottom - top > (tile.short_rows if tile.short_rows < tile.rows else 0)):
                panels.widen_panel(k, tile, panel, stored, part.length)

        def multiply(row: Value, height: int) -> None:
            corner = self.sums_at(k, block, row, column)
            places = [
                [corner + (pitch * i + j * tile.lanes) for j in range(tile.vectors)]
                for i in range(height)
            ]
            sums = tile.zeros(k, height)
            pairs = [
                pair for line in zip(sums, places, strict=True) for pair in zip(*line, strict=True)
            ]
            if self.epilogue.short and height == tile.rows:
                with k.when(last):
                    starts = self.starts(k, block, [row], column)
                    self.epilogue.prefetch(k, starts, height, tile.columns)
            with k.when(part.done > 0):
                for total, place in pairs:
                    total.set(tile.resumed(place.load(span)))
            for tap in k.range(*part.taps) if self.taps != 1 else [k.const(0)]:
                found = self.table.rows(k, tap, row - top, height)
                rows = [address.pointer(self.a.dtype) + part.start for address in found]
                if height == tile.rows and self.prefetch_distance != 0:
                    with k.when(column.eq(left) & (value(k, self.prefetch_distance) > 0)):
                        _prefetch(k, rows, value(k, self.prefetch_distance), part.depth)
                source = panel if height == tile.rows else stored
                weights = source + (tap - part.taps[0]) * part.depth * tile.columns
                tiles.accumulate(k, tile, sums, rows, weights, part.depth, self.ragged_depth, ahead)

            def keep() -> None:
                for total, place in pairs:
                    place.store(tile.total(total.get()))

            if not self.epilogue.short or height < tile.rows:
                keep()
                return
            with k.when(last & (row + height <= bottom) & (column + tile.columns <= right)):
                starts = self.starts(k, block, [row], column)
                totals = [[tile.total(total.get()) for total in line] for line in sums]
                self.epilogue.on_registers(k, starts, totals, span)
            with k.otherwise():
                keep()

        for row, height in tile.cover(k, top, bottom):
            multiply(row, height)

    def _finish(self, k: Code, block: Block) -> None:
        """Applies the epilogue to the sums that were left in scratch memory."""
        tile, (top, bottom), (left, right) = self.tile, block.rows, block.columns
        whole_rows, whole_columns, first = top, left, top
        if self.epilogue.short:
            whole_rows = top + (bottom - top) // tile.rows * tile.rows
            whole_columns = right // tile.columns * tile.columns
            first = (whole_columns < right).select(top, whole_rows)
        for row in k.range(first, bottom):
            self.finish_row(k, block, row, (row < whole_rows).select(whole_columns, left))


def _prefetch(k: Code, rows: Sequence[Value], prefetch_distance: Value, depth: Value) -> None:
    for start in k.range(
        prefetch_distance, prefetch_distance + depth, CACHE_LINE // rows[0].dtype.itemsize
    ):
        for row in rows:
            (row + start).prefetch()


@frozen()
class _Slice:
    """A slice of the depth: several whole taps, or a part of one tap."""

    taps: tuple[Value, Value]
    start: Value
    depth: Value
    """The length of the slice within each tap, from `start`."""
    done: Value
    length: Value
    total: Value
    """The rows of `b` in all. `done` of them come before this slice, and `length` are in it."""
    end: Value
    """The rows of `b` that are multiplied."""

    @property
    def last(self) -> Value:
        return (self.done + self.length).eq(self.end)
