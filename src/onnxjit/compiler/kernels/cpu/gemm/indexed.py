"""The kernel of a matmul whose rows each pick one of several matrices, as tokens pick experts.

Neighbouring rows with the same pick are a *group*, and the GEMM multiplies a group as one block.
So the work follows the data, although the number of items follows from the sizes alone.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.gemm.contraction import SUMS_BYTES
from onnxjit.compiler.kernels.cpu.microkernels import in_place
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS, geometry
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    Strided,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

_MOST_ROWS = 192
_ITEMS_PER_THREAD = 8


@frozen()
class IndexedKernel:
    """Each item is a share of the rows, moved to the ends of groups, by a block of columns."""

    product: Gemm
    few_rows: Gemm | None
    """The GEMM for a group of so few rows that it only streams the weights."""
    picks: Strided
    grid: tuple[Size, Size]
    height: Size
    share: Size
    block_height: Size
    block_width: Size

    def write(self, k: Code) -> None:
        width, wide = values(k, (self.product.width, self.block_width))
        for (down,), first, end in k.lines(*k.items(), values(k, self.grid)):
            for pick, rows in self._blocks(k, self._top(k, down), self._top(k, down + 1)):
                for product in self._products(k, rows[1] - rows[0]):
                    block = product.block(k, [pick], rows, (k.const(0), width))
                    product.take_rows(k, block)
                    for across in k.range(first, end):
                        columns = across * wide, ((across + 1) * wide).min(width)
                        product.multiply(k, replace(block, columns=columns))

    def _pick(self, k: Code, row: Value) -> Value:
        return self.picks.at(k, [row]).load()

    def _group_end(self, k: Code, row: Value, limit: Value) -> Value:
        """The first row after this one that has another pick, or else the limit."""
        end, pick = k.var(row + 1), self._pick(k, row)
        with k.loop():
            k.break_if(end.get() >= limit)
            k.break_if(self._pick(k, end.get()).ne(pick))
            end.set(end.get() + 1)
        return end.get()

    def _top(self, k: Code, number: Value) -> Value:
        """Where a share starts. It leaves the rest of a group to the share before it, which would
        read the same weights, unless that rest fills a block."""
        height, share, tall = values(k, (self.height, self.share, self.block_height))
        even = (number * share).min(height)
        top = k.var(even)
        with k.when((even > 0) & (even < height)):
            end = self._group_end(k, even - 1, (even + tall).min(height))
            top.set((end < even + tall).select(end, even))
        return top.get()

    def _blocks(
        self, k: Code, top: Value, bottom: Value
    ) -> Iterator[tuple[Value, tuple[Value, Value]]]:
        """The pick and the rows of each group, or of each part of a tall one."""
        cursor, tall, unit = k.var(top), value(k, self.block_height), self.product.kernel.rows
        with k.loop():
            k.break_if((first := cursor.get()) >= bottom)
            count = self._group_end(k, first, (first + 2 * tall).min(bottom)) - first
            half = (count + (2 * unit - 1)) // (2 * unit) * unit
            cursor.set(end := first + (count > tall).select(half, count))
            yield self._pick(k, first), (first, end)

    def _products(self, k: Code, count: Value) -> Iterator[Gemm]:
        if not self.few_rows:
            yield self.product
            return
        with k.when(count <= FEW_ROWS):
            yield self.few_rows
        with k.otherwise():
            yield self.product


def _as_batch(problem: Contraction) -> Contraction:
    """The product of all rows by each matrix. The kernel computes one matrix's for each row."""

    def repeated(access: Access) -> Access:
        return replace(access, strides=(0, *access.strides))

    body, operands = problem.body, tuple(map(repeated, problem.body.operands))
    body = replace(body, shape=(problem.matrices, *body.shape), operands=operands)
    return replace(problem, body=body, batch_rank=1, a=repeated(problem.a), picks=None)


def launch(
    engine: str, kind: type[MicroKernel], problem: Contraction, target: Target, knobs: Knobs
) -> Launch:
    assert problem.picks
    args, whole = Arguments(), _as_batch(problem)
    blocking = Blocking.of(whole, target, kind, knobs)
    (rows, columns), height, width = blocking.corner, blocking.height, blocking.width
    # No size of the rows depends on the threads, since a group's size decides its micro-kernel.
    share = maximum(ceil_div(height, maximum(problem.matrices, 1)), 1)
    tall = round_up(minimum(maximum(height, FEW_ROWS), _MOST_ROWS), rows)
    down, panels = ceil_div(height, share), ceil_div(width, columns)
    room = SUMS_BYTES // (columns * problem.dtype.itemsize)
    most_panels = maximum(room // minimum(maximum(share, _MOST_ROWS // 4), tall), 1)
    wanted = ceil_div(_ITEMS_PER_THREAD * THREADS, maximum(down, 1))
    wide = ceil_div(panels, maximum(ceil_div(panels, most_panels), wanted)) * columns
    batch = merge_axes(whole.body.shape, blocking.batch_strides(), [0], at_least_one=True)
    product = Gemm.plan(args, target, blocking, batch, tall, wide)
    few_rows = product.streaming(args, blocking)
    if reader := in_place.for_few_rows(blocking):
        direct = Blocking.whole(geometry(whole), reader.of(blocking, target, {}))
        few_rows = Gemm.plan(args, target, direct, batch, FEW_ROWS, wide)
    grid = down, ceil_div(width, wide)
    kernel = IndexedKernel(
        product,
        few_rows,
        args.strided(problem.picks),
        (args.size(grid[0]), args.size(grid[1])),
        *map(args.size, (height, share, tall, wide)),
    )
    detail = (*show((height, blocking.depth, width)), " by one of ", problem.matrices)
    # With few rows, reading the weights takes longer than multiplying them: a flop for a byte.
    effort = down * blocking.depth * width * problem.dtype.itemsize
    flops, detail = geometry(problem).flops, (*detail, f", {blocking}")
    return Launch(engine, kernel, args, dims.product(grid), flops, detail, effort=effort)
