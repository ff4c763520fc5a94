"""Picks the tiles, stages and splits of a contraction. The rules for tensor cores are fitted to the
times of BERT's, ResNet's and MobileNet's layers on an H100, and those for FMAs to no GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from onnxjit.compiler.kernels.gpu.gemm.operands import Gemm
from onnxjit.compiler.kernels.gpu.gemm.staged_tile import Pipelined
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling, Form, Tiling, WarpTiling
from onnxjit.compiler.kernels.gpu.workgroups import architecture_of, group_size, lanes_of
from onnxjit.compiler.kernels.launch import is_positive
from onnxjit.devices.base import Traits
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim
from onnxjit.plan.records import DType

MOST_PARTS = 16

_Tiling = TypeVar("_Tiling", bound=AnyTiling)

_THREADS = ((1, 1), (4, 4), (4, 16), (8, 8), (16, 4), (16, 8), (16, 16), (32, 8))
_IN_SOFTWARE = ((8, 1, 4, 4), (8, 1, 4, 2), (8, 1, 2, 4), (8, 1, 2, 2), (8, 1, 1, 4), (1, 8, 1, 1))
"""Loads cost an imitated GPU far more than sums do, unless all its lanes read the same place."""
_WARPS = (
    *((1, 4, 1, 1), (2, 2, 1, 2), (2, 2, 2, 2), (2, 2, 2, 4)),
    *((2, 2, 4, 4), (4, 1, 2, 4), (2, 4, 4, 4), (4, 2, 2, 8), (2, 2, 4, 8)),
)
_WIDE_WARPS = (4, 1, 2, 16)
_WARPGROUPS = tuple((down, 1, 1, columns) for down in (4, 8) for columns in (4, 8, 16))
_NARROWING = {Form.TF32: 16, Form.PAIRS: 24}
"""The instructions that round or split a step of 16 rows, in each warp that has those rows."""

_SHARED_PER_UNIT = {75: 64 << 10, 80: 164 << 10, 90: 228 << 10, 100: 228 << 10, 103: 228 << 10}
_BUSY_THREADS = 128
"""With fewer threads than this, a compute unit waits on latency and takes just as long."""


class Sizes(NamedTuple):
    """The sizes of a product's result."""

    batches: Dim
    height: Dim
    width: Dim

    def tiles(self, tiling: AnyTiling) -> Dim:
        down = dims.ceil_div(self.height, tiling.height)
        return self.batches * down * dims.ceil_div(self.width, tiling.width)


def is_staged(traits: Traits) -> bool:
    return traits.fast_shared and not traits.serial and traits.shared_bytes >= 8 << 10


def tilings(traits: Traits, form: Form, dtype: DType, sizes: Sizes) -> list[AnyTiling]:
    """Every tiling that the device can take. On a processor, the likely best is first."""
    if form is not Form.FMA:
        # Pairs have two sums for each result, and Turing holds the next stage in registers.
        most = 16 if form is Form.PAIRS or architecture_of(traits) < 80 else 32
        warps = (*_WARPS, *[_WIDE_WARPS] * (form is Form.TF32))
        warps += _WARPGROUPS * (architecture_of(traits) == 90)
        return [WarpTiling(*x) for x in warps if x[2] * x[3] <= most]
    lanes, staged = lanes_of(traits, dtype, sizes.width), is_staged(traits)
    if traits.serial:
        # Twelve sums, two vectors of `b` and one of `a` fit the 16 registers that all have.
        vectors = 1 if dims.bounds(sizes.width)[1] <= lanes else 2
        shapes = [(6, vectors), (4, vectors + 1), (8, 1)]
        return [Tiling(1, 1, min(a, dims.bounds(sizes.height)[1]), b, lanes) for a, b in shapes]
    if traits.is_software:
        most = max(dims.bounds(sizes.height)[0], 16)  # a short input must not pay for a tall tile
        return [Tiling(*shape, lanes) for shape in _IN_SOFTWARE if shape[0] * shape[2] <= most]
    every = [
        Tiling(down, across, rows, 1, lanes)
        for down, across in _THREADS
        for rows in ((1, 2, 4, 8) if staged else (1, 2, 4))
    ]
    every += [Tiling(16, 16, 8, 2, lanes)] * (staged and dtype.itemsize == 4)
    # Each row and column takes a step in two stages, and rows of `b` have padding.
    room = traits.shared_bytes // 128 - 8 if staged else 1 << 16
    return [x for x in every if x.group <= group_size(traits) and x.height + x.width <= room]


def ranked(
    traits: Traits, every: Sequence[_Tiling], sizes: Sizes, whole_rows: bool = False
) -> list[_Tiling]:
    """The tilings, with the likely best for the likely sizes first.

    With `whole_rows`, a work-group takes all columns.
    """

    def cost(tiling: AnyTiling) -> float:
        """The instructions for one step of the depth, on the busiest compute unit."""
        down = -(-dims.likely(sizes.height) // tiling.height)
        across = -(-dims.likely(sizes.width) // tiling.width)
        groups, rounds = (down, across) if whole_rows else (down * across, 1)
        threads = -(-groups * dims.hint(sizes.batches) // traits.units) * max(tiling.group, 32)
        return rounds * max(threads, _BUSY_THREADS) * _instructions(traits, tiling)

    return list(every) if traits.serial else sorted(every, key=cost)


def _instructions(traits: Traits, tiling: AnyTiling) -> float:
    """A thread's work for some of the depth, with loads and copies weighted by their cost."""
    staging = (tiling.height + tiling.width) / tiling.group
    if isinstance(tiling, WarpTiling):
        columns = 0 if tiling.has_warpgroups(architecture_of(traits)) else tiling.columns
        loads = 2 * tiling.rows + columns
        return 4 * tiling.rows * tiling.columns + 4 * loads + 48 * staging
    columns = tiling.vectors * tiling.lanes
    own = tiling.rows + columns
    return tiling.rows * columns + (2 * own + 8 * staging if is_staged(traits) else 4 * own)


def ladder(
    traits: Traits, form: Form, every: Sequence[AnyTiling], sizes: Sizes, steps: Dim
) -> list[tuple[AnyTiling, Dim]]:
    """A large, a medium and a small tiling, each with a dim that is 1 in the runs that take it.

    A run takes the largest that its rows half fill, and that has work for enough compute units.
    Those that no run takes are left out.
    """
    widest = dims.bounds(sizes.width)[1]
    rungs = list[tuple[AnyTiling, Dim]]()
    left: Dim = 1
    is_flat = form is not Form.FMA or dims.bounds(sizes.height)[1] <= 16
    for side in (128, 64, 32):
        tall = 16 if side == 32 and is_flat else side

        def cost(tiling: AnyTiling, tall: int = tall, side: int = side) -> tuple[int, float]:
            """The instructions for `tall` rows, of the tiles that fit a square of this side."""
            across = -(-min(widest, 1 << 12) // tiling.width)
            threads = max(tiling.group, _BUSY_THREADS) * -(-tall // tiling.height)
            excess = max(tiling.height - tall, 0) + max(tiling.width - side, 0)
            each = _instructions(traits, tiling) + tiling.rows * _NARROWING.get(form, 0)
            return excess, across * threads * each

        tiling = min(every, key=cost)
        blocks = sizes.tiles(tiling) * (1 if side == 128 else _most_parts(form, steps))
        enough = traits.units * (96 if form is Form.FMA else side) // 128
        fills = is_positive(blocks - enough) * is_positive(2 * sizes.height - side)
        takes = left if side == 32 else left * fills
        if rungs and rungs[-1][0] == tiling:
            rungs[-1] = tiling, rungs[-1][1] + takes
        elif takes != 0:
            rungs.append((tiling, takes))
        left -= takes
    return rungs


def _most_parts(form: Form, steps: Dim) -> Dim:
    """A part must take longer than the launch that adds the parts up."""
    return dims.minimum(dims.maximum(steps // (2 if form is Form.FMA else 16), 1), MOST_PARTS)


def usual_parts(traits: Traits, form: Form, tiles: Dim, steps: Dim) -> Dim:
    """The depth is split where the tiles would leave many compute units idle."""
    wanted = (2 if form is Form.FMA else 3) * traits.units // dims.maximum(2 * tiles, 1)
    return dims.maximum(dims.minimum(wanted, _most_parts(form, steps)), 1)


def pipelined(traits: Traits, gemm: Gemm, tiling: AnyTiling, stages: int = 0) -> Pipelined:
    """A plan with at most these stages. By default, two work-groups fit on a compute unit."""
    is_async = gemm.a_transfer.is_async or gemm.b_transfer.is_async
    is_alone = gemm.form is Form.PAIRS and tiling.group > 128  # its registers fill a compute unit
    is_long, most = is_alone, 4
    if isinstance(tiling, WarpTiling):
        lines = tiling.height + tiling.width
        is_long |= lines <= 192 or tiling.has_warpgroups(gemm.architecture)
        most = 6 if lines <= 64 else 4  # a small tile does little but wait for its loads
    steps = 2 if is_async and is_long and gemm.whole_steps == 2 else 1
    room = traits.shared_bytes
    if not stages and not is_alone:
        room = min(room, _SHARED_PER_UNIT.get(architecture_of(traits), 100 << 10) // 2 - 1024)
    counts = range((stages or most) if is_async else 2, 1, -1)
    plans = [Pipelined(gemm, tiling, steps, count) for count in counts]
    return next((plan for plan in plans if 4 * plan.words <= room), plans[-1])
