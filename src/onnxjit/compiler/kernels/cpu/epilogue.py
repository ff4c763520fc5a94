"""Applies an epilogue to sums: in registers if it is short, or else in a loop over stored sums."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnxjit.compiler.kernels.cpu.byte_formulas import shortened
from onnxjit.compiler.kernels.cpu.row_program import RowProgram, RowWriter, unrolling
from onnxjit.compiler.kernels.formula import Evaluation, Place, length, load_strided
from onnxjit.compiler.kernels.launch import CACHE_LINE, Arguments, Strided, value, values
from onnxjit.compiler.kernels.routines import routine
from onnxjit.compiler.language.byte_vectors import pieces
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.language.shuffles import MOST_SPACING, concatenated, interleaved
from onnxjit.compiler.problems import Contraction, Formula, Stencil
from onnxjit.compiler.target import Target
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Shape, symbol

_SHORT = 14
"""The longest epilogue that runs on registers. A longer one compiles slowly and spills."""

_SHORT_TO_BYTES = 64
"""Integer products take so little time that a pass over stored sums would show."""

_SIDE_BY_SIDE = 4
"""The registers of sums whose bytes fill one."""


@frozen()
class Epilogue:
    """A tile's epilogue. The last two axes of its operands are the tile's rows and columns."""

    program: RowProgram
    operands: tuple[Strided, ...]
    short: bool
    columns: int = 0
    """If they are so few that vectors lie along the rows, their number."""
    woven: frozenset[int] = frozenset()
    """The results whose few columns then lie side by side."""

    @staticmethod
    def plan(
        args: Arguments,
        target: Target,
        problem: Contraction | Stencil,
        strides: Sequence[Shape],
        even_rows: bool = True,
        is_narrow: bool = False,
    ) -> Epilogue:
        """`even_rows` is whether one stride leads from each row of a tile to the next, and
        `is_narrow` whether the caller can use `on_columns`."""
        body = shortened(problem.body, target)
        strides = [*strides, *[(0,) * len(strides[0])] * (len(body.operands) - len(strides))]
        written, width = {operand for _, operand in body.formula.stores}, body.shape[-1]
        if (
            is_narrow
            and isinstance(width, int)
            and width <= MOST_SPACING
            and dims.bounds(dims.product(body.shape[:-1]))[1] > MOST_SPACING
        ):
            woven = frozenset(i for i in written if strides[i][-2:] == (width, 1))
            if all(i in woven or strides[i][-2] == 1 for i in written):
                down = [operand[-2:-1] for operand in strides]
                program = RowProgram.plan(
                    args, target, body.formula, (symbol("rows"),), down, compact=True
                )
                operands = tuple(map(args.strided, body.operands, strides))
                return Epilogue(program, operands, False, width, woven)
        if width == 1:  # a stride of 0 would mark a store as the same for the whole row
            strides = [(*s[:-1], int(i in written)) for i, s in enumerate(strides)]
        contiguous = unrolling(body.formula, [operand[-1] for operand in strides]) > 1
        short = (
            even_rows
            and contiguous
            and length(body.formula) <= (_SHORT_TO_BYTES if _makes_bytes(body.formula) else _SHORT)
        )
        along, any_length = [operand[-1:] for operand in strides], (symbol("columns"),)
        program = RowProgram.plan(args, target, body.formula, any_length, along, compact=short)
        operands = tuple(map(args.strided, body.operands, strides))
        return Epilogue(program, operands, short)

    @property
    def joins_rows(self) -> bool:
        """Whether it is faster on several rows at once."""
        return _makes_bytes(self.program.formula)

    @property
    def prefetched(self) -> list[int]:
        """The operands that lie in memory, and have a row of their own for each row of sums."""
        return [
            index
            for index, x in enumerate(self.operands)
            if isinstance(x.buffer, int) and x.strides[-2] != 0 and x.strides[-1] == 1
        ]

    def prefetch(
        self, k: Code, corner: Sequence[Value], rows: int, columns: int, skip: Index = 0
    ) -> None:
        """Prefetches a tile's outputs and residuals while its sums are still being added up.

        They lie too far apart for the hardware prefetcher. The tile is `skip` rows down.
        """
        written = {operand for _, operand in self.program.formula.stores}
        for index in self.prefetched:
            down = value(k, (operand := self.operands[index]).strides[-2])
            start = corner[index] + down * skip
            for row in range(rows):
                for column in range(0, columns, CACHE_LINE // operand.dtype.itemsize):
                    (start + (down * row + column)).prefetch(index in written)

    def on_registers(
        self, k: Code, corner: Sequence[Value], rows: Sequence[Sequence[Value]], span: Span
    ) -> None:
        """Applies the epilogue to sums in registers.

        `corner` points at each operand's first element.
        """
        formula = self.program.formula
        # What does not change from row to row, such as a bias, is loaded once.
        same: set[int] = set()
        for index, step in enumerate(formula.steps):
            fixed = step.operand is None or self.operands[step.operand].strides[-2] == 0
            if fixed and step.op != "result" and same.issuperset(step.args):
                same.add(index)
        joins = (
            _makes_bytes(formula) and not span.active and span.lanes.bit_count() == 1 < span.lanes
        )
        together = _SIDE_BY_SIDE if joins else 1
        along = math.gcd(together, len(rows[0]))
        down, wide = together // along, span._replace(lanes=span.lanes * along)
        shared: dict[int, dict[int, Value]] = {}

        def part(row: int, column: int) -> Evaluation:
            def place(operand: int) -> Place:
                down, across = (value(k, s) for s in self.operands[operand].strides[-2:])
                return corner[operand] + down * row + across * (column * span.lanes), across

            total = concatenated(rows[row][column : column + along])
            return Evaluation(k, formula, wide, place, shared.get(column), total)

        top = 0
        while top < len(rows):
            count = min(down, 1 << (len(rows) - top).bit_length() - 1)
            for column in range(0, len(rows[0]), along):
                parts = [part(row, column) for row in range(top, top + count)]
                if parts[1:]:
                    _evaluate_together(formula, wide.lanes, parts, same, part(top, column))
                for one in parts:
                    one.store(formula.stores)
                known = parts[0].values
                shared[column] = {step: known[step] for step in same & known.keys()}
            top += count

    @routine
    def on_columns(
        self, k: Code, corner: Sequence[Value], sums: Value, pitch: int, count: Value
    ) -> None:
        """Applies the epilogue to so many stored rows, which a vector of readable rows follows."""
        formula, lanes = self.program.formula, self.program.narrow
        for top in k.range(0, count, lanes):
            places = zip(self.operands, corner, strict=True)
            starts, left = (
                [x.moved(k, start, [top], len(x.strides) - 2) for x, start in places],
                count - top,
            )

            def column(index: int, starts: list[Value] = starts, top: Value = top) -> Evaluation:
                def place(operand: int) -> Place:
                    down, across = values(k, self.operands[operand].strides[-2:])
                    return starts[operand] + across * index, down

                total = load_strided(k, sums + (top * pitch + index), k.const(pitch), Span(lanes))
                return Evaluation(k, formula, Span(lanes, count - top), place, result=total)

            columns = list(map(column, range(self.columns)))
            results = [[x.value(step).splat(lanes) for x in columns] for step, _ in formula.stores]
            for (step, to), vectors in zip(formula.stores, results, strict=True):
                for number, x in enumerate(interleaved(vectors) if to in self.woven else ()):
                    active = (left * self.columns - number * lanes).max(0)
                    (starts[to] + number * lanes).store(x, Span(lanes, active))
                for one in () if to in self.woven else columns:
                    one.store([(step, to)])

    def on_row(
        self, k: Code, starts: Sequence[Value], sums: Value, count: Value, ahead: int = 0
    ) -> None:
        """Applies the epilogue to a stored row of sums, which a readable vector must follow.

        A long epilogue meanwhile prefetches the row that is so many `ahead`.
        """
        strides = [[value(k, operand.strides[-1])] for operand in self.operands]
        writer = RowWriter(k, self.program, starts, [count], strides, results=sums)
        for index in self.prefetched if ahead and not self.short else ():
            down = value(k, self.operands[index].strides[-2])
            writer.upcoming[index] = starts[index] + down * ahead
        writer.write()


def _makes_bytes(formula: Formula) -> bool:
    return any(step.op in ("quantize", "lookup") for step in formula.steps)


def _evaluate_together(
    formula: Formula, lanes: int, parts: Sequence[Evaluation], same: set[int], whole: Evaluation
) -> None:
    """Gives each part its results, which are computed on all their vectors end to end."""
    first, known = parts[0], whole.values
    for index, step in enumerate(formula.steps):
        if index in same:
            x = first.value(index)
            known[index] = concatenated([x] * len(parts)) if x.lanes > 1 else x
        elif step.op in ("result", "position", "load", "check"):
            known[index] = concatenated([part.value(index).splat(lanes) for part in parts])
    for index, _ in formula.stores:
        results = pieces(whole.value(index).splat(lanes * len(parts)), lanes)
        for part, x in zip(parts, results, strict=True):
            part.values[index] = x
