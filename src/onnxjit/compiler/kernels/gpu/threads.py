"""Distributes the vectors of a tensor over threads that do not cooperate."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnxjit.compiler.kernels.gpu.workgroups import group_size, lanes_of
from onnxjit.compiler.kernels.launch import Arguments, Size, divides, value, values
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Formula
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_SERIAL_RUN = 512
"""The cells for each work-group on a processor, where starting a group costs a hundred cells."""


def formula_lanes(traits: Traits, formula: Formula, width: Dim, strides: Iterable[Dim]) -> int:
    """The lanes of a formula's vectors.

    A GPU gains from vectors only where loads are contiguous.
    """
    if not traits.serial and not set(strides) <= {0, 1}:
        return 1
    return min(lanes_of(traits, formula.steps[step].dtype, width) for step, _ in formula.stores)


@frozen()
class ThreadGrid:
    """A grid of cells, each a vector along the last axis. Neighbouring threads take neighbours."""

    counts: tuple[Size, ...]
    total: Size
    lanes: int
    width: Size | None
    """The last axis, if its last vector may be partial."""
    group: int
    run: int

    @staticmethod
    def plan(args: Arguments, traits: Traits, shape: Shape, lanes: int) -> tuple[ThreadGrid, Dim]:
        """The grid for a shape, and its number of work-groups."""
        *outer, width = shape
        counts = (*outer, dims.ceil_div(width, lanes))
        group, run = group_size(traits), _SERIAL_RUN if traits.serial else 1
        total, ragged = dims.product(counts), not divides(lanes, width)
        sizes = tuple(map(args.simple, counts))
        cells = ThreadGrid(
            sizes, args.size(total), lanes, args.size(width) if ragged else None, group, run
        )
        return cells, dims.ceil_div(total, group * run)

    def lines(self, k: Code) -> Iterator[tuple[list[Value], Iterator[tuple[Value, Span]]]]:
        """For each line of this thread: its coordinates, and the start and span of its cells."""
        first = (k.group() * self.group + k.member()) * self.run
        counts, total = values(k, self.counts), value(k, self.total)
        with k.when(first < total):
            if self.run == 1:
                *line, cell = k.unravel(first, counts)
                yield line, self._spans(k, [cell])
                return
            for line, begin, end in k.lines(first, (first + self.run).min(total), counts):
                yield line, self._spans(k, k.range(begin, end))

    def _spans(self, k: Code, cells: Iterable[Value]) -> Iterator[tuple[Value, Span]]:
        for cell in cells:
            start = cell * self.lanes
            yield (
                start,
                Span(self.lanes, None if self.width is None else value(k, self.width) - start),
            )
