"""Runs a formula over one row with a team of threads, or over a long one with several teams.

Several teams take a part of the row each, and the task has a phase for each sweep over it. A sweep
leaves each part's totals in memory, and the later phases fold those in its place. A running sum
takes one more sweep, for the totals of the parts before its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from onnxjit.compiler.dtypes import identity
from onnxjit.compiler.kernels.formula import Evaluation, Place, needed
from onnxjit.compiler.kernels.gpu.teams import Team
from onnxjit.compiler.kernels.launch import Arguments, Size, Strided, divides, value, values
from onnxjit.compiler.kernels.row_passes import SUM_BLOCK, Pass, passes_of
from onnxjit.compiler.language.code import Code, Var
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import SCALAR, Span, Value
from onnxjit.compiler.problems import Formula
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape


def scans(formula: Formula) -> bool:
    """Whether the formula has a running sum, for which a thread takes one element at a time."""
    return any(step.op == "scan" for step in formula.steps)


def can_have_parts(formula: Formula) -> bool:
    """Early phases compute with totals that are not yet right, so no address may depend on one.
    And a running sum must not wait for another."""
    steps = formula.steps
    sources = needed(formula, (x.args[0] for x in steps if x.op == "scan"), ())
    addresses = needed(formula, (a for x in steps if x.op in ("check", "load") for a in x.args), ())
    indexes = any(steps[step].op in ("reduce", "scan") for step in addresses)
    return not indexes and all(steps[source].op != "scan" for source in sources)


class Position(NamedTuple):
    """The work of one team."""

    row: Sequence[Value]
    """The coordinates along the operands' axes that are not reduced."""
    active: Value
    """Whether the team has a row. An idle one repeats any, only to take part in the barriers."""
    across: Span | None = None
    """The rows that the team takes as one vector, along the last of their axes."""
    number: Value | None = None
    """The team's number among all, if rows may have parts. A row's parts are neighbours."""


@frozen()
class RowProgram:
    """A formula over rows. Vectors lie along the row's last axis, or across rows."""

    formula: Formula
    sweeps: tuple[Pass, ...]
    operands: tuple[Strided, ...]
    team: Team
    lanes: int
    """The lanes of a vector along the row."""
    counts: tuple[Size, ...]
    total: Size
    width: Size | None
    """The row's last axis, if its last vector may be partial."""
    parts: Size = 1
    partials: tuple[tuple[int, Strided], ...] = ()
    """For each reduction and running sum, the totals of each team."""

    @staticmethod
    def plan(
        args: Arguments,
        formula: Formula,
        operands: tuple[Strided, ...],
        shape: Shape,
        team: Team,
        lanes: int,
        parts: Dim = 1,
        totals: Dim = 0,
    ) -> RowProgram:
        """`totals` is the room that the teams of all parts need for one total each."""
        moving = tuple(any(s != 0 for s in x.strides[-len(shape) :]) for x in operands)
        cells = (*shape[:-1], dims.ceil_div(shape[-1], lanes))
        counts, total = tuple(map(args.size, cells)), args.size(dims.product(cells))
        width = None if divides(lanes, shape[-1]) else args.size(shape[-1])
        sweeps, partials = list[Pass](), dict[int, Strided]()
        for one in passes_of(formula, moving, keep=False):
            if parts != 1 and (fresh := tuple(x for x in one.scans if x not in partials)):
                sweeps.append(Pass(one.before, (), fresh, (), ()))
            sweeps.append(one)
            for step in (*one.scans, *one.reductions) if parts != 1 else ():
                if step not in partials:
                    partials[step] = args.temporary(totals, formula.steps[step].dtype)
        sizes, passed = (counts, total, width, args.simple(parts)), tuple(partials.items())
        return RowProgram(formula, tuple(sweeps), operands, team, lanes, *sizes, passed)

    def write(self, k: Code, position: Position) -> None:
        _Row(k, self, position).write()


class _Row:
    def __init__(self, k: Code, program: RowProgram, position: Position) -> None:
        self._k, self._program, self._position = k, program, position
        self._steps, self._partials = program.formula.steps, dict(program.partials)
        self._member, self._parts = program.team.member(k), value(k, program.parts)
        self._part = position.number % self._parts if position.number else k.const(0)
        self._lanes = position.across.lanes if position.across else program.lanes
        self._starts = [operand.at(k, position.row) for operand in program.operands]
        self._offsets: dict[int, Value] = {}
        """For each running sum, the total of the parts before this one."""

    def write(self) -> None:
        k, program, (row, active, across, _) = self._k, self._program, self._position
        moves = [value(k, x.strides[len(row) - 1] if across else 0) for x in program.operands]
        places: list[Place] = list(zip(self._starts, moves, strict=True))
        whole = Evaluation(k, program.formula, across or SCALAR, places.__getitem__)
        for phase, sweep in enumerate(program.sweeps):
            for step in sweep.before:
                whole.value(step)
            if sweep.reductions or sweep.stores:
                for step, total in self._sweep(phase, sweep, whole.values).items():
                    (self._offsets if self._steps[step].op == "scan" else whole.values)[step] = (
                        total
                    )
        looped = {store for sweep in program.sweeps for store in sweep.stores}
        if rest := [store for store in program.formula.stores if store not in looped]:
            is_first = active & self._member.eq(0) & self._part.eq(0)
            with k.when(
                is_first & self._takes(len(program.sweeps) - 1) if self._partials else is_first
            ):
                whole.store(rest)

    def _takes(self, phase: int) -> Value:
        """Whether this launch does the work of that phase."""
        return self._parts.eq(1) | self._k.phase().eq(phase)

    def _fold(self, step: int, a: Value, b: Value) -> Value:
        return OPERATIONS[str(self._steps[step].detail)](a, b)

    def _identity(self, step: int, lanes: int) -> Value:
        dtype = self._steps[step].dtype
        return self._k.const(identity(str(self._steps[step].detail), dtype), dtype, lanes)

    def _accumulators(self, steps: Sequence[int]) -> dict[int, Var]:
        return {step: self._k.var(self._identity(step, self._lanes)) for step in steps}

    def _sweep(self, phase: int, sweep: Pass, known: Mapping[int, Value]) -> dict[int, Value]:
        """Goes over the team's cells, and gives the totals of the sweep's reductions."""
        k, size, total = self._k, self._program.team.size, value(self._k, self._program.total)
        begin, end, length = k.const(0), total, total
        if self._partials:
            is_offsets = any(self._steps[step].op == "scan" for step in sweep.reductions)
            takes = self._takes(phase) & (self._parts > is_offsets)
            length = takes.select((total + self._parts - 1) // self._parts, 0)
            begin = self._part * length
            end = (begin + length).min(total)
        end = self._position.active.select(end, 0)
        totals, carries = self._accumulators(sweep.reductions), self._accumulators(sweep.scans)
        for step in sweep.scans if self._partials else ():
            carries[step].set(self._offsets[step])
        blocks = any(self._steps[step].detail == "add" for step in sweep.reductions)
        for start in k.range(0, length, size * SUM_BLOCK) if blocks else [k.const(0)]:
            sums = self._accumulators(sweep.reductions) if blocks else totals
            stop = (start + size * SUM_BLOCK).min(length) if blocks else length
            for cell, exists in self._cells(begin + start, stop - start, end, bool(carries)):
                self._visit(sweep, cell, exists, known, sums, carries)
            for step, block in sums.items() if blocks else ():
                totals[step].set(self._fold(step, totals[step].get(), block.get()))
        return {step: self._total(phase, step, own.get()) for step, own in totals.items()}

    def _cells(
        self, start: Value, count: Value, end: Value, in_step: bool
    ) -> Iterator[tuple[Value, Value | None]]:
        """This thread's cells. With `in_step`, all threads of the work-group take equally many, and
        a flag tells whether each is before `end`. Their loop must not depend on `start`, or
        Direct3D's compiler would refuse its barriers."""
        k, size = self._k, self._program.team.size
        if not in_step or size == 1:
            stop = (start + count).min(end)
            yield from ((x, None) for x in k.range(start + self._member, stop, size))
            return
        for offset in k.range(0, count, size):
            cell = start + offset + self._member
            yield cell.min(value(k, self._program.total) - 1), cell < end

    def _visit(
        self,
        sweep: Pass,
        cell: Value,
        exists: Value | None,
        known: Mapping[int, Value],
        totals: Mapping[int, Var],
        carries: Mapping[int, Var],
    ) -> None:
        k, program, across = self._k, self._program, self._position.across
        *leading, column = k.unravel(cell, values(k, program.counts))
        column, rank = column * program.lanes, len(program.counts)
        left = None if program.width is None else value(k, program.width) - column

        def place(index: int) -> Place:
            x = program.operands[index]
            start = x.moved(k, self._starts[index], [*leading, column], len(x.strides) - rank)
            return start, value(k, x.strides[-rank - 1 if across else -1])

        here = Evaluation(k, program.formula, across or Span(self._lanes, left), place, known)
        for step, carry in carries.items():
            own = here.value(self._steps[step].args[0]).splat(self._lanes)
            running = total = own
            if exists:
                nothing = self._identity(step, self._lanes)
                fold = OPERATIONS[str(self._steps[step].detail)]
                total, before = program.team.scan(k, exists.select(own, nothing), fold, nothing)
                running = fold(before, own)
            here.values[step] = self._fold(step, carry.get(), running)
            carry.set(self._fold(step, carry.get(), total))
        for step, accumulator in totals.items():
            updated = self._fold(step, accumulator.get(), here.value(self._steps[step].args[0]))
            for counts in filter(None, (left and k.lane_numbers(self._lanes) < left, exists)):
                updated = counts.select(updated, accumulator.get())
            accumulator.set(updated)
        if exists:
            with k.when(exists):
                here.store(sweep.stores)
        else:
            here.store(sweep.stores)

    def _total(self, phase: int, step: int, own: Value) -> Value:
        """A reduction's total from each thread's own, or after its phase, from the parts'."""
        k, team, (_, active, across, number) = self._k, self._program.team, self._position
        fold = OPERATIONS[str(self._steps[step].detail)]
        own = own if across else own.fold(fold)
        if not number:
            return team.reduce(k, own, fold)
        total, span = k.var(own), Span(own.lanes)
        mine = self._partials[step].at(k) + number * own.lanes
        count = self._part if self._steps[step].op == "scan" else self._parts
        for other in k.range(self._member, (k.phase() > phase).select(count, 0), team.size):
            total.set(fold(total.get(), (mine + (other - self._part) * own.lanes).load(span)))
        result = team.reduce(k, total.get(), fold)
        with k.when(active & self._member.eq(0) & k.phase().eq(phase) & (self._parts > 1)):
            mine.store(result)
        return result
