"""The GEMM's two inner loops, which run tiles down some rows, over one slice of one panel.

They are most of a product's code, and a routine that all products with the same tile share.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.gemm.blocking import Slice
from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Panel, Tile
from onnxjit.compiler.kernels.launch import CACHE_LINE, Size, value
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.kernels.windows import RowTable
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.frozen import frozen
from onnxjit.plan.records import DType

_ROWS_AHEAD = 4


class Strip(NamedTuple):
    """The sums of a block under one panel, and what a sweep adds to them."""

    panel: Panel
    part: Slice
    sums: Value
    """Where those of the block's first row wait between slices."""
    pitch: Value
    height: Value
    is_first: Value
    """Whether no panel has read this slice of the rows yet."""


class Ending(NamedTuple):
    """The epilogue of a strip's whole tiles."""

    epilogue: Epilogue
    corner: Sequence[Value]
    """Each operand's element for the strip's first row and column."""

    def at(self, k: Code, row: Value) -> list[Value]:
        pairs = zip(self.corner, self.epilogue.operands, strict=True)
        return [start + row * value(k, operand.strides[-2]) for start, operand in pairs]

    def prefetch(self, k: Code, top: Value, kernel: MicroKernel) -> None:
        if self.epilogue.prefetched:
            for row in k.range(top, top + kernel.rows):
                self.epilogue.prefetch(k, self.at(k, row), 1, kernel.columns)


@frozen()
class Sweep:
    """What the inner loops need of a `Gemm`. Rows count from the top of the block."""

    kernel: MicroKernel
    packer: RowPacker | None
    table: RowTable
    left: DType
    taps: Size | Value
    depth: Size
    prefetch_distance: Size | Value
    packs_slices: Size

    def in_place(self, k: Code, tap: Value, row: Value, count: int) -> list[Value]:
        return [address.pointer(self.left) for address in self.table.rows(k, tap, row, count)]

    def run(self, k: Code) -> Value:
        """The steps that one tap takes in a panel."""
        step = self.kernel.panel_format.step if self.kernel.panel_format else 1
        return (value(k, self.depth) + (step - 1)) // step * step

    def for_any_window(self, k: Code, strip: Strip) -> tuple[Sweep, Strip]:
        """A loop over one tap costs a tile next to nothing, and lets more products share it."""
        if not (self.kernel.slice_kb and self.kernel.panel_format):
            return self, strip
        taps, distance = (k.unknown(value(k, x)) for x in (self.taps, self.prefetch_distance))
        first, end = map(k.unknown, strip.part.taps)
        part = replace(strip.part, taps=(first, end))
        return replace(self, taps=taps, prefetch_distance=distance), strip._replace(part=part)

    @routine
    def pack(self, k: Code, height: Value, part: Slice, ragged: bool, tables: Value | None) -> None:
        """Packs a slice of the rows, or all of them, at the start of the packer's memory."""
        assert self.packer
        for row in k.range(0, height):
            for tap in k.range(*part.taps):
                if self.packs_slices:  # a slice of a row is too short for the hardware to prefetch
                    upcoming = self.in_place(k, tap, (row + _ROWS_AHEAD).min(height - 1), 1)
                    _prefetch(k, upcoming, part.start, part.depth)
                source = self.in_place(k, tap, row, 1)[0] + part.start
                self.packer.pack(k, row, source, part.depth, tap - part.taps[0], ragged, tables)

    @routine
    def store(self, k: Code, strip: Strip, top: Value, bottom: Value, to: Value) -> None:
        """Leaves the sums of those rows at `to`, as far apart as in the strip."""
        for row, height in self.kernel.cover(k, top, bottom):
            corner = to + (row - top) * strip.pitch
            if height == self.kernel.rows or not self.kernel.fuses_epilogue:
                self.kernel.store(self._tile(k, strip, row, height, corner))
            else:
                self.store_low(k, strip, row, height, corner)

    @routine
    def store_low(self, k: Code, strip: Strip, row: Value, height: int, corner: Value) -> None:
        """One of the lower tiles, which also serve after `end_on_registers`."""
        self.kernel.store(self._tile(k, strip, row, height, corner))

    @routine
    def end_on_registers(self, k: Code, strip: Strip, ending: Ending, bottom: Value) -> None:
        """Computes whole tiles of a depth that is one slice. They serve no other epilogue."""
        kernel = self.kernel
        for top in k.range(0, bottom, kernel.rows):
            ending.prefetch(k, top, kernel)
            sums = self._tile(k, strip, top, kernel.rows, None).sums
            totals = [[kernel.total(total.get()) for total in line] for line in sums]
            ending.epilogue.on_registers(k, ending.at(k, top), totals, Span(kernel.lanes))

    @routine
    def end_in_cache(
        self, k: Code, strip: Strip, ending: Ending, bottom: Value, spare: Value
    ) -> None:
        """Hands whole tiles to the epilogue through `spare`, which stays in the first level."""
        kernel, span = self.kernel, Span(self.kernel.lanes)
        together = kernel.rows if ending.epilogue.joins_rows else 1
        columns = range(0, kernel.columns, span.lanes)
        for top in k.range(0, bottom, kernel.rows):
            ending.prefetch(k, top, kernel)
            self.store(k, strip, top, top + kernel.rows, spare)
            for row in k.range(0, kernel.rows, together):
                lines = (spare + (row + i) * strip.pitch for i in range(together))
                totals = [[(line + x).load(span) for x in columns] for line in lines]
                ending.epilogue.on_registers(k, ending.at(k, top + row), totals, span)

    def _tile(self, k: Code, strip: Strip, row: Value, height: int, corner: Value | None) -> Tile:
        """A tile with the slice added to its sums. Without a `corner`, it has none stored."""
        kernel, distance = self.kernel, value(k, self.prefetch_distance)
        sums = kernel.zeros(k, height) or (() if corner else MicroKernel.zeros(kernel, k, height))
        tile = Tile(strip.panel, (), sums, corner, strip.pitch, row, strip.height)
        if strip.panel.upcoming:
            strip.panel.upcoming.prefetch(k, row // kernel.rows)
        if kernel.slice_kb and corner:
            tile = tile._replace(
                earlier=strip.sums + row * strip.pitch, resumes=strip.part.done > 0
            )
        if tile.resumes and sums:
            with k.when(tile.resumes):
                for total, place in kernel.places(tile._replace(corner=tile.earlier)):
                    total.set(kernel.resumed(place.load(Span(kernel.lanes))))
        for run, rows in self._runs(k, strip.part, strip.panel, row, height):
            if height == kernel.rows and self.prefetch_distance != 0 and not self.packer:
                with k.when(strip.is_first & (distance > 0)):
                    _prefetch(k, rows, distance, run.depth)
            kernel.accumulate(k, tile._replace(panel=run, rows=rows))
        return tile

    def _runs(
        self, k: Code, part: Slice, panel: Panel, row: Value, height: int
    ) -> Iterator[tuple[Panel, list[Value]]]:
        """The panel and the rows of each contiguous part of a tile's slice."""
        if self.packer:
            done = part.done * (1 - value(k, self.packs_slices))
            yield panel._replace(depth=part.length), self.packer.rows(k, row, height, done)
            return
        form = self.kernel.panel_format if self.taps != 1 else None
        for tap in k.range(*part.taps) if form else [k.const(0)]:
            rows = [x + part.start for x in self.in_place(k, tap, row, height)]
            offset = (tap - part.taps[0]) * self.run(k) // form.step * form.size if form else 0
            expanded = panel.expanded and panel.expanded + offset
            yield panel._replace(start=panel.start + offset, expanded=expanded), rows


def _prefetch(k: Code, rows: Sequence[Value], distance: Value, depth: Value) -> None:
    for start in k.range(distance, distance + depth, CACHE_LINE // rows[0].dtype.itemsize):
        for row in rows:
            (row + start).prefetch()
