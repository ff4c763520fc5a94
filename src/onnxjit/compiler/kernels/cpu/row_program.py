"""Runs a formula over one row, in one pass for each layer of reductions."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence

from onnxjit.compiler.dtypes import I32, identity
from onnxjit.compiler.kernels.formula import Evaluation, Place, length
from onnxjit.compiler.kernels.launch import CACHE_LINE, Arguments, Local, divides
from onnxjit.compiler.kernels.row_passes import SUM_BLOCK, Pass, passes_of
from onnxjit.compiler.language.code import Code, Var, dot
from onnxjit.compiler.language.elements import OPERATIONS, storage
from onnxjit.compiler.language.ir import SCALAR, Span, Value
from onnxjit.compiler.problems import Formula
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_FAR, _MANY_STEPS, _STEPS_AHEAD = 512, 2048, 16
"""The hardware does not prefetch at a stride of so many elements, and so many steps of that miss
the cache."""


def vector_lanes(target: Target, formula: Formula) -> int:
    """The lanes in one register of the formula's main type."""
    data = [step.dtype for step in formula.steps if step.op == "reduce"]
    data = data or [formula.steps[step].dtype for step, _ in formula.stores]
    return min(map(target.lanes, data))


def unrolling(formula: Formula, strides: Sequence[Dim]) -> int:
    """How many registers to work on side by side. Independent chains hide each other's latency."""
    for step in formula.steps:
        stride = 0 if step.operand is None else strides[step.operand]
        lane_by_lane = stride not in (0, 1) or (step.op == "position" and stride != 0)
        if lane_by_lane or (step.op == "load" and step.args and stride == 0):
            return 1
    if length(formula) > 200 or any(strides[to] not in (0, 1) for _, to in formula.stores):
        return 1
    return 4


def is_short(size: Dim) -> bool:
    """Whether a row's loops cost so much beside its work that its length had better be baked in."""
    return isinstance(size, int) and size <= 256


def stash_size(sizes: Shape, across: int, lanes: int) -> Dim:
    """The elements that one value of a whole row takes, stored in whole vectors."""
    return dims.product(sizes[:-1]) * (sizes[-1] * across if across else sizes[-1] + lanes)


@frozen()
class RowProgram:
    """A formula over one row. Vectors lie along its last axis, or with `across`, across rows."""

    formula: Formula
    passes: tuple[Pass, ...]
    wide: int
    """The lanes of the main loop, or 0 if the masked loop does everything."""
    narrow: int
    """The lanes of the masked loop that finishes a row, or 0 if the main loop always does."""
    stashes: tuple[tuple[int, Local], ...]
    far_apart: tuple[int, ...] = ()
    """With vectors across rows, the operands that it prefetches."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        formula: Formula,
        sizes: Shape,
        strides: Sequence[Shape],
        across: int = 0,
        compact: bool = False,
        rows: Dim = 1,
    ) -> RowProgram:
        """`compact` asks for the least code, for a formula without reductions that seldom runs.

        The stashes have room for so many `rows`.
        """
        passes = passes_of(formula, tuple(any(s != 0 for s in operand) for operand in strides))
        wide, narrow = across, 0
        if not across:
            lanes, size = vector_lanes(target, formula), sizes[-1]
            wide = lanes * unrolling(formula, [operand[-1] for operand in strides])
            while wide > lanes and wide > dims.bounds(size)[1]:
                wide //= 2
            while wide > lanes and is_short(size) and divides(lanes, size) > divides(wide, size):
                wide //= 2
            narrow = 0 if divides(wide, size) else lanes
            if compact:
                wide, narrow = 0, lanes
        room = rows * stash_size(sizes, across, wide or narrow)
        stashes = tuple(
            (step, args.local(room, storage(formula.steps[step].dtype)))
            for one in passes
            for step in one.kept
        )
        steps = sizes[-1] if across and sizes else 0
        # A norm's open length is likely that of a signal, and a mean's that of a text.
        is_long = (dims.bounds(steps)[1] if passes[2:] else dims.hint(steps)) >= _MANY_STEPS
        far = (i for i, x in enumerate(strides) if is_long and dims.hint(x[-1]) >= _FAR)
        return RowProgram(formula, passes, wide, narrow, stashes, tuple(far))

    def row_stores(self) -> list[tuple[int, int]]:
        """The stores of values that a row has only one of."""
        looped = {store for one in self.passes for store in one.stores}
        return [store for store in self.formula.stores if store not in looped]

    @property
    def last_stores(self) -> tuple[tuple[int, int], ...]:
        """The stores of the last pass over the row."""
        return next((x.stores for x in self.passes[::-1] if x.stores or x.reductions), ())

    def write(
        self,
        k: Code,
        starts: Sequence[Value],
        sizes: Sequence[Value],
        strides: Sequence[Sequence[Value]],
        across: tuple[Span, Sequence[Value]] | None = None,
        results: Value | None = None,
    ) -> None:
        """`across` gives the lanes and each operand's stride over them. `results` points at the
        row's sums, for an epilogue."""
        RowWriter(k, self, starts, sizes, strides, across, results).write()


def _prefetch_lanes(first: Value, lanes: int, to_write: bool = False) -> None:
    for lane in range(0, lanes, CACHE_LINE // first.dtype.itemsize):
        (first + lane).prefetch(to_write)


def _running(x: Value, fold: str) -> Value:
    """The prefix fold of a vector: each lane combined with all the lanes before it."""
    lanes, shift, nothing = range(x.lanes), 1, x.like(identity(fold, x.dtype)).splat(x.lanes)
    while shift < x.lanes:
        picks = [lane - shift if lane >= shift else x.lanes for lane in lanes]
        x = x.apply(fold, x.shuffle(picks, nothing))
        shift *= 2
    return x


class RowWriter:
    """Writes a program's work on one row. `stashes` stand in for the program's own."""

    def __init__(
        self,
        k: Code,
        program: RowProgram,
        starts: Sequence[Value],
        sizes: Sequence[Value],
        strides: Sequence[Sequence[Value]],
        across: tuple[Span, Sequence[Value]] | None = None,
        results: Value | None = None,
        stashes: Mapping[int, Value] | None = None,
    ) -> None:
        self.k, self.program, self.starts, self.sizes = k, program, starts, sizes
        self.strides, self.across, self.results = strides, across, results
        self.stashes = stashes or {step: local.pointer(k) for step, local in program.stashes}
        span, steps = across or (SCALAR, [k.const(0)] * len(starts))
        self._row = Evaluation(k, program.formula, span, lambda i: (starts[i], steps[i]))
        self.known = self._row.values
        """The values that are the same all along the row."""
        self.upcoming: dict[int, Value] = {}
        """Some operands' starts in a later row. A pass prefetches those that it reads from
        there, and those that a later pass writes from this row."""

    def write(self) -> None:
        for one in self.passes():
            self.known.update(self.sweep(one, self.known))
        self.store_totals()

    def passes(self) -> Iterator[Pass]:
        """Yields each pass once the values that it starts from are known."""
        for one in self.program.passes:
            for step in one.before:
                self._row.value(step)
            yield one

    def store_totals(self) -> None:
        self._row.store(self.program.row_stores())

    def sweep(self, one: Pass, known: dict[int, Value], lanes: int = 1) -> dict[int, Value]:
        """Writes the loop of one pass, and gives its reductions, folded down to so many lanes."""
        if not one.reductions and not one.stores:
            return {}
        earlier = self.program.passes[: self.program.passes.index(one)]
        stashed = [step for other in earlier for step in other.kept]
        k, program, steps = self.k, self.program, self.program.formula.steps
        *outer, size = self.sizes
        advance = 1 if self.across else program.wide or 1
        rounds = size // advance if size.known is None else k.const(size.known // advance)
        bulk = rounds * program.wide if program.narrow else size
        cursor = k.var(0)

        def accumulators(lanes: int, among: Sequence[int] = one.reductions) -> dict[int, Var]:
            starts = {i: identity(str(steps[i].detail), steps[i].dtype) for i in among}
            return {i: k.var(k.const(start, steps[i].dtype, lanes)) for i, start in starts.items()}

        carries = accumulators(program.wide // advance, one.scans)

        def combine(step: int, a: Value, b: Value) -> Value:
            return OPERATIONS[str(steps[step].detail)](a, b)

        def visit(where: Sequence[Value], span: Span, totals: dict[int, Var]) -> None:
            here = self._evaluation(where, span, known, stashed, cursor.get())
            for step, carry in carries.items():
                terms = here.value(steps[step].args[0]).splat(span.lanes)
                terms = terms if self.across else _running(terms, str(steps[step].detail))
                sums = here.values[step] = combine(step, carry.get(), terms)
                carry.set(sums if self.across else sums.shuffle([span.lanes - 1]))
            for step, total in totals.items():
                updated = here.folded(steps[step], total.get())
                if span.active and not self.across:
                    active = span.active.min(span.lanes).to(I32)  # which one instruction compares
                    is_active = k.lane_numbers(span.lanes).to(I32) < active
                    updated = is_active.select(updated, total.get())
                total.set(updated)
            for step in one.kept:
                (self.stashes[step] + cursor.get()).store(here.value(step), Span(span.lanes))
            here.store(one.stores)
            self._prefetch(where, span.lanes)
            cursor.set(cursor.get() + span.lanes)

        def blocks() -> Iterator[tuple[Value | int, Value, dict[int, Var]]]:
            if not any(steps[i].detail == "add" for i in one.reductions):
                yield 0, bulk, totals
                return
            for start in k.range(0, bulk, advance * SUM_BLOCK):
                parts = accumulators(program.wide)
                yield start, (start + advance * SUM_BLOCK).min(bulk), parts
                for step, total in totals.items():
                    total.set(combine(step, total.get(), parts[step].get()))

        totals = accumulators(program.wide)
        tails = accumulators(program.narrow) if program.narrow else {}
        for leading in k.grid(outer):
            for start, stop, parts in blocks():
                for i in k.range(start, stop, advance):
                    visit((*leading, i), self.across[0] if self.across else Span(advance), parts)
            if program.narrow and program.wide and size.known is not None:
                for at in range(size.known // advance * advance, size.known, program.narrow):
                    active = size - at if size.known - at < program.narrow else None
                    visit((*leading, k.const(at)), Span(program.narrow, active), tails)
            elif program.narrow:
                for i in k.range(bulk, size, program.narrow):
                    visit((*leading, i), Span(program.narrow, size - i), tails)

        results = {step: total.get() for step, total in totals.items()}
        for step, total in ({} if self.across else results).items():
            fold = functools.partial(combine, step)
            if tails:
                total = fold(total.fold(fold, program.narrow), tails[step].get())
            results[step] = total.fold(fold, lanes)
        return results

    def _prefetch(self, where: Sequence[Value], lanes: int) -> None:
        written = {operand for _, operand in self.program.formula.stores}
        for operand in self.program.far_apart:
            strides, start = self.strides[operand], self.starts[operand]
            if start.type.pointer and self.across and self.across[1][operand].known == 1:
                _prefetch_lanes(start + (dot(where, strides) + strides[-1] * _STEPS_AHEAD), lanes)
        for operand, later in self.upcoming.items():
            strides, start = self.strides[operand], self.starts[operand]
            if later.type.pointer and strides[-1].known == 1:
                is_due = operand in written and not self.results  # an epilogue has one pass
                first = (start if is_due else later) + dot(where, strides)
                _prefetch_lanes(first, lanes, operand in written)

    def _evaluation(
        self,
        where: Sequence[Value],
        span: Span,
        known: dict[int, Value],
        stashed: list[int],
        cursor: Value,
    ) -> Evaluation:
        def place(operand: int) -> Place:
            strides = self.strides[operand]
            step = self.across[1][operand] if self.across else strides[-1]
            return self.starts[operand] + dot(where, strides), step

        result = self.results and (self.results + where[-1]).load(Span(span.lanes))
        here = Evaluation(self.k, self.program.formula, span, place, known, result)
        for step in stashed:
            here.values[step] = (self.stashes[step] + cursor).load(Span(span.lanes))
        return here
