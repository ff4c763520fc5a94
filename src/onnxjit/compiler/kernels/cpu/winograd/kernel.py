"""The kernel of the engine `winograd`. A patch is the few outputs that one transform gives.

    for each patch of the block                  transform its inputs, into scratch memory
    for each strip of filters                    one panel, or several that share packed rows
        for each point                           multiply all patches by the point's weights
        for each patch                           transform back, and apply the epilogue

Outputs that the guard finds unsafe are computed again before the epilogue, the direct way. Bytes
need none: they are transformed in int16, and their sums are exact.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext

from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.cpu.microkernels.base import Panel, Tile
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.kernels.cpu.winograd.guard import Guard, cell_count, cell_size
from onnxjit.compiler.kernels.cpu.winograd.products import Planes, Products
from onnxjit.compiler.kernels.cpu.winograd.toom_cook import (
    Transform,
    divided,
    transform_inputs,
    transform_products,
)
from onnxjit.compiler.kernels.launch import Local, Size, Strided, value, values
from onnxjit.compiler.kernels.routines import routine_without
from onnxjit.compiler.kernels.windows import TABLE_LANES, KernelAxis, OffsetVector, fill_padding
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.frozen import frozen


@frozen()
class Repair:
    """What a kernel of floats needs for its guard, and for direct sums."""

    tile: RegisterTile
    """It is as wide as that of the transformed products."""
    weights: Strided
    """The original weights, as `[groups, panels, taps, channels, columns]`."""
    scales: Strided
    """What the guard takes each channel for, as `[2, channels]`."""
    failed: Local
    """For each patch of the block, a bit for each cell that the guard has failed."""
    by_patches: bool
    """Whether a tile holds all outputs of a patch. They then take little longer than one cell."""


@frozen()
class WinogradKernel:
    """The Winograd kernel. Each item is a block of patches and of filters."""

    products: Products
    columns: int
    """Those of a panel."""
    vector: int
    """The columns of one of the tile's vectors."""
    repair: Repair | None
    lanes: int
    """The sums in one register."""
    transforms: tuple[Transform, ...]
    axes: tuple[KernelAxis, ...]
    x: Strided
    epilogue: Epilogue
    patches: tuple[Size, ...]
    """The number of images, and the number of patches along each axis."""
    channels: Size
    filters: Size
    block: tuple[Size, Size, Size]
    """Its patches, its filters, and those that are multiplied before any is transformed back."""
    blocks: tuple[Size, Size]
    """How many there are in a group, down and across."""
    ragged_channels: bool
    ragged_filters: bool
    inputs: Planes
    results: Planes
    ready: Local
    """The number of the block whose inputs the thread has transformed last."""
    origins: Local
    """For each patch of the block, the group, the image and the place of its first output."""
    table: Local
    outputs: Local
    padding: Local
    fill: Size

    @property
    def points(self) -> list[int]:
        return [transform.points for transform in self.transforms]

    def write(self, k: Code) -> None:
        counts, (tall, wide, strip) = values(k, self.patches), values(k, self.block)
        fill, ready = value(k, self.fill).to(self.x.dtype), self.ready.pointer(k)
        with k.when(~k.resumed()):
            fill_padding(k, self.padding, value(k, self.channels), fill)
            ready.store(-1)
        for item in k.range(*k.items()):
            group, down, across = k.unravel(item, [0, *values(k, self.blocks)])
            count = (math.prod(counts, start=k.const(1)) - down * tall).min(tall)
            with k.when(ready.load().ne(block := item - across)):
                self._transform_all(k, group, down * tall, count)
            ready.store(block)
            end = ((across + 1) * wide).min(value(k, self.filters))
            for left in k.range(across * wide, end, strip):
                right = (left + strip).min(end)
                with k.when(self._any_passed(k, count)), self.products.tile.running(k, count):
                    self.products.multiply(k, group, count, left, right)
                for column in k.range(left, right, self.columns):
                    self._finish_all(k, count, column, column - left)

    def _any_passed(self, k: Code, count: Value) -> Value:
        """Whether any output of the block is going to come from the transforms."""
        if not self.repair:
            return count > 0
        found, every = k.var(0), (1 << math.prod(map(cell_count, self.transforms))) - 1
        for patch in k.range(0, count):
            failed = (self.repair.failed.pointer(k) + patch).load()
            passed = failed.eq(0) if self.repair.by_patches else failed.ne(every)
            found.set(passed.select(1, found.get()))
        return found.get().ne(0)

    def _prefetch_distance(self, k: Code) -> Value:
        """How far ahead along the last axis inputs and outputs are prefetched."""
        return value(k, self.axes[-1].dilation) * (2 * self.transforms[-1].outputs)

    def _origin(self, k: Code, patch: Value) -> list[Value]:
        rank = 1 + len(self.patches)
        return [self.origins.pointer(k) + (patch * rank + axis) for axis in range(rank)]

    def _find_inputs(self, k: Code, origin: Sequence[Value]) -> None:
        """Fills the table with the address of each input of a patch."""
        image, (*outer, last) = self.x.at(k, origin[:2]), self.points
        along = k.lane_numbers(TABLE_LANES)
        for first in range(0, last, TABLE_LANES):
            offsets = (along + first).min(last - 1) * value(k, self.axes[-1].dilation)
            offset_vector = OffsetVector(k, self.axes, offsets, image.dtype.itemsize)
            for line in range(math.prod(outer)):
                taps = [*[line] * len(outer), 0]
                corner = list(
                    map(KernelAxis.coordinate, self.axes, [k] * len(taps), origin[2:], taps)
                )
                entries = self.table.pointer(k) + (line * self._table_pitch + first)
                offset_vector.store(entries, image, corner, self.padding.pointer(k))

    @property
    def _table_pitch(self) -> int:
        return -(-self.points[-1] // TABLE_LANES) * TABLE_LANES

    def _input(self, k: Code, line: Value | int, place: Value | int) -> Value:
        entry = self.table.pointer(k) + (k.const(line) * self._table_pitch + place)
        return entry.load().pointer(self.x.dtype)

    @routine_without("epilogue", "products", "columns", "vector", "ragged_filters")
    def _transform_all(self, k: Code, group: Value, first: Value, count: Value) -> None:
        for patch in k.range(0, count):
            self._transform(k, patch, [group, *k.unravel(first + patch, values(k, self.patches))])

    def _transform(self, k: Code, patch: Value, numbers: Sequence[Value]) -> None:
        origin = list(numbers[:2])
        for axis, transform, number in zip(self.axes, self.transforms, numbers[2:], strict=True):
            gap = value(k, axis.dilation)  # so many patches interleave
            origin.append(number + number // gap * gap * (transform.outputs - 1))
        for place, coordinate in zip(self._origin(k, patch), origin, strict=True):
            place.store(coordinate)
        self._find_inputs(k, origin)
        last = self.transforms[-1]
        prefetch_distance = value(k, self.axes[-1].stride) * last.step * self._prefetch_distance(k)
        channels, dtype, repair = value(k, self.channels), self.inputs.start.dtype, self.repair
        lanes = self.lanes * self.outputs.dtype.itemsize // dtype.itemsize
        guard = repair and Guard(k, self.transforms, dtype, lanes)
        for channel in k.range(0, channels, lanes):
            span = Span(lanes, channels - channel if self.ragged_channels else None)
            cursor = k.var(self.inputs.at(k, 0, patch) + channel)

            def load(index: int, channel: Value = channel, span: Span = span) -> Value:
                line, place = divmod(index, self.points[-1])
                source = self._input(k, line, place) + channel
                if place >= last.taps - last.step:
                    (source + prefetch_distance).prefetch()
                x = source.load(span).to(dtype)
                if guard:
                    guard.add(index, x)
                return x

            def store(x: Value, cursor: Var = cursor) -> None:
                cursor.get().store(x)
                cursor.set(cursor.get() + value(k, self.inputs.plane))

            transform_inputs(self.transforms, load, store)
            if repair and guard:
                scales = repair.scales.at(k) + channel
                guard.weigh(scales.load(span), (scales + channels).load(span))
        if repair and guard:
            (repair.failed.pointer(k) + patch).store(guard.failed_cells())

    @routine_without("products")
    def _finish_all(self, k: Code, count: Value, column: Value, place: Value) -> None:
        for patch in k.range(0, count):
            self._finish(k, patch, column, place)

    def _finish(self, k: Code, patch: Value, column: Value, place: Value) -> None:
        columns, origin = self.columns, [x.load() for x in self._origin(k, patch)]
        span, scale = Span(self.lanes), math.prod(x.scale for x in self.transforms)
        pitch = -(-columns // span.lanes) * span.lanes
        width = (value(k, self.filters) - column).min(columns)
        for start in k.range(0, width, span.lanes):
            first = self.results.at(k, 0, patch) + (place + start)

            def load(index: int, first: Value = first) -> Value:
                return (first + value(k, self.results.plane) * index).load(span)

            for index, y in enumerate(transform_products(self.transforms, load)):
                (self.outputs.pointer(k) + (start + index * pitch)).store(
                    y if scale == 1 else divided(y, scale)
                )
        if self.repair:
            with k.when((failed := (self.repair.failed.pointer(k) + patch).load()).ne(0)):
                self._compute_directly(k, origin, failed, column, pitch)

        gaps = [value(k, axis.dilation) for axis in self.axes]
        for output, where in self._outputs(k, origin, gaps):
            starts = [x.at(k, [*origin[:2], *where, column]) for x in self.epilogue.operands]
            sums = self.outputs.pointer(k) + output * pitch
            self.epilogue.prefetch(k, starts, 1, columns, self._prefetch_distance(k))
            if not self.epilogue.short:
                self.epilogue.on_row(k, starts, sums, width)
                continue
            with k.when(width.eq(columns)) if self.ragged_filters else nullcontext():
                lanes = span.lanes if pitch == columns else self.vector
                line = [(sums + i).load(Span(lanes)) for i in range(0, columns, lanes)]
                self.epilogue.on_registers(k, starts, [line], Span(lanes))
            if self.ragged_filters:
                with k.otherwise():
                    self.epilogue.on_row(k, starts, sums, width)

    def _outputs(
        self, k: Code, origin: Sequence[Value], gaps: Sequence[Value]
    ) -> Iterator[tuple[Value, list[Value]]]:
        """The number and the coordinates of each output of a patch that lies within the result."""
        sizes = [transform.outputs for transform in self.transforms]
        for places in k.grid(sizes):
            where = [at + i * gap for at, i, gap in zip(origin[2:], places, gaps, strict=True)]
            with k.when(self._is_inside(k, where)):
                yield _flat(places, sizes), where

    def _is_inside(self, k: Code, where: Sequence[Value]) -> Value:
        inside = (at < value(k, a.positions) for at, a in zip(where, self.axes, strict=True))
        return functools.reduce(Value.__and__, inside)

    @routine_without("epilogue")
    def _compute_directly(
        self, k: Code, origin: Sequence[Value], failed: Value, column: Value, pitch: int
    ) -> None:
        """Replaces the outputs of the failed cells by direct sums."""
        assert self.repair
        self._find_inputs(k, origin)
        tile, channels, transforms = self.repair.tile, value(k, self.channels), self.transforms
        sizes, taps = [x.outputs for x in transforms], [x.taps for x in transforms]
        panel = self.repair.weights.at(k, origin[:1]) + column * channels * math.prod(taps)
        counts, spans = list(map(cell_count, transforms)), list(map(cell_size, transforms))
        if self.repair.by_patches:
            counts, spans, failed = [1] * len(sizes), sizes, k.const(1)
        members = list(itertools.product(*map(range, spans)))
        for cell in k.grid(counts):
            corner = [
                (n * span).min(size - span)
                for n, span, size in zip(cell, spans, sizes, strict=True)
            ]
            steps = zip(origin[2:], corner, self.axes, strict=True)
            where = [at + i * value(k, axis.dilation) for at, i, axis in steps]
            with k.when((failed >> _flat(cell, counts) & 1).ne(0) & self._is_inside(k, where)):
                outputs = [list(map(Value.__add__, corner, member)) for member in members]
                sums = tile.zeros(k, len(outputs))
                for tap in k.grid(taps):
                    inputs = (
                        [at * x.step + i for at, x, i in zip(places, transforms, tap, strict=True)]
                        for places in outputs
                    )
                    rows = [self._input(k, sum(line, 0), place) for *line, place in inputs]
                    weights = panel + _flat(tap, taps) * channels * tile.columns
                    tile.accumulate(k, Tile(Panel(weights, channels), rows, sums))
                for places, line in zip(outputs, sums, strict=True):
                    start = self.outputs.pointer(k) + _flat(places, sizes) * pitch
                    for i, total in enumerate(line):
                        (start + i * tile.lanes).store(tile.total(total.get()))


def _flat(places: Sequence[Value], sizes: Sequence[int]) -> Value:
    return places[0] if len(places) == 1 else places[0] * sizes[1] + places[1]
