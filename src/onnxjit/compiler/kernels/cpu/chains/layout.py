"""Says which chains can be cut by rows, and how large their tiles are.

The rows of a chain lie in *slabs* that no tile crosses: the images of a batch, or the matrices of
a product whose right operand is computed. A slab is a number of *lines*, each of which is a line of
an image or else one row. Windows divide the stages into *runs*, whose stages have the same rows.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from onnxjit.compiler.kernels.cpu.chains.stages import width_of
from onnxjit.compiler.kernels.cpu.microkernels.geometry import FEW_ROWS
from onnxjit.compiler.kernels.engine import Knobs
from onnxjit.compiler.kernels.windows import stencil_flops
from onnxjit.compiler.problems import (
    FEW_QUERIES,
    Access,
    Chain,
    Contraction,
    Need,
    Part,
    Rows,
    Stage,
    Stencil,
    Windows,
    buffers_written,
    is_long_cache,
)
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape, ceil_div, maximum, minimum
from onnxjit.plan.records import THREADS

TILE_KB = (192, 32, 512)
"""A tile's held results should stay in the second-level cache."""

BANDS_PER_THREAD = (4, 1, 2)

_FEWEST_ROWS = 48
"""Each tile reads all of every right operand, which takes this many rows to pay for."""

_CAUSAL_ROWS = 66
"""A tile computes the masked scores beside its own rows, so under a causal mask it is low."""

_FEWEST_LINES, _MOST_LINES = 7, 32
"""A lower band is not worth stealing, since the lines that it shares are then computed again. A
higher one keeps a run from being stopped."""


class Run(NamedTuple):
    """Stages with the same rows, which are `slabs` by `lines` by `length`."""

    stages: range
    slabs: Dim
    lines: Dim
    length: Dim


def windows_of(stage: Stage) -> Windows | None:
    part = stage.problem
    if isinstance(part, Rows) or (isinstance(part, Contraction) and part.is_pointwise):
        return None
    return part.windows


def reach_of(windows: Windows) -> int:
    """How many lines of the input one line of the result reads."""
    return (windows.sliding.taps[0] - 1) * windows.sliding.dilations[0] + 1


def lines_under(chain: Chain, run: Run, lines: int) -> int:
    """How many lines of the run above are read for so many of this run's."""
    windows = windows_of(chain.stages[run.stages[0]])
    assert windows
    return (lines - 1) * windows.sliding.strides[0] + reach_of(windows)


def depth_of(product: Contraction) -> Dim:
    return product.depth * (math.prod(product.windows.sliding.taps) if product.windows else 1)


def flops_of(part: Part) -> Dim:
    if isinstance(part, Contraction):
        return 2 * dims.product(part.body.shape) * depth_of(part)
    return stencil_flops(part) if isinstance(part, Stencil) else 0


def is_batched(chain: Chain) -> bool:
    return any(isinstance(x.b, Access) for x in chain.products)


def runs_of(chain: Chain) -> list[Run]:
    stages = chain.stages
    cuts = [n for n, x in enumerate(stages) if Need.HALO in x.needs.values()]
    shapes = [stages[n].problem.body.shape[-4:-1] for n in cuts]
    first = stages[0].problem
    rows = dims.product(first.body.shape[axis] for axis in stages[0].row_axes)
    shape: Shape = (1, rows, 1)
    if cuts and (windows := windows_of(stages[cuts[0]])):
        shape = (shapes[0][0], *windows.spatial)
    elif isinstance(first, Stencil):
        shape = first.body.shape[:-1]
    elif is_batched(chain):
        *batch, height, _ = chain.products[0].body.shape
        shape = (dims.product(batch), height, 1)
    ranges = itertools.starmap(range, itertools.pairwise((0, *cuts, len(stages))))
    return [Run(x, *sizes) for x, sizes in zip(ranges, (shape, *shapes), strict=True)]


def objection(chain: Chain) -> str:
    """Why the chain cannot be cut by rows, or an empty string."""
    stages, products = chain.stages, chain.products
    if not all(x.needs for x in stages[1:]):
        return "a stage needs nothing of those before it"
    for index, stage in enumerate(stages):
        is_halo = Need.HALO in stage.needs.values()
        if not (windows := windows_of(stage)):
            continue
        if index and not is_halo:
            return "a window lies on another input"
        is_by_lines = is_halo or isinstance(stage.problem, Stencil)
        if is_by_lines and (len(windows.spatial) != 2 or windows.sliding.positions[1] == 1):
            return "a window is not over an image"
    if is_batched(chain):
        return _objection_to_batches(chain)
    if any(dims.product(x.body.shape[: x.batch_rank]) != 1 for x in products):
        return "a product has groups"
    if any(dims.bounds(dims.product(x.body.shape[:-1]))[1] <= FEW_ROWS for x in products):
        return "it has too few rows"
    runs = runs_of(chain)
    return next(filter(None, (_objection_to_halo(chain, *x) for x in itertools.pairwise(runs))), "")


def _objection_to_batches(chain: Chain) -> str:
    first = chain.products[0]
    if any(windows_of(x) for x in chain.stages) or not all(
        isinstance(x.b, Access) and not x.windows and x.body.shape[-2] == first.body.shape[-2]
        for x in chain.products
    ):
        return "its products have different batches"
    return "one token attends to a long cache" * any(map(_is_one_step, chain.products))


def _is_one_step(product: Contraction) -> bool:
    """Whether the engines `keys` and `values` had better share the cache among the threads."""
    *rows, width = product.body.shape[product.batch_rank :]
    few = isinstance(count := dims.product(rows), int) and count <= FEW_QUERIES
    return few and rows[-1:] == [1] and (is_long_cache(width) or is_long_cache(product.depth))


def _objection_to_halo(chain: Chain, above: Run, below: Run) -> str:
    """Lines near the edge of a band are computed twice, and so must never be stored."""
    stages, window = chain.stages, chain.stages[below.stages[0]]
    results = {x for n in above.stages for x in buffers_written(stages[n].problem)}
    needed = [x for stage in stages[below.stages[0] :] for x in stage.needs if x in results]
    inner = {x for n in above.stages for x in stages[n].needs}
    if not results <= chain.held or len(needed) != 1 or needed[0] in inner:
        return "the input of a window has other readers"
    windows, head = windows_of(window), stages[above.stages[0]].problem
    assert windows
    image = (below.slabs, *windows.spatial)
    fits = above[1:] == image and (not isinstance(head, Stencil) or head.body.shape[:-1] == image)
    return "" if fits else "an image is reshaped"


class Bands(NamedTuple):
    """How a slab is divided among items."""

    number: Dim
    unit: int
    """Each band but the last has a multiple of this many lines."""
    spans: list[Dim]
    """The most lines that each run computes, or has its successor read, for one tile."""


def bands_of(chain: Chain, tile_rows: int, knobs: Knobs) -> Bands:
    """`tile_rows` is the height of the products' register tiles."""
    *_, last = runs = runs_of(chain)
    if runs[1:]:
        spans: list[Dim] = [-(-_FEWEST_ROWS // dims.likely(last.length))]
        for run in runs[:0:-1]:
            spans.insert(0, lines_under(chain, run, dims.static(spans[0])))
        plenty = maximum(last.slabs * last.lines // (THREADS * _FEWEST_LINES), 1)
        wanted = ceil_div(THREADS * minimum(plenty, knobs.get("bands_per_thread", 1)), last.slabs)
        number = minimum(maximum(wanted, last.lines // _MOST_LINES), ceil_div(last.lines, 2))
        return Bands(number, 1, spans)
    widest: Dim = 1
    for stage in chain.stages[:-1]:
        widest = maximum(
            widest, width_of(stage) * stage.problem.body.written()[0].memory.dtype.itemsize
        )
    tile_kb = knobs.get("scores_kb", knobs.get("tile_kb", TILE_KB[0]))
    tallest = maximum(tile_kb * 1024 // widest, _FEWEST_ROWS)
    if any(x.horizon is not None for x in chain.products):
        tallest = minimum(tallest, _CAUSAL_ROWS)
    rows, unit = last.lines * last.length, tile_rows if last.length == 1 else 1
    wanted = minimum(ceil_div(4 * THREADS, last.slabs), rows // _FEWEST_ROWS)
    units = ceil_div(last.lines, unit)
    count = maximum(ceil_div(units, ceil_div(tallest, unit * last.length)), wanted)
    if not is_batched(chain):  # so that every thread gets as many
        count = ceil_div(ceil_div(count * last.slabs, THREADS) * THREADS, last.slabs)
    count = minimum(count, units)
    return Bands(count, unit, [ceil_div(units, count) * unit])
