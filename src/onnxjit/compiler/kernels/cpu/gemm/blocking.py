"""A direct contraction's micro-kernel and knobs, and the blocks and slices that it is cut into."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from onnxjit.compiler.kernels.cpu.microkernels import catalog
from onnxjit.compiler.kernels.cpu.microkernels.base import MicroKernel, Use
from onnxjit.compiler.kernels.cpu.microkernels.geometry import Geometry, geometry
from onnxjit.compiler.kernels.engine import Knobs, Options, likely_best
from onnxjit.compiler.kernels.launch import is_positive
from onnxjit.compiler.kernels.operands import batch_strides
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import Access, Contraction
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape, ceil_div, round_up
from onnxjit.plan.records import THREADS

_STREAMED_KB = (1024, 1 << 20, 0)
"""The size of the rows from which they are prefetched, since they then likely miss the cache.

A tile reads too little of each row for the hardware prefetcher. Attention's rows lie far apart at
any size.
"""

_ONCE_BYTES = 1280 * 1024

_DEEP = 1024
WIDE = 1024
"""The most columns of a block whose rows are packed by slices."""


def options(kind: type[MicroKernel], problem: Contraction, target: Target) -> Options:
    streamed = _STREAMED_KB[::-1] if isinstance(problem.b, Access) else _STREAMED_KB
    slicing = {"slice_kb": kind.slice_kb, "streamed_kb": streamed} if kind.slice_kb else {}
    return {**kind.options(geometry(problem), target), **slicing}


@frozen(kw_only=True)
class Blocking(Geometry):
    """A contraction with its micro-kernel, and how it is cut into slices."""

    kernel: MicroKernel
    depth_slice: Dim
    tap_slice: int
    streamed_kb: int | None = None

    @staticmethod
    def of(
        problem: Contraction,
        target: Target,
        kind: type[MicroKernel] | None = None,
        knobs: Knobs | None = None,
    ) -> Blocking:
        """Without a kind of micro-kernel or knobs, it takes the likely best for a chain's stage."""
        kind = kind or catalog.best(Use.CHAIN, problem, target)
        assert kind
        shape, knobs = geometry(problem), knobs or likely_best(options(kind, problem, target))
        shape = shape.joined() if kind.joins_taps else shape
        kernel = kind.of(shape, target, knobs)
        if not (kind.slice_kb and (stored := kernel.panel_format)):
            return Blocking.whole(shape, kernel)
        read = kernel.expansion[0] if kernel.expansion else stored
        most = knobs["slice_kb"] * 1024 * read.step // (read.size * read.dtype.itemsize)
        is_turned = isinstance(problem.b, Access) and problem.b.strides[-1] != 1
        unit = math.lcm(kernel.round, stored.step, kernel.lanes if is_turned else 1)
        depth_slice, tap_slice = max(most // unit, 1) * unit, 1
        if isinstance(shape.depth, int):
            depth_slice = dims.static(round_up(_evenly(shape.depth, most), unit))
            tap_slice = _evenly(shape.taps, max(most // shape.depth, 1))
        whole, streamed = Blocking.whole(shape, kernel), knobs["streamed_kb"]
        return replace(whole, depth_slice=depth_slice, tap_slice=tap_slice, streamed_kb=streamed)

    @staticmethod
    def whole(shape: Geometry, kernel: MicroKernel) -> Blocking:
        """With all of the depth in one slice."""
        depth = round_up(shape.depth, kernel.panel_format.step if kernel.panel_format else 1)
        return Blocking(**vars(shape), kernel=kernel, depth_slice=depth, tap_slice=shape.taps)

    @property
    def prefetch_distance(self) -> Dim:
        """The prefetch distance to the rows of the tile after the next, or 0 where none is
        needed."""
        if self.streamed_kb is None or self.kernel.packs_rows:
            return 0
        last, size = self.rows[-1], self.problem.a.memory.dtype.itemsize
        streamed = self.height * self.depth * size // max(self.streamed_kb * 1024, 1)
        return 2 * self.kernel.rows * last.stride * last.step * dims.minimum(streamed, 1)

    @property
    def packs_once(self) -> Dim:
        """It is 1 where the rows are too few to share evenly by blocks. A thread then packs its
        rows once, and takes a few panels at a time, of which a faster thread can steal some."""
        size = self.height * self.depth * self.taps * 4
        return is_positive(_ONCE_BYTES * dims.minimum(THREADS, 2) - size)

    @property
    def packs_slices(self) -> Dim:
        """It is 1 to pack a slice of the rows at a time. All of them would leave the second-level
        cache, or serve just one block of columns."""
        if not (self.kernel.packs_rows and self.kernel.slice_kb):
            return 0
        pays = dims.hint(self.depth * self.taps) > _DEEP or dims.hint(self.width) <= WIDE
        return (1 - self.packs_once) * pays

    @property
    def packed_depth(self) -> Dim:
        """The steps of a row that are packed at a time, with each run in whole chunks."""
        step = self.kernel.row_format.step
        whole, part = self.chunks(step), self.tap_slice * ceil_div(self.depth_slice, step)
        return (whole + self.packs_slices * (part - whole)) * step

    @property
    def corner(self) -> tuple[int, int]:
        """The rows and columns that are computed at once."""
        return self.kernel.rows, self.kernel.columns

    @property
    def weights_size(self) -> Dim:
        """The elements of one batch's panels."""
        form, panels = self.kernel.panel_format, ceil_div(self.width, self.kernel.columns)
        return self.chunks(form.step) * (panels * form.size + form.table) if form else 0

    def batch_strides(self) -> list[Shape]:
        return batch_strides(self.problem, self.kernel.columns, self.weights_size)

    def __str__(self) -> str:
        return str(self.kernel)


@frozen()
class Block:
    """The part of the result that one item computes, and where its operands start."""

    a: Value
    b: Value
    operands: Sequence[Value]
    rows: tuple[Value, Value]
    columns: tuple[Value, Value]
    packed: Value | None = None
    """Whether the previous block has left all of `b` packed in its panels."""
    reach: Value | None = None
    """A depth after which the rows are 0."""

    @property
    def height(self) -> Value:
        return self.rows[1] - self.rows[0]


@frozen()
class Slice:
    """A slice of the depth: several whole runs, or a part of one."""

    taps: tuple[Value, Value]
    start: Value
    depth: Value
    """The length of the slice within each run, from `start`."""
    line: Value
    """The row of `b` at which it starts."""
    done: Value
    length: Value
    """The steps of a panel in the slice, which `done` others come before."""
    last: Value
    """Whether the slice ends the depth."""


def _evenly(total: int, most: int) -> int:
    """The size of the fewest equal parts that are no larger than `most`."""
    return math.ceil(total / math.ceil(total / most))
