"""The engines `matmul` and `conv`: they cut a contraction into blocks for threads and caches."""

from __future__ import annotations

import functools
from collections.abc import Callable

from onnxjit.compiler.kernels.cpu.gemm import few_rows
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import FEW_ROWS, Blocking, Geometry, options
from onnxjit.compiler.kernels.cpu.gemm.product import Product
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    merge_axes,
    show,
    value,
    values,
    with_alternative,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

ROWS_BYTES = 300 * 1024
"""The bytes of a slice of a block's rows. It is read for each panel, so it should fit L2."""

SUMS_BYTES = 128 * 1024

_ITEMS_PER_THREAD = (8, 2, 32)
"""The items for each thread, so that a thread that is ahead can steal from one that is behind."""


@frozen()
class ContractionKernel:
    """The kernel of a matmul or convolution. Each item is a block of the result."""

    product: Product
    grid: tuple[Size, ...]
    """The batch axes, then how many blocks of rows and of columns there are."""
    height: Size
    block_height: Size
    block_width: Size

    def write(self, k: Code) -> None:
        height, width = value(k, self.height), value(k, self.product.width)
        tall, wide = value(k, self.block_height), value(k, self.block_width)
        for item in k.range(*k.items()):
            *batch, down, across = k.unravel(item, values(k, self.grid))
            rows = down * tall, ((down + 1) * tall).min(height)
            columns = across * wide, ((across + 1) * wide).min(width)
            self.product.write(k, self.product.block(k, batch, rows, columns))


def _block_size(blocking: Blocking, items_per_thread: int, batches: Dim) -> tuple[Dim, Dim]:
    """The rows and columns of a block. Each block of rows reads all the weights again."""
    tile, height, width = blocking.tile, blocking.height, blocking.width
    size = tile.dtype.itemsize
    wanted = ceil_div(THREADS * items_per_thread, batches)
    row_bytes = blocking.depth_slice * blocking.problem.a.memory.dtype.itemsize
    tallest = max(min(ROWS_BYTES // row_bytes, 256), tile.rows)
    as_tall_as_wide = max(4 * tile.rows, min(dims.hint(width), tallest))
    down = maximum(ceil_div(height, tallest), minimum(wanted, height // as_tall_as_wide))
    block_height = round_up(ceil_div(height, down), tile.rows)
    panels = ceil_div(width, tile.columns)
    most_panels = maximum(SUMS_BYTES // (tile.columns * size) // block_height, 1)
    across = maximum(ceil_div(panels, most_panels), ceil_div(wanted, down))
    return block_height, ceil_div(panels, across) * tile.columns


def _options(problem: Contraction, target: Target) -> Options:
    return {**options(problem, target), "items_per_thread": _ITEMS_PER_THREAD}


def _launch(problem: Contraction, target: Target, knobs: Knobs) -> Launch:
    blocking, name = Blocking.of(problem, target, knobs), "conv" if problem.windows else "matmul"
    size = functools.partial(_block_size, blocking, knobs["items_per_thread"])
    launch = launch_blocks(name, blocking, target, size, Gemm.plan)
    if not few_rows.takes(blocking):
        return launch
    kernel = launch.template
    assert isinstance(kernel, ContractionKernel) and isinstance(kernel.product, Gemm)
    panels = ceil_div(blocking.width, blocking.tile.columns)
    grid = (*kernel.grid[:-2], launch.arguments.size(panels))
    items = dims.product(problem.body.shape[: problem.batch_rank]) * panels
    other = few_rows.FewRowsKernel(kernel.product, grid, kernel.height)
    return with_alternative(launch, FEW_ROWS + 1 - blocking.height, other, items)


def launch_blocks(
    engine: str,
    blocking: Geometry,
    target: Target,
    block_size: Callable[[Dim], tuple[Dim, Dim]],
    plan: Callable[..., Product],
) -> Launch:
    """`block_size` takes the size of the batch, and `plan` is that of the GEMM's class."""
    args, problem = Arguments(), blocking.problem
    batch = merge_axes(problem.body.shape, blocking.batch_strides(), range(problem.batch_rank))
    tall, wide = block_size(dims.product(batch.sizes))
    grid = (*batch.sizes, ceil_div(blocking.height, tall), ceil_div(blocking.width, wide))
    kernel = ContractionKernel(
        plan(args, target, blocking, batch, tall, wide),
        tuple(map(args.size, grid)),
        *map(args.size, (blocking.height, tall, wide)),
    )
    sizes = show((*batch.sizes, blocking.height, blocking.depth * blocking.taps, blocking.width))
    detail = (*sizes, f", {blocking}")
    return Launch(engine, kernel, args, dims.product(grid), blocking.flops, detail)


CONV, MATMUL = (Engine(name, _launch, _options) for name in ("conv", "matmul"))
