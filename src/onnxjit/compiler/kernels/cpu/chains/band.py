"""The engine `band`: a convolution, a window over its result and perhaps a pointwise convolution.

It works down the image a line at a time. The tensors in between, which are the largest that such
networks have, never exist: a ring in scratch memory holds the few lines that the window covers.
"""

from __future__ import annotations

from onnxjit.compiler.kernels.cpu import stencil
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.windows import stencil_flops
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Band, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

_RING, _LINE = "ring", "line"

_FEWEST_LINES = 7
"""Neighbouring bands both compute the lines that their windows share."""

_BANDS_PER_THREAD = (2, 1, 4)
_TILES_PER_BLOCK = 10


@frozen()
class BandKernel:
    """The band kernel. Each item is a band of the window's output lines."""

    before: Gemm
    window: stencil.StencilKernel
    after: Gemm | None
    ring: Local
    line: Local | None
    input_size: tuple[Size, ...]
    reach: int
    """How many input lines the window spans."""
    bands: Size
    band_height: Size

    def write(self, k: Code) -> None:
        down, across = self.window.axes
        height, width = values(k, self.input_size)
        lines, length, channels = values(
            k, (down.positions, across.positions, self.window.channels)
        )
        padding = self.window.fill_padding(k)
        for item in k.range(*k.items()):
            image, band = k.unravel(item, [0, value(k, self.bands)])
            first, ready = band * value(k, self.band_height), k.var(0)
            for y in k.range(first, (first + value(k, self.band_height)).min(lines)):
                top = down.coordinate(k, y, 0)
                for line in k.range(top.max(ready.get()), (top + self.reach).min(height)):
                    row, slot = (image * height + line) * width, line & (down.ring - 1)
                    k.locate(_RING, self.ring.pointer(k) + (slot * width - row) * channels)
                    _multiply(k, self.before, row, width)
                ready.set((top + self.reach).max(0))

                row = (image * lines + y) * length
                if self.line:
                    k.locate(_LINE, self.line.pointer(k) + (0 - row * channels))
                self.window.write_line(k, self.ring.pointer(k), [image, y], 0, length, padding)
                if self.after:
                    _multiply(k, self.after, row, length)


def _multiply(k: Code, product: Gemm, first: Value, count: Value) -> None:
    """Multiplies in blocks of rows whose operands stay in the first-level cache between panels."""
    step, columns = product.kernel.rows * _TILES_PER_BLOCK, (k.const(0), value(k, product.width))
    for row in k.range(first, first + count, step):
        product.write(k, product.block(k, [], (row, (row + step).min(first + count)), columns))


def _options(problem: Band, target: Target) -> Options:
    return {"bands_per_thread": _BANDS_PER_THREAD, **stencil.options(problem.window, target)}


def _launch(problem: Band, target: Target, knobs: Knobs) -> Launch:
    args, window, after = Arguments(), problem.window, problem.after
    dtype, (height, width) = window.x.memory.dtype, window.windows.spatial
    batch, lines, length, channels = window.body.shape
    args.hold(window.x.memory, _RING)
    if after:
        args.hold(after.a.memory, _LINE)
    flops: list[Dim] = [stencil_flops(window)]

    def product(contraction: Contraction) -> Gemm:
        blocking = Blocking.of(contraction, target)
        flops.append(blocking.flops)
        room = (
            blocking.kernel.rows * _TILES_PER_BLOCK,
            round_up(blocking.width, blocking.kernel.columns),
        )
        return Gemm.plan(
            args,
            target,
            blocking,
            merge_axes((), blocking.batch_strides(), ()),
            *room,
        )

    sliding = window.windows.sliding
    reach = (sliding.taps[0] - 1) * sliding.dilations[0] + 1
    ring = 1 << (reach - 1).bit_length()
    wanted = minimum(
        ceil_div(knobs["bands_per_thread"] * THREADS, batch), maximum(lines // _FEWEST_LINES, 1)
    )
    band_height = ceil_div(lines, wanted)
    bands = ceil_div(lines, band_height)
    kernel = BandKernel(
        before=product(problem.before),
        window=stencil.plan(args, target, window, knobs, ring),
        after=product(after) if after else None,
        ring=args.local(ring * width * channels, dtype),
        line=args.local(length * channels, after.a.memory.dtype) if after else None,
        input_size=(args.size(height), args.size(width)),
        reach=reach,
        bands=args.size(bands),
        band_height=args.size(band_height),
    )
    then = (", then to ", after.body.shape[-1]) if after else ()
    detail = (*show((batch, height, width, channels)), ", window ", *show(sliding.taps), *then)
    return Launch("band", kernel, args, dims.product((batch, bands)), sum(flops), detail)


ENGINE = Engine("band", _launch, _options)
