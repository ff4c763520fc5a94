"""The engine `attention`: scores, softmax and mix for one block of rows, in scratch memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxjit.compiler.kernels.cpu.gemm.block import Gemm
from onnxjit.compiler.kernels.cpu.gemm.blocking import Blocking
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel
from onnxjit.compiler.kernels.cpu.row_program import RowProgram
from onnxjit.compiler.kernels.engine import Knobs, Options
from onnxjit.compiler.kernels.launch import (
    CACHE_LINE,
    Arguments,
    Axes,
    Launch,
    Local,
    Size,
    Strided,
    merge_axes,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.scores import SCORES, with_scores_held
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Attention
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import ceil_div, maximum, minimum, round_up
from onnxjit.plan.records import THREADS

_SCORES_KB = (192, 32, 512)
"""A block's scores should stay in the second-level cache."""

_FEWEST_ROWS = 48
"""Each block reads all keys and values, which takes this many rows to pay for."""

_CAUSAL_ROWS = 66
"""A block computes the masked scores beside its own rows, so under a causal mask it is low."""

_KEYS_PER_ROUND = 64

_MOST_KEPT_BYTES = 8 << 20
"""Up to this size, a thread packs a head's keys and values once, if it has four blocks or more."""


@frozen()
class AttentionKernel:
    """The attention kernel. Each item is a block of query rows of one head."""

    scores: Gemm
    softmax: RowProgram
    softmax_operands: tuple[Strided, ...]
    mix: Gemm
    held: Local
    """The block's scores, which the softmax overwrites."""
    pitch: Size
    grid: tuple[Size, ...]
    height: Size
    block_height: Size
    horizon: Size | None
    """Under a causal mask, the last key that the first row sees."""

    def write(self, k: Code) -> None:
        height, tall, keys = values(k, (self.height, self.block_height, self.scores.width))
        strides = [values(k, operand.strides[-1:]) for operand in self.softmax_operands]
        (first, end), grid = k.items(), values(k, self.grid)
        packed_keys, places = k.var(0), [k.var(0), k.var(0)]
        for item in k.range(first, end):
            *batch, down = k.unravel(item, grid)
            # The last rows see the most keys, so they go first and pack for the others.
            down = grid[-1] - 1 - down
            onward = k.unravel((item + 1).min(end - 1), grid)[:-1]
            rows = down * tall, ((down + 1) * tall).min(height)
            seen = (
                keys if self.horizon is None else self._seen(value(k, self.horizon) + rows[1], keys)
            )
            packed = value(k, self.scores.keeps).eq(1) & (seen <= packed_keys.get())
            for place, product in zip(places, (self.scores, self.mix), strict=True):
                packed &= place.get().eq(address := product.b.at(k, batch).address())
                place.set(address)
            packed_keys.set(packed.select(packed_keys.get(), seen))
            k.locate(SCORES, self.held.pointer(k) + (0 - rows[0] * value(k, self.pitch)))
            self.scores.write(k, self.scores.block(k, batch, rows, (k.const(0), seen), packed))
            for row in k.range(*rows):
                starts = [operand.at(k, [*batch, row]) for operand in self.softmax_operands]
                self._prefetch(k, onward, row)
                self.softmax.write(k, starts, [seen], strides)
            block = self.mix.block(k, batch, rows, (k.const(0), value(k, self.mix.width)), packed)
            self.mix.write(k, dataclasses.replace(block, reach=seen))

    def _seen(self, reach: Value, keys: Value) -> Value:
        """The keys that a block needs. Whole rounds of the softmax keep the order of its sums."""
        return ((reach.max(1) + (_KEYS_PER_ROUND - 1)) // _KEYS_PER_ROUND * _KEYS_PER_ROUND).min(
            keys
        )

    def _prefetch(self, k: Code, batch: Sequence[Value], row: Value) -> None:
        """Prefetches a row of the next item's queries, keys and values, while the softmax
        computes."""
        scores, mix = self.scores, self.mix
        lines = [(scores.a, scores.table.axes[-1].stride, scores.depth)]
        lines += [(scores.b, scores.b.strides[-1], scores.depth)] * (scores.b.strides[-2] == 1)
        lines += [(mix.b, mix.b.strides[-2], mix.width)] * (mix.b.strides[-1] == 1)
        for operand, stride, length in lines:
            start = operand.at(k, batch) + row * value(k, stride)
            for offset in k.range(0, value(k, length), CACHE_LINE // operand.dtype.itemsize):
                (start + offset).prefetch()


def options(kind: type[MicroKernel], problem: Attention, target: Target) -> Options:
    return {"scores_kb": _SCORES_KB}


def launch(
    engine: str,
    kind: type[MicroKernel],
    problem: Attention,
    target: Target,
    knobs: Knobs,
) -> Launch:
    args, shape = Arguments(), problem.scores.body.shape
    rank, keys, dtype = len(shape) - 2, shape[-1], problem.scores.a.memory.dtype
    pitch = round_up(keys, 32) + 16  # never a power of two, which would crowd a few cache sets
    scores, softmax, mix = with_scores_held(args, problem, pitch)
    first, second = (Blocking.of(part, target, kind) for part in (scores, mix))
    parts = (
        first.batch_strides(),
        [x.strides for x in softmax.operands],
        second.batch_strides(),
    )
    batch = merge_axes(shape, [strides for part in parts for strides in part], range(rank))
    remaining = iter(batch.strides)
    on_scores, on_softmax, on_mix = (tuple(next(remaining) for _ in part) for part in parts)

    height, horizon = shape[-2], problem.mix.horizon
    tallest = maximum(knobs["scores_kb"] * 1024 // dtype.itemsize // pitch, _FEWEST_ROWS)
    tallest = tallest if horizon is None else minimum(tallest, _CAUSAL_ROWS)
    wanted = minimum(ceil_div(4 * THREADS, dims.product(batch.sizes)), height // _FEWEST_ROWS)
    tall = round_up(ceil_div(height, maximum(ceil_div(height, tallest), wanted)), first.corner[0])
    grid = (*batch.sizes, ceil_div(height, tall))
    panels = keys * (first.depth + second.width) * dtype.itemsize
    sharing = dims.product(shape[problem.scores.batch_rank : -2])
    keeps = minimum(grid[-1] * sharing // 4, minimum(_MOST_KEPT_BYTES // panels, 1))

    def product(blocking: Blocking, strides: tuple[dims.Shape, ...]) -> Gemm:
        high, wide = map(round_up, (tall, blocking.width), blocking.corner)
        return Gemm.plan(args, target, blocking, Axes(batch.sizes, strides), high, wide, keeps)

    along = [access.strides[-1:] for access in softmax.operands]
    kernel = AttentionKernel(
        scores=product(first, on_scores),
        softmax=RowProgram.plan(args, target, softmax.formula, (keys,), along),
        softmax_operands=tuple(
            args.strided(access, (*outer, *access.strides[-2:]))
            for access, outer in zip(softmax.operands, on_softmax, strict=True)
        ),
        mix=product(second, on_mix),
        held=args.local(tall * pitch, dtype),
        pitch=args.size(pitch),
        grid=tuple(map(args.size, grid)),
        height=args.size(height),
        block_height=args.size(tall),
        horizon=None if horizon is None else args.size(horizon),
    )
    detail = (*show(shape), " scores, depth ", first.depth, f", {first}")
    return Launch(engine, kernel, args, dims.product(grid), first.flops + second.flops, detail)
