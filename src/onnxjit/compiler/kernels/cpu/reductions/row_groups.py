"""Takes a group of rows through each pass together.

Folding a row's vector into a total takes as long as several vectors' work, and the next pass has to
wait for it. So a pass leaves one vector for each row of the group. Those are folded together into a
vector with a lane for each row, in which the totals' roots and logarithms are computed too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.kernels.cpu.row_program import (
    RowProgram,
    RowWriter,
    is_short,
    stash_size,
    vector_lanes,
)
from onnxjit.compiler.kernels.formula import Evaluation, needed
from onnxjit.compiler.kernels.launch import Arguments, Local, Size, Strided, value
from onnxjit.compiler.kernels.row_passes import Pass
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS, storage
from onnxjit.compiler.language.ir import Span, Value
from onnxjit.compiler.language.shuffles import folded_across
from onnxjit.compiler.problems import Formula
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape

_ELEMENTS = 4096
"""Of a group, which stays in the nearest caches."""


def row_sizes(args: Arguments, sizes: Shape) -> tuple[Size, ...]:
    *others, last = sizes
    return *map(args.size, others), dims.static(last) if is_short(last) else args.size(last)


def upcoming(k: Code, operands: Sequence[Strided], where: Sequence[Value]) -> dict[int, Value]:
    """Where a row starts, in the operands that differ from row to row."""
    return {i: x.at(k, where) for i, x in enumerate(operands) if x.strides[len(where) - 1] != 0}


@frozen()
class RowGroups:
    program: RowProgram
    lanes: int
    rows: Size
    room: Size
    """What one row takes of a stash."""
    partials: tuple[tuple[int, Local], ...]
    """For each reduction, a vector for each row."""
    per_row: Local
    """A vector for each step of the formula, which holds those that a pass takes from the group."""

    @staticmethod
    def plan(
        args: Arguments, target: Target, formula: Formula, sizes: Shape, strides: Sequence[Shape]
    ) -> RowGroups:
        lanes = vector_lanes(target, formula)
        rows = dims.ceil_div(_ELEMENTS, dims.maximum(dims.product(sizes), _ELEMENTS // lanes))
        program = RowProgram.plan(args, target, formula, sizes, strides, rows=rows)
        partials = tuple(
            (step, args.local(lanes * lanes, formula.steps[step].dtype))
            for one in program.passes
            for step in one.reductions
        )
        room = args.size(stash_size(sizes, 0, program.wide))
        per_row = args.local(lanes * len(formula.steps), I64)
        return RowGroups(program, lanes, args.size(rows), room, partials, per_row)

    def write(
        self,
        k: Code,
        stretch: tuple[Sequence[Value], Value, Value],
        operands: Sequence[Strided],
        sizes: Sequence[Value],
        strides: Sequence[Sequence[Value]],
        meanwhile: Callable[[], None] = lambda: None,
        prefetches: bool = False,
    ) -> None:
        """Computes a stretch of rows, as `Code.lines` gives it.

        The second pass reads from cache and has the most work. So it calls `meanwhile` for each
        row, and it is the one that `prefetches`.
        """
        program, (line, first, end), rows = self.program, stretch, value(k, self.rows)

        def starts(row: Value) -> list[Value]:
            return [x.at(k, [*line, row]) for x in operands]

        if not self.partials:
            for row in k.range(first, end):
                meanwhile()
                program.write(k, starts(row), sizes, strides)
            return
        looped = [one for one in program.passes if one.reductions or one.stores]
        steps = [value(k, x.strides[len(line)]) for x in operands]
        for top in k.range(first, end, rows):
            count, places = (end - top).min(rows), list(zip(starts(top), steps, strict=True))
            group = Evaluation(k, program.formula, Span(self.lanes, count), places.__getitem__)
            for one in program.passes:
                for step in one.before:
                    group.value(step)
                if one not in looped:
                    continue
                known = self._handed_over(k, group, one)
                for row in k.range(0, count):
                    shift = row * value(k, self.room)
                    stashes = {step: x.pointer(k) + shift for step, x in program.stashes}
                    writer = RowWriter(
                        k, program, starts(top + row), sizes, strides, stashes=stashes
                    )
                    if one is looped[:2][-1]:
                        meanwhile()
                    if prefetches and one in looped[1:2]:
                        writer.upcoming = upcoming(k, operands, [*line, top + row + rows])
                    own = {i: (x + row).load() if x.type.pointer else x for i, x in known.items()}
                    for step, partial in writer.sweep(one, own, self.lanes).items():
                        self._partial(k, step, row).store(partial)
                for step in one.reductions:
                    group.values[step] = self._totals(k, step, count)
            group.store(program.row_stores())

    def _handed_over(self, k: Code, group: Evaluation, one: Pass) -> dict[int, Value]:
        """What the pass takes from the group: a scalar, or where each row's value lies."""
        formula = self.program.formula
        roots = [formula.steps[step].args[0] for step in one.reductions]
        known = {}
        for step in needed(formula, [*roots, *(step for step, _ in one.stores)], group.values):
            if (held := group.values.get(step)) and held.lanes > 1:
                place = self.per_row.pointer(k) + step * self.lanes
                known[step] = place.pointer(storage(held.dtype))
                known[step].store(held)
            elif held:
                known[step] = held
        return known

    def _partial(self, k: Code, step: int, row: Value) -> Value:
        return dict(self.partials)[step].pointer(k) + row * self.lanes

    def _totals(self, k: Code, step: int, count: Value) -> Value:
        """The last row stands in for missing ones."""
        last = self._partial(k, step, count - 1).load(Span(self.lanes))
        for row in k.range(count, self.lanes):
            self._partial(k, step, row).store(last)
        places = (self._partial(k, step, k.const(row)) for row in range(self.lanes))
        fold = OPERATIONS[str(self.program.formula.steps[step].detail)]
        return folded_across([place.load(Span(self.lanes)) for place in places], fold)
