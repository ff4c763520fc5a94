"""The engine `forest`, for every device. Its code does not depend on the trees.

A walk has no branch, but each step waits for two loads in a row. So the CPU takes several walks at
once: rows through one tree, or for the rows that are left, one row through several trees. Either
way a row's leaves are folded in the order of the trees. The walks are scalar, since a vector's
gathers are slow on AMD's processors. A node is one test of an unsigned key against a threshold.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxjit.compiler.dtypes import I32, identity
from onnxjit.compiler.graph.forest import Forest
from onnxjit.compiler.kernels.launch import Arguments, Launch, Size, Strided, value
from onnxjit.compiler.language.code import Code
from onnxjit.compiler.language.elements import OPERATIONS
from onnxjit.compiler.language.ir import SCALAR, Span, Value
from onnxjit.compiler.problems import SerialWork
from onnxjit.frozen import frozen
from onnxjit.plan import dims

_BLOCK_BYTES = 1 << 16
"""The keys of the rows that go through a tree together, while that tree is in cache."""

_STEP_EFFORT = 64


@frozen()
class ForestKernel:
    keys: Strided
    result: Strided
    nodes: Strided
    trees: Strided
    values: Strided | None
    rows: Size
    tree_count: Size
    columns: int
    targets: int
    width: int
    """How many values a leaf has."""
    fold: str
    lanes: int
    walks: int
    """How many walks are interleaved."""
    rows_per_item: int
    group: int
    """The threads of a work-group, each of which takes a row, or 0 on the CPU."""

    def write(self, k: Code) -> None:
        rows = value(k, self.rows)
        if self.group:
            with k.when((row := k.group() * self.group + k.member()) < rows):
                self._clear(k, row, row + 1)
                self._across_rows(k, row, row + 1)
            return
        begin, end = ((item * self.rows_per_item).min(rows) for item in k.items())
        fitting = _BLOCK_BYTES // (self.columns * self.keys.dtype.itemsize * self.walks)
        block = max(fitting, 4) * self.walks
        whole = end - (end - begin) % self.walks
        self._clear(k, begin, end)
        for first in k.range(begin, whole, block):
            self._across_rows(k, first, (first + block).min(whole))
        for row in k.range(whole, end):
            self._across_trees(k, row)

    def _clear(self, k: Code, begin: Value, end: Value) -> None:
        for place in k.range(begin * self.targets, end * self.targets):
            (self.result.at(k) + place).store(identity(self.fold, self.result.dtype))

    def _tree(self, k: Code, tree: Value) -> list[Value]:
        return [(self.trees.at(k) + (3 * tree + word)).load().to(k.index) for word in range(3)]

    def _across_rows(self, k: Code, begin: Value, end: Value) -> None:
        for tree in k.range(0, value(k, self.tree_count)):
            root, depth, target = self._tree(k, tree)
            for row in k.range(begin, end, self.walks):
                keys = self.keys.at(k) + row * self.columns
                starts = [(keys, n * self.columns, root) for n in range(self.walks)]
                sums = self.result.at(k) + (row * self.targets + target)
                for n, leaf in enumerate(self._walk(k, starts, depth)):
                    self._add(k, sums + n * self.targets, leaf)

    def _across_trees(self, k: Code, row: Value) -> None:
        keys, count = self.keys.at(k) + row * self.columns, value(k, self.tree_count)
        for first in k.range(0, count, self.walks):
            trees = [self._tree(k, (first + n).min(count - 1)) for n in range(self.walks)]
            depth = trees[0][1]
            for _, other, _ in trees[1:]:
                depth = depth.max(other)
            leaves = self._walk(k, [(keys, 0, root) for root, _, _ in trees], depth)
            for n, leaf in enumerate(leaves):
                with k.when(first + n < count):
                    target = self._tree(k, first + n)[2]
                    self._add(k, self.result.at(k) + (row * self.targets + target), leaf)

    def _walk(
        self, k: Code, starts: Sequence[tuple[Value, int, Value]], depth: Value
    ) -> list[Value]:
        """The leaves that walks end at. Each has its keys, an offset to them, and a root."""
        places = [k.var(root) for _, _, root in starts]
        for _ in k.range(0, depth):
            moved = k.const(0)
            for (keys, offset, _), place in zip(starts, places, strict=True):
                threshold, column, distance = self._node(k, at := place.get())
                above = threshold < (keys + column + offset).load()
                place.set(at + distance + above.to(k.index))
                moved |= distance
            k.break_if(moved.eq(0))
        return [place.get() for place in places]

    def _node(self, k: Code, at: Value) -> tuple[Value, Value, Value]:
        node, size = self.nodes.at(k) + 2 * at, self.nodes.dtype.itemsize
        if self.group:
            both = (node + 1).load()
            halves = [both & (1 << 4 * size) - 1, both >> 4 * size]
        else:  # two loads are fewer instructions than taking one apart
            halves = [(node.pointer(np.dtype(f"u{size // 2}")) + n).load() for n in (2, 3)]
        return node.load(), halves[0].to(k.index), halves[1].to(k.index)

    def _add(self, k: Code, sums: Value, leaf: Value) -> None:
        held, dtype, fold = (self.nodes.at(k) + 2 * leaf).load(), sums.dtype, OPERATIONS[self.fold]
        if not self.values:
            sums.store(fold(sums.load(), held.to(np.dtype(f"u{dtype.itemsize}")).bits(dtype)))
            return
        own, done = self.values.at(k) + held.to(k.index) * self.width, 0
        for lanes in (self.lanes >> n for n in range(self.lanes.bit_length())):
            span, end = Span(lanes) if lanes > 1 else SCALAR, self.width - self.width % lanes
            for at in k.range(done, end, lanes):
                (sums + at).store(fold((sums + at).load(span), (own + at).load(span)), span)
            done = end


def launch(
    problem: SerialWork, lanes: int = 1, walks: int = 1, rows_per_item: int = 1, group: int = 0
) -> Launch:
    op = problem.op
    assert isinstance(op, Forest)
    args, ((keys, (rows, columns)),) = Arguments(), problem.inputs
    kernel = ForestKernel(
        keys=args.strided(keys, ()),
        result=args.strided(problem.output.access, ()),
        nodes=args.table(op.nodes),
        trees=args.table(op.trees.astype(I32)),
        values=args.table(op.values) if len(op.values) else None,
        rows=args.size(rows),
        tree_count=args.size(len(op.trees)),
        columns=dims.static(columns),
        targets=op.targets,
        width=op.values.shape[1],
        fold=op.fold,
        lanes=lanes,
        walks=walks,
        rows_per_item=rows_per_item,
        group=group,
    )
    effort = rows * _STEP_EFFORT * (int(op.trees[:, 1].sum()) + len(op.trees) * kernel.width)
    detail = rows, f" rows, {len(op.trees)} trees of depth up to {op.trees[:, 1].max()}"
    items = dims.ceil_div(rows, group or rows_per_item)
    return Launch("forest", kernel, args, items, 0, detail, group or 1, effort=effort)
