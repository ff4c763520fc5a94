"""The engine `rows`: reductions and the maps around them, with a team of threads for each row."""

from __future__ import annotations

from dataclasses import dataclass

from onnxjit.compiler.kernels.gpu.row_reduction import Team, TeamMember, scans
from onnxjit.compiler.kernels.gpu.threads import formula_lanes
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, divides, show, value, values
from onnxjit.compiler.kernels.loop_order import operands_over, row_axes
from onnxjit.compiler.kernels.workgroups import group_size, power_of_two
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Span
from onnxjit.compiler.problems import Rows
from onnxjit.devices.base import Traits
from onnxjit.plan import dims

_NEIGHBOURS = 16
"""This many neighbouring threads read whole cache lines."""


@dataclass(frozen=True)
class RowsKernel:
    """The reduction kernel. Neighbouring threads follow the contiguous axis, in or across teams."""

    team: Team
    counts: tuple[Size, ...]
    total: Size
    across: int
    """If the contiguous axis counts rows, how many rows a team takes as one vector. Otherwise 0."""
    width: Size | None

    def write(self, k: Code) -> None:
        size, total = self.team.size, value(k, self.total)
        teams, thread = self.team.group // size, k.member()
        own, member = (
            (thread % teams, thread // teams) if self.across else (thread // size, thread % size)
        )
        number = k.group() * teams + own
        row, across = k.unravel(number.min(total - 1), values(k, self.counts)), None
        if self.across:
            row[-1] = row[-1] * self.across
            across = Span(
                self.across, None if self.width is None else value(k, self.width) - row[-1]
            )
        self.team.write(
            k, row, TeamMember(member, teams if self.across else 1, number < total), across
        )


def launch(problem: Rows, traits: Traits) -> Launch:
    args, body, group = Arguments(), problem.body, group_size(traits)
    outer, inner, side_by_side = row_axes(problem)
    vectors, in_order = outer if side_by_side else inner, scans(body.formula)
    lanes = formula_lanes(traits, body.formula, vectors.sizes[-1], (s[-1] for s in vectors.strides))
    across, along = (lanes, 1) if side_by_side else (0, 1 if in_order else lanes)
    *others, width = outer.sizes
    counts = (*others, dims.ceil_div(width, across or 1))
    total, cells = dims.product(counts), dims.hint(dims.product(inner.sizes)) // along

    # A few cells for each thread, but more threads where there are too few rows to fill the device.
    scarce = dims.hint(total) * cells < 8 * group * traits.units
    most = group // min(_NEIGHBOURS, power_of_two(dims.hint(counts[-1]))) if across else group
    size = 1 if in_order else power_of_two(min(cells if scarce else cells // 4, most))

    operands = operands_over(args, body, outer, inner)
    kernel = RowsKernel(
        Team.plan(args, body.formula, operands, inner.sizes, size, group, along),
        tuple(map(args.size, counts)),
        args.size(total),
        across,
        None if divides(across or 1, width) else args.size(width),
    )
    detail = (*show(outer.sizes), " rows of ", *show(inner.sizes), f", teams of {size}")
    return Launch("rows", kernel, args, dims.ceil_div(total, group // size), 0, detail, group)
