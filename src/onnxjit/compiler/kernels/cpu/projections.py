"""The engine `block_matmul`: one pass over the block-quantized projections of an input.

A thread normalizes and rounds the rows once, for all products. Each item then takes the same share
of every product's columns, so a gate reads its partner's result from the same thread's cache.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.compiler.dtypes import F32, I64
from onnxjit.compiler.kernels.cpu import block_dots
from onnxjit.compiler.kernels.cpu.block_dots import BlockDots
from onnxjit.compiler.kernels.cpu.row_program import RowProgram
from onnxjit.compiler.kernels.cpu.subnormals import exact, flushing
from onnxjit.compiler.kernels.engine import Engine, Knobs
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
from onnxjit.compiler.problems import Access, Contraction, Projections, Rows
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import ceil_div, maximum, round_up
from onnxjit.plan.records import THREADS

_NORMALIZED = "normalized"
_TILES_PER_BLOCK = 16
_MOST_PANELS = 8
_ITEMS_PER_THREAD = 8


@dataclass(frozen=True)
class _Norm:
    """The work on a row before it is rounded. Its result stays in scratch memory."""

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
            args.local(width, F32),
        )

    def row(self, k: Code, row: Value, width: Value) -> Value:
        k.locate(_NORMALIZED, held := self.held.pointer(k))
        where = k.unravel(row, values(k, self.outer))
        strides = [values(k, operand.strides[-1:]) for operand in self.operands]
        with exact(k):
            self.program.write(k, [x.at(k, where) for x in self.operands], [width], strides)
        return held


@dataclass(frozen=True)
class ProjectionsKernel:
    """Each item is a block of rows, with a block of each product's columns."""

    norm: _Norm | None
    products: tuple[BlockDots, ...]
    block_widths: tuple[Size, ...]
    grid: tuple[Size, ...]
    height: Size
    block_height: Size
    rounded: Local
    """The number of the block of rows whose records the thread has."""

    def write(self, k: Code) -> None:
        height, tall = values(k, (self.height, self.block_height))
        rounded = self.rounded.pointer(k)
        with k.when(~k.resumed()):
            rounded.store(-1)
        with flushing(k):
            for item in k.range(*k.items()):
                down, across = k.unravel(item, values(k, self.grid))
                rows = down * tall, ((down + 1) * tall).min(height)
                with k.when(rounded.load().ne(down)):
                    self._round(k, *rows)
                    rounded.store(down)
                for product, wide in zip(self.products, values(k, self.block_widths), strict=True):
                    columns = across * wide, ((across + 1) * wide).min(value(k, product.width))
                    with k.when(columns[0] < columns[1]):
                        product.write(k, product.block(k, (), rows, columns))

    def _round(self, k: Code, top: Value, bottom: Value) -> None:
        first = self.products[0]
        if not self.norm:
            first.table.fill(k, first.a.at(k), top, bottom, None)
        for row in k.range(0, bottom - top):
            if self.norm:
                source = self.norm.row(k, top + row, value(k, first.depth))
            else:
                source = first.table.rows(k, k.const(0), row, 1)[0].pointer(F32)
            first.quantize(k, row, source)


def _joined(problem: Contraction | Projections) -> Projections:
    return problem if isinstance(problem, Projections) else Projections(None, (problem,))


def _launch(problem: Contraction | Projections, target: Target, knobs: Knobs) -> Launch:
    args, joined = Arguments(), _joined(problem)
    norm = _Norm.plan(args, target, joined.norm) if joined.norm else None
    first, *_ = blockings = [block_dots.blocking_of(x, target) for x in joined.products]
    (rows, columns), height = first.corner, first.height
    tall = round_up(ceil_div(height, down := ceil_div(height, rows * _TILES_PER_BLOCK)), rows)
    panels = [ceil_div(x.width, columns) for x in blockings]
    widest = max(map(dims.static, panels))
    wanted = maximum(ceil_div(_ITEMS_PER_THREAD * THREADS, down), ceil_div(widest, _MOST_PANELS))
    across = ceil_div(widest, ceil_div(widest, wanted))
    widths = [ceil_div(count, across) * columns for count in panels]
    records, grid = BlockDots.records_for(args, tall, first.depth), (ceil_div(height, tall), across)
    kernel = ProjectionsKernel(
        norm,
        tuple(
            BlockDots.plan(args, target, blocking, tall, wide, records)
            for blocking, wide in zip(blockings, widths, strict=True)
        ),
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
    )
    flops = sum(x.flops for x in blockings)
    return Launch("block_matmul", kernel, args, dims.product(grid), flops, detail)


def _objection(problem: Contraction | Projections, target: Target) -> str:
    return next(
        filter(None, (block_dots.objection(x, target) for x in _joined(problem).products)), ""
    )


ENGINE = Engine("block_matmul", _launch, objection=_objection)
