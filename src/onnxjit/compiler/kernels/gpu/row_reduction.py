"""Runs a formula over one row with a team of threads, which reduce through local memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxjit.compiler.dtypes import I64, identity
from onnxjit.compiler.kernels.formula import Evaluation, Place
from onnxjit.compiler.kernels.launch import Arguments, Size, Strided, divides, value, values
from onnxjit.compiler.kernels.row_passes import SUM_BLOCK, Pass, passes_of
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import SCALAR, Span, Value
from onnxjit.compiler.problems import Formula
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape


def scans(formula: Formula) -> bool:
    """Whether the formula has a running sum, which takes its row in order, with one thread."""
    return any(step.op == "scan" for step in formula.steps)


@dataclass(frozen=True)
class TeamMember:
    """A thread's position in its team. Teams are consecutive in the work-group, or interleaved."""

    member: Value
    spacing: int
    """The distance from one member of the team to the next, in threads."""
    active: Value
    """Whether the team has a row.

    An idle team repeats any row, only to take part in the barriers.
    """


@dataclass(frozen=True)
class Team:
    """The threads that share one row. Vectors lie along the row's last axis, or across rows."""

    formula: Formula
    passes: tuple[Pass, ...]
    operands: tuple[Strided, ...]
    size: int
    group: int
    lanes: int
    """The lanes of a vector along the row."""
    counts: tuple[Size, ...]
    total: Size
    width: Size | None
    """The row's last axis, if its last vector may be partial."""

    @staticmethod
    def plan(
        args: Arguments,
        formula: Formula,
        operands: tuple[Strided, ...],
        shape: Shape,
        size: int,
        group: int,
        lanes: int,
    ) -> Team:
        moving = tuple(any(s != 0 for s in x.strides[-len(shape) :]) for x in operands)
        cells = (*shape[:-1], dims.ceil_div(shape[-1], lanes))
        counts, total = tuple(map(args.size, cells)), args.size(dims.product(cells))
        width = None if divides(lanes, shape[-1]) else args.size(shape[-1])
        passes = passes_of(formula, moving, keep=False)
        return Team(formula, passes, operands, size, group, lanes, counts, total, width)

    def write(
        self, k: Code, row: Sequence[Value], thread: TeamMember, across: Span | None = None
    ) -> None:
        """`row` has the coordinates along the operands' other axes. `across` is along the last."""
        starts = [operand.at(k, row) for operand in self.operands]
        steps = [value(k, x.strides[len(row) - 1] if across else 0) for x in self.operands]
        whole = Evaluation(k, self.formula, across or SCALAR, lambda i: (starts[i], steps[i]))
        for one in self.passes:
            for step in one.before:
                whole.value(step)
            if one.reductions or one.stores:
                whole.values.update(self._pass(k, one, starts, whole.values, thread, across))
        looped = {store for one in self.passes for store in one.stores}
        if rest := [store for store in self.formula.stores if store not in looped]:
            with k.when(thread.active & thread.member.eq(0)):
                whole.store(rest)

    def _pass(
        self,
        k: Code,
        one: Pass,
        starts: Sequence[Value],
        known: dict[int, Value],
        thread: TeamMember,
        across: Span | None,
    ) -> dict[int, Value]:
        steps, counts = self.formula.steps, values(k, self.counts)
        lanes, rank = across.lanes if across else self.lanes, len(counts)
        folds = {i: OPERATIONS[str(steps[i].detail)] for i in (*one.reductions, *one.scans)}

        def accumulators(among: Sequence[int]) -> dict[int, Var]:
            firsts = {i: identity(str(steps[i].detail), steps[i].dtype) for i in among}
            return {i: k.var(k.const(first, steps[i].dtype, lanes)) for i, first in firsts.items()}

        def visit(cell: Value, totals: dict[int, Var]) -> None:
            *leading, column = k.unravel(cell, counts)
            column = column * self.lanes
            left = None if self.width is None else value(k, self.width) - column

            def place(index: int) -> Place:
                x = self.operands[index]
                start = x.moved(k, starts[index], [*leading, column], len(x.strides) - rank)
                return start, value(k, x.strides[-rank - 1 if across else -1])

            here = Evaluation(k, self.formula, across or Span(lanes, left), place, known)
            for step, carry in carries.items():
                here.values[step] = folds[step](carry.get(), here.value(steps[step].args[0]))
                carry.set(here.values[step])
            for step, total in totals.items():
                updated = folds[step](total.get(), here.value(steps[step].args[0]))
                if left:
                    updated = (k.lane_numbers(lanes) < left).select(updated, total.get())
                total.set(updated)
            here.store(one.stores)

        totals, carries = accumulators(one.reductions), accumulators(one.scans)
        end = thread.active.select(value(k, self.total), 0)
        if any(steps[i].detail == "add" for i in one.reductions):
            for start in k.range(thread.member, end, self.size * SUM_BLOCK):
                parts = accumulators(one.reductions)
                for cell in k.range(start, (start + self.size * SUM_BLOCK).min(end), self.size):
                    visit(cell, parts)
                for step, total in totals.items():
                    total.set(folds[step](total.get(), parts[step].get()))
        else:
            for cell in k.range(thread.member, end, self.size):
                visit(cell, totals)
        own = {i: t.get() if across else t.get().fold(folds[i]) for i, t in totals.items()}
        return {
            step: self._reduce_across_team(k, total, folds[step], thread)
            for step, total in own.items()
        }

    def _reduce_across_team(
        self, k: Code, own: Value, fold: Callable[..., Value], thread: TeamMember
    ) -> Value:
        """Reduces the members' values as a tree, and gives the result to each member."""
        if self.size == 1:
            return own
        span, words = Span(own.lanes), -(-own.lanes * own.dtype.itemsize // 8)
        mine = k.shared("team", self.group * words, I64).pointer(own.dtype) + k.member() * own.lanes
        gap, half = thread.spacing * own.lanes, self.size
        mine.store(own)
        while half := half // 2:
            k.barrier()
            with k.when(thread.member < half):
                mine.store(fold(mine.load(span), (mine + half * gap).load(span)))
        k.barrier()
        result = (mine + thread.member * -gap).load(span)
        k.barrier()
        return result
