"""The engine `few_rows`: up to four rows times constant weights, which are read once.

A work-group takes one panel. Its threads lie across the panel and down the depth, so that a small
product still fills the device, and they add their sums in a fixed order.
"""

from __future__ import annotations

from onnxjit.compiler.kernels.engine import Engine, Knobs, Options
from onnxjit.compiler.kernels.gpu.gemm.direct_tile import Direct, DirectTile
from onnxjit.compiler.kernels.gpu.gemm.panels import height_of
from onnxjit.compiler.kernels.gpu.gemm.tiling import Tiling
from onnxjit.compiler.kernels.gpu.teams import Team
from onnxjit.compiler.kernels.gpu.workgroups import group_size, lanes_of, subgroup_of
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, merge_axes, show, values
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_MOST_ROWS = 4
_THREADS_ACROSS = (16, 8, 4)


@frozen()
class FewRowsKernel:
    """All threads have the same rows, and those below one another take turns along the depth."""

    plan: Direct
    team: Team
    grid: tuple[Size, ...]
    """The batch axes, and then the panels."""

    def write(self, k: Code) -> None:
        *batch, panel = k.unravel(k.group(), values(k, self.grid))
        tiling, share = self.plan.tiling, self.team.member(k)
        tile = DirectTile(k, self.plan, batch, k.const(0), panel * tiling.width)
        rows = [k.const(row) for row in range(tiling.rows)]
        tile.add(rows, share, tiling.down)
        for row, (own,) in zip(rows, tile.product.sums, strict=True):
            total = self.team.reduce(k, own.get(), OPERATIONS["add"])
            with k.when(share.eq(0)):
                tile.finish(row, [total])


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
    tile = Tiling(group_size(traits) // across, across, dims.bounds(height)[1], 1, lanes)
    batch = merge_axes(shape, batch_strides(problem, tile.width), range(problem.batch_rank))
    grid = (*batch.sizes, dims.ceil_div(shape[-1], tile.width))
    team = Team(tile.down, tile.group, subgroup_of(traits), across)
    kernel = FewRowsKernel(
        Direct.plan(args, problem, tile, batch), team, tuple(map(args.size, grid))
    )
    sizes = show((*batch.sizes, height, problem.depth, shape[-1]))
    detail = (*sizes, f", {tile.width} columns and {tile.down} shares of the depth")
    flops = 2 * dims.product(shape) * problem.depth
    return Launch("few_rows", kernel, args, dims.product(grid), flops, detail, tile.group)


ENGINE = Engine("few_rows", _launch, _options, _objection)
