"""The kernels of `scatter`, `sort` and `suppress` for processors, and of a GPU's short scatters.

Each row is a sequence of steps that one thread takes, so results do not depend on timing. On the
CPU, a long sort or suppression is cut into phases, between which the run can be interrupted.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence

from onnxjit.compiler.dtypes import BOOL, I64
from onnxjit.compiler.graph import serial
from onnxjit.compiler.kernels.formula import checked
from onnxjit.compiler.kernels.launch import (
    Arguments,
    Launch,
    Size,
    Strided,
    Template,
    show,
    value,
    values,
)
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import SCALAR, Index, Span, Value
from onnxjit.compiler.problems import Access, SerialWork
from onnxjit.frozen import frozen
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

STEP_EFFORT = 64
"""The cost of one serial step, in flops of vector code."""

_SINK_EFFORT = 256 * STEP_EFFORT
"""Sinking an item through a large heap misses the cache at most levels."""

_OVERLAP_EFFORT = 16
"""The cost for each pair of boxes. Only half of the pairs are compared."""

_PHASE_EFFORT = 8_000_000_000


@frozen()
class RowSpread:
    """Distributes rows over the threads of the CPU or of a GPU."""

    counts: tuple[Size, ...]
    total: Size
    group: int
    """The threads of a work-group, or 0 on the CPU."""
    phases: Size

    @staticmethod
    def of(args: Arguments, counts: Shape, group: int, phases: Dim = 1) -> RowSpread:
        sizes = tuple(map(args.size, counts))
        return RowSpread(sizes, args.size(dims.product(counts)), group, args.simple(phases))

    def launch(
        self, engine: str, kernel: Template, args: Arguments, shape: Shape, effort: Dim
    ) -> Launch:
        group, phases = self.group or 1, args.dim(self.phases)
        items = dims.ceil_div(args.dim(self.total), group) * phases
        return Launch(
            engine, kernel, args, items, 0, show(shape), group, phases=phases, effort=effort
        )

    def each(self, k: Code) -> Iterator[tuple[list[Value], Value]]:
        """The coordinates of each row, and the phase."""
        if self.group:
            first = k.group() * self.group + k.member()
            rows = k.range(first, (first + 1).min(value(k, self.total)))
        else:
            rows = k.range(*k.items())
        for item in rows:
            if self.phases == 1:
                yield k.unravel(item, values(k, self.counts)), k.const(0)
            else:
                phase, *row = k.unravel(item, values(k, (self.phases, *self.counts)))
                yield row, phase

    def share(self, k: Code, phase: Value, steps: Value) -> tuple[Value, Value]:
        """The first of a row's steps that falls to this phase, and the first of the next."""
        if self.phases == 1:
            return k.const(0), steps
        first, end = (steps * (phase + n) // value(k, self.phases) for n in (0, 1))
        return first, end


@frozen()
class ScatterKernel:
    """The scatter kernel. Its operands' axes are the rows and then the steps."""

    rows: RowSpread
    steps: tuple[Size, ...]
    lanes: int
    width: Size
    fold: str
    result: Strided
    updates: Strided
    indices: tuple[tuple[Strided, Strided, Size, Size], ...]
    """The index operands, each with its fault record and the size and stride of its axis."""

    def write(self, k: Code) -> None:
        for (*row, cell), _ in self.rows.each(k):
            row.append(cell * self.lanes)
            span = self.span(k, row)
            for step in k.grid(values(k, self.steps)):
                target, _, inside = self.target(k, row, step)
                new = self.updates.at(k, [*row, *step]).load(span)
                new = OPERATIONS[self.fold](target.load(span), new) if self.fold else new
                with k.when(inside):  # the result may be the caller's own cache
                    target.store(new, span)

    def span(self, k: Code, row: Sequence[Value]) -> Span:
        return Span(self.lanes, value(k, self.width) - row[-1]) if self.lanes > 1 else SCALAR

    def target(
        self, k: Code, row: Sequence[Value], step: Sequence[Value]
    ) -> tuple[Value, Value, Value]:
        """Where an update goes, that place's number in its row, and whether it is in range."""
        target, number, inside = self.result.at(k, row), k.const(0), k.const(True, BOOL)
        for index, fault, size, stride in self.indices:
            picked, limit = index.at(k, [*row, *step]).load(), value(k, size).to(I64)
            place = checked(k, SCALAR, fault.at(k), picked, limit).to(k.index)
            inside &= (picked >= -limit) & (picked < limit)
            target, number = target + place * value(k, stride), number * value(k, size) + place
        return target, number, inside


def sort_order(x: Value, stride: Value, largest: bool) -> Callable[[Value, Value], Value]:
    """A function that tells whether one position of the row `x` goes before another."""

    def precedes(i: Value, j: Value) -> Value:
        a, b = ((x + n.to(stride.dtype) * stride).load() for n in ((j, i) if largest else (i, j)))
        less, same = a < b, a.eq(b)
        if a.dtype.kind == "f":
            less, same = less | (a.eq(a) & b.ne(b)), same | (a.ne(a) & b.ne(b))
        return less | (same & (i < j))

    return precedes


@frozen()
class SortKernel:
    """A heap sort.

    The result holds the best items so far with the worst on top, and is then sorted.
    """

    rows: RowSpread
    x: Strided
    result: Strided
    length: Size
    count: Size
    largest: bool

    def write(self, k: Code) -> None:
        for row, phase in self.rows.each(k):
            self._sort(k, self.x.at(k, row), self.result.at(k, row), phase)

    def _sort(self, k: Code, x: Value, heap: Value, phase: Value) -> None:
        length, count, stride = values(k, (self.length, self.count, self.x.strides[-1]))
        precedes = sort_order(x, stride, self.largest)

        def sink(item: Value, start: Index, size: Value) -> None:
            hole = k.var(start)
            with k.loop():
                k.break_if(hole.get() >= size // 2)
                left = hole.get() * 2 + 1
                right = (left + 1).min(size - 1)
                child = precedes((heap + left).load(), (heap + right).load()).select(right, left)
                k.break_if(~precedes(item, worse := (heap + child).load()))
                (heap + hole.get()).store(worse)
                hole.set(child)
            (heap + hole.get()).store(item)

        first, end = self.rows.share(k, phase, length + count)
        for i in k.range(first, end.min(count)):
            sink((count - 1 - i).to(I64), count - 1 - i, count)
        for i in k.range(first.max(count), end.min(length)):
            with k.when(precedes(i.to(I64), heap.load())):
                sink(i.to(I64), 0, count)
        for i in k.range((first - length).max(1), end - length):
            last = heap + (count - i)
            item = last.load()
            last.store(heap.load())
            sink(item, 0, count - i)


@frozen()
class SuppressKernel:
    """Greedy non-maximum suppression. Each box is compared with a vector of kept ones."""

    rows: RowSpread
    inputs: tuple[Strided, ...]
    result: Strided
    kept: Strided
    """The boxes that stay in each row, with a line for each of the four coordinates."""
    totals: Strided
    """How many boxes of each row have been kept in the phases so far."""
    count: Size
    lanes: int

    def write(self, k: Code) -> None:
        for row, phase in self.rows.each(k):
            boxes, sides = self.inputs[0], [k.const(side) for side in range(4)]
            candidates, most, limit = (x.at(k, row).load() for x in self.inputs[1:])
            kept = [self.kept.at(k, [*row, side]) for side in sides]
            total = k.var(0)
            with k.when(phase > 0):
                total.set(self.totals.at(k, row).load().to(k.index))
            for i in k.range(*self.rows.share(k, phase, value(k, self.count))):
                free = k.var((i.to(I64) < candidates) & (total.get().to(I64) < most))
                box = [boxes.at(k, [*row, i, side]).load() for side in sides]
                for j in k.range(0, total.get(), self.lanes):
                    k.break_if(~free.get())
                    span = Span(self.lanes, total.get() - j) if self.lanes > 1 else SCALAR
                    overlaps = overlap([(line + j).load(span) for line in kept], box)
                    free.set(~(overlaps > limit).fold(operator.or_))
                (self.result.at(k, row) + i).store(free.get())
                with k.when(free.get()):
                    for line, coordinate in zip(kept, box, strict=True):
                        (line + total.get()).store(coordinate)
                    total.set(total.get() + 1)
            self.totals.at(k, row).store(total.get().to(I64))


def overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    """The intersection of two boxes over their union."""
    tall, wide = ((a[i + 2].min(b[i + 2]) - a[i].max(b[i])).max(0) for i in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return tall * wide / (first + second - tall * wide)


def _phases(effort: Dim, group: int) -> Dim:
    return 1 if group else effort // _PHASE_EFFORT + 1


def sort(problem: SerialWork, group: int = 0) -> Launch:
    op = problem.op
    assert isinstance(op, serial.Sort)
    args, ((x, shape),), (result, (*outer, count)) = Arguments(), problem.inputs, problem.output
    effort = STEP_EFFORT * dims.product(shape) + _SINK_EFFORT * dims.product((*outer, count))
    rows = RowSpread.of(args, tuple(outer), group, _phases(effort, group))
    sizes = args.size(shape[-1]), args.size(count)
    kernel = SortKernel(rows, args.strided(x), args.strided(result), *sizes, op.largest)
    return rows.launch("sort", kernel, args, shape, effort)


def suppress(problem: SerialWork, lanes: int = 1, group: int = 0) -> Launch:
    args, (boxes, shape), (result, (total, count)) = Arguments(), problem.inputs[0], problem.output
    effort = STEP_EFFORT * dims.product(shape) + _OVERLAP_EFFORT * total * count * count
    kernel = SuppressKernel(
        RowSpread.of(args, (total,), group, _phases(effort, group)),
        tuple(args.strided(x.access) for x in problem.inputs),
        args.strided(result),
        args.temporary(4 * total * count, boxes.memory.dtype, (4 * count, count)),
        args.temporary(total, I64, (1,)),
        args.size(count),
        lanes,
    )
    return kernel.rows.launch("suppress", kernel, args, shape, effort)


def _scatter_axes(problem: SerialWork) -> tuple[dict[int, Dim], list[int]]:
    """The updates' axes that are rows, each with its stride in the result, and those of steps."""
    op, shape, result = problem.op, problem.inputs[0].shape, problem.output.access
    assert isinstance(op, serial.Scatter)
    moves = dict(zip(op.follows, result.strides, strict=True))
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    return {axis: moves[axis] for axis in axes if axis in moves}, [
        a for a in axes if a not in moves
    ]


def scatter_run(problem: SerialWork) -> Dim:
    """How many neighbouring updates go to neighbouring places, and so can make up vectors."""
    (updates, *indices), (rows, _) = problem.inputs, _scatter_axes(problem)
    if not rows or (rows[last := max(rows)], updates.access.strides[last]) != (1, 1):
        return 1
    return 1 if any(x.access.strides[last] != 0 for x in indices) else updates.shape[last]


def scatter(problem: SerialWork, lanes: int, group: int = 0) -> Launch:
    args, op, (updates, *indices), result = Arguments(), problem.op, problem.inputs, problem.output
    assert isinstance(op, serial.Scatter)
    rows, steps = _scatter_axes(problem)
    *outer, width = [updates.shape[axis] for axis in rows] or [1]

    def ordered(access: Access) -> Strided:
        along = [access.strides[axis] for axis in rows] or [0]
        return args.strided(access, (*along, *(access.strides[axis] for axis in steps)))

    axes = zip(op.follows, result.shape, result.access.strides, strict=True)
    picked = [(size, stride) for axis, size, stride in axes if axis is None]
    kernel = ScatterKernel(
        rows=RowSpread.of(args, (*outer, dims.ceil_div(width, lanes)), group),
        steps=tuple(args.size(updates.shape[axis]) for axis in steps),
        lanes=lanes,
        width=args.size(width),
        fold=op.fold,
        result=args.strided(result.access, [*rows.values()] or [0]),
        updates=ordered(updates.access),
        indices=tuple(
            (ordered(x.access), args.whole(fault), args.size(n), args.size(s))
            for x, fault, (n, s) in zip(indices, problem.faults, picked, strict=True)
        ),
    )
    effort = STEP_EFFORT * dims.product(updates.shape)
    return kernel.rows.launch("scatter", kernel, args, updates.shape, effort)
