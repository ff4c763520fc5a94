"""Applies the epilogue of a contraction to a tile of sums.

The sums go through local memory, so that each thread stores 16 bytes beside its neighbours', and so
that the formula is written out only a few times.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from onnxjit.compiler.kernels.formula import Evaluation, Place
from onnxjit.compiler.kernels.gpu.gemm.panels import height_of
from onnxjit.compiler.kernels.gpu.gemm.pipeline import CHUNK
from onnxjit.compiler.kernels.gpu.gemm.products import Row
from onnxjit.compiler.kernels.gpu.gemm.tiling import AnyTiling
from onnxjit.compiler.kernels.launch import Arguments, Size, Strided, divides, value, values
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Index, Span, Value
from onnxjit.compiler.problems import Contraction, Formula
from onnxjit.frozen import frozen
from onnxjit.plan.dims import Shape
from onnxjit.plan.records import DType

_IN_FLIGHT = 4
"""The vectors that a thread loads before it stores any, where the epilogue reads a whole tensor."""

_LANES_IN_FLIGHT = 32
"""More than this would not fit the registers beside the sums that still wait."""

_PADDING = 8
"""The spare sums after each row in local memory, which put a fragment's rows in different banks."""


@frozen()
class Epilogue:
    """A contraction's formula with its operands, whose axes are the batch, rows and columns."""

    dtype: DType
    formula: Formula
    operands: tuple[Strided, ...]
    rows: tuple[Size, ...]
    """The row axes as the operands see them."""
    height: Size
    width: Size
    lanes: int
    is_ragged: bool
    """Whether a row's last vector may be partial."""
    is_aligned: bool
    is_transposed: bool
    """Whether the first result is contiguous along the rows."""
    in_flight: int

    @staticmethod
    def plan(
        args: Arguments, problem: Contraction, rows: Shape, strides: Sequence[Shape]
    ) -> Epilogue:
        body, width = problem.body, problem.body.shape[-1]
        written = [operand for _, operand in body.formula.stores]
        lanes = max(CHUNK // max(x.memory.dtype.itemsize for x in body.written()), 2)
        lanes = max((n for n in (lanes, 8, 4) if n <= lanes and divides(n, width)), default=2)
        vectors = [(x, s) for x, s in zip(body.operands, strides, strict=True) if s[-1] == 1]
        moves = (move for x, s in vectors if x.buffer for move in (x.offset, *s[:-1]))
        gathers = any(step.op == "load" and step.args for step in body.formula.steps)
        reads = any(i not in written and 0 not in s[-2:] for i, s in enumerate(strides))
        return Epilogue(
            dtype=problem.dtype,
            formula=body.formula,
            operands=tuple(map(args.strided, body.operands, strides)),
            rows=tuple(map(args.size, rows)),
            height=args.size(height_of(problem)),
            width=args.size(width),
            lanes=lanes,
            is_ragged=not divides(lanes, width),
            is_aligned=not gathers and all(divides(lanes, move) for move in moves),
            is_transposed=strides[written[0]][-2] == 1 and strides[written[0]][-1] not in (0, 1),
            in_flight=min(_IN_FLIGHT, _LANES_IN_FLIGHT // lanes) if reads else 1,
        )

    def evaluate(
        self, k: Code, batch: Sequence[Value], row: Value, column: Value, span: Span, total: Value
    ) -> Evaluation:
        """Computes the results for one vector of sums. The caller stores them."""
        where = [*batch, *k.unravel(row, values(k, self.rows)), column]
        places: list[Place] = [(x.at(k, where), value(k, x.strides[-1])) for x in self.operands]
        evaluation = Evaluation(k, self.formula, span, places.__getitem__, result=total)
        for step, _ in self.formula.stores:
            evaluation.value(step)
        return evaluation

    def words(self, tiling: AnyTiling) -> int:
        """The local memory that one of a tile's strips takes."""
        return tiling.height // tiling.rows * (tiling.width + _PADDING) * self.dtype.itemsize // 4


@frozen()
class TileWriter:
    """The output tile of a work-group, whose corner is at the row `top` and the column `left`."""

    k: Code
    epilogue: Epilogue
    tiling: AnyTiling
    batch: Sequence[Value]
    top: Value
    left: Value

    def write(
        self, strips: Sequence[Sequence[Row]], memory: Value, words: int, is_wanted: Index = 1
    ) -> None:
        """Writes the tile if `is_wanted` is 1, through so many words of local memory."""
        k, tiling, epilogue = self.k, self.tiling, self.epilogue
        at_once = max(
            n for n in range(1, words // epilogue.words(tiling) + 1) if tiling.rows % n == 0
        )
        height, pitch = tiling.height // tiling.rows * at_once, tiling.width + _PADDING
        sums, end = memory.pointer(epilogue.dtype), self._end() * is_wanted
        # Where the compiler sees that one round is all, it frees the registers of the sums.
        for first in k.range(0, end if at_once < tiling.rows else end.min(1), height):
            for number, strip in enumerate(strips):
                with k.when(first.eq(start := number // at_once * height)):
                    put(strip, sums, pitch, start)
            k.barrier()

            def read(row: Value, column: Value, span: Span, first: Value = first) -> Value:
                return (sums + ((row - first) * pitch + column)).load(span)

            self.write_rows(first, height, read)
            k.barrier()

    def write_rows(
        self,
        first: Value,
        height: int,
        read: Callable[[Value, Value, Span], Value],
        part: Index = 0,
        parts: Index = 1,
        at_once: int = _IN_FLIGHT,
    ) -> None:
        """Writes one of several parts of these rows. `read` gives the sums at a place."""
        k, epilogue, group = self.k, self.epilogue, self.tiling.group
        lanes = min(epilogue.lanes, self.tiling.width)
        count = height * self.tiling.width // lanes
        at_once = min(at_once, epilogue.in_flight, -(-count // group))
        start, step = (k.const(n) * (at_once * group) for n in (part, parts))
        for cell in k.range(start + k.member(), count, step):
            pending = []
            for inside, row, column in self._cells(cell, at_once, first, height, lanes):
                total = read(row, column, Span(lanes, aligned=True))
                row, column = self.top + row, self.left + column
                left = value(k, epilogue.width) - column if epilogue.is_ragged else None
                span = Span(lanes, left, epilogue.is_aligned)
                pending.append((inside, epilogue.evaluate(k, self.batch, row, column, span, total)))
            for inside, evaluation in pending:
                with k.when(inside):
                    evaluation.store(epilogue.formula.stores)

    def _end(self) -> Value:
        return (value(self.k, self.epilogue.height) - self.top).min(self.tiling.height)

    def _cells(
        self, cell: Value, count: int, first: Value, height: int, lanes: int
    ) -> Iterator[tuple[Value, Value, Value]]:
        """Whether each of a thread's next vectors exists, and where it is. One that does not exist
        gets the place of one that does, so that its loads need no test."""
        k, tiling, across = self.k, self.tiling, self.tiling.width // lanes
        last_row = self._end().min(first + height) - 1
        last_column = (value(k, self.epilogue.width) - self.left - 1).min(tiling.width - 1)
        for number in (cell + n * tiling.group for n in range(count)):
            row, column = number // across, number % across
            if self.epilogue.is_transposed:
                row, column = number % height, number // height
            row, column = first + row, column * lanes
            inside = (row <= last_row) & (column <= last_column)
            yield inside, row.min(last_row), column.min(last_column // lanes * lanes)


def put(rows: Sequence[Row], target: Value, pitch: int, first: Index = 0) -> None:
    """Stores a thread's sums in a matrix that starts at the tile's row `first`."""
    for number, columns, sums in rows:
        for column, total in zip(columns, sums, strict=True):
            place = target + ((number - first) * pitch + column)
            place.store(total, Span(total.lanes, aligned=True))
