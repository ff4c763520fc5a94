"""A contraction as the GEMM sees it."""

from __future__ import annotations

import math
from dataclasses import replace

from onnxjit.compiler.kernels.windows import WindowAxis, rows_and_depth
from onnxjit.compiler.problems import Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

FEW_ROWS = 4
"""Up to so many rows, a matmul streams its weights and has no use for a tile."""

KEYS_PER_ROUND = 64
"""Under a causal mask, attention takes a multiple of so many keys."""

_BATCH, _MANY_COLUMNS = 2, 768

_SHORT_RUN, _JOINED = 48, 512
"""The longest run that is copied, and the most that all of a row's may come to."""

_STREAMED_BYTES = 5
"""The weights that come from memory in a cycle."""


@frozen()
class Geometry:
    """A contraction as taps, each a *run* of `depth` contiguous elements."""

    problem: Contraction
    rows: tuple[WindowAxis, ...]
    depth: Dim
    transformed: bool = False
    """Whether the operands are Winograd's transforms of those that the problem has."""
    joined_taps: int = 1
    """So many taps' runs are copied end to end, and then count as one."""

    @property
    def taps(self) -> int:
        return math.prod(slide.taps for slide in self.rows) // self.joined_taps

    def joined(self) -> Geometry:
        """The same with one run, if the runs are short."""
        depth, taps = self.depth, self.taps
        if taps == 1 or not isinstance(depth, int) or depth > min(_SHORT_RUN, _JOINED // taps):
            return self
        return replace(self, depth=depth * taps, joined_taps=taps)

    @property
    def height(self) -> Dim:
        return dims.product(slide.positions for slide in self.rows)

    @property
    def width(self) -> Dim:
        return self.problem.body.shape[-1]

    @property
    def flops(self) -> Dim:
        return 2 * dims.product(self.problem.body.shape) * self.depth * self.taps

    def chunks(self, step: int) -> Dim:
        """The chunks of `step` elements in the depth. Each run is filled up to whole chunks."""
        return self.taps * dims.ceil_div(self.depth, step)


def geometry(problem: Contraction) -> Geometry:
    return Geometry(problem, *rows_and_depth(problem))


def likely_width(width: Dim) -> int:
    """An input's open first axis has the hint of a batch, but as columns it counts many vectors."""
    is_open = dims.hint(width) <= _BATCH and dims.bounds(width)[1] > _MANY_COLUMNS
    return _MANY_COLUMNS if is_open else dims.likely(width)


def overlapped(work: float, weight_bytes: float, target: Target) -> float:
    """The time of computing while fetching the weights, in vector FMAs: a little more than the
    longer of the two."""
    return math.cbrt(work**3 + (weight_bytes / _STREAMED_BYTES * target.fmas_per_cycle) ** 3)
