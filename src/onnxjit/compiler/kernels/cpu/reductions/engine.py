"""Picks the kernel of a reduction, and has the two plain ones."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.kernels.cpu.reductions import long_rows, pairwise, scans, short_rows
from onnxjit.compiler.kernels.cpu.reductions.row_groups import RowGroups, row_sizes, upcoming
from onnxjit.compiler.kernels.cpu.row_program import (
    RowProgram,
    RowWriter,
    unrolling,
    vector_lanes,
)
from onnxjit.compiler.kernels.engine import Engine, Knobs
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    Strided,
    divides,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.loop_order import operands_over, row_axes
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.problems import Rows
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim


@frozen()
class RowsKernel:
    """Reduces long rows in `pieces`, or with `across`, a vector of rows side by side, or both."""

    program: RowProgram
    operands: tuple[Strided, ...]
    outer: tuple[Size, ...]
    inner: tuple[Size, ...]
    across: Size | None
    ragged: bool
    pieces: long_rows.Pieces | None = None

    def write(self, k: Code) -> None:
        outer = values(k, self.outer)
        if not (pieces := self.pieces):
            for line, first, end in k.lines(*k.items(), outer):
                for row in k.range(first, end):
                    self._writer(k, line, row).write()
            return
        for item in k.range(*k.items()):
            number = item // value(k, pieces.items) % value(k, pieces.rows)
            *line, row = k.unravel(number, outer)
            writer = self._writer(k, line, row)
            if self.across is None:
                writer.upcoming = upcoming(k, self.operands, [*line, row + 1])
            pieces.write(k, item, writer, number)

    def _writer(self, k: Code, line: Sequence[Value], row: Value) -> RowWriter:
        rank, lanes, across = len(self.outer), self.program.wide, None
        if self.across is not None:
            row = row * lanes
            span = Span(lanes, value(k, self.across) - row if self.ragged else None)
            across = span, [value(k, x.strides[rank - 1]) for x in self.operands]
        starts = [operand.at(k, [*line, row]) for operand in self.operands]
        strides = [values(k, operand.strides[rank:]) for operand in self.operands]
        return RowWriter(k, self.program, starts, values(k, self.inner), strides, across)


@frozen()
class GroupsKernel:
    """The usual reduction kernel, with vectors along the rows. Each item is a row."""

    groups: RowGroups
    operands: tuple[Strided, ...]
    outer: tuple[Size, ...]
    inner: tuple[Size, ...]

    def write(self, k: Code) -> None:
        rank, sizes = len(self.outer), values(k, self.inner)
        strides = [values(k, x.strides[rank:]) for x in self.operands]
        for line in k.lines(*k.items(), values(k, self.outer)):
            self.groups.write(k, line, self.operands, sizes, strides, prefetches=True)


def _launch(problem: Rows, target: Target, knobs: Knobs) -> Launch:
    body, args = problem.body, Arguments()
    outer, inner, side_by_side = row_axes(problem)
    detail = (*show(outer.sizes), " rows of ", *show(inner.sizes))
    for plan in (scans.plan,) if side_by_side else (short_rows.plan, pairwise.plan):
        if planned := plan(args, target, body, outer, inner):
            return Launch("rows", planned[0], args, planned[1], 0, detail)
    counts, lanes, across, ragged = outer.sizes, 0, None, False
    # Vectors lie along whichever axis is contiguous.
    if side_by_side:
        *others, width = outer.sizes
        lanes = vector_lanes(target, body.formula)
        widest = unrolling(body.formula, [operand[-1] for operand in outer.strides])
        lanes *= next((n for n in (4, 2) if n <= widest and divides(n * lanes, width)), 1)
        while lanes > 2 and lanes // 2 >= dims.bounds(width)[1]:
            lanes //= 2
        counts = (*others, dims.ceil_div(width, lanes))
        across, ragged = args.size(width), not divides(lanes, width)
    items, pieces = dims.product(counts), None
    is_long = long_rows.pays(body.formula, items, inner.sizes, lanes)
    operands = operands_over(args, body, outer, inner)
    grid = tuple(map(args.size, counts))
    if not side_by_side and not is_long:
        groups = RowGroups.plan(args, target, body.formula, inner.sizes, inner.strides)
        usual = GroupsKernel(groups, operands, grid, row_sizes(args, inner.sizes))
        return Launch("rows", usual, args, items, 0, detail, last_stores=groups.program.last_stores)
    program = RowProgram.plan(args, target, body.formula, inner.sizes, inner.strides, lanes)
    sizes = tuple(map(args.size, inner.sizes))
    phases: Dim = 1
    if is_long:
        pieces, phases, items = long_rows.plan(args, program, items, inner.sizes, lanes)
    kernel = RowsKernel(program, operands, grid, sizes, across, ragged, pieces)
    return Launch("rows", kernel, args, items * phases, 0, detail, phases=phases)


ROWS = Engine("rows", _launch)
