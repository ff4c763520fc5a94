"""The sources of a GEMM's panels: the strips of its right operand, each as wide as a tile."""

from __future__ import annotations

import functools
from contextlib import nullcontext

from onnxjit.compiler.dtypes import F32
from onnxjit.compiler.kernels.cpu.gemm.blocking import Block, Blocking, Slice
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Packing,
    Panel,
    Unpacked,
    opaque,
)
from onnxjit.compiler.kernels.launch import Arguments, Local, Size, Strided, value, values
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.language.shuffles import folded_across, transposed
from onnxjit.compiler.problems import Access
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div


@frozen()
class Panels:
    """A computed `b` that the micro-kernel reads where it lies."""

    kernel: MicroKernel
    b: Strided

    @staticmethod
    def plan(args: Arguments, blocking: Blocking, b: Strided, width: Dim, keeps: Size) -> Panels:
        """The source that the micro-kernel's formats call for, for blocks up to that width."""
        kernel, sliced = blocking.kernel, blocking.depth_slice * blocking.tap_slice
        if not (form := kernel.panel_format):
            return Panels(kernel, b)
        chunks = blocking.chunks(form.step)
        if isinstance(blocking.problem.b, Access):
            kept = args.dim(keeps) * width // kernel.columns * chunks
            room = args.local((ceil_div(sliced, form.step) + kept) * form.size, form.dtype)
            staged = args.local(form.step * kernel.columns, b.dtype) if form.step > 1 else None
            tables = args.local(chunks * form.table, form.dtype) if form.table else None
            memory = room, keeps, staged, tables
            is_shallow = dims.bounds(blocking.depth * blocking.taps)[1] < kernel.lanes
            return ComputedPanels(kernel, b, form, args.size(chunks), *memory, is_shallow)
        if not kernel.expansion:
            return ConstantPanels(kernel, b, form, args.size(chunks), None)
        wide, _ = kernel.expansion
        room = args.local(ceil_div(sliced, wide.step) * wide.size, wide.dtype)
        return ConstantPanels(kernel, b, form, args.size(chunks), room)

    def fetch(self, k: Code, block: Block, part: Slice, column: Value) -> Panel:
        """This slice of the panel at `column`."""
        strides = values(k, self.b.strides[-2:])
        start, width = block.b + dot((part.line, column), strides), block.columns[1] - column
        return Panel(start, part.depth, strides=strides, width=width)

    def prepare(self, k: Code, block: Block, width: Value, depth: Value) -> None:
        """Does what must come before a block's rows are packed."""

    def tables(self, k: Code, block: Block, width: Value, done: Value) -> Value | None:
        """What a `b` of that width gives the packer of rows, after `done` steps."""
        return None

    def vector(self, k: Code, block: Block, line: Value, step: Value, column: Value) -> Value:
        """Weights for a direct sum, from that row of `b`, which is that step of a panel."""
        lanes, (down, across) = self.kernel.lanes, values(k, self.b.strides[-2:])
        span, offsets = Span(lanes, block.columns[1] - column), k.lane_numbers(lanes) * across
        return (block.b + (line * down + column * across)).load(span, offsets)


@frozen()
class _Packed(Panels):
    format: Packing
    chunks: Size

    def offset(self, k: Code, column: Value, done: Index) -> Value:
        """Where the panel at `column` is, after `done` steps of the depth."""
        before = column // self.kernel.columns * value(k, self.chunks)
        return (before + done // self.format.step) * self.format.size


@frozen()
class ConstantPanels(_Packed):
    """Weights that were packed when the plan was made."""

    room: Local | None
    """Where a slice is expanded once, for all the tiles that are going to read it."""

    def fetch(self, k: Code, block: Block, part: Slice, column: Value) -> Panel:
        kernel, (left, right), at = self.kernel, block.columns, functools.partial(self.offset, k)
        stored, beside = opaque(block.b + at(column, part.done)), column + kernel.columns
        # After the block's last panel comes its next slice, or else likely the next block.
        beyond = part.last.select(at(beside, 0), at(left, part.done + part.length))
        upcoming = block.b + (beside < right).select(at(beside, part.done), beyond)
        tiles = (block.height + (kernel.rows - 1)) // kernel.rows
        ahead = kernel.prefetcher(k, stored, upcoming, tiles)
        if not (self.room and kernel.expansion):
            return Panel(stored, part.depth, ahead=ahead)
        with k.when(block.height > kernel.expansion[1]):
            routine(type(kernel).expand)(kernel, k, self.room.pointer(k), stored, part.length)
        return Panel(stored, part.depth, self.room.pointer(k), ahead)

    def tables(self, k: Code, block: Block, width: Value, done: Value) -> Value | None:
        end = self.offset(k, width + (self.kernel.columns - 1), 0)
        before = done // self.format.step * self.format.table
        return block.b + (end + before) if self.format.table else None

    def vector(self, k: Code, block: Block, line: Value, step: Value, column: Value) -> Value:
        within = column % self.kernel.columns
        return self.kernel.weights_at(block.b + self.offset(k, column - within, step), step, within)


@frozen()
class ComputedPanels(_Packed):
    """A computed `b`, of which the kernel packs a slice of a panel at a time."""

    room: Local
    keeps: Size
    """It is 1 if all panels stay in scratch memory, for the next block."""
    staged: Local | None
    """Where a chunk is gathered for the micro-kernel to convert, unless the format is plain."""
    own_tables: Local | None
    """They are for a micro-kernel that takes all of the depth at once."""
    is_shallow: bool
    """Whether the depth is sure to be less than a vector."""

    def prepare(self, k: Code, block: Block, width: Value, depth: Value) -> None:
        if self.own_tables:
            source = Panel(block.b, depth, strides=values(k, self.b.strides[-2:]), width=width)
            with k.when(~block.packed) if block.packed else nullcontext():
                self._measure(k, self.own_tables.pointer(k), source)

    def tables(self, k: Code, block: Block, width: Value, done: Value) -> Value | None:
        return self.own_tables.pointer(k) if self.own_tables else None

    @routine
    def _measure(self, k: Code, tables: Value, b: Panel) -> None:
        """Has the tables made of each line's L1 norm."""
        lanes, step, (down, across) = self.kernel.lanes, self.format.step, b.strides
        for start in k.range(0, b.depth, step):
            for line in k.range(0, (b.depth - start).min(step), lanes):
                first, count = b.start + (start + line) * down, b.depth - start - line
                if across.known == 1:
                    lines = [first + (count - 1).min(n) * down for n in range(lanes)]
                    totals = [k.var(k.const(0, F32, lanes)) for _ in lines]
                    for column in k.range(0, b.width, lanes):
                        for own, total in zip(lines, totals, strict=True):
                            x = (own + column).load(Span(lanes, b.width - column))
                            total.set(total.get() + x.apply("abs"))
                    norms = folded_across([x.get() for x in totals])
                else:
                    total = k.var(k.const(0, F32, lanes))
                    offsets = None if down.known == 1 else k.lane_numbers(lanes) * down
                    for column in k.range(0, b.width):
                        x = (first + column * across).load(Span(lanes, count), offsets)
                        total.set(total.get() + x.apply("abs"))
                    norms = total.get()
                table = tables + start // step * self.format.table
                self.kernel.pack_table(table, line, norms)

    def fetch(self, k: Code, block: Block, part: Slice, column: Value) -> Panel:
        offset = self.offset(k, column - block.columns[0], part.done) * value(k, self.keeps)
        panel, source = self.room.pointer(k) + offset, super().fetch(k, block, part, column)
        with k.when(~block.packed) if block.packed else nullcontext():
            if self.staged:
                self._convert(k, panel, self.staged.pointer(k), source, part)
            else:
                self._gather(k, panel, source, part.length)
        upcoming = None if block.packed else self._upcoming(k, block, part, column)
        return Panel(panel, part.depth, upcoming=upcoming)

    def _upcoming(self, k: Code, block: Block, part: Slice, column: Value) -> Unpacked | None:
        """After the block's last panel comes its next slice, or else likely the next block."""
        (down, across), (left, right) = values(k, self.b.strides[-2:]), block.columns
        if 1 not in (down.known, across.known):
            return None
        beside, columns = column + self.kernel.columns, k.const(self.kernel.columns)
        wraps = (beside >= right) & ~part.last
        corner = part.line + wraps.select(part.length, 0), wraps.select(left, beside)
        lines = (
            (down, columns, part.length) if across.known == 1 else (across, part.length, columns)
        )
        tiles = (block.height + (self.kernel.rows - 1)) // self.kernel.rows
        return Unpacked(
            block.b + dot(corner, (down, across)), *lines, (lines[2] + tiles - 1) // tiles
        )

    @routine
    def _convert(self, k: Code, panel: Value, staged: Value, source: Panel, part: Slice) -> None:
        kernel, step, cursor = self.kernel, self.format.step, k.var(panel)
        for tap in k.range(0, part.taps[1] - part.taps[0]):
            for start in k.range(0, part.depth, step):
                first = source.start + (tap * part.depth + start) * source.strides[0]
                lines = (part.depth - start).min(step)
                self._gather(k, staged, source._replace(start=first), lines)
                filled = ((lines + (kernel.round - 1)) // kernel.round * kernel.round).min(step)
                for at in k.range(lines * kernel.columns, filled * kernel.columns, kernel.lanes):
                    (staged + at).store(0, Span(kernel.lanes))
                table = self.own_tables.pointer(k) if self.own_tables else None
                table = table and table + start // step * self.format.table
                kernel.pack_columns(k, cursor.get(), staged, lines, table)
                cursor.set(cursor.get() + self.format.size)

    @routine
    def _gather(self, k: Code, panel: Value, source: Panel, depth: Value) -> None:
        """Copies `depth` rows of `b`. Columns past the block are filled with harmless values."""
        b, count, (down, across) = source.start, k.const(source.width), source.strides
        columns, lanes, done = self.kernel.columns, self.kernel.lanes, k.const(0)
        if down.known == 1 and across.known != 1:
            done = depth if self.is_shallow else (depth >= lanes).select(depth, 0)
            filled = ((count + (lanes - 1)) & -lanes).min(columns)
            for start in k.range(filled, columns, lanes):
                for row in k.range(0, done):
                    (panel + (row * columns + start)).store(0, Span(lanes))
            for start in k.range(0, filled, lanes):
                starts = [b + (start + i).min(count - 1) * across for i in range(lanes)]
                for row in k.range(0, done, lanes):
                    row = (depth - lanes).max(0).min(row)  # the last square overlaps the one before
                    span = Span(lanes, depth if self.is_shallow else None)
                    square = transposed([(first + row).load(span) for first in starts])
                    for i in reversed(range(lanes)):  # so that the last row stays
                        line = (depth - 1).min(i) if self.is_shallow else row + i
                        (panel + (line * columns + start)).store(square[i])
            if self.is_shallow:
                return

        def copy(ragged: bool) -> None:
            offsets = None if across.known == 1 else k.lane_numbers(lanes) * across
            for row in k.range(done, depth):
                for start in k.range(0, columns, lanes) if offsets else range(0, columns, lanes):
                    span = Span(lanes, (count - start).max(0) if ragged else None)
                    vector = (b + (row * down + across * start)).load(span, offsets)
                    (panel + (row * columns + start)).store(vector)

        if across.known != 1:
            copy(ragged=True)
            return
        with k.when(count >= columns):
            copy(ragged=False)
        with k.otherwise():
            copy(ragged=True)
