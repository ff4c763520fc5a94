"""How a work-group (a thread block) shares the tile of a product among its threads or warps."""

from __future__ import annotations

import enum
from typing import TypeAlias

from onnxjit.compiler.language.intrinsics import WARP
from onnxjit.frozen import frozen

FRAGMENT_ROWS, FRAGMENT_COLUMNS = 16, 8


class Form(enum.Enum):
    """What multiplies the operands. The values of tensor cores are as in `Traits.tensor_types`."""

    FMA = "fma"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    TF32 = "tf32"
    INT8 = "int8"
    PAIRS = "three bfloat16 products"


@frozen()
class Tiling:
    """A tile for FMAs. Each thread's sums stay in registers."""

    down: int
    across: int
    """The work-group's threads along the columns. `down` counts those along the rows."""
    rows: int
    vectors: int
    lanes: int
    """A thread has `rows` by `vectors` sums, each a vector of this many lanes."""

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


@frozen()
class WarpTiling:
    """A tile for tensor cores. Each warp's sums stay in registers."""

    down: int
    across: int
    """The work-group's warps along the columns. `down` counts those along the rows."""
    rows: int
    columns: int
    """A warp has `rows` by `columns` fragments."""

    @property
    def group(self) -> int:
        return WARP * self.down * self.across

    @property
    def height(self) -> int:
        return FRAGMENT_ROWS * self.down * self.rows

    @property
    def width(self) -> int:
        return FRAGMENT_COLUMNS * self.across * self.columns

    def has_warpgroups(self, architecture: int) -> bool:
        """Whether each four warps can multiply together, with Hopper's `wgmma`."""
        return architecture == 90 and self.across == 1 and self.down % 4 == 0

    def __str__(self) -> str:
        return f"{self.height}x{self.width}/{self.down}x{self.across}w"


AnyTiling: TypeAlias = Tiling | WarpTiling
