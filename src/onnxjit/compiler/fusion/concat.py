"""Concatenation and padding. The kernels of the parts write straight into the whole."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from onnxjit.compiler.dtypes import BOOL, I64
from onnxjit.compiler.fusion import terms, views
from onnxjit.compiler.fusion.groups import Groups
from onnxjit.compiler.fusion.terms import Term
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.problems import Access
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_DEEPEST = 64
_SHORT_ROW, _MANY_ELEMENTS = 8, 1024
_LATE = "a copy, since the part was already in memory"


class ConcatLayout:
    """Gives each part of a concatenation or a padding its place in the whole."""

    def __init__(self, groups: Groups, nodes: Sequence[Node]) -> None:
        self._groups = groups
        self._wholes: dict[Node, Access] = {}
        self._written: set[tuple[Node, int]] = set()
        anchors = (node for node in nodes if isinstance(node.op, p.ANCHORS))
        self._feeds_anchor = {operand for node in anchors for operand in node.inputs}
        self._joins: dict[Node, tuple[Node, int]] = {}
        """For a part, the first concatenation that takes it, and its position there."""
        self._offsets: dict[Node, list[Dim]] = {}
        self._largest: dict[Node, Node] = {}
        for node in nodes:
            if not isinstance(node.op, p.Concat):
                continue
            self._offsets[node] = dims.running_sums(x.shape[node.op.axis] for x in node.inputs)
            self._largest[node] = max(node.inputs, key=lambda x: dims.hint(dims.product(x.shape)))
            for position, part in enumerate(node.inputs):
                near = groups.devices[part] == groups.devices[node]
                if near and part.origin.epoch == node.origin.epoch:
                    self._joins.setdefault(part, (node, position))

    def offer(self, part: Node) -> None:
        """Makes a part's kernel write straight into its place in a later concatenation."""
        group = self._groups.values[part].group
        if group and part in self._joins:
            node, position = self._joins[part]
            if group.anchor or node in self._wholes or part is self._largest[node]:
                place = self._place(node, position, part)
                if self._groups.store_in_kernel(part, place, node):
                    self._written.add((node, position))

    def assemble(self, node: Node, op: p.Concat | p.Pad) -> Access:
        groups, whole = self._groups, self._whole(node, self._largest.get(node, node.inputs[0]))
        if isinstance(op, p.Concat) and (woven := self._woven(node, op.axis, whole)):
            groups.copy(woven, whole, node.shape, node, _LATE)
        elif isinstance(op, p.Concat):
            for position, part in enumerate(node.inputs):
                if (node, position) not in self._written:
                    groups.store(part, self._place(node, position, part), node, _LATE)
        else:
            self._pad(node, op, whole)
        for operand in node.inputs:
            groups.settled(operand)
        return whole

    def _woven(self, node: Node, axis: int, whole: Access) -> Term | None:
        """One expression for parts in memory that make up short rows of the whole.

        A copy of each would store a few elements here and there, and pass over all of it.
        """
        values, shape = [self._groups.values[x] for x in node.inputs], node.shape
        row = dims.bounds(whole.strides[axis] * shape[axis])[1]
        if not 0 < row <= _SHORT_ROW or dims.bounds(dims.product(shape))[1] < _MANY_ELEMENTS:
            return None
        if any(x.group or not x.term.access or x.term.op != "load" for x in values):
            return None
        if any((node, position) in self._written for position in range(len(values))):
            return None
        woven, steps = None, tuple(int(a == axis) for a in range(len(shape)))
        place = terms.position(shape, 0, steps)
        for part, value, start in zip(node.inputs, values, self._offsets[node], strict=False):
            term, access, first = value.term, value.term.access, terms.position(shape, start)
            if access and (stride := access.strides[axis]) != 0:
                own = Term("sub", I64, (Term("max", I64, (place, first)), first))
                own = Term("min", I64, (own, terms.position(shape, part.shape[axis] - 1)))
                moved = Term("mul", I64, (own, terms.position(shape, stride)))
                strides = (n * (1 - step) for n, step in zip(access.strides, steps, strict=True))
                term = Term("load", node.dtype, (moved,), replace(access, strides=tuple(strides)))
            is_earlier = Term("lt", BOOL, (place, first))
            woven = Term("select", node.dtype, (is_earlier, woven, term)) if woven else term
        return woven

    def _whole(self, node: Node, model: Node) -> Access:
        """The buffer of the whole result.

        It takes the layout that the part `model` has or would get.
        """
        if node in self._wholes:
            return self._wholes[node]
        if node in self._groups.exported or node in self._feeds_anchor:
            whole = self._groups.home(node)
        elif node in self._joins and self._is_shallow(node):
            whole = self._place(*self._joins[node], model)
            self._written.add(self._joins[node])
        else:
            whole = views.temporary(node.dtype, node.shape, self._order(model))
        return self._wholes.setdefault(node, whole)

    def _is_shallow(self, node: Node) -> bool:
        """Whether few enough concatenations enclose it to follow them by recursion."""
        for _ in range(_DEEPEST):
            if node not in self._joins:
                return True
            node = self._joins[node][0]
        return False

    def _place(self, node: Node, position: int, model: Node) -> Access:
        assert isinstance(node.op, p.Concat)
        starts: list[Dim] = [0] * len(node.shape)
        starts[node.op.axis] = self._offsets[node][position]
        return _part(self._whole(node, model), node.inputs[position].shape, starts)

    def _order(self, part: Node) -> list[int]:
        value = self._groups.values[part]
        if not (value.group and value.group.anchor):
            accesses = (views.roughly(x, value.chain) for x in terms.loads([value.term]))
            return views.axis_order(part.shape, accesses, part in self._groups.before_windows)
        # An axis of size 1 may be longer in the whole, and must not come between a tile's columns.
        steps = list(views.roughly(views.dense(None, value.base), value.chain).strides)
        for axis in reversed(range(len(steps) - 1)):
            steps[axis] = steps[axis + 1] if part.shape[axis] == 1 else steps[axis]
        return views.axis_order(part.shape, [Access(None, 0, tuple(steps))])

    def _pad(self, node: Node, op: p.Pad, whole: Access) -> None:
        groups, (x, scalar), rank = self._groups, node.inputs, len(node.shape)
        groups.store(x, _part(whole, x.shape, op.before), node, "a copy, to make room for padding")
        fill = terms.remap(
            groups.settled(scalar), lambda a: Access(a.buffer, a.offset, (0,) * rank)
        )
        assert fill
        for axis in range(rank):
            end = op.before[axis] + x.shape[axis]
            for start, count in ((0, op.before[axis]), (end, op.after[axis])):
                shape = (*x.shape[:axis], count, *node.shape[axis + 1 :])
                border = _part(whole, shape, (*op.before[:axis], start, *[0] * (rank - axis - 1)))
                groups.copy(fill, border, shape, node, "padding")


def _part(whole: Access, shape: Sequence[Dim], starts: Sequence[Dim]) -> Access:
    offset = whole.offset + sum(a * b for a, b in zip(starts, whole.strides, strict=True))
    return views.strided(whole.buffer, offset, tuple(shape), whole.strides)
