"""Finds the input under each tap of a sliding window, so that no inner loop tests for padding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.launch import Arguments, Local, Size, value
from onnxjit.compiler.kernels.problems import Windows
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.plan.dims import Dim, Shape

TABLE_LANES = 8
"""Tables of addresses are written this many at a time, and have room for that to overrun."""


@dataclass(frozen=True)
class Slide:
    """One axis along which a window slides. A plain axis is a window of one tap."""

    positions: Dim
    stride: Dim
    """In memory."""
    taps: int = 1
    step: int = 1
    dilation: int = 1
    before: Dim = 0
    limit: Dim | None = None
    """The input's size, if the window may cover padding."""
    ring: int = 0
    """If memory holds only the latest so many places, that power of two."""


def slides(windows: Windows, strides: Shape) -> list[Slide]:
    s, spatial = windows.sliding, windows.spatial
    limits = [
        size if padded else None for size, padded in zip(spatial, s.padded(spatial), strict=True)
    ]
    return list(map(Slide, s.positions, strides, s.taps, s.strides, s.dilations, s.before, limits))


@dataclass(frozen=True)
class Axis:
    """A `Slide` as a kernel sees it."""

    positions: Size
    stride: Size
    taps: Size
    step: Size
    dilation: Size
    before: Size
    limit: Size | None
    ring: int

    @staticmethod
    def plan(args: Arguments, slide: Slide) -> Axis:
        padded = slide.limit is not None
        return Axis(
            args.size(slide.positions),
            args.size(slide.stride),
            args.simple(slide.taps),
            args.size(slide.step),
            args.simple(slide.dilation),
            args.size(slide.before) if padded else 0,
            None if slide.limit is None else args.size(slide.limit),
            slide.ring,
        )

    def coordinate(self, k: Code, position: Value, tap: Index) -> Value:
        start = position * value(k, self.step) - value(k, self.before)
        return start + value(k, self.dilation) * tap


def addresses(
    k: Code, axes: Sequence[Axis], base: Value, coordinates: Sequence[Value], padding: Value | None
) -> Value:
    """Where the elements at these input coordinates are, or `padding` for those outside."""
    address, inside = base.address(), None
    for axis, coordinate in zip(axes, coordinates, strict=True):
        place = coordinate & (axis.ring - 1) if axis.ring else coordinate
        address = address + place * (value(k, axis.stride) * base.dtype.itemsize)
        if axis.limit is not None:
            within = (coordinate >= 0) & (coordinate < value(k, axis.limit))
            inside = within & inside if inside else within
    return inside.select(address, padding.address()) if inside and padding else address


def fill_padding(k: Code, place: Local | None, count: Value, fill: float) -> Value | None:
    """The run of elements that stands in for whatever is outside the input."""
    if place is None:
        return None
    for index in k.range(0, count, TABLE_LANES):
        (place.pointer(k) + index).store(fill, Span(TABLE_LANES))
    return place.pointer(k)


@dataclass(frozen=True)
class RowTable:
    """For a block of a contraction's rows, the address of each one's input under each tap."""

    axes: tuple[Axis, ...]
    table: Local
    pitch: Size

    @staticmethod
    def plan(args: Arguments, rows: Sequence[Slide], block: Dim, taps: int) -> RowTable:
        pitch = block + TABLE_LANES
        axes = tuple(Axis.plan(args, slide) for slide in rows)
        return RowTable(axes, args.local(pitch * taps, I64), args.size(pitch))

    def fill(self, k: Code, base: Value, first: Value, end: Value, padding: Value | None) -> None:
        *outer, last = self.axes
        taps = [value(k, axis.taps) for axis in self.axes]
        done = k.var(0)
        for line, start, stop in k.lines(first, end, [value(k, a.positions) for a in self.axes]):
            entries = k.var(self.table.pointer(k) + done.get())
            for *leading, tap in k.grid(taps):
                where = [
                    a.coordinate(k, p, t) for a, p, t in zip(outer, line, leading, strict=True)
                ]
                along = k.lane_numbers(TABLE_LANES) * value(k, last.step)
                for position in k.range(start, stop, TABLE_LANES):
                    coordinates = [*where, along + last.coordinate(k, position, tap)]
                    found = addresses(k, self.axes, base, coordinates, padding)
                    (entries.get() + (position - start)).store(found)
                # The last tile may reach past the block. It then reads the first row again.
                (entries.get() + (stop - start)).store(entries.get().load(), Span(TABLE_LANES))
                entries.set(entries.get() + value(k, self.pitch))
            done.set(done.get() + (stop - start))

    def rows(self, k: Code, tap: Value, row: Value, count: int) -> list[Value]:
        entries = self.table.pointer(k) + (tap * value(k, self.pitch) + row)
        return [(entries + i).load() for i in range(count)]
