"""The engine `few_rows`: up to four rows times constant weights, which are read once.

A work-group takes one panel. Its threads lie across the panel and down the depth, so that a small
product still fills the device, and they add their sums in a fixed order.
"""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.gpu.gemm import Gemm
from onnxjit.compiler.kernels.gpu.panels import height_of
from onnxjit.compiler.kernels.gpu.thread_tile import ThreadTile
from onnxjit.compiler.kernels.gpu.tiling import Tiling
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, merge_axes, show, values
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.kernels.workgroups import group_size, lanes_of
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import Span
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.devices.base import Traits
from onnxjit.plan import dims

_MOST_ROWS = 4
_THREADS_ACROSS = (16, 8, 4)


class _SplitTile(ThreadTile):
    """All threads have the same rows, and those below one another take turns along the depth."""

    def write(self) -> None:
        k, tiling, (column,) = self.k, self.tiling, self.columns
        share, span = k.member() // tiling.across, Span(tiling.lanes, aligned=True)
        for b, lines in self.taps([k.const(row) for row in range(tiling.rows)]):
            for i in k.range(share, self.depth, tiling.down):
                right = self.widened(self.right(b + i * self.down, column))
                self.add([self.widened((a + i).load()) for a, _ in lines], [right])
        mine = k.shared("sums", tiling.group * tiling.lanes, self.dtype) + k.member() * tiling.lanes
        for row, (total,) in enumerate(self.sums):
            mine.store(total.get(), span)
            half = tiling.down
            while half := half // 2:
                k.barrier()
                with k.when(share < half):
                    other = (mine + half * tiling.width).load(span)
                    mine.store(OPERATIONS["add"](mine.load(span), other), span)
            with k.when(share.eq(0)):
                self.finish(k.const(row), [(column, mine.load(span))])
            k.barrier()


@dataclass(frozen=True)
class FewRowsKernel:
    product: Gemm
    grid: tuple[Size, ...]
    """The batch axes, and then the panels."""

    def write(self, k: Code) -> None:
        *batch, panel = k.unravel(k.group(), values(k, self.grid))
        _SplitTile(k, self.product, batch, k.const(0), panel * self.product.tiling.width).write()


def _objection(problem: Contraction, traits: Traits) -> str:
    if problem.windows or isinstance(problem.b, Access):
        return "it takes a matmul with constant weights"
    if dims.bounds(height_of(problem))[1] > _MOST_ROWS:
        return f"it takes at most {_MOST_ROWS} rows"
    return "" if group_size(traits) >= 32 else "this device's work-groups are too small"


def _options(problem: Contraction, traits: Traits) -> Options:
    """The widest panels that give every compute unit some go first."""
    width = dims.hint(problem.body.shape[-1]) // lanes_of(
        traits, problem.dtype, problem.body.shape[-1]
    )
    shortfall = {n: max(2 * traits.units - width // n, 0) for n in _THREADS_ACROSS}
    return {"threads_across": sorted(_THREADS_ACROSS, key=shortfall.__getitem__)}


def _launch(problem: Contraction, traits: Traits, knobs: Knobs) -> Launch:
    args, shape, across = Arguments(), problem.body.shape, knobs["threads_across"]
    height, lanes = height_of(problem), lanes_of(traits, problem.dtype, shape[-1])
    tile = Tiling(group_size(traits) // across, across, dims.bounds(height)[1], 1, lanes, 0)
    batch = merge_axes(shape, batch_strides(problem, tile.width), range(problem.batch_rank))
    grid = (*batch.sizes, dims.ceil_div(shape[-1], tile.width))
    kernel = FewRowsKernel(Gemm.plan(args, tile, problem, batch), tuple(map(args.size, grid)))
    sizes = show((*batch.sizes, height, problem.depth, shape[-1]))
    detail = (*sizes, f", {tile.width} columns and {tile.down} shares of the depth")
    flops = 2 * dims.product(shape) * problem.depth
    return Launch("few_rows", kernel, args, dims.product(grid), flops, detail, tile.group)


ENGINE = Engine("few_rows", _launch, _options, _objection)
