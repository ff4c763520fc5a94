"""The engine `rows`: reductions and the maps around them, with a team of threads for each row."""

from __future__ import annotations

from onnxjit.compiler.kernels.gpu.row_reduction import Position, RowProgram, can_have_parts, scans
from onnxjit.compiler.kernels.gpu.teams import Team
from onnxjit.compiler.kernels.gpu.threads import formula_lanes
from onnxjit.compiler.kernels.gpu.workgroups import group_size, power_of_two, subgroup_of
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    divides,
    is_positive,
    show,
    value,
    values,
)
from onnxjit.compiler.kernels.loop_order import operands_over, row_axes
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span
from onnxjit.compiler.problems import Rows
from onnxjit.devices.base import Traits
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_NEIGHBOURS = 16
"""This many neighbouring threads read whole cache lines."""

_CELLS_IN_PART = 16
"""A part of a row has at least so many cells for each thread, which pays for a further launch."""

_GROUPS_PER_UNIT = 4


@frozen()
class RowsKernel:
    """The reduction kernel. Neighbouring threads follow the contiguous axis, in or across teams."""

    program: RowProgram
    counts: tuple[Size, ...]
    total: Size
    across: int
    """If the contiguous axis counts rows, how many rows a team takes as one vector. Otherwise 0."""
    width: Size | None

    def write(self, k: Code) -> None:
        team, total, parts = self.program.team, value(k, self.total), value(k, self.program.parts)
        teams = team.group // team.size
        own = k.member() % teams if self.across else k.member() // team.size
        number, part = k.group() // parts * teams + own, k.group() % parts
        last = number.min(total - 1)
        row, across = k.unravel(last, values(k, self.counts)), None
        if self.across:
            row[-1] = row[-1] * self.across
            left = None if self.width is None else value(k, self.width) - row[-1]
            across = Span(self.across, left)
        among_all = last * parts + part if self.program.partials else None
        self.program.write(k, Position(row, number < total, across, among_all))


def launch(problem: Rows, traits: Traits) -> Launch:
    args, body, group = Arguments(), problem.body, group_size(traits)
    outer, inner, side_by_side = row_axes(problem)
    vectors = outer if side_by_side else inner
    lanes = formula_lanes(traits, body.formula, vectors.sizes[-1], (s[-1] for s in vectors.strides))
    across, along = (lanes, 1) if side_by_side else (0, 1 if scans(body.formula) else lanes)
    *others, width = outer.sizes
    counts = (*others, dims.ceil_div(width, across or 1))
    total, cells = dims.product(counts), dims.product(inner.sizes) // along

    # A few cells for each thread, but more threads where there are too few rows to fill the device.
    scarce = dims.hint(total) * dims.hint(cells) < 8 * group * traits.units
    most = group // min(_NEIGHBOURS, power_of_two(dims.hint(counts[-1]))) if across else group
    size = power_of_two(min(dims.hint(cells) // (1 if scarce else 4), most))
    team = Team(size, group, subgroup_of(traits), group // size if across else 1)

    groups = dims.ceil_div(total, group // size)
    parts: Dim = 1
    if not traits.serial and can_have_parts(body.formula):
        idle = _GROUPS_PER_UNIT * traits.units // dims.maximum(groups, 1)
        parts = dims.maximum(dims.minimum(cells // (size * _CELLS_IN_PART), idle), 1)
    has_parts, operands = is_positive(parts - 1), operands_over(args, body, outer, inner)
    totals = has_parts * total * parts * (across or 1)
    program = RowProgram.plan(args, body.formula, operands, inner.sizes, team, along, parts, totals)
    kernel = RowsKernel(
        program,
        tuple(map(args.size, counts)),
        args.size(total),
        across,
        None if divides(across or 1, width) else args.size(width),
    )
    detail = (*show(outer.sizes), " rows of ", *show(inner.sizes), f", teams of {size}")
    detail += (", ", parts, " for each row") * (parts != 1)
    phases = 1 + has_parts * (len(program.sweeps) - 1)
    return Launch("rows", kernel, args, groups * parts * phases, 0, detail, group, phases=phases)
