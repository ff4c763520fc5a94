"""The engines `block_matmul` and `joined_matmul`: one pass over the projections of an input.

A thread normalizes and stores the rows once, for all products. Each item then takes the same share
of every product's columns, so a gate reads its partner's result from the same thread's cache.
So does a rotary embedding, since the shares are whole heads.
"""

from __future__ import annotations

import math

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Block, Blocking
from onnxjit.compiler.kernels.cpu.gemm.rows import RowPacker
from onnxjit.compiler.kernels.cpu.microkernels import catalog
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.cpu.row_program import RowProgram
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    Strided,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Access, Contraction, HeadMap, Projections, Rows
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import ceil_div, maximum, round_up
from onnxjit.plan.records import THREADS

_NORMALIZED = "normalized"
_TILES_PER_BLOCK, _MOST_ROWS = 16, 128
_MOST_PANELS = 8
_ITEMS_PER_THREAD = 8


@frozen()
class _Norm:
    """The work on a row before it is multiplied. Its result stays in scratch memory."""

    program: RowProgram
    operands: tuple[Strided, ...]
    outer: tuple[Size, ...]
    held: Local

    @staticmethod
    def plan(args: Arguments, target: Target, problem: Rows) -> _Norm:
        body, width = problem.body, problem.body.shape[-1]
        result = body.written()[0].memory
        args.hold(result, _NORMALIZED)
        one_row = Access(result, 0, (*[0] * (len(body.shape) - 1), 1))
        operands = [one_row if x.buffer is result else x for x in body.operands]
        axes = range(len(body.shape) - 1)
        outer = merge_axes(body.shape, [x.strides for x in operands], axes, at_least_one=True)
        along = [x.strides[-1:] for x in operands]
        parts = zip(operands, outer.strides, along, strict=True)
        return _Norm(
            RowProgram.plan(args, target, body.formula, (width,), along),
            tuple(args.strided(x, (*down, *across)) for x, down, across in parts),
            tuple(map(args.size, outer.sizes)),
            args.local(width, result.dtype),
        )

    def row(self, k: Code, row: Value, width: Value) -> Value:
        k.locate(_NORMALIZED, held := self.held.pointer(k))
        where = k.unravel(row, values(k, self.outer))
        strides = [values(k, operand.strides[-1:]) for operand in self.operands]
        self.program.write(k, [x.at(k, where) for x in self.operands], [width], strides)
        return held


@frozen()
class _Heads:
    """A map over those of a product's heads that lie in a block."""

    program: RowProgram
    operands: tuple[Strided, ...]
    outer: tuple[Size, ...]
    inner: tuple[Size, ...]
    first: Size
    count: Size
    size: int

    @staticmethod
    def plan(args: Arguments, target: Target, problem: HeadMap) -> _Heads:
        body, head = problem.rows.body, problem.head_axis
        outer, inner = (
            merge_axes(body.shape, [x.strides for x in body.operands], axes, at_least_one=True)
            for axes in (problem.row_axes, problem.inner_axes)
        )
        parts = zip(body.operands, outer.strides, inner.strides, strict=True)
        return _Heads(
            RowProgram.plan(args, target, body.formula, inner.sizes, inner.strides),
            tuple(args.strided(x, (*down, x.strides[head], *along)) for x, down, along in parts),
            tuple(map(args.size, outer.sizes)),
            tuple(map(args.size, inner.sizes)),
            args.size(problem.first),
            args.size(body.shape[head]),
            problem.size,
        )

    def write(self, k: Code, block: Block) -> None:
        first, count = values(k, (self.first, self.count))
        low, high = (column // self.size - first for column in block.columns)
        strides = [values(k, x.strides[-len(self.inner) :]) for x in self.operands]
        for row in k.range(*block.rows):
            where = k.unravel(row, values(k, self.outer))
            for head in k.range(low.max(0), high.min(count)):
                starts = [x.at(k, [*where, head]) for x in self.operands]
                self.program.write(k, starts, values(k, self.inner), strides)


@frozen()
class ProjectionsKernel:
    """Each item is a block of rows, with a block of each product's columns."""

    norm: _Norm | None
    packer: RowPacker
    products: tuple[Gemm, ...]
    maps: tuple[tuple[_Heads, ...], ...]
    """Those of each product."""
    block_widths: tuple[Size, ...]
    grid: tuple[Size, ...]
    height: Size
    block_height: Size
    taken: Local
    """The number of the block of rows whose records the thread has."""

    def write(self, k: Code) -> None:
        height, tall = values(k, (self.height, self.block_height))
        taken = self.taken.pointer(k)
        with k.when(~k.resumed()):
            taken.store(-1)
        for item in k.range(*k.items()):
            down, across = k.unravel(item, values(k, self.grid))
            rows = down * tall, ((down + 1) * tall).min(height)
            with k.when(taken.load().ne(down)):
                self._take(k, *rows)
                taken.store(down)
            widths = values(k, self.block_widths)
            for product, maps, wide in zip(self.products, self.maps, widths, strict=True):
                columns = across * wide, ((across + 1) * wide).min(value(k, product.width))
                with k.when(columns[0] < columns[1]):
                    product.multiply(k, block := product.block(k, (), rows, columns))
                    for heads in maps:
                        heads.write(k, block)

    def _take(self, k: Code, top: Value, bottom: Value) -> None:
        first = self.products[0]
        if not self.norm:
            first.table.fill(k, first.a.at(k), top, bottom, None)
        for row in k.range(0, bottom - top):
            if self.norm:
                source = self.norm.row(k, top + row, value(k, first.depth))
            else:
                source = first.table.rows(k, k.const(0), row, 1)[0].pointer(first.a.dtype)
            self.packer.pack(k, row, source, value(k, first.depth), ragged=first.ragged_depth)


def joined(problem: Contraction | Projections) -> Projections:
    return problem if isinstance(problem, Projections) else Projections(None, (problem,))


def launch(
    engine: str,
    kind: type[MicroKernel],
    problem: Contraction | Projections,
    target: Target,
    knobs: Knobs,
) -> Launch:
    args, problem = Arguments(), joined(problem)
    norm = _Norm.plan(args, target, problem.norm) if problem.norm else None
    first, *_ = blockings = [Blocking.of(x, target, kind) for x in problem.products]
    rows, height = first.corner[0], first.height
    down = ceil_div(height, min(rows * _TILES_PER_BLOCK, _MOST_ROWS))
    tall = round_up(ceil_div(height, down), rows)
    maps = [[x for x in problem.maps if x.product == n] for n in range(len(blockings))]
    # Products of one width may be partners, and so are cut at the same columns.
    unit_of = dict.fromkeys((x.width for x in blockings), 1)
    for x, own in zip(blockings, maps, strict=True):
        unit_of[x.width] = math.lcm(unit_of[x.width], x.corner[1], *(heads.size for heads in own))
    units = [unit_of[x.width] for x in blockings]
    panels = [ceil_div(x.width, unit) for x, unit in zip(blockings, units, strict=True)]
    widest = max(map(dims.static, panels))
    wanted = maximum(ceil_div(_ITEMS_PER_THREAD * THREADS, down), ceil_div(widest, _MOST_PANELS))
    across = ceil_div(widest, ceil_div(widest, wanted))
    widths = [ceil_div(count, across) * unit for count, unit in zip(panels, units, strict=True)]
    packer, grid = (
        RowPacker.plan(args, first.kernel, first.depth, tall),
        (ceil_div(height, tall), across),
    )
    kernel = ProjectionsKernel(
        norm,
        packer,
        tuple(
            Gemm.plan(args, target, x, merge_axes((), x.batch_strides(), ()), tall, wide, 0, packer)
            for x, wide in zip(blockings, widths, strict=True)
        ),
        tuple(tuple(_Heads.plan(args, target, x) for x in own) for own in maps),
        tuple(map(args.size, widths)),
        tuple(map(args.size, grid)),
        args.size(height),
        args.size(tall),
        args.local(1, I64),
    )
    all_widths = "+".join(str(x.width) for x in blockings)
    detail = (
        *show((height, first.depth)),
        f"×{all_widths}, {first}",
        *[", after a norm"] * bool(norm),
        *[f", and {len(problem.maps)} maps over heads"] * bool(problem.maps),
    )
    flops = sum(x.flops for x in blockings)
    return Launch(engine, kernel, args, dims.product(grid), flops, detail)


def family_of(problem: Contraction, target: Target) -> tuple[str, int]:
    """What products must agree in to share their packed rows, and the width of a panel."""
    if not (kind := catalog.best(Use.PROJECTIONS, problem, target)):
        return "", 1
    kernel = Blocking.of(problem, target, kind).kernel
    return f"{kind.prefix}{kernel.row_format}", kernel.columns
