"""The engines `depthwise` and `pool`: a thread takes one position and one vector of channels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from onnxjit.compiler.dtypes import identity, window_type
from onnxjit.compiler.kernels.gpu import maps
from onnxjit.compiler.kernels.gpu.threads import ThreadGrid
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, Strided, show, value
from onnxjit.compiler.kernels.windows import KernelAxis, stencil_flops, window_axes
from onnxjit.compiler.kernels.workgroups import lanes_of
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Formula, Stencil
from onnxjit.devices.base import Traits

_MOST_UNROLLED = 9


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


@dataclass(frozen=True)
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

    def write(self, k: Code) -> None:
        for line, cells in self.cells.lines(k):
            image, starts = self.x.at(k, line[:1]), [x.at(k, line) for x in self.operands]
            found = None
            if math.prod(self.taps) <= _MOST_UNROLLED:  # and so found once for all channels
                every = itertools.product(*map(range, self.taps))
                found = [locate(k, self.axes, line[1:], taps) for taps in every]
            for channel, span in cells:
                looped = (locate(k, self.axes, line[1:], taps) for taps in k.grid(self.taps))
                total = self._window(k, image + channel, found or looped, channel, span)
                maps.apply(k, self.formula, self.operands, starts, channel, span, total)

    def _window(
        self,
        k: Code,
        image: Value,
        taps: Iterable[tuple[Value, Value | None]],
        channel: Value,
        span: Span,
    ) -> Value:
        dtype = window_type(self.fold, self.x.dtype)
        nothing = k.const(identity(self.fold, dtype), dtype, span.lanes)
        total, weight = k.var(nothing), k.var(channel)
        fill = nothing if self.fill == 0 else value(k, self.fill).to(dtype).splat(span.lanes)
        for offset, inside in taps:
            x = (image + offset).load(span).to(dtype)
            x = inside.select(x, fill) if inside else x
            if self.weights:
                total.set(x.fma((self.weights.at(k) + weight.get()).load(span), total.get()))
                weight.set(weight.get() + value(k, self.channels))
            else:
                total.set(OPERATIONS[self.fold](total.get(), x))
        return total.get()


def launch(problem: Stencil, traits: Traits) -> Launch:
    args, body, x = Arguments(), problem.body, problem.x
    channels, taps = body.shape[-1], problem.windows.sliding.taps
    cells, items = ThreadGrid.plan(
        args, traits, body.shape, lanes_of(traits, problem.dtype, channels)
    )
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
    )
    engine, detail = "depthwise" if problem.weights else "pool", (*show(body.shape), ", window ")
    return Launch(
        engine, kernel, args, items, stencil_flops(problem), (*detail, *show(taps)), cells.group
    )
