"""The engine `half_attention`, whose products round both operands to bfloat16 as they pack them.

Neither operand is a constant, and the scores never leave the kernel, so no producer can do that.
"""

from __future__ import annotations

import functools
from contextlib import nullcontext
from dataclasses import replace

from onnxjit.compiler.dtypes import BF16, F32, U16, U32
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.chains import attention
from onnxjit.compiler.kernels.cpu.gemm import panels, tiles
from onnxjit.compiler.kernels.cpu.gemm.blocking import Geometry
from onnxjit.compiler.kernels.cpu.gemm.product import Block, Product
from onnxjit.compiler.kernels.cpu.gemm.tiles import RegisterTile
from onnxjit.compiler.kernels.engine import Engine
from onnxjit.compiler.kernels.launch import Arguments, Axes, Local, Size, value, values
from onnxjit.compiler.kernels.windows import rows_and_depth
from onnxjit.compiler.language.code import Code, dot
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Attention, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, round_up

_CHUNK = 32
"""The depth that is packed at a time. The last chunk is filled up with zeros."""

_FEWEST_ROWS, _SHALLOWEST = 16, 16
"""With less than this, packing takes longer than the products."""


@frozen()
class RoundedBlocking(Geometry):
    tile: RegisterTile

    stops_at_reach = True

    @staticmethod
    def of(problem: Contraction, target: Target) -> RoundedBlocking:
        shape = Geometry(problem, *rows_and_depth(problem))
        found = tiles.best_tiles(target, BF16, BF16, (shape.height, shape.depth, shape.width))
        return RoundedBlocking(**vars(shape), tile=next(iter(found.values())))

    @property
    def corner(self) -> tuple[int, int]:
        return self.tile.rows, self.tile.columns

    def __str__(self) -> str:
        return f"tile {self.tile}, bfloat16 products"


@frozen()
class RoundingGemm(Product):
    tile: RegisterTile
    padded_depth: Size
    packed_rows: Local
    packed_columns: Local
    """They are `[panels, pairs of depth, columns, 2]`."""
    staged: Local
    """One chunk of one panel, as float32."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        blocking: RoundedBlocking,
        batch: Axes,
        height: Dim,
        width: Dim,
        keeps: Dim,
    ) -> RoundingGemm:
        depth = round_up(blocking.depth, _CHUNK)
        return RoundingGemm(
            **vars(Product.plan_common(args, target, blocking, batch, height, width, keeps=1)),
            tile=blocking.tile,
            padded_depth=args.size(depth),
            packed_rows=args.local((height + blocking.tile.rows) * depth, U16),
            packed_columns=args.local(width * depth, U16),
            staged=args.local(_CHUNK * blocking.tile.columns, F32),
        )

    def write(self, k: Code, block: Block) -> None:
        tile, (top, bottom), pitch = self.tile, block.rows, value(k, self.padded_depth)
        reach, left = block.reach or value(k, self.depth), self.packed_rows.pointer(k)
        self.table.fill(k, block.a, top, bottom, None)
        for row in k.range(0, bottom - top):
            source = self.table.rows(k, k.const(0), row, 1)[0].pointer(F32)
            for start in k.range(0, reach, _CHUNK):
                x = (source + start).load(Span(_CHUNK, reach - start))
                (left + (row * pitch + start)).store(panels.in_bfloat16(x))
        depth = (reach + (tile.round - 1)) // tile.round * tile.round
        for column in k.range(*block.columns, tile.columns):
            panel = self.packed_columns.pointer(k) + column * pitch
            with k.when(~block.packed) if block.packed else nullcontext():
                self._pack_panel(k, block, column, panel, reach)
            for row, height in tile.cover(k, top, bottom):
                rows = [left + (row - top + n) * pitch for n in range(height)]
                tiles.accumulate(k, tile, sums := tile.zeros(k, height), rows, panel, depth)
                self.store_sums(k, block, row, column, sums)
        self.finish_rows(k, block)

    def _pack_panel(self, k: Code, block: Block, column: Value, panel: Value, reach: Value) -> None:
        strides, staged = values(k, self.b.strides[-2:]), self.staged.pointer(k)
        plain = replace(self.tile, weights=F32, left=F32, group=1)
        columns, span = plain.columns, Span(plain.lanes)
        for start in k.range(0, reach, _CHUNK):
            source, count = block.b + dot((start, column), strides), (reach - start).min(_CHUNK)
            panels.pack_panel(k, plain, staged, source, strides, count, block.columns[1] - column)
            for at in k.range(count * columns, _CHUNK * columns, plain.lanes):
                (staged + at).store(0, span)
            for line in k.range(0, _CHUNK, 2):
                for first in range(0, columns, plain.lanes):
                    lines = (staged + ((line + n) * columns + first) for n in (0, 1))
                    even, odd = (panels.in_bfloat16(x.load(span)).to(U32) for x in lines)
                    to = panel + ((start + line) * columns + 2 * first)
                    to.pointer(U32).store(even | odd << 16)


def _objection(problem: Attention, target: Target) -> str:
    if {problem.scores.a.memory.dtype, problem.mix.a.memory.dtype} != {F32}:
        return "it takes float32"
    if Format.BFLOAT16 not in problem.scores.formats:
        return "the precision does not allow bfloat16"
    return "" if target.multiplies_bfloat16 else "the processor has no bfloat16 products"


def _pays(problem: Attention, target: Target) -> bool:
    rows, depth = problem.scores.body.shape[-2], problem.scores.depth
    return dims.hint(rows) >= _FEWEST_ROWS and dims.hint(depth) >= _SHALLOWEST


ENGINE = Engine(
    "half_attention",
    functools.partial(attention.launch, "half_attention", RoundedBlocking.of, RoundingGemm.plan),
    attention.options,
    _objection,
    _pays,
)
