"""A product of very few rows, which streams each panel of weights once, from end to end.

It reads the panels that the GEMM does, and adds in the same order. So it is the GEMM's alternative,
and a row has the same bits in a batch of any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxjit.compiler.kernels.cpu import tiles
from onnxjit.compiler.kernels.cpu.block_quantized import BlockQuantized
from onnxjit.compiler.kernels.cpu.blocking import FEW_ROWS, Blocking
from onnxjit.compiler.kernels.cpu.gemm import Gemm
from onnxjit.compiler.kernels.cpu.product import Block
from onnxjit.compiler.kernels.cpu.subnormals import flushing
from onnxjit.compiler.kernels.launch import Size, divides, value, values
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Access

_AHEAD_BYTES = 4096


def takes(blocking: Blocking) -> bool:
    problem, tile = blocking.problem, blocking.tile
    is_matmul = not (problem.windows or isinstance(problem.b, Access))
    whole = not problem.scaling or divides(problem.scaling.block, problem.depth)
    return is_matmul and whole and tile.spread == 1 and tile.rows >= FEW_ROWS


@dataclass(frozen=True)
class FewRowsKernel:
    """Each item is one panel."""

    product: Gemm
    grid: tuple[Size, ...]
    """The batch axes, and then the panels."""
    height: Size

    def write(self, k: Code) -> None:
        product, columns = self.product, self.product.tile.columns
        rows, width = (k.const(0), value(k, self.height)), value(k, product.width)
        with flushing(k, product.is_float):
            for batch, first, end in k.lines(*k.items(), values(k, self.grid)):
                product.table.fill(k, product.a.at(k, batch), *rows, None)
                for column in k.range(first * columns, end * columns, columns):
                    block = product.block(k, batch, rows, (column, (column + columns).min(width)))
                    heights = [n for n in (1, 2, FEW_ROWS) if n > product.tile.in_pairs]
                    for least, height in zip((0, *heights), heights, strict=False):
                        with k.when((rows[1] > least) & (rows[1] <= height)):
                            self._multiply(k, block, height)
                    for row in k.range(*rows):
                        product.finish_row(k, block, row, column)

    def _multiply(self, k: Code, block: Block, height: int) -> None:
        product, tile, column = self.product, self.product.tile, block.columns[0]
        depth, zero, sums = value(k, product.depth), k.const(0), tile.zeros(k, height)
        rows = [x.pointer(product.a.dtype) for x in product.table.rows(k, zero, zero, height)]
        if codes := product.codes:
            _accumulate_codes(k, codes, sums, rows, codes.at(block.b, column, 0, depth), depth)
        else:
            panel = block.b + column * depth
            ahead = tiles.PanelPrefetch.streaming(k, tile, panel, _AHEAD_BYTES)
            tiles.accumulate(k, tile, sums, rows, panel, depth, product.ragged_depth, ahead)
        for row, line in enumerate(sums):
            for vector, total in enumerate(line):
                place = product.sums_at(k, block, k.const(row), column) + vector * tile.lanes
                place.store(total.get())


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
