"""The engine `map`: elementwise work."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxjit.compiler.kernels.cpu import transpose
from onnxjit.compiler.kernels.cpu.byte_formulas import shortened
from onnxjit.compiler.kernels.cpu.gathers import permute, strips
from onnxjit.compiler.kernels.cpu.row_program import (
    RowProgram,
    is_short,
)
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Axes,
    Launch,
    Size,
    Strided,
    is_spaced,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.loop_order import map_axes, operands_over
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Rows
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_PIECE = 1024
"""The elements of a map's innermost axis that make one item."""
_MANY = 1 << 15
"""From so many elements on, short rows are worth a kernel that has their length baked in."""


@frozen()
class MapKernel:
    """The elementwise kernel. Each item is a piece of the innermost axis, for all of `within`."""

    program: RowProgram
    operands: tuple[Strided, ...]
    outer: tuple[Size, ...]
    within: tuple[Size, ...]
    pieces: Size
    width: Size

    def write(self, k: Code) -> None:
        pieces, width, rank = value(k, self.pieces), value(k, self.width), len(self.outer)
        strides = [values(k, operand.strides[rank:]) for operand in self.operands]
        sizes = [*values(k, self.outer), *[pieces] * (self.pieces != 1)] or [k.const(1)]
        within = values(k, self.within)

        def compute(where: Sequence[Value], length: Value) -> None:
            starts = [operand.at(k, where) for operand in self.operands]
            self.program.write(k, starts, [*within, length], strides)

        for line, first, end in k.lines(*k.items(), sizes):
            if self.pieces == 1:
                for row in k.range(first, end):
                    compute([*line, row][:rank], width)
                continue
            step = 1 if within else end - first
            for piece in k.range(first, end) if within else [first]:
                where = [*line, *[k.const(0)] * len(within), piece * _PIECE]
                compute(where, ((piece + step) * _PIECE).min(width) - piece * _PIECE)


def _inner_axes(axes: Axes) -> list[int]:
    """The axes that an item loops over: the channels that an operand's lanes skip, or else a few
    short rows, for which finding the place would cost more than the work."""
    (*others, width), strides = axes.sizes, axes.strides
    for axis, size in enumerate(others):
        if is_spaced(size) and any(x[axis] == 1 and x[-1] == size for x in strides):
            return [axis]
    is_few = len(others) > 1 and is_short(others[-1] * width)
    return [len(others) - 1] if is_few else []


def _map(problem: Rows, target: Target, knobs: Knobs) -> Launch:
    args, axes = Arguments(), map_axes(body := shortened(problem.body, target))
    for plan in permute.plan, transpose.plan:
        if planned := plan(args, target, body, axes):
            return Launch("map", planned[0], args, planned[1], 0, show(body.shape))
    if len(axes.sizes) > 1 and dims.hint(axes.sizes[-1]) < min(dims.hint(axes.sizes[-2]), 6):
        # A few channels would leave most lanes idle. Strided access is the smaller loss.
        swapped = (*range(len(axes.sizes) - 2), -1, -2)
        axes = merge_axes(axes.sizes, axes.strides, swapped)
    inner = _inner_axes(axes)
    order = [*(a for a in range(len(axes.sizes) - 1) if a not in inner), *inner, -1]
    nest = Axes(
        tuple(axes.sizes[a] for a in order), tuple(tuple(x[a] for a in order) for x in axes.strides)
    )
    rank = len(order) - len(inner) - 1
    outer, (*within, width) = nest.sizes[:rank], nest.sizes[rank:]
    pieces, strides = dims.ceil_div(width, _PIECE), [x[rank:] for x in nest.strides]
    is_baked = is_short(width) and dims.hint(dims.product(body.shape)) >= _MANY
    kernel = MapKernel(
        RowProgram.plan(args, target, body.formula, nest.sizes[rank:], strides),
        operands_over(args, body, nest, along=-1),
        tuple(map(args.size, outer)),
        tuple(map(args.size, within)),
        args.simple(pieces),
        dims.static(width) if is_baked else args.size(width),
    )
    launch = Launch("map", kernel, args, dims.product(outer) * pieces, 0, show(body.shape))
    if (other := strips.with_strips(launch, target, body, axes)) is not launch:
        return other
    return replace(launch, last_stores=kernel.program.last_stores)


MAP = Engine("map", _map)
