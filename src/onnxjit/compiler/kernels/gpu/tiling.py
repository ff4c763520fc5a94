"""The knobs of a contraction: a work-group's tile, and each thread's share of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnxjit.compiler.kernels.workgroups import group_size, lanes_of
from onnxjit.devices.base import Traits
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

SKEW = 4
"""The padding of a staged line, so that threads which write a column avoid bank conflicts."""

_Any = TypeVar("_Any")
_MOST_OFFERED = 5
_SLICE = 16
_BUSY_THREADS = 128
"""With fewer threads than this, a compute unit waits on latency and takes just as long."""


@dataclass(frozen=True)
class Tiling:
    """How a work-group (a thread block) shares its output tile among its threads."""

    down: int
    across: int
    """The work-group's threads along the columns. `down` counts those along the rows."""
    rows: int
    vectors: int
    lanes: int
    """The lanes of each vector of a thread's sums, which stay in registers."""
    staged: int
    """How much of the depth is staged in local memory at a time.

    With 0, threads read global memory directly.
    """
    ahead: bool = False
    """Whether the next slice is loaded while this one is multiplied. PoCL compiles that wrongly."""

    @property
    def group(self) -> int:
        return self.down * self.across

    @property
    def height(self) -> int:
        return self.down * self.rows

    @property
    def width(self) -> int:
        return self.across * self.vectors * self.lanes

    def __str__(self) -> str:
        return f"{self.height}x{self.width}/{self.down}x{self.across}"


def named(tilings: Sequence[_Any]) -> dict[str, _Any]:
    """The tilings by name. A name gives the tile and the threads."""
    return {str(x): x for x in tilings[:_MOST_OFFERED]}


def ranked(
    traits: Traits, dtype: DType, batches: Dim, height: Dim, width: Dim, whole_rows: bool = False
) -> list[Tiling]:
    """The tilings, with the likely best first.

    With `whole_rows`, a work-group takes all columns.
    """
    lanes = lanes_of(traits, dtype, width)
    if traits.serial:
        # Twelve sums, two vectors of `b` and one of `a` fit the 16 registers that all have.
        vectors = 1 if dims.bounds(width)[1] <= lanes else 2
        shapes = [(6, vectors), (4, vectors + 1), (8, 1)]
        return [Tiling(1, 1, min(a, dims.bounds(height)[1]), b, lanes, 0) for a, b in shapes]
    most, staged = group_size(traits), _SLICE * traits.fast_shared
    shapes = [(1, 1), (4, 4), (4, 16), (8, 8), (16, 4), (16, 8), (16, 16), (32, 8)]
    candidates = [
        Tiling(down, across, rows, 1, lanes, staged, ahead=traits.language == "cuda")
        for down, across in shapes
        for rows in ((1, 2, 4, 8) if staged else (1, 2, 4))
        if down * across <= most
    ]

    def fits(tiling: Tiling) -> bool:
        """Whether two work-groups fit on a compute unit, so that one computes while the other
        loads."""
        need = tiling.staged * (tiling.height + tiling.width + 2 * SKEW) * dtype.itemsize
        return 2 * need <= traits.shared_bytes

    def cost(tiling: Tiling) -> float:
        """The instructions for one step of the depth, on the busiest compute unit."""
        down, across = (
            -(-max(dims.hint(size), 1) // tile)
            for size, tile in ((height, tiling.height), (width, tiling.width))
        )
        groups, rounds = (down, across) if whole_rows else (down * across, 1)
        threads = -(-groups * dims.hint(batches) // traits.units) * max(tiling.group, 32)
        own, staging = tiling.rows + lanes, (tiling.height + tiling.width) / tiling.group
        loads = 2 * own + 8 * staging if staged else 4 * own
        return rounds * max(threads, _BUSY_THREADS) * (tiling.rows * lanes + loads)

    return sorted(filter(fits, candidates), key=cost) or [Tiling(1, 1, 1, 1, lanes, 0)]
