"""The GEMM's loop nest, which multiplies one block of rows by one block of columns.

    take the block's rows                    they are packed, or found through a table
    for each slice of the depth              the slice of a panel stays in the first-level cache,
        for each panel of columns            the block's rows in the second,
            for each tile of rows            and the tile's sums in registers
    for each row                             apply the epilogue, unless the tiles have done that

The table has the address of each row under each tap, so a convolution needs no im2col. Between
slices the sums wait in scratch memory, and so each is added up in one fixed order. The loop over
tiles is in `sweep.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from onnxjit.compiler.dtypes import BOOL, I32
from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.gemm.blocking import Block, Blocking, Slice
from onnxjit.compiler.kernels.cpu.gemm.joined import JoinedRows
from onnxjit.compiler.kernels.cpu.gemm.panels import Panels
from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.gemm.sweep import Ending, Strip, Sweep
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.microkernels.few_rows import streaming
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Axes,
    Local,
    Size,
    Strided,
    divides,
    value,
    values,
)
from onnxjit.compiler.kernels.operands import Operands
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.kernels.windows import TABLE_LANES, RowTable, fill_of, fill_padding
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.elements import storage
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import Deferred

_SHALLOW = 96
"""With at most so many multiplications for each sum, a tile's way through memory to its epilogue
would show in the time."""


@frozen()
class Gemm:
    """The template of a product of one block of rows by one of columns, with an epilogue."""

    kernel: MicroKernel
    packer: RowPacker | None
    packs_slices: Size
    """It is 1 if each block of columns packs each slice of the rows, just before its use."""
    panels: Panels
    a: Strided
    b: Strided
    table: RowTable
    joined: JoinedRows | None
    padding: Local | None
    fill: Size
    prefetch_distance: Size
    """How far ahead of a tile's rows the kernel prefetches, in elements."""
    epilogue: Epilogue
    result_rows: tuple[Size, ...]
    """The row axes as the epilogue's operands see them."""
    width: Size
    depth: Size
    taps: Size
    ragged_depth: bool
    """Whether the depth may not be whole chunks of the packed rows."""
    slices: tuple[Size, Size]
    """The taps of a slice, and its depth within each."""
    sums: Local
    pitch: Size
    keeps: Size
    """It is 1 if a `b` that the kernel packs stays whole in scratch memory, for the next block."""
    is_shallow: bool
    """Whether the depth is one short slice."""
    ragged_width: bool
    ends_thin: bool
    """Whether the last panel may have so few columns that it takes the micro-kernel's thin tile."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        blocking: Blocking,
        batch: Axes,
        height: Dim,
        width: Dim,
        keeps: Dim = 0,
        packer: RowPacker | None = None,
    ) -> Gemm:
        """Plans the GEMM for blocks of at most `height` by `width`, both whole numbers of tiles.

        Products of one input can share a `packer`, which the caller then fills.
        """
        problem, kernel, weights = blocking.problem, blocking.kernel.planned(args), None
        pitch = width + 16  # a power of two would crowd one cache set
        if (form := kernel.panel_format) and not isinstance(problem.b, Access):
            size = math.prod(problem.b.shape[: problem.batch_rank]) * blocking.weights_size
            make = functools.partial(kernel.pack_weights, problem.b, blocking)
            weights = Deferred(storage(form.dtype), dims.static(size), make)
        elif form and form.step > 1 and not kernel.slice_kb:
            keeps = 1  # converting them again would cost more than the memory does
        packs_slices: Size = 0
        if kernel.packs_rows and not packer:
            packer = RowPacker.plan(args, kernel, blocking.packed_depth, height)
            packs_slices = args.size(blocking.packs_slices) if kernel.slice_kb else 0
        a, b, rows, strides = Operands.plan(args, problem, batch, weights)
        padded, kept = any(slide.limit is not None for slide in blocking.rows), args.simple(keeps)
        on_registers = kernel.fuses_epilogue and not kernel.is_checked and len(rows) == 1
        lanes = target.lanes(problem.dtype)
        is_narrow = dims.bounds(blocking.width)[1] <= kernel.columns <= lanes
        is_narrow &= len(rows) == 1 or dims.hint(rows[-1]) >= lanes
        epilogue = Epilogue.plan(args, target, problem, strides, on_registers, is_narrow)
        pitch, is_joined = kernel.columns if epilogue.columns else pitch, blocking.joined_taps > 1
        tap_slice = 1 if blocking.taps == 1 else args.size(blocking.tap_slice)
        sliced = dims.bounds(blocking.depth_slice)[0] * blocking.tap_slice
        shallowest = min(_SHALLOW * kernel.step, sliced) * (blocking.tap_slice == blocking.taps)
        shallowest = kernel.deepest_in_registers * (blocking.taps == 1) if packer else shallowest
        is_open = isinstance(problem.b, Access) and not isinstance(blocking.width, int)
        rest = blocking.width % kernel.columns if isinstance(blocking.width, int) else int(is_open)
        return Gemm(
            kernel=kernel,
            packer=packer,
            packs_slices=packs_slices,
            panels=Panels.plan(args, blocking, b, width, kept),
            a=a,
            b=b,
            table=RowTable.plan(args, blocking.rows, height, blocking.taps),
            joined=JoinedRows.plan(args, blocking, height, lanes) if is_joined else None,
            padding=args.local(blocking.depth + TABLE_LANES, a.dtype) if padded else None,
            fill=fill_of(args, problem),
            prefetch_distance=args.simple(blocking.prefetch_distance),
            epilogue=epilogue,
            result_rows=tuple(map(args.size, rows)),
            width=args.size(blocking.width),
            depth=args.size(blocking.depth),
            taps=args.simple(blocking.taps),
            ragged_depth=not divides(kernel.row_format.step if packer else 1, blocking.depth),
            slices=(tap_slice, args.size(blocking.depth_slice)) if kernel.slice_kb else (1, 0),
            sums=args.local(
                (height + epilogue.program.narrow * bool(epilogue.columns)) * pitch, problem.dtype
            ),
            pitch=args.size(pitch),
            keeps=kept,
            is_shallow=dims.bounds(blocking.depth * blocking.taps)[1] <= shallowest,
            ragged_width=not divides(kernel.columns, blocking.width),
            ends_thin=0 < rest <= (kernel.thin[1] if kernel.thin else 0),
        )

    def streaming(self, args: Arguments, blocking: Blocking) -> Gemm | None:
        """The same product for very few rows, if a micro-kernel can stream these panels."""
        if not (tile := streaming(blocking.kernel, blocking)):
            return None
        panels = replace(self.panels, kernel=tile)
        own = replace(self, kernel=tile, panels=panels, prefetch_distance=0, packs_slices=0)
        packer = self.packer and RowPacker.plan(args, tile, blocking.depth, tile.rows)
        return replace(own, packer=packer)

    def block(
        self,
        k: Code,
        batch: Sequence[Value],
        rows: tuple[Value, Value],
        columns: tuple[Value, Value],
        packed: Value | None = None,
    ) -> Block:
        operands = [operand.at(k, batch) for operand in self.epilogue.operands]
        return Block(self.a.at(k, batch), self.b.at(k, batch), operands, rows, columns, packed)

    def write(self, k: Code, block: Block) -> None:
        self.take_rows(k, block)
        self.multiply(k, block)

    def take_rows(self, k: Code, block: Block) -> None:
        depth = value(k, self.depth)
        fill = value(k, self.fill).to(self.a.dtype)
        top, bottom = map(k.unknown, block.rows)
        table = self.joined.table if self.joined else self.table
        table.fill(k, block.a, top, bottom, fill_padding(k, self.padding, depth, fill))
        if self.joined:
            self.joined.copy(k, bottom - top, self.table.table.pointer(k))
        self.panels.prepare(k, block, value(k, self.width), block.reach or depth)
        if self.packer:
            with k.when(value(k, self.packs_slices).eq(0)):
                self._pack(k, block, self._whole(k, block))

    def pack_row(self, k: Code, row: Value, source: Value) -> None:
        """Packs a row that the caller has found, for a product without batches or windows."""
        assert self.packer
        zero, width = k.const(0), value(k, self.width)
        tables = self.panels.tables(k, self.block(k, (), (zero, zero), (zero, width)), width, zero)
        self.packer.pack(k, row, source, value(k, self.depth), 0, self.ragged_depth, tables)

    def _pack(self, k: Code, block: Block, part: Slice) -> None:
        tables = self.panels.tables(k, block, value(k, self.width), part.done)
        self.sweep.pack(k, block.height, part, self.ragged_depth or bool(block.reach), tables)

    def multiply(self, k: Code, block: Block) -> None:
        """Computes a block whose rows have been taken."""
        rows = self.kernel.rows
        fused = k.var(block.height // rows * rows)  # the rows whose tiles apply the epilogue
        with self.kernel.running(k, block.height):
            for part in self._slices(k, block):
                if self.packs_slices:
                    with k.when(value(k, self.packs_slices).ne(0)):
                        self._pack(k, block, part)
                if self.packer and self.is_shallow and self._fuses(k):
                    fused.set(self.packer.are_ordinary(k, fused.get()).select(fused.get(), 0))
                for column in k.range(*block.columns, self.kernel.columns):
                    self._sweep(k, block, part, column, fused.get())
        if self.kernel.is_checked:
            self._repair(k, block)
        self._finish(k, block, fused.get())

    @property
    def sweep(self) -> Sweep:
        table, sizes = replace(self.table, axes=()), (self.taps, self.depth, self.prefetch_distance)
        return Sweep(self.kernel, self.packer, table, self.a.dtype, *sizes, self.packs_slices)

    def _whole(self, k: Code, block: Block) -> Slice:
        taps, reach, zero = value(k, self.taps), block.reach or value(k, self.depth), k.const(0)
        length = (taps - 1) * self.sweep.run(k) + reach
        return Slice((zero, taps), zero, reach, zero, zero, length, k.const(1, BOOL))

    def _slices(self, k: Code, block: Block) -> Iterator[Slice]:
        if not self.kernel.slice_kb:
            yield self._whole(k, block)
            return
        depth, taps, run = *values(k, (self.depth, self.taps)), self.sweep.run(k)
        reach, (tap_slice, depth_slice) = block.reach or depth, values(k, self.slices)
        for tap in k.range(0, taps, tap_slice):
            for start in k.range(0, reach, depth_slice):
                end, count = (tap + tap_slice).min(taps), (reach - start).min(depth_slice)
                line, done = tap * depth + start, tap * run + start
                length = count if self.taps == 1 else (end - tap - 1) * run + count
                last = (done + length).eq((taps - 1) * run + reach)
                yield Slice((tap, end), start, count, line, done, length, last)

    def _sweep(self, k: Code, block: Block, part: Slice, column: Value, fused: Value) -> None:
        """Runs tiles down the block's rows, over one slice of one panel."""
        (top, _), (left, right), height = block.rows, block.columns, block.height
        panel = self.panels.fetch(k, block, part, column)
        sums = self._sums_at(k, block, top, column)
        own = Strip(panel, part, sums, value(k, self.pitch), height, column.eq(left))
        sweep, strip = self.sweep.for_any_window(k, own)
        rows, done = self.kernel.rows, k.unknown(k.const(0))
        if self._fuses(k):
            is_due = part.last & (column + self.kernel.columns <= right)
            done = is_due.select(fused, 0)
            ending = Ending(self.epilogue, self._starts(k, block, [top], column))
            with k.when(done > 0):
                if self.is_shallow:
                    self.sweep.end_on_registers(k, own, ending, done)
                else:  # the block's first tile is the first to end, and so its place is free
                    sweep.end_in_cache(k, strip, ending, done, self.sums.pointer(k))
        low = min(self.kernel.lower(False), default=rows)
        if self._fuses(k) and self.is_shallow and not self.ragged_width and low < rows:
            last = (height + (rows - 1)) // rows * rows - low
            for row in k.range(done, height, low):  # so few rows are not worth a whole tile's code
                sweep.store_low(k, strip, row.min(last), low, sums + row.min(last) * strip.pitch)
            return
        if self.ends_thin and (thin := self.kernel.thin):
            (tile, most, step), narrow = thin, right - column
            for at in k.range(0, (narrow <= most).select(narrow, 0), tile.lanes):
                expanded = panel.expanded and panel.expanded + at * step
                part_of = panel._replace(
                    start=panel.start + at * step, expanded=expanded, ahead=None
                )
                one = strip._replace(panel=part_of, sums=sums + at)
                replace(sweep, kernel=tile).store(k, one, k.const(0), height, one.sums)
            done = (narrow <= most).select(height, done)
        with k.when(done < height):
            sweep.store(k, strip, done, height, sums + done * strip.pitch)

    def _fuses(self, k: Code) -> bool:
        return self.epilogue.short and self.kernel.fuses_epilogue and not k.is_quick

    def _sums_at(self, k: Code, block: Block, row: Value, column: Value) -> Value:
        down, across = row - block.rows[0], column - block.columns[0]
        return self.sums.pointer(k) + (down * value(k, self.pitch) + across)

    def _starts(self, k: Code, block: Block, row: Sequence[Value], column: Value) -> list[Value]:
        """Where each operand of the epilogue has the element of that row and column."""
        return [
            start + dot((*row, column), values(k, operand.strides[-len(row) - 1 :]))
            for start, operand in zip(block.operands, self.epilogue.operands, strict=True)
        ]

    def _finish(self, k: Code, block: Block, fused: Value) -> None:
        """Applies the epilogue to the sums that were left in scratch memory."""
        kernel, (top, bottom), (left, right) = self.kernel, block.rows, block.columns
        whole_rows, whole_columns, first = top, left, top
        if self._fuses(k):
            whole_rows = top + fused
            whole_columns = right // kernel.columns * kernel.columns
            first = (whole_columns < right).select(top, whole_rows)
        starts = self._starts(k, block, [k.const(0)] * len(self.result_rows), left)
        sums, pitch = self._sums_at(k, block, first, left), value(k, self.pitch)
        if self.epilogue.columns:
            cursor = k.var(sums)
            for line, start, end in k.lines(top, bottom, values(k, self.result_rows)):
                corner = self._starts(k, block, [*line, start], left)
                self.epilogue.on_columns(k, corner, cursor.get(), kernel.columns, end - start)
                cursor.set(cursor.get() + (end - start) * kernel.columns)
            return
        with k.when(first < bottom):
            rest = first, whole_rows, bottom, whole_columns - left, right - left
            _end_rows(
                k, self.epilogue, self.result_rows, starts, sums, pitch, *map(k.unknown, rest)
            )

    @routine
    def _repair(self, k: Code, block: Block) -> None:
        with (
            k.when(~self._trusts_edges(k, block)) if self.kernel.distrusts_lines else nullcontext()
        ):
            for row in k.range(*block.rows):
                self._repair_row(k, block, row)

    def _trusts_edges(self, k: Code, block: Block) -> Value:
        """Whether the micro-kernel trusts all sums in the block's first row and first column."""
        (top, _), (left, right), span = block.rows, block.columns, Span(self.kernel.lanes)
        is_trusted = k.var(k.lane_numbers(span.lanes) >= 0)
        for column in k.range(left, right, span.lanes):
            sums = self._sums_at(k, block, top, column).load(span._replace(active=right - column))
            is_trusted.set(is_trusted.get() & self.kernel.trusts(sums))
        rest = k.var(is_trusted.get().fold(Value.__and__))
        for row in k.range(*block.rows):
            rest.set(rest.get() & self.kernel.trusts(self._sums_at(k, block, row, left).load()))
        return rest.get()

    def _repair_row(self, k: Code, block: Block, row: Value) -> None:
        """Computes a row's sums again, the direct way, where the micro-kernel distrusts them."""
        span, lanes = Span(self.kernel.lanes), k.lane_numbers(self.kernel.lanes).to(I32)

        def are_kept(column: Value) -> tuple[Value, Value]:
            sums = self._sums_at(k, block, row, column).load(span)
            return self.kernel.trusts(sums) | (lanes >= (block.columns[1] - column).to(I32)), sums

        all_kept = k.var(lanes >= 0)
        for column in k.range(*block.columns, span.lanes):
            all_kept.set(all_kept.get() & are_kept(column)[0])
        with k.when(~all_kept.get().fold(Value.__and__)):
            for column in k.range(*block.columns, span.lanes):
                kept, sums = are_kept(column)
                with k.when(~kept.fold(Value.__and__)):
                    direct = self._direct_sums(k, block, row, column)
                    self._sums_at(k, block, row, column).store(kept.select(sums, direct))

    def _direct_sums(self, k: Code, block: Block, row: Value, column: Value) -> Value:
        kernel, depth = self.kernel, value(k, self.depth)
        total = k.var(k.const(0, kernel.dtype, kernel.lanes))
        for tap, index in k.grid([value(k, self.taps), block.reach or depth]):
            steps = tap * depth + index, tap * self.sweep.run(k) + index
            weights = self.panels.vector(k, block, *steps, column)
            x = (self.sweep.in_place(k, tap, row - block.rows[0], 1)[0] + index).load()
            total.set(weights.fma(kernel.number(x), total.get()))
        return total.get()


@routine
def _end_rows(
    k: Code,
    epilogue: Epilogue,
    axes: Sequence[Size],
    starts: Sequence[Value],
    sums: Value,
    pitch: Value,
    first: Value,
    middle: Value,
    end: Value,
    done: Value,
    width: Value,
) -> None:
    """Applies the epilogue to rows of sums. Those before `middle` have `done` columns done."""
    for row in k.range(first, end):
        column = (row < middle).select(done, 0)
        where = (*k.unravel(row, values(k, axes)), column)
        pairs = zip(starts, epilogue.operands, strict=True)
        here = [start + dot(where, values(k, x.strides[-len(where) :])) for start, x in pairs]
        epilogue.on_row(k, here, sums + ((row - first) * pitch + column), width - column, ahead=2)
