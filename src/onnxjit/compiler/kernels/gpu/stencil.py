"""The engines `depthwise` and `pool`: a thread takes a vector of channels at a few positions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

from onnxjit.compiler.dtypes import identity, window_type
from onnxjit.compiler.kernels.gpu import maps
from onnxjit.compiler.kernels.gpu.threads import ThreadGrid
from onnxjit.compiler.kernels.gpu.workgroups import group_size, lanes_of, power_of_two
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, Strided, divides, show, value
from onnxjit.compiler.kernels.windows import KernelAxis, stencil_flops, window_axes
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Formula, Stencil
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_MOST_UNROLLED = 9
_LONGEST_RUN = 4


def locate(
    k: Code, axes: Sequence[KernelAxis], positions: Sequence[Value], taps: Sequence[Index]
) -> tuple[Value, Value | None]:
    """The offset of the input under a tap, and if it may be padding, whether it is not."""
    offset, inside = k.const(0), []
    for axis, position, tap in zip(axes, positions, taps, strict=True):
        coordinate = axis.coordinate(k, position, tap)
        if axis.limit is not None:
            clamped = coordinate.max(0).min(value(k, axis.limit) - 1)
            inside.append(clamped.eq(coordinate))
            coordinate = clamped
        offset = offset + coordinate * value(k, axis.stride)
    return offset, functools.reduce(Value.__and__, inside) if inside else None


@frozen()
class Run:
    """A thread's neighbouring positions along the last axis, and how their windows overlap."""

    count: int
    taps: int
    step: int
    dilation: int
    size: Size
    """The size of the input along that axis."""


@frozen()
class StencilKernel:
    fold: str
    fill: Size
    x: Strided
    weights: Strided | None
    axes: tuple[KernelAxis, ...]
    taps: tuple[int, ...]
    channels: Size
    formula: Formula
    operands: tuple[Strided, ...]
    cells: ThreadGrid
    run: Run | None
    is_aligned: bool

    def write(self, k: Code) -> None:
        for line, cells in self.cells.lines(k):
            image = self.x.at(k, line[:1])
            if self.run:
                for channel, span in cells:
                    self._run(k, self.run, image + channel, line, channel, span)
                continue
            starts, found = [x.at(k, line) for x in self.operands], None
            if math.prod(self.taps) <= _MOST_UNROLLED:  # and so found once for all channels
                every = itertools.product(*map(range, self.taps))
                found = [locate(k, self.axes, line[1:], taps) for taps in every]
            for channel, span in cells:
                looped = (locate(k, self.axes, line[1:], taps) for taps in k.grid(self.taps))
                total, weight = k.var(self._nothing(k, span)), k.var(channel)
                for offset, inside in found or looped:
                    x = self._load(k, image + channel + offset, inside, span)
                    self._add(total, x, self._next_weight(k, weight, span))
                maps.apply(k, self.formula, self.operands, starts, channel, span, total.get())

    def _run(
        self, k: Code, run: Run, image: Value, line: Sequence[Value], channel: Value, span: Span
    ) -> None:
        """Loads each input of a line of the windows once, for all positions that need it."""
        (*leading, last), first = self.axes, line[-1] * run.count
        totals, weight = [k.var(self._nothing(k, span)) for _ in range(run.count)], k.var(channel)
        start, size = last.coordinate(k, first, 0), value(k, run.size)
        for taps in k.grid(self.taps[:-1]):
            offset, within = locate(k, leading, line[1:-1], taps)
            loaded: dict[int, Value] = {}
            for tap in range(run.taps):
                factor = self._next_weight(k, weight, span)
                for position, total in enumerate(totals):
                    if (along := position * run.step + tap * run.dilation) not in loaded:
                        clamped = (start + along).max(0).min(size - 1)
                        inside = clamped.eq(start + along) & (within or True)
                        source = image + (offset + clamped * value(k, last.stride))
                        loaded[along] = self._load(k, source, inside, span)
                    self._add(total, loaded[along], factor)
        for position, total in enumerate(totals):
            with k.when(first + position < value(k, last.positions)):
                starts = [x.at(k, [*line[:-1], first + position]) for x in self.operands]
                maps.apply(k, self.formula, self.operands, starts, channel, span, total.get())

    def _nothing(self, k: Code, span: Span) -> Value:
        dtype = window_type(self.fold, self.x.dtype)
        return k.const(identity(self.fold, dtype), dtype, span.lanes)

    def _load(self, k: Code, source: Value, inside: Value | None, span: Span) -> Value:
        nothing = self._nothing(k, span)
        x = source.load(span._replace(aligned=self.is_aligned)).to(nothing.dtype)
        fill = nothing if self.fill == 0 else value(k, self.fill).to(x.dtype).splat(span.lanes)
        return inside.select(x, fill) if inside else x

    def _next_weight(self, k: Code, position: Var, span: Span) -> Value | None:
        if not self.weights:
            return None
        weight = (self.weights.at(k) + position.get()).load(span._replace(aligned=self.is_aligned))
        position.set(position.get() + value(k, self.channels))
        return weight

    def _add(self, total: Var, x: Value, weight: Value | None) -> None:
        total.set(x.fma(weight, total.get()) if weight else OPERATIONS[self.fold](total.get(), x))


def _run_length(problem: Stencil, traits: Traits, lanes: int) -> int:
    """Threads take several positions where windows overlap, and the device stays busy."""
    sliding, shape = problem.windows.sliding, problem.body.shape
    taps, step, dilation = sliding.taps[-1], sliding.strides[-1], sliding.dilations[-1]
    if traits.serial or taps > _MOST_UNROLLED or step % dilation or step >= taps * dilation:
        return 1
    spare = dims.hint(dims.product(shape)) // (lanes * group_size(traits) * traits.units)
    return min(power_of_two(max(spare, 2)), _LONGEST_RUN, dims.bounds(shape[-2])[1])


def launch(problem: Stencil, traits: Traits) -> Launch:
    args, body, x, sliding = Arguments(), problem.body, problem.x, problem.windows.sliding
    *outer, width, channels = body.shape
    lanes, taps, run = lanes_of(traits, problem.dtype, channels), sliding.taps, None
    if (count := _run_length(problem, traits, lanes)) > 1:
        size = args.size(problem.windows.spatial[-1])
        run = Run(count, taps[-1], sliding.strides[-1], sliding.dilations[-1], size)
    shape = (*outer, dims.ceil_div(width, count), channels)
    cells, items = ThreadGrid.plan(args, traits, shape, lanes)
    moves = (x.offset, *x.strides[:-1], channels, problem.weights.offset if problem.weights else 0)
    kernel = StencilKernel(
        fold=problem.fold,
        fill=problem.fill and args.size(problem.fill),
        x=args.strided(x, x.strides[:1]),
        weights=args.strided(problem.weights, ()) if problem.weights else None,
        axes=tuple(
            KernelAxis.plan(args, slide) for slide in window_axes(problem.windows, x.strides[1:-1])
        ),
        taps=taps,
        channels=args.size(channels),
        formula=body.formula,
        operands=tuple(args.strided(access, access.strides) for access in body.operands),
        cells=cells,
        run=run,
        is_aligned=not traits.serial and all(divides(lanes, move) for move in moves),
    )
    engine, detail = "depthwise" if problem.weights else "pool", (*show(body.shape), ", window ")
    return Launch(
        engine, kernel, args, items, stencil_flops(problem), (*detail, *show(taps)), cells.group
    )
