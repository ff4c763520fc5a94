"""The engines `scatter`, `sort` and `suppress`, for every device.

Each row is a sequence of steps that one thread takes, so results do not depend on timing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.graph import serial
from onnxjit.compiler.kernels.formula import checked
from onnxjit.compiler.kernels.gpu.cells import group_size, lanes_of
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, Strided, show, value, values
from onnxjit.compiler.kernels.problems import Access, Buffer, Steps
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import SCALAR, Index, Span, Value
from onnxjit.compiler.target import Target
from onnxjit.devices.base import Traits
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_GROUP = 32
"""Rows take very different times, so small groups waste the least."""


@dataclass(frozen=True)
class _Rows:
    """Deals rows to the threads of either family."""

    counts: tuple[Size, ...]
    total: Size
    group: int
    """0 on the CPU."""

    def each(self, k: Code) -> Iterator[list[Value]]:
        if self.group:
            first = k.group() * self.group + k.member()
            rows = k.range(first, (first + 1).min(value(k, self.total)))
        else:
            rows = k.range(*k.items())
        for row in rows:
            yield k.unravel(row, values(k, self.counts))


@dataclass(frozen=True)
class ScatterKernel:
    """The operands' axes are the rows, then the steps. The last row axis counts vectors."""

    rows: _Rows
    steps: tuple[Size, ...]
    lanes: int
    width: Size
    fold: str
    result: Strided
    updates: Strided
    indices: tuple[tuple[Strided, Strided, Size, Size], ...]
    """Each with its fault record, and the size and stride of the axis that it picks along."""

    def write(self, k: Code) -> None:
        for *row, cell in self.rows.each(k):
            row.append(column := cell * self.lanes)
            span = Span(self.lanes, value(k, self.width) - column) if self.lanes > 1 else SCALAR
            for step in k.grid(values(k, self.steps)):
                target = self.result.at(k, row)
                for index, fault, size, stride in self.indices:
                    picked, limit = index.at(k, [*row, *step]).load(), value(k, size).to(I64)
                    place = checked(k, SCALAR, fault.at(k), picked, limit)
                    target = target + place.to(k.index) * value(k, stride)
                new = self.updates.at(k, [*row, *step]).load(span)
                target.store(
                    OPERATIONS[self.fold](target.load(span), new) if self.fold else new, span
                )


@dataclass(frozen=True)
class SortKernel:
    """The result is a heap of the best so far, the worst on top, and at last sorted in place."""

    rows: _Rows
    x: Strided
    result: Strided
    length: Size
    count: Size
    largest: bool

    def write(self, k: Code) -> None:
        length, count, stride = values(k, (self.length, self.count, self.x.strides[-1]))
        for row in self.rows.each(k):
            self._sort(k, self.x.at(k, row), stride, self.result.at(k, row), length, count)

    def _sort(
        self, k: Code, x: Value, stride: Value, heap: Value, length: Value, count: Value
    ) -> None:
        def precedes(i: Value, j: Value) -> Value:
            a, b = (
                (x + n.to(k.index) * stride).load() for n in ((j, i) if self.largest else (i, j))
            )
            less, same = a < b, a.eq(b)
            if a.dtype.kind == "f":
                less, same = less | (a.eq(a) & b.ne(b)), same | (a.ne(a) & b.ne(b))
            return less | (same & (i < j))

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

        for i in k.range(0, count):
            sink((count - 1 - i).to(I64), count - 1 - i, count)
        for i in k.range(count, length):
            with k.when(precedes(i.to(I64), heap.load())):
                sink(i.to(I64), 0, count)
        for i in k.range(1, count):
            end = heap + (count - i)
            item = end.load()
            end.store(heap.load())
            sink(item, 0, count - i)


@dataclass(frozen=True)
class SuppressKernel:
    rows: _Rows
    inputs: tuple[Strided, ...]
    result: Strided
    kept: Strided
    """Where each row lists the boxes that stay."""
    count: Size

    def write(self, k: Code) -> None:
        for row in self.rows.each(k):
            boxes, (candidates, most, limit) = (
                self.inputs[0],
                (x.at(k, row).load() for x in self.inputs[1:]),
            )
            stays, kept, total = self.result.at(k, row), self.kept.at(k, row), k.var(0)

            def corners(
                index: Value, row: Sequence[Value] = row, boxes: Strided = boxes
            ) -> list[Value]:
                return [boxes.at(k, [*row, index, k.const(c)]).load() for c in range(4)]

            for i in k.range(0, value(k, self.count)):
                free = k.var((i.to(I64) < candidates) & (total.get().to(I64) < most))
                box = corners(i)
                for j in k.range(0, total.get()):
                    k.break_if(~free.get())
                    free.set(~(_overlap(box, corners((kept + j).load().to(k.index))) > limit))
                (stays + i).store(free.get())
                with k.when(free.get()):
                    (kept + total.get()).store(i.to(I64))
                    total.set(total.get() + 1)


def _overlap(a: Sequence[Value], b: Sequence[Value]) -> Value:
    tall, wide = ((a[i + 2].min(b[i + 2]) - a[i].max(b[i])).max(0) for i in range(2))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return tall * wide / (first + second - tall * wide)


def launch(problem: Steps, target: Target | Traits) -> Launch:
    args, op, result = Arguments(), problem.op, problem.output
    group = 0 if isinstance(target, Target) else min(group_size(target), _GROUP)
    total: Dim = 1

    def rows(counts: Shape) -> _Rows:
        nonlocal total
        total = dims.product(counts)
        return _Rows(tuple(map(args.size, counts)), args.size(total), group)

    def whole(access: Access) -> Strided:
        return args.strided(access, access.strides)

    kernel: ScatterKernel | SortKernel | SuppressKernel
    first, (*outer, count) = problem.inputs[0], result.shape or (1,)
    if isinstance(op, serial.Scatter):
        kernel = _scatter(args, problem, op, target, rows)
    elif isinstance(op, serial.Sort):
        x, heap, length = whole(first.access), whole(result.access), args.size(first.shape[-1])
        kernel = SortKernel(rows(tuple(outer)), x, heap, length, args.size(count), op.largest)
    else:
        args.temporaries.add(kept := Buffer(I64, dims.product(result.shape)))
        inputs = tuple(whole(x.access) for x in problem.inputs)
        lists = whole(Access(kept, 0, result.access.strides))
        kernel = SuppressKernel(
            rows(tuple(outer)), inputs, whole(result.access), lists, args.size(count)
        )
    engine, items = type(op).__name__.lower(), dims.ceil_div(total, group or 1)
    return Launch(engine, kernel, args, items, 0, show(first.shape), group or 1)


def _scatter(
    args: Arguments,
    problem: Steps,
    op: serial.Scatter,
    target: Target | Traits,
    rows: Callable[[Shape], _Rows],
) -> ScatterKernel:
    (updates, *indices), result = problem.inputs, problem.output
    moves = {a: s for a, s in zip(op.follows, result.access.strides, strict=True) if a is not None}
    free = sorted(axis for axis in moves if updates.shape[axis] != 1)
    steps = [axis for axis, size in enumerate(updates.shape) if axis not in moves and size != 1]
    width, lanes, dtype = updates.shape[free[-1]] if free else 1, 1, result.access.memory.dtype
    if free and (moves[last := free[-1]], updates.access.strides[last]) == (1, 1):
        wide = target.lanes(dtype) if isinstance(target, Target) else lanes_of(target, dtype, width)
        lanes = 1 if any(x.access.strides[last] != 0 for x in indices) else wide

    def ordered(access: Access) -> Strided:
        along = [access.strides[axis] for axis in free] or [0]
        return args.strided(access, (*along, *(access.strides[axis] for axis in steps)))

    axes = zip(op.follows, result.shape, result.access.strides, strict=True)
    picked = [(size, stride) for axis, size, stride in axes if axis is None]
    return ScatterKernel(
        rows=rows((*(updates.shape[axis] for axis in free[:-1]), dims.ceil_div(width, lanes))),
        steps=tuple(args.size(updates.shape[axis]) for axis in steps),
        lanes=lanes,
        width=args.size(width),
        fold=op.fold,
        result=args.strided(result.access, [moves[axis] for axis in free] or [0]),
        updates=ordered(updates.access),
        indices=tuple(
            (ordered(x.access), args.strided(Access(fault, 0, ()), ()), args.size(n), args.size(s))
            for x, fault, (n, s) in zip(indices, problem.faults, picked, strict=True)
        ),
    )
