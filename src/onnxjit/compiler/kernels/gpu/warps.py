"""The knobs of a contraction on tensor cores: a work-group's warps, and each one's fragments."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.compiler.dtypes import F32
from onnxjit.devices.base import Traits
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

WARP = 32
FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8
LINE_WORDS = 16
"""The words of depth in each staged row and column. Four threads read a line, one load each."""

_SHAPES = ((1, 4, 1, 1), (2, 2, 1, 2), (2, 2, 2, 2), (2, 2, 2, 4), (2, 2, 4, 4), (2, 4, 4, 4))
_BUSY_WARPS = 8
"""With fewer warps than this, a compute unit is bound by latency and takes just as long."""


@dataclass(frozen=True)
class WarpTiling:
    """How a work-group (a thread block) shares its output tile among its warps."""

    down: int
    across: int
    """The work-group's warps along the columns. `down` counts those along the rows."""
    rows: int
    columns: int
    """Each warp's fragments along the columns. Their sums stay in registers."""
    dtype: DType = F32
    """The element type of the operands."""
    ahead = True

    @property
    def group(self) -> int:
        return WARP * self.down * self.across

    @property
    def height(self) -> int:
        return FRAGMENT_ROWS * self.down * self.rows

    @property
    def width(self) -> int:
        return FRAGMENT_COLUMNS * self.across * self.columns

    @property
    def staged(self) -> int:
        return 4 * LINE_WORDS // self.dtype.itemsize

    @property
    def lanes(self) -> int:
        return 16 // self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.height}x{self.width}/{self.down}x{self.across}w"


def kind_of(dtype: DType) -> str:
    """What `Traits.tensor_types` calls a product of such operands."""
    return "tf32" if dtype == F32 else dtype.name


def ranked(
    traits: Traits, batches: Dim, height: Dim, width: Dim, whole_rows: bool = False
) -> list[WarpTiling]:
    """The tilings, with the likely best first.

    With `whole_rows`, a work-group takes all columns.
    """

    def cost(tiling: WarpTiling) -> float:
        """The instructions for one slice of the depth, on the busiest compute unit."""
        down = -(-max(dims.hint(height), 1) // tiling.height)
        across = -(-max(dims.hint(width), 1) // tiling.width)
        groups, rounds = (down, across) if whole_rows else (down * across, 1)
        warps = -(-groups * dims.hint(batches) // traits.units) * tiling.group // WARP
        staging = 4 * (tiling.height + tiling.width) / tiling.group
        loads = 2 * tiling.rows + tiling.columns
        each = 4 * tiling.rows * tiling.columns + 4 * loads + 12 * staging
        return rounds * max(warps, _BUSY_WARPS) * each

    # Attention has two products and a softmax in one kernel, and so fewer registers for sums.
    shapes = (WarpTiling(*x) for x in _SHAPES if x[2] * x[3] <= (8 if whole_rows else 16))
    return sorted(shapes, key=cost)
