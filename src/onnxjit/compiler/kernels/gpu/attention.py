"""The engine `attention`: a work-group takes one block of rows through scores, softmax and mix.

Local memory cannot hold a block's scores for every length. So each group has a block's worth of
global memory, which stays in the cache, and a fixed number of groups take the blocks in turn.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxjit.compiler.kernels.gpu import tiling, warps
from onnxjit.compiler.kernels.gpu.contraction import multiply
from onnxjit.compiler.kernels.gpu.gemm import AnyTiling, Gemm
from onnxjit.compiler.kernels.gpu.row_reduction import Team, TeamMember, scans
from onnxjit.compiler.kernels.gpu.threads import formula_lanes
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
from onnxjit.compiler.kernels.scores import with_scores_held
from onnxjit.compiler.kernels.workgroups import power_of_two
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.problems import Access, Attention, Buffer
from onnxjit.devices.base import Traits
from onnxjit.plan import dims

_GROUPS_PER_UNIT = 4


@dataclass(frozen=True)
class AttentionKernel:
    scores: Gemm
    softmax: Team
    mix: Gemm
    held: tuple[tuple[str, Strided], ...]
    """The scores, by work-group and row.

    The softmax overwrites them, unless it changes their type.
    """
    grid: tuple[Size, ...]
    blocks: Size
    groups: Size

    def write(self, k: Code) -> None:
        tile, team, height = self.scores.tiling, self.softmax.size, value(k, self.scores.height)
        for block in k.range(k.group(), value(k, self.blocks), value(k, self.groups)):
            *batch, down = k.unravel(block, values(k, self.grid))
            top = down * tile.height
            for name, held in self.held:
                k.locate(name, held.at(k, [k.group(), 0 - top]))
            for left in k.range(0, value(k, self.scores.width), tile.width):
                multiply(k, self.scores, batch, top, left)
            self._barrier(k)
            for first in k.range(0, tile.height, tile.group // team):
                row, end = top + first + k.member() // team, height.min(top + tile.height)
                thread = TeamMember(k.member() % team, 1, row < end)
                self.softmax.write(k, [*batch, row.min(end - 1)], thread)
            self._barrier(k)
            for left in k.range(0, value(k, self.mix.width), tile.width):
                multiply(k, self.mix, batch, top, left)
            self._barrier(k)

    def _barrier(self, k: Code) -> None:
        if self.scores.tiling.group > 1:
            k.barrier(everywhere=True)


def tilings(problem: Attention, traits: Traits, tensor: bool) -> Mapping[str, AnyTiling]:
    *leading, height, width = problem.mix.body.shape
    sizes = dims.product(leading), height, width
    if tensor:
        return tiling.named(warps.ranked(traits, *sizes, whole_rows=True))
    return tiling.named(tiling.ranked(traits, problem.scores.dtype, *sizes, whole_rows=True))


def launch(problem: Attention, traits: Traits, tile: AnyTiling) -> Launch:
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
    held = {name: Buffer(x.dtype, groups * tile.height * pitch) for x, name in args.held.items()}
    args.temporaries.update(held.values())
    args.size(height * pitch)  # only so that it is checked to fit the index type

    formula, team, lanes = softmax.formula, 1, 1
    if not scans(formula):
        team = power_of_two(max(tile.group // tile.height, min(tile.group, 8)))
        lanes = formula_lanes(traits, formula, keys, (x.strides[-1] for x in softmax.operands))
    operands = tuple(
        args.strided(access, (*outer, *access.strides[-2:]))
        for access, outer in zip(softmax.operands, on_softmax, strict=True)
    )
    kernel = AttentionKernel(
        scores=Gemm.plan(args, tile, scores, Axes(batch.sizes, on_scores)),
        softmax=Team.plan(args, formula, operands, (keys,), team, tile.group, lanes),
        mix=Gemm.plan(args, tile, mix, Axes(batch.sizes, on_mix)),
        held=tuple(
            (name, args.strided(Access(x, 0, ()), (tile.height * pitch, pitch)))
            for name, x in held.items()
        ),
        grid=tuple(map(args.size, grid)),
        blocks=args.size(dims.product(grid)),
        groups=args.size(groups),
    )
    detail = (*show(shape), " scores, depth ", scores.depth, f", tile {tile}")
    flops = 2 * dims.product(shape) * (scores.depth + width)
    return Launch("attention", kernel, args, groups, flops, detail, tile.group)
