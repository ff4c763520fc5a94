"""The engines `block_matmul` and `joined_matmul`: one pass over the projections of an input.

A thread normalizes and stores the rows once, for all products. Each item then takes the same share
of every product's columns, so a gate reads its partner's result from the same thread's cache.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu import block_dots, few_rows
from onnxjit.compiler.kernels.cpu.block_dots import BlockDots
from onnxjit.compiler.kernels.cpu.blocking import Blocking, Geometry
from onnxjit.compiler.kernels.cpu.few_rows import StreamedProjection
from onnxjit.compiler.kernels.cpu.product import Projection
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
from onnxjit.plan.dims import Dim, ceil_div, maximum, round_up
from onnxjit.plan.records import THREADS

_NORMALIZED = "normalized"
_TILES_PER_BLOCK, _MOST_ROWS = 16, 128
_MOST_PANELS = 8
_ITEMS_PER_THREAD = 8


@dataclass(frozen=True)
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
        with exact(k):
            self.program.write(k, [x.at(k, where) for x in self.operands], [width], strides)
        return held


@dataclass(frozen=True)
class ProjectionsKernel:
    """Each item is a block of rows, with a block of each product's columns."""

    norm: _Norm | None
    products: tuple[Projection, ...]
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
        with flushing(k, self.products[0].is_float):
            for item in k.range(*k.items()):
                down, across = k.unravel(item, values(k, self.grid))
                rows = down * tall, ((down + 1) * tall).min(height)
                with k.when(taken.load().ne(down)):
                    self._take(k, *rows)
                    taken.store(down)
                for product, wide in zip(self.products, values(k, self.block_widths), strict=True):
                    columns = across * wide, ((across + 1) * wide).min(value(k, product.width))
                    with k.when(columns[0] < columns[1]):
                        product.write(k, product.block(k, (), rows, columns))

    def _take(self, k: Code, top: Value, bottom: Value) -> None:
        first = self.products[0]
        if not self.norm:
            first.table.fill(k, first.a.at(k), top, bottom, None)
        for row in k.range(0, bottom - top):
            if self.norm:
                source = self.norm.row(k, top + row, value(k, first.depth))
            else:
                source = first.table.rows(k, k.const(0), row, 1)[0].pointer(first.a.dtype)
            first.take(k, row, source)


class Family(NamedTuple):
    """How an engine multiplies the products that it joins."""

    name: str
    objection: Callable[[Contraction, Target], str]
    blocking_of: Callable[[Contraction, Target], Geometry]
    records_for: Callable[[Arguments, Geometry, Dim], Local]
    plan: Callable[..., Projection]

    def engine(self) -> Engine:
        def objection(problem: Contraction | Projections, target: Target) -> str:
            found = (self.objection(x, target) for x in joined(problem).products)
            return next(filter(None, found), "")

        return Engine(self.name, functools.partial(_launch, self), objection=objection)


def joined(problem: Contraction | Projections) -> Projections:
    return problem if isinstance(problem, Projections) else Projections(None, (problem,))


def _launch(
    family: Family, problem: Contraction | Projections, target: Target, knobs: Knobs
) -> Launch:
    args, problem = Arguments(), joined(problem)
    norm = _Norm.plan(args, target, problem.norm) if problem.norm else None
    first, *_ = blockings = [family.blocking_of(x, target) for x in problem.products]
    rows, height = first.corner[0], first.height
    down = ceil_div(height, min(rows * _TILES_PER_BLOCK, _MOST_ROWS))
    tall = round_up(ceil_div(height, down), rows)
    # Products of one width may be partners, and so are cut at the same columns.
    units = [math.lcm(*(y.corner[1] for y in blockings if y.width == x.width)) for x in blockings]
    panels = [ceil_div(x.width, unit) for x, unit in zip(blockings, units, strict=True)]
    widest = max(map(dims.static, panels))
    wanted = maximum(ceil_div(_ITEMS_PER_THREAD * THREADS, down), ceil_div(widest, _MOST_PANELS))
    across = ceil_div(widest, ceil_div(widest, wanted))
    widths = [ceil_div(count, across) * unit for count, unit in zip(panels, units, strict=True)]
    records, grid = family.records_for(args, first, tall), (ceil_div(height, tall), across)
    kernel = ProjectionsKernel(
        norm,
        tuple(
            family.plan(args, target, blocking, tall, wide, records)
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
    return Launch(family.name, kernel, args, dims.product(grid), flops, detail)


BLOCKS = Family(
    "block_matmul",
    block_dots.objection,
    block_dots.blocking_of,
    BlockDots.records_for,
    BlockDots.plan,
)
STREAMED = Family(
    "joined_matmul",
    few_rows.objection_to_joining,
    Blocking.of,
    StreamedProjection.records_for,
    StreamedProjection.plan_joined,
)


def family_of(problem: Contraction, target: Target) -> str:
    """The name of the engine that can join this product with others, or an empty string."""
    return next((x.name for x in (BLOCKS, STREAMED) if not x.objection(problem, target)), "")


BLOCK_MATMUL, JOINED_MATMUL = BLOCKS.engine(), STREAMED.engine()
