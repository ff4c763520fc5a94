"""How a contraction is multiplied on tiles, what that costs, and the layout of its weights."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import BF16, F32, I8, U8, U16
from onnxjit.compiler.formats import Format
from onnxjit.compiler.kernels.cpu.amx.unit import ROW_BYTES, TILE_BYTES, TILE_ROWS
from onnxjit.compiler.kernels.cpu.gemm.blocking import Geometry
from onnxjit.compiler.kernels.cpu.gemm.panels import exact_types
from onnxjit.compiler.kernels.weights import allows_pairs
from onnxjit.compiler.kernels.windows import rows_and_depth
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, ceil_div, round_up
from onnxjit.plan.records import Array, Deferred

SIDE = 2 * TILE_ROWS
"""The rows, and the columns, of the four tiles that hold sums."""

PART_BYTES = 2 * TILE_BYTES
"""One part of one chunk of the depth, for `SIDE` rows or columns."""

_DEEPEST = 1 << 16
"""All of a block's depth is packed at once, so this bounds the scratch memory."""

# These are for one core of Emerald Rapids whose unit other guests use too, in each cycle.
_PRODUCTS = 160
_PACKED_ELEMENTS = 6
_STREAMED_BYTES = 4
_STORED_SUMS = 8


class Parts(NamedTuple):
    """Into how many bfloat16 numbers each operand is split. Low is never multiplied by low."""

    a: int
    b: int

    @property
    def products(self) -> int:
        return self.a + self.b - 1


def objection(problem: Contraction, target: Target) -> str:
    left, is_constant = problem.a.memory.dtype, not isinstance(problem.b, Access)
    faults = {
        "it takes float32, or bfloat16 or uint8 with constant weights": left != F32
        and not (is_constant and left in (BF16, U8)),
        "the precision allows FMA alone, at least for these weights": left == F32
        and not (problem.scaling or Format.BFLOAT16 in problem.formats or allows_pairs(problem)),
        "it takes no block-quantized weights": problem.scaling is not None,
        "the product is too deep": is_constant and dims.static(problem.depth) > _DEEPEST,
    }
    return next((fault for fault, found in faults.items() if found), "")


@frozen()
class TileBlocking(Geometry):
    """A contraction as chunks of one tile's depth. Each tap is filled up to whole chunks."""

    parts: Parts

    @staticmethod
    def of(problem: Contraction, target: Target) -> TileBlocking:
        b, parts = problem.b, Parts(1, 1)
        if problem.a.memory.dtype == F32 and Format.BFLOAT16 not in problem.formats:
            parts = Parts(
                2, 2 if isinstance(b, Access) or BF16 not in exact_types(b, target) else 1
            )
        return TileBlocking(problem, *rows_and_depth(problem), parts)

    @property
    def corner(self) -> tuple[int, int]:
        return SIDE, SIDE

    @property
    def step(self) -> int:
        """The elements of a chunk."""
        return ROW_BYTES // (2 if self.problem.dtype == F32 else 1)

    @property
    def chunks(self) -> Dim:
        return self.taps * ceil_div(self.depth, self.step)

    @property
    def panel_bytes(self) -> Dim:
        return self.chunks * self.parts.b * PART_BYTES

    @property
    def weights_size(self) -> Dim:
        return ceil_div(self.width, SIDE) * self.panel_bytes

    def cycles(self) -> float:
        """The likely cost of one of the batch's products. Fetching weights does not overlap it."""
        rows, columns = dims.hint(round_up(self.height, TILE_ROWS)), dims.hint(self.width)
        chunks, panels = dims.hint(self.chunks), dims.hint(ceil_div(self.width, SIDE))
        products = rows * panels * SIDE * chunks * (ROW_BYTES // 2) * self.parts.products
        packed = rows * chunks * ROW_BYTES // 4 * self.parts.a
        packed += chunks * self.step * columns * 2 * isinstance(self.problem.b, Access)
        fetched = dims.hint(self.weights_size) * (not isinstance(self.problem.b, Access))
        moved = packed / _PACKED_ELEMENTS + fetched / _STREAMED_BYTES
        return products / _PRODUCTS + moved + rows * columns / _STORED_SUMS

    def packed_weights(self) -> Deferred:
        """They are `[batch, panels, chunks, parts, 2, 16 words of depth, 16 columns, word]`."""
        b, depth, step = self.problem.b, dims.static(self.depth), self.step
        assert not isinstance(b, Access)
        batches = math.prod(b.shape[: self.problem.batch_rank])
        count, width, chunks = self.parts.b, b.shape[-1], dims.static(self.chunks)

        def make() -> Array:
            runs = b.reshape(-1, depth, width)
            runs = np.pad(runs, [(0, 0), (0, -depth % step), (0, -width % SIDE)])
            shape = (count, batches, chunks, TILE_ROWS, step // TILE_ROWS, -1, 2, TILE_ROWS)
            tiles = _split(runs, count).reshape(shape).transpose(1, 5, 2, 0, 6, 3, 7, 4)
            return np.ascontiguousarray(tiles).view(U8)

        return Deferred(U8, batches * dims.static(self.weights_size), make)

    def __str__(self) -> str:
        if self.problem.dtype != F32:
            return "int8 weights"
        products = f"{self.parts.products} bfloat16 product{'s' * (self.parts.products > 1)}"
        return products + ", split by the producer" * self.problem.takes_pairs


def _split(x: Array, count: int) -> Array:
    """The parts along a new first axis."""
    if x.dtype == I8:
        return x[None]
    with np.errstate(all="ignore"):
        high = x.astype(BF16)
        parts = [high, (x - high.astype(F32)).astype(BF16)] if count == 2 else [high]
    return np.stack([part.view(U16) for part in parts])
