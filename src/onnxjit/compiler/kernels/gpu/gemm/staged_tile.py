"""A work-group's tile of a contraction: where its slices lie, and the pipeline that adds them up.

The slices run through the depth under each tap in turn. A convolution's rows are read where they
lie, so it needs no im2col, and padding is a chunk that is not present. So are the rows and columns
past the end: if they repeated the last one, all work-groups would queue for its lines of the cache.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from onnxjit.compiler.dtypes import U32
from onnxjit.compiler.kernels.gpu.gemm import pipeline
from onnxjit.compiler.kernels.gpu.gemm.epilogue import TileWriter
from onnxjit.compiler.kernels.gpu.gemm.operands import Gemm
from onnxjit.compiler.kernels.gpu.gemm.pipeline import CHUNK, STEP, Cell, Later, SharedTile
from onnxjit.compiler.kernels.gpu.gemm.products import Product, Staged, ThreadProduct
from onnxjit.compiler.kernels.gpu.gemm.tensor_cores import WarpProduct
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling, Form, Tiling
from onnxjit.compiler.kernels.launch import value, values
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.ir import Index, Value
from onnxjit.frozen import frozen


@frozen()
class Pipelined:
    """A contraction with a tiling and its stages."""

    gemm: Gemm
    tiling: AnyTiling
    steps: int
    """The steps in a slice."""
    stages: int

    @property
    def slice(self) -> int:
        """The terms in a slice."""
        return self.steps * STEP // self.gemm.a_transfer.staged.itemsize

    def tiles(self) -> tuple[SharedTile, SharedTile]:
        chunks, gemm, width = self.steps * STEP // CHUNK, self.gemm, self.tiling.width
        left = SharedTile(self.tiling.height, chunks, self.stages)
        if not gemm.is_across:
            return left, SharedTile(width, chunks, self.stages, start=left.end)
        across = -(-width // gemm.b_transfer.lanes)
        swizzled = gemm.form is not Form.FMA and across * CHUNK % STEP == 0
        return left, SharedTile(self.slice, across, self.stages, swizzled, left.end)

    @property
    def words(self) -> int:
        """The local memory that the stages take, and after them the sums."""
        return max(self.tiles()[1].end, self.gemm.epilogue.words(self.tiling))

    def multiply(
        self, k: Code, batch: Sequence[Value], top: Value, left: Value, words: int
    ) -> None:
        """Computes and writes a whole tile, in an array of so many words."""
        memory = k.shared("tiles", words, U32)
        product = StagedTile(k, self, memory, batch, top, left).add()
        writer = TileWriter(k, self.gemm.epilogue, self.tiling, batch, top, left)
        writer.write(product.strips(), memory, words)


class StagedTile:
    """The sums of the tile whose corner is at the row `top` and the column `left`."""

    def __init__(
        self,
        k: Code,
        plan: Pipelined,
        memory: Value,
        batch: Sequence[Value],
        top: Value,
        left: Value,
    ) -> None:
        gemm, group = plan.gemm, plan.tiling.group
        self._k, self._plan, self._memory, self._top, self._left = k, plan, memory, top, left
        self._a, self._b = gemm.a.at(k, batch), gemm.b.at(k, batch)
        self._depth, self._tiles = value(k, gemm.depth), plan.tiles()
        self._a_cells = gemm.a_transfer.cells(k, self._tiles[0], group)
        self._b_cells = gemm.b_transfer.cells(k, self._tiles[1], group)
        self._rows = [self._window(top + cell.line) for cell in self._a_cells]
        self._start, self._taps = k.var(0), [k.var(0) for _ in gemm.axes]
        self._tap = k.var(0)

    def add(self, part: Index = 0, parts: Index = 1, is_wanted: Index = 1) -> Product:
        """Adds up one of several equal parts of the depth, if `is_wanted` is 1."""
        k, plan, gemm = self._k, self._plan, self._plan.gemm
        each = (self._depth + (plan.slice - 1)) // plan.slice
        slices = each * value(k, gemm.taps)
        first, end = (slices * (k.const(part) + n) // parts for n in (0, 1))
        if first.known != 0:
            self._tap.set(tap := first // each.max(1))
            self._start.set((first - tap * each) * plan.slice)
            coordinates = k.unravel(tap, [value(k, axis.taps) for axis in gemm.axes])
            for counter, coordinate in zip(self._taps, coordinates, strict=True):
                counter.set(coordinate)
        product: Product
        if isinstance(plan.tiling, Tiling):
            product = ThreadProduct(k, plan.tiling, gemm.epilogue.dtype)
        else:
            product = WarpProduct(k, plan.tiling, gemm.form, gemm.architecture, gemm.is_packed)

        def multiply(stage: Value, _: Value, prefetch: Later) -> None:
            left, right = (Staged(tile, self._memory, stage) for tile in self._tiles)
            product.add(left, right, gemm.is_across, prefetch)

        is_async = gemm.a_transfer.is_async or gemm.b_transfer.is_async
        count = (end - first) * is_wanted
        pipeline.run(k, plan.stages, is_async, count, self._fetch, multiply, product.has_warpgroups)
        return product

    def _window(self, row: Value) -> tuple[Value, list[Value]]:
        """The offset of a row's first tap, and its coordinates. A spare row gets the last one's."""
        k, gemm = self._k, self._plan.gemm
        row = row.min(value(k, gemm.epilogue.height) - 1)
        places = k.unravel(row, [value(k, axis.positions) for axis in gemm.axes])
        corner = [axis.coordinate(k, x, 0) for axis, x in zip(gemm.axes, places, strict=True)]
        return k.const(dot(corner, [value(k, axis.stride) for axis in gemm.axes])), corner

    def _fetch(self, stage: Index, present: Value) -> list[Later]:
        puts = [*self._fetch_left(stage, present), *self._fetch_right(stage, present)]
        k, gemm, start = self._k, self._plan.gemm, self._start.get() + self._plan.slice
        if gemm.taps == 1:
            self._start.set(start)
            return puts
        carry = start >= self._depth
        self._start.set(carry.select(0, start))
        self._tap.set(self._tap.get() + carry.to(k.index))
        for axis, counter in reversed(list(zip(gemm.axes, self._taps, strict=True))):
            if axis.taps != 1:
                tap = counter.get() + carry.to(k.index)
                carry = tap.eq(value(k, axis.taps))
                counter.set(carry.select(0, tap))
        return puts

    def _exists(self, cell: Cell, lines: Value, present: Value) -> Value:
        """Whether a chunk is fetched. Without CUDA, lines past the end repeat the last instead,
        since PoCL 6 vectorizes this test to wrong results."""
        if not self._plan.gemm.architecture:
            return present
        return present.select(lines, 0) - cell.first > cell.below

    def _fetch_left(self, stage: Index, present: Value) -> list[Later]:
        k, gemm, start, puts = self._k, self._plan.gemm, self._start.get(), []
        transfer, axes = gemm.a_transfer, gemm.axes
        moves = [
            k.const(0) if axis.taps == 1 else tap.get() * value(k, axis.dilation)
            for axis, tap in zip(axes, self._taps, strict=True)
        ]
        moved = start + dot(moves, [value(k, axis.stride) for axis in axes])
        rows = value(k, gemm.epilogue.height) - self._top
        for cell, (offset, corner) in zip(self._a_cells, self._rows, strict=True):
            tests = [
                (x + move).bits(U32) < value(k, axis.limit).bits(U32)
                for axis, x, move in zip(axes, corner, moves, strict=True)
                if axis.limit is not None
            ]
            inside = functools.reduce(Value.__and__, tests, self._exists(cell, rows, present))
            at = cell.chunk * transfer.lanes
            count = None if gemm.whole_steps else self._depth - start - at
            target = self._tiles[0].at(self._memory, stage, cell.first, cell.chunk, cell.below)
            source = self._a + moved + (offset + at)
            puts.append(transfer.fetch(k, cell, target, source, k.const(1), inside, count))
        return puts

    def _fetch_right(self, stage: Index, present: Value) -> list[Later]:
        k, gemm, start, puts = self._k, self._plan.gemm, self._start.get(), []
        transfer, width = gemm.b_transfer, value(k, gemm.epilogue.width)
        tap, down, across = values(k, gemm.b.strides[-3:])
        moved = start * down + (0 if gemm.taps == 1 else self._tap.get() * tap)
        is_ragged = not (gemm.whole_steps or gemm.is_packed)
        for cell in self._b_cells:
            lane, inside = cell.chunk * transfer.lanes, present
            if not gemm.is_across:
                inside = self._exists(cell, width - self._left, present)
                term, column, stride = lane, (self._left + cell.line).min(width - 1), down
                count = self._depth - start - term if is_ragged else None
            else:
                term, column, stride = cell.line, self._left + lane, across
                inside = present & (start + term < self._depth) if is_ragged else present
                count = width - column
            target = self._tiles[1].at(self._memory, stage, cell.first, cell.chunk, cell.below)
            source = self._b + moved + (term * down + column * across)
            puts.append(transfer.fetch(k, cell, target, source, stride, inside, count))
        return puts
