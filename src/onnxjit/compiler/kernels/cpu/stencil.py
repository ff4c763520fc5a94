"""The engines `depthwise` and `pool`: a window over each channel, with vectors across channels.

An item is a strip of neighbouring outputs along the last spatial axis. They share the inputs that
their windows have in common, and each load of a weight.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence

from onnxjit.compiler.dtypes import I16, I64, U8, identity
from onnxjit.compiler.kernels.cpu import lines
from onnxjit.compiler.kernels.cpu.epilogue import Epilogue
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    Strided,
    Template,
    divides,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.kernels.windows import (
    TABLE_LANES,
    KernelAxis,
    OffsetVector,
    fill_padding,
    stencil_flops,
    window_axes,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Stencil
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_STREAMED_BYTES = 1 << 20

_WIDEST = 7
"""The widest window that is unrolled. A wider one is looped over."""


@frozen()
class StencilKernel:
    """The kernel of a depthwise convolution or of pooling."""

    fold: str
    fill: Size
    x: Strided
    weights: Strided | None
    epilogue: Epilogue
    axes: tuple[KernelAxis, ...]
    """The axes whose taps are looped over. The last axis may have unrolled taps instead."""
    reads: tuple[tuple[int, ...], ...]
    """For each unrolled tap and each output of the strip, the input column that it reads."""
    by_columns: bool
    """Whether a pool folds each column first, once for all the windows that cover it."""
    grid: tuple[Size, ...]
    looped_taps: Size
    channels: Size
    lanes: int
    in_halves: bool
    """Whether bytes are multiplied as pairs of int16 with one half 0, which x86 does fastest."""
    ragged_channels: bool
    ragged_strip: bool
    table: Local
    sums: Local
    padding: Local | None
    prefetch_distance: int
    """How many outputs ahead the kernel prefetches, or 0."""

    @property
    def columns(self) -> list[int]:
        return sorted({column for tap in self.reads for column in tap})

    def write(self, k: Code) -> None:
        strip, padding = len(self.reads[0]), self.fill_padding(k)
        for line, first, end in k.lines(*k.items(), values(k, self.grid)):
            self.write_line(k, self.x.at(k, line[:1]), line, first * strip, end * strip, padding)

    def fill_padding(self, k: Code) -> Value | None:
        dtype = self.x.dtype
        fill = identity(self.fold, dtype) if self.fill == 0 else value(k, self.fill).to(dtype)
        return fill_padding(k, self.padding, value(k, self.channels), fill)

    @routine
    def write_line(
        self,
        k: Code,
        image: Value,
        line: Sequence[Value],
        start: Index,
        end: Value,
        padding: Value | None,
    ) -> None:
        """Computes the strips from `start` to `end`. `line` has the result's other coordinates."""
        strip, channels = len(self.reads[0]), value(k, self.channels)
        padded = self.columns + self.columns[-1:] * TABLE_LANES
        offset_vectors = [
            OffsetVector(k, self.axes, k.vector(padded[i : i + TABLE_LANES]), image.dtype.itemsize)
            for i in range(0, len(self.columns), TABLE_LANES)
        ]
        for left in k.range(start, end, strip):
            self._find_inputs(k, offset_vectors, image, [*line[1:], left], padding)
            corner = [x.at(k, [*line, left]) for x in self.epilogue.operands]
            outputs = (value(k, self.axes[-1].positions) - left).min(strip)
            for channel in k.range(0, channels, self.lanes):
                if self.prefetch_distance:
                    self.epilogue.prefetch(
                        k, self._at(k, corner, channel), strip, 1, self.prefetch_distance
                    )
                span = Span(self.lanes, channels - channel if self.ragged_channels else None)
                self._emit(k, self._windows(k, channel, span), corner, channel, span, outputs)
            if not self.epilogue.short or self.ragged_strip:
                self._finish(k, corner, outputs)

    def _find_inputs(
        self,
        k: Code,
        offset_vectors: list[OffsetVector],
        image: Value,
        where: Sequence[Value],
        padding: Value | None,
    ) -> None:
        entries = k.var(self.table.pointer(k))
        for taps in k.grid([value(k, axis.taps) for axis in self.axes]):
            corner = list(map(KernelAxis.coordinate, self.axes, [k] * len(taps), where, taps))
            for index, offset_vector in enumerate(offset_vectors):
                offset_vector.store(entries.get() + index * TABLE_LANES, image, corner, padding)
            entries.set(entries.get() + len(self.columns))

    def _windows(self, k: Code, channel: Value, span: Span) -> list[Value]:
        """The strip's results for one vector of channels."""
        dtype, columns, channels = self.x.dtype, self.columns, value(k, self.channels)
        start = k.const(identity(self.fold, self.sums.dtype), self.sums.dtype, self.lanes)
        totals = [k.var(start) for _ in (columns if self.by_columns else self.reads[0])]
        looped, fold = self.looped_taps, OPERATIONS[self.fold]
        for tap in range(looped) if isinstance(looped, int) else k.range(0, value(k, looped)):
            weights = [
                (self.weights.at(k) + (channels * (tap * len(self.reads) + i) + channel)).load(span)
                for i in range(len(self.reads))
                if self.weights
            ]
            for entry, column in enumerate(columns):
                address = (self.table.pointer(k) + (tap * len(columns) + entry)).load()
                x = (address.pointer(dtype) + channel).load(span).to(self.sums.dtype)
                if self.prefetch_distance:
                    last = self.axes[-1]
                    onward = value(k, last.stride) * value(k, last.step) * self.prefetch_distance
                    (address.pointer(dtype) + (channel + onward)).prefetch()
                if self.by_columns:
                    totals[entry].set(fold(totals[entry].get(), x))
                    continue
                for i, reads in enumerate(self.reads):
                    if column in reads:
                        total = totals[reads.index(column)]
                        if weights and self.in_halves:
                            total.set(total.get().dot(x, weights[i].bits(I16), I16))
                        elif weights:
                            total.set(x.fma(weights[i], total.get()))
                        else:
                            total.set(fold(total.get(), x))
        results = [total.get() for total in totals]
        if not self.by_columns:
            return results
        windows = zip(*self.reads, strict=True)
        return [functools.reduce(fold, (results[columns.index(n)] for n in x)) for x in windows]

    def _emit(
        self,
        k: Code,
        totals: Sequence[Value],
        corner: Sequence[Value],
        channel: Value,
        span: Span,
        outputs: Value,
    ) -> None:
        def keep() -> None:
            for i, total in enumerate(totals):
                (self._sums(k, k.const(i)) + channel).store(total)

        def apply() -> None:
            starts = self._at(k, corner, channel)
            self.epilogue.on_registers(k, starts, [[total] for total in totals], span)

        if not self.epilogue.short or not self.ragged_strip:
            (apply if self.epilogue.short else keep)()
            return
        with k.when(outputs.eq(len(totals))):
            apply()
        with k.otherwise():
            keep()

    def _at(self, k: Code, corner: Sequence[Value], channel: Value) -> list[Value]:
        steps = [value(k, operand.strides[-1]) for operand in self.epilogue.operands]
        return [start + channel * step for start, step in zip(corner, steps, strict=True)]

    def _sums(self, k: Code, output: Value) -> Value:
        return self.sums.pointer(k) + output * (value(k, self.channels) + self.lanes)

    def _finish(self, k: Code, corner: Sequence[Value], outputs: Value) -> None:
        """Applies the epilogue to the sums that were left in scratch memory."""
        if self.epilogue.short:
            outputs = outputs.eq(len(self.reads[0])).select(0, outputs)
        steps = [value(k, operand.strides[-2]) for operand in self.epilogue.operands]
        for i in k.range(0, outputs):
            starts = [start + i * step for start, step in zip(corner, steps, strict=True)]
            self.epilogue.on_row(k, starts, self._sums(k, i), value(k, self.channels))


def options(problem: Stencil, target: Target) -> Options:
    width = problem.body.shape[-2]

    def cost(strip: int) -> int:
        """A strip's weights and its halo take as long as two outputs, and so does a ragged end."""
        known = width if isinstance(width, int) else 0
        return -(-known // strip) * (strip + 2) + 2 * bool(known % strip)

    strips = sorted(range(8, 3, -1), key=cost)
    return {"strip": tuple(dict.fromkeys(min(n, dims.bounds(width)[1]) for n in strips))}


def plan(
    args: Arguments,
    target: Target,
    problem: Stencil,
    knobs: Knobs,
    unrolls: bool = True,
) -> StencilKernel:
    body, x = problem.body, problem.x
    *others, last = window_axes(problem.windows, x.strides[1:-1])
    dtype, (*outer, width, channels) = x.memory.dtype, body.shape
    strip = knobs["strip"]
    reach = (strip - 1) * last.step + (last.taps - 1) * last.dilation + 1
    by_columns = not problem.weights and reach < target.registers - 2
    unrolled = last.taps if unrolls and (last.taps <= _WIDEST or by_columns) else 1
    reads = tuple(
        tuple(output * last.step + tap * last.dilation for output in range(strip))
        for tap in range(unrolled)
    )
    # A strip that overhangs the result reads past the input, just as if that were padded.
    ragged = not divides(strip, width)
    limit = problem.windows.spatial[-1] if ragged else last.limit
    axes = (*others, dataclasses.replace(last, taps=last.taps // unrolled, limit=limit))
    looped = math.prod(axis.taps for axis in axes)
    lanes = target.lanes(dtype)
    padded = any(axis.limit is not None for axis in axes)
    first, *later = (KernelAxis.plan(args, axis) for axis in axes)
    if later and first.mask is None:  # so that it shares its code with those that read a ring
        first = dataclasses.replace(first, mask=args.size(-1))
    return StencilKernel(
        fold=problem.fold,
        fill=problem.fill and args.size(problem.fill),
        x=args.strided(x, x.strides[:1]),
        weights=args.strided(problem.weights, ()) if problem.weights else None,
        epilogue=Epilogue.plan(args, target, problem, [a.strides for a in body.operands]),
        axes=(first, *later),
        reads=reads,
        by_columns=by_columns,
        grid=tuple(map(args.size, (*outer, dims.ceil_div(width, strip)))),
        looped_taps=looped if looped <= 3 else args.size(looped),
        channels=args.size(channels),
        lanes=lanes,
        in_halves=dtype == U8 and target.is_x86,
        ragged_channels=not divides(lanes, channels),
        ragged_strip=ragged,
        table=args.local(looped * unrolled * strip + TABLE_LANES, I64),
        sums=args.local(strip * (channels + lanes), problem.dtype),
        padding=args.local(channels + TABLE_LANES, dtype) if padded else None,
        prefetch_distance=strip * knobs["strips_ahead"],
    )


def _options(problem: Stencil, target: Target) -> Options:
    """The stencil's knobs.

    A small window over a large image is bound by memory, so it prefetches. With one vector of
    channels it reads its lines in order, which the hardware follows.
    """
    if problem.along_lines:
        return lines.options(problem, target)
    size = dims.hint(problem.x.memory.size) * problem.x.memory.dtype.itemsize
    streams = size >= _STREAMED_BYTES and math.prod(problem.windows.sliding.taps) <= 9
    streams &= problem.body.shape[-1] != target.lanes(problem.x.memory.dtype)
    return {**options(problem, target), "strips_ahead": (2, 0) if streams else (0, 2)}


def _launch(problem: Stencil, target: Target, knobs: Knobs) -> Launch:
    *outer, width, _ = shape = problem.body.shape
    args, detail = Arguments(), (*show(shape), ", window ", *show(problem.windows.sliding.taps))
    kernel: Template
    if problem.along_lines:
        kernel, items = lines.plan(args, target, problem, knobs)
        detail += (", along its lines",)
    else:
        kernel = plan(args, target, problem, knobs)
        items = dims.product(outer) * dims.ceil_div(width, knobs["strip"])
    return Launch(
        "depthwise" if problem.weights else "pool",
        kernel,
        args,
        items,
        stencil_flops(problem),
        detail,
    )


DEPTHWISE, POOL = (Engine(name, _launch, _options) for name in ("depthwise", "pool"))
