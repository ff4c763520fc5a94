"""The engine `suppress` of a GPU. It lists the scores that pass the threshold, sorts only those,
and then suppresses with a work-group for each row."""

from __future__ import annotations

from onnxjit.compiler.dtypes import I32
from onnxjit.compiler.kernels.gpu import ranking
from onnxjit.compiler.kernels.gpu.sort import sort_order
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, Strided, show, value
from onnxjit.compiler.kernels.suppression import Detections, overlap
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.ir import Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.frozen import frozen
from onnxjit.plan import dims


@frozen()
class _Stage:
    """What the three kernels share."""

    given: Detections
    classes: Size
    totals: Strided
    """How many scores of each row pass."""
    lists: Strided
    """For each row, their positions, and two runs of places in that list. The phases of the sort go
    back and forth between those."""
    phases: Size
    group: int

    def row(self, k: Code, number: Value) -> list[Value]:
        return k.unravel(number, [1, value(k, self.classes)])

    def positions(self, k: Code, number: Value) -> Value:
        return self.lists.at(k, [number])

    def run(self, k: Code, number: Value, phase: Value) -> Value:
        return self.lists.at(k, [number, 1 + (phase & 1)])


class ListKernel(_Stage):
    """Each thread counts its share of a row, and lists it after those of the threads before."""

    def write(self, k: Code) -> None:
        scores, member = self.given.scores.at(k, self.row(k, k.group())), k.member()
        counts, count, cursor = k.shared("counts", self.group, I32), k.var(0), k.var(0)
        for i in k.range(member, value(k, self.given.count), self.group):
            count.set(count.get() + self.given.passes(k, (scores + i).load()).to(k.index))
        (counts + member).store(count.get())
        k.barrier()
        for other in k.range(0, member):
            cursor.set(cursor.get() + (counts + other).load())
        for i in k.range(member, value(k, self.given.count), self.group):
            with k.when(self.given.passes(k, (scores + i).load())):
                (self.positions(k, k.group()) + cursor.get()).store(i)
                cursor.set(cursor.get() + 1)
        with k.when(member.eq(self.group - 1)):
            self.totals.at(k, [k.group()]).store(cursor.get())


class RankKernel(_Stage):
    def write(self, k: Code) -> None:
        blocks = (value(k, self.given.count) + self.group - 1) // self.group
        number, block = k.unravel(k.group(), [1, blocks])
        total, listed = self.totals.at(k, [number]).load(), self.positions(k, number)
        order = sort_order(self.given.scores.at(k, self.row(k, number)), k.const(1), True)
        earlier, later = (self.run(k, number, k.phase() + n) for n in (1, 0))

        def precedes(i: Value, j: Value) -> Value:
            return order((listed + i).load(), (listed + j).load())

        def place(at: Value, item: Value) -> None:
            (later + at).store(item)

        with k.when((own := block * self.group + k.member()) < total):
            ranking.rank(k, k.phase(), own, total, total, earlier, precedes, place)


@frozen()
class SuppressKernel(_Stage):
    """Each thread has a box of a block, and first compares it with those that are kept. Then each
    that is still free is kept in turn, and all later ones are compared with it at once."""

    is_strict: bool
    """Whether its barriers may depend on sizes alone, so that it cannot end early."""

    def write(self, k: Code) -> None:
        given, row, member = self.given, self.row(k, k.group()), k.member()
        most, limit, result = given.most_kept(k), given.limit.at(k).load(), given.result.at(k, row)
        candidates, listed = self.totals.at(k, [k.group()]).load(), self.positions(k, k.group())
        ranked = self.run(k, k.group(), value(k, self.phases) - 1)
        total, free = k.var(0), k.shared("free", self.group, I32)

        def position_of(rank: Value) -> Value:
            return (listed + (ranked + rank).load()).load()

        for first in k.range(
            0, value(k, given.count) if self.is_strict else candidates, self.group
        ):
            size = (total.get() < most).select((candidates - first).min(self.group), 0)
            if not self.is_strict:
                k.break_if(size <= 0)
            is_free, place = k.var(member < size), k.var(0)
            with k.when(is_free.get()):
                place.set(position_of(first + member))
            box = given.box(k, row, position := place.get())
            for j in k.range(0, total.get()):
                with k.when(is_free.get()):
                    kept = given.box(k, row, (result + (j + 1)).load())
                    is_free.set(~(overlap(kept, box) > limit))
            (free + member).store(is_free.get().to(I32))
            k.barrier()
            for j in k.range(0, self.group if self.is_strict else size):
                with k.when((free + j).load().ne(0) & (total.get() < most)):
                    total.set(total.get() + 1)
                    with k.when(member.eq(j)):
                        (result + total.get()).store(position)
                    better = given.box(k, row, position_of(first + j))
                    with k.when((member > j) & (overlap(better, box) > limit)):
                        (free + member).store(0)
                k.barrier()
            k.barrier(everywhere=True)
        with k.when(member.eq(0)):
            result.store(total.get())


def launch(problem: SerialWork, group: int, is_strict: bool = False) -> Launch:
    args, (batch, classes, count) = Arguments(), (shape := problem.inputs[1].shape)
    rows, phases = batch * classes, ranking.phases_for(count)
    shared = (
        Detections.of(args, problem),
        args.size(classes),
        args.temporary(rows, I32, (1,)),
        args.temporary(3 * rows * count, I32, (3 * count, count)),
        args.size(phases),
        group,
    )
    threads, detail = rows * dims.ceil_div(count, group) * phases, show(shape)
    first = (
        (problem, Launch("nonzero", ListKernel(*shared), args, rows, 0, detail, group)),
        (problem, Launch("sort", RankKernel(*shared), args, threads, 0, detail, group, (), phases)),
    )
    kernel = SuppressKernel(*shared, is_strict)
    return Launch("suppress", kernel, args, rows, 0, detail, group, first)
