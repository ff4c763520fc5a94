"""The engine `attention`: a work-group takes one block of rows through scores, softmax and mix.

It takes any work on rows between the two products, which `flash_attention` does not. Local memory
cannot hold a block's scores for every length. So each group has a block's worth of global memory,
which stays in the cache, and a fixed number of groups take the blocks in turn.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxjit.compiler.kernels.gpu.gemm import tile_rules
from onnxjit.compiler.kernels.gpu.gemm.direct_tile import Direct
from onnxjit.compiler.kernels.gpu.gemm.operands import Gemm
from onnxjit.compiler.kernels.gpu.gemm.staged_tile import Pipelined
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling, Form, Tiling, WarpTiling
from onnxjit.compiler.kernels.gpu.row_reduction import Position, RowProgram, scans
from onnxjit.compiler.kernels.gpu.scores import Attention, with_scores_held
from onnxjit.compiler.kernels.gpu.teams import Team
from onnxjit.compiler.kernels.gpu.threads import formula_lanes
from onnxjit.compiler.kernels.gpu.workgroups import architecture_of, power_of_two, subgroup_of
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Axes,
    Launch,
    Size,
    Strided,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.problems import Contraction
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_GROUPS_PER_UNIT = 4


@frozen()
class AttentionKernel:
    scores: Direct | Pipelined
    softmax: RowProgram
    mix: Direct | Pipelined
    sizes: tuple[Size, Size, Size]
    """The rows, the keys, and the columns of the result."""
    held: tuple[tuple[str, Strided], ...]
    """The scores, by work-group and row.

    The softmax overwrites them, unless it changes their type.
    """
    grid: tuple[Size, ...]
    blocks: Size
    groups: Size

    def write(self, k: Code) -> None:
        tile, team = self.scores.tiling, self.softmax.team.size
        (height, keys, width), words = values(k, self.sizes), max(self.scores.words, self.mix.words)
        for block in k.range(k.group(), value(k, self.blocks), value(k, self.groups)):
            *batch, down = k.unravel(block, values(k, self.grid))
            top = down * tile.height
            for name, held in self.held:
                k.locate(name, held.at(k, [k.group(), 0 - top]))
            for left in k.range(0, keys, tile.width):
                self.scores.multiply(k, batch, top, left, words)
            self._barrier(k)
            for first in k.range(0, tile.height, tile.group // team):
                row, end = top + first + k.member() // team, height.min(top + tile.height)
                self.softmax.write(k, Position([*batch, row.min(end - 1)], row < end))
            self._barrier(k)
            for left in k.range(0, width, tile.width):
                self.mix.multiply(k, batch, top, left, words)
            self._barrier(k)

    def _barrier(self, k: Code) -> None:
        if self.scores.tiling.group > 1:
            k.barrier(everywhere=True)


def tilings(problem: Attention, traits: Traits, forms: Sequence[Form]) -> Mapping[str, AnyTiling]:
    *leading, height, width = problem.mix.body.shape
    sizes = tile_rules.Sizes(dims.product(leading), height, width)
    # Two products and a softmax in one kernel leave fewer registers for sums.
    every = [
        x
        for x in tile_rules.tilings(traits, forms[0], problem.scores.dtype, sizes)
        if x.height * x.width <= 32 * x.group or not isinstance(x, WarpTiling)
    ]
    return {str(x): x for x in tile_rules.ranked(traits, every, sizes, whole_rows=True)}


def launch(problem: Attention, traits: Traits, forms: Sequence[Form], tile: AnyTiling) -> Launch:
    args, shape = Arguments(), problem.scores.body.shape
    *leading, height, keys = shape
    pitch = dims.round_up(keys, 16)
    scores, softmax, mix = with_scores_held(args, problem, pitch)
    width = mix.body.shape[-1]
    parts = (
        batch_strides(scores, tile.width),
        [x.strides for x in softmax.operands],
        batch_strides(mix, tile.width),
    )
    batch = merge_axes(shape, [strides for part in parts for strides in part], range(len(leading)))
    remaining = iter(batch.strides)
    on_scores, on_softmax, on_mix = (tuple(next(remaining) for _ in part) for part in parts)

    grid = (*batch.sizes, dims.ceil_div(height, tile.height))
    groups = dims.minimum(dims.product(grid), _GROUPS_PER_UNIT * traits.units)
    block = tile.height * pitch
    args.size(height * pitch)  # only so that it is checked to fit the index type

    formula, team, lanes = softmax.formula, 1, 1
    if not scans(formula):
        team = power_of_two(max(tile.group // tile.height, min(tile.group, 8)))
        lanes = formula_lanes(traits, formula, keys, (x.strides[-1] for x in softmax.operands))
    operands = tuple(
        args.strided(access, (*outer, *access.strides[-2:]))
        for access, outer in zip(softmax.operands, on_softmax, strict=True)
    )
    architecture = architecture_of(traits)

    def product(part: Contraction, form: Form, axes: Axes) -> Direct | Pipelined:
        if isinstance(tile, Tiling) and not tile_rules.is_staged(traits):
            return Direct.plan(args, part, tile, axes)
        gemm = Gemm.plan(args, part, form, architecture, axes)
        return tile_rules.pipelined(traits, gemm, tile, stages=2)

    threads = Team(team, tile.group, subgroup_of(traits))
    kernel = AttentionKernel(
        scores=product(scores, forms[0], Axes(batch.sizes, on_scores)),
        softmax=RowProgram.plan(args, formula, operands, (keys,), threads, lanes),
        mix=product(mix, forms[1], Axes(batch.sizes, on_mix)),
        sizes=(args.size(height), args.size(keys), args.size(width)),
        held=tuple(
            (name, args.temporary(groups * block, x.dtype, (block, pitch)))
            for x, name in args.held.items()
        ),
        grid=tuple(map(args.size, grid)),
        blocks=args.size(dims.product(grid)),
        groups=args.size(groups),
    )
    detail = (*show(shape), " scores, depth ", scores.depth, f", tile {tile}")
    flops = 2 * dims.product(shape) * (scores.depth + width)
    return Launch("attention", kernel, args, groups, flops, detail, tile.group)
