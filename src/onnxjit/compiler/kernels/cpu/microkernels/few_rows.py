"""The micro-kernels for very few rows, which stream each panel of weights once, from end to end.

Each reads the panels that a whole tile does, and adds in the same order. So it is a matmul's
alternative, and a row has the same bits in a batch of any size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxjit.compiler.dtypes import I16, I32, U8
from onnxjit.compiler.kernels.cpu.microkernels.base import (
    MicroKernel,
    Prefetch,
    Tile,
    Use,
    heights_up_to,
)
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS, Geometry, geometry
from onnxjit.compiler.kernels.cpu.microkernels.scaled.shorts import ShortTile
from onnxjit.compiler.kernels.cpu.microkernels.tiles import RegisterTile
from onnxjit.compiler.kernels.engine import Knobs, likely_best
from onnxjit.compiler.kernels.launch import divides
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_AHEAD_BYTES, _SPACING = 4096, 256
"""A few lines of the next page set the hardware's prefetcher going. Asking for every line makes
weights that are in a cache 15% slower, and four rows 30% slower from memory."""

_PACE, _FEWEST_PACED = 7, 1 << 18
"""With one instruction for each vector of weights, a core's loads run ahead of its prefetcher, and
memory is 15% slower on Zen 4. So where the weights are too many for a cache, idle products fill up
the instructions of a low tile."""

_HEIGHTS = (1, 2, FEW_ROWS)


def streaming(tile: MicroKernel, shape: Geometry) -> MicroKernel | None:
    """The one that reads this tile's panels, if there is one."""
    if shape.problem.windows or isinstance(shape.problem.b, Access):
        return None
    return (StreamingShorts if isinstance(tile, ShortTile) else StreamingTile).beside(tile, shape)


class StreamingTile(RegisterTile):
    prefix, uses, slice_kb, fuses_epilogue = "joined_", Use.PROJECTIONS, (), False

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        if fault := _objection(shape := geometry(problem)):
            return fault
        tile = RegisterTile.of(shape, target, likely_best(RegisterTile.options(shape, target)))
        return "" if StreamingTile.beside(tile, shape) else "the tile does not stream its panels"

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> RegisterTile:
        tile = cls.beside(RegisterTile.of(shape, target, knobs), shape)
        assert tile
        return tile

    @staticmethod
    def beside(tile: MicroKernel, shape: Geometry) -> StreamingTile | None:
        """The one that reads this tile's panels, if it can, and has the registers for the rows."""
        problem, most = shape.problem, dims.bounds(shape.height)[1]
        if type(tile) is not RegisterTile:
            return None
        rows = heights_up_to(most, _HEIGHTS[tile.in_pairs :])[-1]
        whole = not tile.codes or divides(tile.codes.block, problem.depth)
        fits = whole and tile.spread == 1 and tile.rows >= rows
        low = StreamingTile(**vars(replace(tile, rows=rows)))
        return replace(low, ragged=not divides(low.round, shape.depth)) if fits else None

    @property
    def expansion(self) -> None:
        return None

    def lower(self, finely: bool) -> Sequence[int]:
        return _HEIGHTS[self.in_pairs :]

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch:
        return _ahead_in(k, panel, self.round_bytes)

    def accumulate(self, k: Code, tile: Tile) -> None:
        if not (codes := self.codes):
            super().accumulate(k, tile)
            return
        # The weights are multiplied as they are decoded, in registers.
        # In one loop for all vectors, LLVM would keep every element of every row, and spill them.
        together = self.vectors if len(tile.rows) < FEW_ROWS else 1
        for first in k.range(0, tile.panel.depth, codes.block):
            codes.prefetch(block := tile.panel.start + first // codes.block * codes.size)
            for start in range(0, self.vectors, together):
                for line in k.range(0, codes.words):
                    lefts = [row + (first + line * (32 // codes.bits)) for row in tile.rows]
                    for vector in range(start, start + together):
                        sums = [own[vector] for own in tile.sums]
                        codes.add_products(block, line, vector * codes.lanes, lefts, sums)


@frozen()
class StreamingShorts(ShortTile):
    prefix, uses, slice_kb, fuses_epilogue = "joined_int16_", Use.PROJECTIONS, (), False

    is_paced: bool = False

    @staticmethod
    def objection(problem: Contraction, target: Target) -> str:
        return _objection(geometry(problem)) or ShortTile.objection(problem, target)

    @classmethod
    def of(cls, shape: Geometry, target: Target, knobs: Knobs) -> StreamingShorts:
        return cls.beside(ShortTile.of(shape, target, knobs), shape)

    @classmethod
    def beside(cls, tile: MicroKernel, shape: Geometry) -> StreamingShorts:
        rows = heights_up_to(dims.bounds(shape.height)[1], _HEIGHTS)[-1]
        is_paced = dims.likely(shape.depth * shape.width) >= _FEWEST_PACED
        return cls(**{**vars(tile), "rows": rows}, is_paced=is_paced)

    @property
    def thin(self) -> None:
        return None

    def lower(self, finely: bool) -> Sequence[int]:
        return _HEIGHTS

    def prefetcher(self, k: Code, panel: Value, upcoming: Value, tiles: Value) -> Prefetch:
        return _ahead_in(k, panel, self.panel_format.size // self.rounds)

    def _after_line(self, line: Sequence[Value], rows: int) -> None:
        for x in line if self.is_paced else ():
            for _ in range(_PACE - 2 * rows):
                (words := x.bits(I32).pinned()).dot(words, x, I16).pinned()


def _objection(shape: Geometry) -> str:
    problem = shape.problem
    if problem.windows or problem.batch_rank or isinstance(problem.b, Access):
        return "it takes one matrix of constant weights"
    return f"it takes at most {FEW_ROWS} rows" * (dims.bounds(shape.height)[1] > FEW_ROWS)


def _ahead_in(k: Code, panel: Value, size: int) -> Prefetch:
    """Stays ahead in the panel itself, of which a round reads so many bytes."""
    reach = max(size // _SPACING, 1) * _SPACING
    return Prefetch(k.var(panel.pointer(U8) + _AHEAD_BYTES), k.const(size), reach, _SPACING)
