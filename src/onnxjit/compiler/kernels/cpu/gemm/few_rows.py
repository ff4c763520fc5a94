"""A product of very few rows, which streams each panel of weights once, from end to end.

It reads the panels that the GEMM does, and adds in the same order. So it is the GEMM's alternative,
and a row has the same bits in a batch of any size.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxjit.compiler.kernels.cpu.gemm import tiles
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.gemm.blocking import FEW_ROWS, Blocking, Geometry
from onnxjit.compiler.kernels.cpu.gemm.product import Block, Projection
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Local,
    Size,
    divides,
    merge_axes,
    value,
    values,
)
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_AHEAD_BYTES = 4096
_HEIGHTS = (1, 2, FEW_ROWS)


def takes(blocking: Blocking, most_rows: float = FEW_ROWS) -> bool:
    """Whether the tile streams its panels, and has the registers for so many rows."""
    height = next(n for n in _HEIGHTS if n >= most_rows)
    problem, tile = blocking.problem, blocking.tile
    is_matmul = not (problem.windows or isinstance(problem.b, Access))
    whole = not problem.scaling or divides(problem.scaling.block, problem.depth)
    return is_matmul and whole and tile.spread == 1 and tile.rows >= height


def objection_to_joining(problem: Contraction, target: Target) -> str:
    if problem.windows or problem.batch_rank or isinstance(problem.b, Access):
        return "it takes one matrix of constant weights"
    if (most_rows := dims.bounds(dims.product(problem.body.shape[:-1]))[1]) > FEW_ROWS:
        return f"it takes at most {FEW_ROWS} rows"
    streams = takes(Blocking.of(problem, target), most_rows)
    return "" if streams else "the tile does not stream its panels"


@frozen()
class FewRowsKernel:
    """Each item is one panel."""

    product: Gemm
    grid: tuple[Size, ...]
    """The batch axes, and then the panels."""
    height: Size

    def write(self, k: Code) -> None:
        product, columns, zero = self.product, self.product.tile.columns, k.const(0)
        rows, width = (zero, value(k, self.height)), value(k, product.width)

        def inputs(height: int) -> list[Value]:
            return [x.pointer(product.a.dtype) for x in product.table.rows(k, zero, zero, height)]

        for batch, first, end in k.lines(*k.items(), values(k, self.grid)):
            product.table.fill(k, product.a.at(k, batch), *rows, None)
            for column in k.range(first * columns, end * columns, columns):
                block = product.block(k, batch, rows, (column, (column + columns).min(width)))
                _stream(k, product, block, column, inputs, FEW_ROWS)
                for row in k.range(*rows):
                    product.finish_row(k, block, row, column)


@frozen()
class StreamedProjection(Projection, Gemm):
    """The same product, as one of several that share their rows."""

    most_rows: int

    @staticmethod
    def records_for(args: Arguments, blocking: Geometry, height: Dim) -> Local:
        return args.local(FEW_ROWS * blocking.depth, blocking.problem.a.memory.dtype)

    @staticmethod
    def plan_joined(
        args: Arguments, target: Target, blocking: Blocking, height: Dim, width: Dim, records: Local
    ) -> StreamedProjection:
        batch = merge_axes(blocking.problem.body.shape, blocking.batch_strides(), ())
        gemm = Gemm.plan(args, target, blocking, batch, height, width)
        most = int(dims.bounds(blocking.height)[1])
        return StreamedProjection(**vars(gemm), records=records, most_rows=most)

    def take(self, k: Code, row: Value, source: Value) -> None:
        depth, lanes = value(k, self.depth), self.tile.lanes
        record = self.records.pointer(k) + row * depth
        for start in k.range(0, depth, lanes):
            span = Span(lanes, depth - start)
            (record + start).store((source + start).load(span), span)

    def write(self, k: Code, block: Block) -> None:
        def inputs(height: int) -> list[Value]:
            return [self.records.pointer(k) + value(k, self.depth) * n for n in range(height)]

        for column in k.range(*block.columns, self.tile.columns):
            _stream(k, self, block, column, inputs, self.most_rows)
        self.finish_rows(k, block)


def _stream(
    k: Code,
    product: Gemm,
    block: Block,
    column: Value,
    inputs: Callable[[int], Sequence[Value]],
    most_rows: int,
) -> None:
    """Stores the sums of one panel. `inputs` gives the addresses of so many rows."""
    tile, count, depth = product.tile, block.rows[1], value(k, product.depth)
    heights = [n for n in _HEIGHTS if n > tile.in_pairs]
    for least, height in zip((0, *heights), heights, strict=False):
        if least >= most_rows:
            return
        with k.when((count > least) & (count <= height)):
            rows, sums = inputs(height), tile.zeros(k, height)
            if codes := product.codes:
                _accumulate_codes(k, codes, sums, rows, codes.at(block.b, column, 0, depth), depth)
            else:
                panel = block.b + column * depth
                ahead = tiles.PanelPrefetch.streaming(k, tile, panel, _AHEAD_BYTES)
                tiles.accumulate(k, tile, sums, rows, panel, depth, product.ragged_depth, ahead)
            product.store_sums(k, block, k.const(0), column, sums)


def _accumulate_codes(
    k: Code,
    codes: BlockQuantized,
    sums: Sequence[Sequence[Var]],
    rows: Sequence[Value],
    panel: Value,
    depth: Value,
) -> None:
    """Multiplies weights as they are decoded, in registers."""
    for first in k.range(0, depth, codes.block):
        codes.prefetch(block := panel + first // codes.block * codes.size)
        for line in k.range(0, codes.words):
            lefts = [row + (first + line * (32 // codes.bits)) for row in rows]
            for vector, column in enumerate(range(0, codes.columns, codes.lanes)):
                word = codes.word(block, line, column)
                for step, weights in enumerate(codes.weights(word, *codes.factors(block, column))):
                    for left, totals in zip(lefts, sums, strict=True):
                        totals[vector].set(weights.fma((left + step).load(), totals[vector].get()))
