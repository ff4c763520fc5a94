"""The kernel of `matmul`, `conv` and their like, which cuts a contraction into blocks."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu.gemm import blocking as slicing
from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.microkernels import in_place
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS, geometry, likely_width
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Local,
    Size,
    merge_axes,
    show,
    value,
    values,
    with_alternative,
)
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

ROWS_BYTES = 300 * 1024
"""The bytes of a slice of a block's rows. It is read for each panel, so it should fit L2."""

SUMS_BYTES = 128 * 1024

_SMALL_WEIGHTS = 512 * 1024
"""Up to so many bytes, every thread reads all weights and takes rows of its own. It has likely
written those, and fetching them from another core would cost more."""

_IN_PLACE = {"items_per_thread": (8, 2, 32)}
"""A thread that is ahead can steal items from one that is behind."""

_PACKED = {"rows_kb": (512, 256, 1024), "items_per_thread": (2, 1, 4, 8)}
"""A block's packed rows stay in the second-level cache while the panels pass."""

_OWN_ROWS, _OWN_NARROW_ROWS = 40, 24
"""From so many rows for each thread, the products of the vector units hide the reading of all
weights. Threads then share the rows, so that each is packed once, and stays with its core.
That pays sooner for a narrow product, which has less to multiply for each row that it packs."""

_ROWS_PER_PANEL, _MOST_PANELS = 30, 4
"""Each item reads its packed rows again, and so has a panel for so many of them."""

_FEWEST_ROWS, _MOST_ROWS, _FEWEST_COLUMNS, _MOST_COLUMNS = 128, 256, 128, 512


@frozen()
class ContractionKernel:
    """The kernel of a matmul or convolution. Each item is a block of the result."""

    product: Gemm
    grid: tuple[Size, ...]
    """The batch axes, then how many blocks of rows and of columns there are."""
    height: Size
    block_height: Size
    block_width: Size
    taken: Local | None = None
    """The number of the block of rows that the thread has packed."""

    def write(self, k: Code) -> None:
        height, width = value(k, self.height), value(k, self.product.width)
        tall, wide = value(k, self.block_height), value(k, self.block_width)
        grid, taken = values(k, self.grid), self.taken and self.taken.pointer(k)
        if taken:
            with k.when(~k.resumed()):
                taken.store(-1)
        for (*batch, down), first, end in k.lines(*k.items(), grid):
            down = k.const(0) if self.grid[-2] == 1 else down
            rows = down * tall, ((down + 1) * tall).min(height)
            block = self.product.block(k, batch, rows, (k.const(0), width))
            if taken:
                number = down + dot(
                    batch,
                    [math.prod(grid[n + 1 : -1], start=k.const(1)) for n in range(len(batch))],
                )
                with k.when(taken.load().ne(number)):
                    self.product.take_rows(k, block)
                taken.store(number)
            else:
                self.product.take_rows(k, block)
            for across in k.range(first, end):
                columns = across * wide, ((across + 1) * wide).min(width)
                self.product.multiply(k, replace(block, columns=columns))


def _block_size(blocking: Blocking, knobs: Knobs, batches: Dim) -> tuple[Dim, Dim]:
    """The rows and columns of a block. Each block of rows reads all the weights again."""
    tile, height, width = blocking.kernel, blocking.height, blocking.width
    size = tile.dtype.itemsize
    wanted = ceil_div(THREADS * knobs["items_per_thread"], batches)
    row_bytes = dims.hint(blocking.depth_slice) * blocking.problem.a.memory.dtype.itemsize
    tallest = max(min(ROWS_BYTES // row_bytes, _MOST_ROWS), tile.rows)
    as_tall_as_wide = max(4 * tile.rows, min(likely_width(width), tallest))
    down = maximum(ceil_div(height, tallest), minimum(wanted, height // as_tall_as_wide))
    if dims.hint(blocking.depth * blocking.taps * width) * size <= _SMALL_WEIGHTS:
        down = maximum(down, minimum(ceil_div(THREADS, batches), height // (8 * tile.rows)))
    block_height = round_up(ceil_div(height, down), tile.rows)
    panels = ceil_div(width, tile.columns)
    most_panels = maximum(SUMS_BYTES // (tile.columns * size) // block_height, 1)
    across = maximum(ceil_div(panels, most_panels), ceil_div(wanted, down))
    return block_height, ceil_div(panels, across) * tile.columns


def _packed_block_size(blocking: Blocking, knobs: Knobs, batches: Dim) -> tuple[Dim, Dim]:
    """Each block of rows fetches the weights again, and a block of columns may pack the rows."""
    (rows, columns), form = blocking.corner, blocking.kernel.row_format
    row_bytes = blocking.chunks(form.step) * form.size * form.dtype.itemsize
    widest = _MOST_COLUMNS if blocking.packs_slices == 0 else slicing.WIDE
    if blocking.packs_slices != 0:
        row_bytes = 4 * minimum(blocking.width, widest)
    tallest = minimum(maximum(knobs["rows_kb"] * 1024 // row_bytes, _FEWEST_ROWS), _MOST_ROWS)
    sharers = ceil_div(THREADS, batches)
    own = _OWN_NARROW_ROWS if likely_width(blocking.width) <= _MOST_COLUMNS else _OWN_ROWS
    by_rows = minimum(blocking.height // (sharers * own), int(bool(blocking.kernel.slice_kb)))
    together = maximum(sharers * by_rows, 1)
    down = ceil_div(blocking.height, tallest * together) * together
    tall = round_up(ceil_div(blocking.height, down), rows)
    down, panels = ceil_div(blocking.height, tall), ceil_div(blocking.width, columns)
    wanted = ceil_div((knobs["items_per_thread"] - by_rows) * THREADS, batches * down)
    if blocking.kernel.slice_kb:
        each = minimum(ceil_div(tall, _ROWS_PER_PANEL), _MOST_PANELS)
        wanted = maximum(wanted, blocking.packs_once * ceil_div(panels, each))
    across = maximum(ceil_div(panels, ceil_div(widest, columns)), wanted)
    return tall, ceil_div(panels, across) * columns


def _few_rows(blocking: Blocking, batches: Dim) -> tuple[Dim, Dim]:
    """The block of a tile that reads `b` in place, which is fastest in long stretches."""
    tile, width = blocking.kernel, blocking.width
    widest = max(tile.columns, _FEWEST_COLUMNS)
    across = maximum(
        ceil_div(width, widest), minimum(ceil_div(THREADS, batches), width // _FEWEST_COLUMNS)
    )
    return FEW_ROWS, round_up(ceil_div(width, across), tile.lanes)


def options(kind: type[MicroKernel], problem: Contraction, target: Target) -> Options:
    return {**slicing.options(kind, problem, target), **(_PACKED if kind.packs_rows else _IN_PLACE)}


def launch(
    engine: str, kind: type[MicroKernel], problem: Contraction, target: Target, knobs: Knobs
) -> Launch:
    blocking = Blocking.of(problem, target, kind, knobs)
    size = _packed_block_size if kind.packs_rows else _block_size
    usual = launch_blocks(engine, blocking, target, functools.partial(size, blocking, knobs))
    reader = in_place.for_few_rows(blocking) if kind is RegisterTile else None
    if reader and dims.bounds(blocking.height)[0] <= FEW_ROWS:
        whole = Blocking.whole(geometry(problem), reader.of(blocking, target, {}))
        few = launch_blocks(
            engine, whole, target, functools.partial(_few_rows, whole), usual.arguments
        )
        return with_alternative(usual, FEW_ROWS + 1 - blocking.height, few.template, few.items)
    kernel = usual.template
    assert isinstance(kernel, ContractionKernel)
    if not (product := kernel.product.streaming(usual.arguments, blocking)):
        return usual
    # For few rows, each item is one panel.
    panels = ceil_div(blocking.width, (tile := product.kernel).columns)
    grid = (*kernel.grid[:-2], 1, usual.arguments.size(panels))
    other = ContractionKernel(product, grid, kernel.height, FEW_ROWS, tile.columns, kernel.taken)
    items = dims.product(problem.body.shape[: problem.batch_rank]) * panels
    return with_alternative(usual, FEW_ROWS + 1 - blocking.height, other, items)


def launch_blocks(
    engine: str,
    blocking: Blocking,
    target: Target,
    block_size: Callable[[Dim], tuple[Dim, Dim]],
    args: Arguments | None = None,
) -> Launch:
    """`block_size` takes the size of the batch. An alternative adds to its launch's `args`."""
    args, problem = args or Arguments(), blocking.problem
    batch = merge_axes(problem.body.shape, blocking.batch_strides(), range(problem.batch_rank))
    tall, wide = block_size(dims.product(batch.sizes))
    grid = (*batch.sizes, ceil_div(blocking.height, tall), ceil_div(blocking.width, wide))
    kernel = ContractionKernel(
        Gemm.plan(args, target, blocking, batch, tall, wide),
        tuple(map(args.size, grid)),
        args.size(blocking.height),
        args.size(tall),
        args.size(wide),
        taken=args.local(1, I64) if blocking.kernel.packs_rows else None,
    )
    sizes = show((*batch.sizes, blocking.height, blocking.depth * blocking.taps, blocking.width))
    detail = (*sizes, f", {blocking}")
    # With few rows, reading the weights takes longer than multiplying them: a flop for a byte.
    stored = dims.product(batch.sizes) * blocking.depth * blocking.taps * blocking.width
    effort = (
        stored * problem.a.memory.dtype.itemsize
        if isinstance(problem.b, Access)
        else problem.b.nbytes
    )
    return Launch(engine, kernel, args, dims.product(grid), blocking.flops, detail, effort=effort)
