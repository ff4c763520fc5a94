"""The knobs of a direct contraction on the CPU: its tile, its weights' type and its slices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

import numpy as np

from onnxjit.compiler.dtypes import BF16
from onnxjit.compiler.kernels.cpu.gemm.panels import exact_types
from onnxjit.compiler.kernels.cpu.gemm.tiles import RegisterTile, best_tiles
from onnxjit.compiler.kernels.engine import Knobs, Options, likely_best
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.kernels.windows import WindowAxis, rows_and_depth
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import DType

FEW_ROWS = 4
"""Up to so many rows, a matmul streams its weights and has no use for a tile."""

_SLICE_KB = (24, 12, 48, 96, 192)
"""How much of a panel the tiles work through at a time. 24 KB is most of a first-level cache."""

_STREAMED_KB = (1024, 1 << 20, 0)
"""The size of the rows from which they are prefetched, since they then likely miss the cache.

A tile reads too little of each row for the hardware prefetcher. Attention's rows lie far apart at
any size.
"""


def options(problem: Contraction, target: Target) -> Options:
    b = problem.b
    types = [problem.dtype] if isinstance(b, Access) or problem.scaling else exact_types(b, target)
    return {
        "tile": tuple(_tiles(problem, target, types[0])),
        "weights": tuple(dtype.name for dtype in types),
        "slice_kb": _SLICE_KB,
        "streamed_kb": _STREAMED_KB if not isinstance(b, Access) else _STREAMED_KB[::-1],
    }


def _tiles(problem: Contraction, target: Target, weights: DType) -> Mapping[str, RegisterTile]:
    rows, run = rows_and_depth(problem)
    height, taps = dims.product(x.positions for x in rows), math.prod(x.taps for x in rows)
    if not problem.windows and dims.bounds(height)[1] <= FEW_ROWS:
        height = dims.symbol("rows")  # so that a plan for one token shares the panels of a prompt
    packed = 1 if isinstance(problem.b, Access) or problem.scaling else dims.static(run)
    shape = height, run * taps, problem.body.shape[-1]
    return best_tiles(target, problem.a.memory.dtype, weights, shape, packed)


@frozen()
class Geometry:
    """A contraction as taps of `depth` contiguous elements each."""

    problem: Contraction
    rows: tuple[WindowAxis, ...]
    depth: Dim

    stops_at_reach: ClassVar[bool] = False
    """Whether its product can leave out the depth past a block's `reach`."""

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
    def flops(self) -> Dim:
        return 2 * dims.product(self.problem.body.shape) * self.depth * self.taps

    @property
    def corner(self) -> tuple[int, int]:
        """The rows and columns that are computed at once."""
        return 1, 1

    def __str__(self) -> str:
        return "a row at a time"

    @property
    def weights_size(self) -> Dim:
        """The size of one batch's packed weights, or 0 if they are in plain panels."""
        return 0

    def batch_strides(self) -> list[Shape]:
        return batch_strides(self.problem, self.corner[1], self.weights_size)


@frozen()
class Blocking(Geometry):
    """A contraction on the vector units, and how it is cut into slices."""

    tile: RegisterTile
    depth_slice: int
    tap_slice: int
    streamed_kb: int

    stops_at_reach = True

    @staticmethod
    def of(problem: Contraction, target: Target, knobs: Knobs | None = None) -> Blocking:
        knobs = knobs or likely_best(options(problem, target))
        tile = _tiles(problem, target, np.dtype(knobs["weights"]))[knobs["tile"]]
        rows, depth = rows_and_depth(problem)
        size = (tile.dtype if tile.left == tile.dtype else tile.weights).itemsize
        most = knobs["slice_kb"] * 1024 // (tile.columns * size)
        depth_slice, tap_slice = most // tile.round * tile.round, 1
        if isinstance(depth, int):
            taps = math.prod(slide.taps for slide in rows)
            unit = problem.scaling.block if problem.scaling else tile.round
            depth_slice = dims.static(dims.round_up(_evenly(depth, most), unit))
            tap_slice = _evenly(taps, max(most // depth, 1))
        return Blocking(problem, rows, depth, tile, depth_slice, tap_slice, knobs["streamed_kb"])

    @property
    def prefetch_distance(self) -> Dim:
        """The prefetch distance to the rows of the tile after the next, or 0 where none is
        needed."""
        last, size = self.rows[-1], self.problem.a.memory.dtype.itemsize
        streamed = self.height * self.depth * size // max(self.streamed_kb * 1024, 1)
        return 2 * self.tile.rows * last.stride * last.step * dims.minimum(streamed, 1)

    @property
    def corner(self) -> tuple[int, int]:
        return self.tile.rows, self.tile.columns

    def __str__(self) -> str:
        tile, scaling = self.tile, self.problem.scaling
        stored = f", {tile.weights} weights" * (tile.weights != tile.dtype)
        stored = ", bfloat16 products" if tile.left == BF16 else stored
        return f"tile {tile}{stored}" + (f", {scaling.bits}-bit weights" if scaling else "")


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))
