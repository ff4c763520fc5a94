"""The knobs of a direct contraction on the CPU: its tile, its weights' type and its slices."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxjit.compiler.kernels.cpu.panels import exact_types
from onnxjit.compiler.kernels.cpu.tiles import Tile, best_tiles
from onnxjit.compiler.kernels.engine import Knobs, Options, likely_best
from onnxjit.compiler.kernels.windows import Slide, rows_and_depth
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

_SLICE_KB = (24, 12, 48, 96, 192)
"""How much of a panel the tiles work through at a time. 24 KB is most of a first-level cache."""

_STREAMED_KB = (1024, 1 << 20, 0)
"""Rows that take so much memory likely come from afar, and are prefetched. A tile reads too little
of each for the processor to see it coming. Attention's rows lie far apart at any size."""


def options(problem: Contraction, target: Target) -> Options:
    b = problem.b
    types = [problem.dtype] if isinstance(b, Access) or problem.scaling else exact_types(b, target)
    return {
        "tile": tuple(_tiles(problem, target, types[0])),
        "weights": tuple(dtype.name for dtype in types),
        "slice_kb": _SLICE_KB,
        "streamed_kb": _STREAMED_KB if not isinstance(b, Access) else _STREAMED_KB[::-1],
    }


def _tiles(problem: Contraction, target: Target, weights: DType) -> dict[str, Tile]:
    rows, run = rows_and_depth(problem)
    height, taps = dims.product(x.positions for x in rows), math.prod(x.taps for x in rows)
    packed = 1 if isinstance(problem.b, Access) or problem.scaling else dims.static(run)
    shape = height, run * taps, problem.body.shape[-1]
    return best_tiles(target, problem.a.memory.dtype, weights, shape, packed)


@dataclass(frozen=True)
class Geometry:
    """A contraction as taps, each a contiguous run of `depth`, and how they are sliced."""

    problem: Contraction
    tile: Tile
    rows: tuple[Slide, ...]
    depth: Dim
    depth_slice: int
    tap_slice: int
    streamed_kb: int

    @staticmethod
    def of(problem: Contraction, target: Target, knobs: Knobs | None = None) -> Geometry:
        knobs = knobs or likely_best(options(problem, target))
        tile = _tiles(problem, target, np.dtype(knobs["weights"]))[knobs["tile"]]
        rows, depth = rows_and_depth(problem)
        size = (tile.dtype if tile.dtype.kind == "f" else tile.weights).itemsize
        most = knobs["slice_kb"] * 1024 // (tile.columns * size)
        depth_slice, tap_slice = most // tile.round * tile.round, 1
        if isinstance(depth, int):
            taps = math.prod(slide.taps for slide in rows)
            unit = problem.scaling.block if problem.scaling else tile.round
            depth_slice = dims.static(dims.round_up(_evenly(depth, most), unit))
            tap_slice = _evenly(taps, max(most // depth, 1))
        return Geometry(problem, tile, rows, depth, depth_slice, tap_slice, knobs["streamed_kb"])

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.rows)

    @property
    def height(self) -> Dim:
        return dims.product(slide.positions for slide in self.rows)

    @property
    def width(self) -> Dim:
        return self.problem.body.shape[-1]

    @property
    def lead(self) -> Dim:
        """From a tile's rows to those of the next but one, or 0 where they need no prefetch."""
        last, size = self.rows[-1], self.problem.a.memory.dtype.itemsize
        streamed = self.height * self.depth * size // max(self.streamed_kb * 1024, 1)
        return 2 * self.tile.rows * last.stride * last.step * dims.minimum(streamed, 1)

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.problem.body.shape) * self.depth * self.taps


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))
