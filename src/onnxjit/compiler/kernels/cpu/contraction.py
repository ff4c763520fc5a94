"""The engines `matmul` and `conv`: they cut a contraction into blocks for threads and caches."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.compiler.kernels.cpu.gemm import Product
from onnxjit.compiler.kernels.cpu.geometry import Geometry, options
from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, merge_axes, show, value, values
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

ROWS_BYTES = 300 * 1024
"""A slice of a block's rows is read once for each panel, so it should fit the second level."""

SUMS_BYTES = 128 * 1024

_ITEMS_PER_THREAD = (8, 2, 32)
"""Enough for a thread that is ahead to take work from one that is behind."""


@dataclass(frozen=True)
class ContractionKernel:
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


def _block_size(geometry: Geometry, batches: Dim, items_per_thread: int) -> tuple[Dim, Dim]:
    """Each block of rows reads all weights again, and each block of columns all rows."""
    tile, height, width = geometry.tile, geometry.height, geometry.width
    size = tile.dtype.itemsize
    wanted = ceil_div(THREADS * items_per_thread, batches)
    row_bytes = geometry.depth_slice * geometry.problem.a.memory.dtype.itemsize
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
    args, geometry = Arguments(), Geometry.of(problem, target, knobs)
    batch = merge_axes(
        problem.body.shape,
        batch_strides(geometry.problem, geometry.tile.columns),
        range(problem.batch_rank),
    )
    tall, wide = _block_size(geometry, dims.product(batch.sizes), knobs["items_per_thread"])
    grid = (*batch.sizes, ceil_div(geometry.height, tall), ceil_div(geometry.width, wide))
    kernel = ContractionKernel(
        Product.plan(args, target, geometry, batch, tall, wide),
        tuple(map(args.size, grid)),
        *map(args.size, (geometry.height, tall, wide)),
    )
    sizes = show((*batch.sizes, geometry.height, geometry.depth * geometry.taps, geometry.width))
    engine = "conv" if problem.windows else "matmul"
    stored = f", {geometry.tile.weights} weights" * (geometry.tile.weights != geometry.tile.dtype)
    stored += f", {problem.scaling.bits}-bit weights" if problem.scaling else ""
    detail = (*sizes, f", tile {geometry.tile}{stored}")
    return Launch(engine, kernel, args, dims.product(grid), geometry.flops, detail)


CONV, MATMUL = (Engine(name, _launch, _options) for name in ("conv", "matmul"))
