"""The engines `sort` and `suppress` of a GPU, whose threads share each row."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I32, I64
from onnxjit.compiler.graph.serial import Sort
from onnxjit.compiler.kernels.gpu import ranking
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, Strided, show, value, values
from onnxjit.compiler.kernels.serial import overlap, sort_order
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.frozen import frozen
from onnxjit.plan import dims


@frozen()
class SortKernel:
    x: Strided
    result: Strided
    runs: Strided
    """Two copies of all rows, between which the phases go back and forth."""
    shape: tuple[Size, ...]
    total: Size
    count: Size
    phases: Size
    largest: bool
    group: int

    def write(self, k: Code) -> None:
        number, shape, phase = k.group() * self.group + k.member(), values(k, self.shape), k.phase()
        with k.when(number < (total := value(k, self.total))):
            *row, position = k.unravel(number, shape)
            runs = self.runs.at(k) + (number - position)

            def place(at: Value, item: Value) -> None:
                with k.when(phase.eq(value(k, self.phases) - 1)):
                    (self.result.at(k, row) + at).store(item.to(I64))
                with k.otherwise():
                    (runs + ((phase & 1) * total + at)).store(item)

            order = sort_order(self.x.at(k, row), value(k, self.x.strides[-1]), self.largest)
            earlier = runs + ((phase + 1) & 1) * total
            ranking.rank(k, phase, position, shape[-1], value(k, self.count), earlier, order, place)


def sort(problem: SerialWork, group: int) -> Launch:
    op = problem.op
    assert isinstance(op, Sort)
    args, (x, shape), result = Arguments(), problem.inputs[0], problem.output
    total, phases = dims.product(shape), ranking.phases_for(shape[-1])
    kernel = SortKernel(
        args.strided(x, x.strides),
        args.strided(result.access, result.access.strides),
        args.temporary(dims.minimum(phases - 1, 2) * total, I32),
        tuple(map(args.size, shape)),
        args.size(total),
        args.size(result.shape[-1]),
        args.size(phases),
        op.largest,
        group,
    )
    items = dims.ceil_div(total, group) * phases
    return Launch("sort", kernel, args, items, 0, show(shape), group, phases=phases)


@frozen()
class SuppressKernel:
    """Greedy non-maximum suppression, with a work-group for each row and a thread for each box.

    A block of boxes is first compared with those that are kept. Then each that is still free is
    kept in turn, and all later ones of the block are compared with it at once.
    """

    inputs: tuple[Strided, ...]
    result: Strided
    kept: Strided
    """The positions of each row's boxes that stay."""
    count: Size
    group: int

    def write(self, k: Code) -> None:
        row, member, count = [k.group()], k.member(), value(k, self.count)
        candidates, most, limit = (x.at(k, row).load() for x in self.inputs[1:])
        candidates, most = (x.max(0).min(count.to(I64)).to(k.index) for x in (candidates, most))
        kept, total, free = self.kept.at(k, row), k.var(0), k.shared("free", self.group, I32)

        def box_at(i: Value) -> list[Value]:
            return [self.inputs[0].at(k, [*row, i, k.const(side)]).load() for side in range(4)]

        for first in k.range(0, count, self.group):
            box = box_at((i := first + member).min(count - 1))
            size = (total.get() < most).select((candidates - first).min(self.group), 0)
            is_free, stays = k.var(member < size), k.var(member < 0)
            for j in k.range(0, total.get()):
                k.break_if(~is_free.get())
                is_free.set(~(overlap(box_at((kept + j).load()), box) > limit))
            (free + member).store(is_free.get().to(I32))
            k.barrier()
            for j in k.range(0, size):
                with k.when((free + j).load().ne(0) & (total.get() < most)):
                    with k.when(member.eq(j)):
                        (kept + total.get()).store(i)
                        stays.set(True)
                    with k.when((member > j) & (overlap(box_at(first + j), box) > limit)):
                        (free + member).store(0)
                    total.set(total.get() + 1)
                k.barrier()
            with k.when(i < count):
                (self.result.at(k, row) + i).store(stays.get())
            k.barrier(everywhere=True)


def suppress(problem: SerialWork, group: int) -> Launch:
    args, (result, (rows, count)) = Arguments(), problem.output
    kernel = SuppressKernel(
        tuple(args.strided(x.access, x.access.strides) for x in problem.inputs),
        args.strided(result, result.strides),
        args.temporary(rows * count, I32, (count,)),
        args.size(count),
        group,
    )
    return Launch("suppress", kernel, args, rows, 0, show(problem.inputs[0].shape), group)
