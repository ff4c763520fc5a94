"""Follows the axes of texts and of positions through primitives, whatever reshapes merge them."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, Primitive
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape


class Role(enum.IntEnum):
    TEXT = enum.auto()
    QUERY = enum.auto()
    """The position of the token that attends, in a tensor such as the scores."""
    TOKEN = enum.auto()
    """The position of a key, or of any token outside attention."""


class Mark(NamedTuple):
    """A coordinate of `size` values, which moves `step` elements along an axis."""

    role: Role
    size: Dim
    axis: int
    step: Dim = 1


Marks: TypeAlias = tuple[Mark, ...]
"""They are in the order of their roles. A batch whose size is fixed at 1 has no mark for texts."""


def roles(marks: Marks) -> set[Role]:
    return {mark.role for mark in marks}


def as_tokens(marks: Marks) -> Marks:
    return tuple(x._replace(role=Role.TOKEN) if x.role is Role.QUERY else x for x in marks)


def of_operands(node: Node, marks: Marks) -> list[Marks] | None:
    """The operands' marks, if each element is made from those at its own marked coordinates."""
    axes = {mark.axis for mark in marks}
    match op := node.op:
        case p.Map() | p.Cast() | p.BitCast() | p.Stored():
            return [marks] * len(node.inputs)
        case p.Broadcast():
            return [tuple(x for x in marks if node.inputs[0].shape[x.axis] != 1)]
        case p.Transpose():
            return [tuple(x._replace(axis=op.order[x.axis]) for x in marks)]
        case p.Reshape():
            moved = _reshaped(marks, node.shape, node.inputs[0].shape)
            return None if moved is None else [moved]
        case p.Slice() if all(keeps(op, node.inputs[0].shape, axis) for axis in axes):
            return [marks]
        case p.Pad() if all(op.before[axis] == op.after[axis] == 0 for axis in axes):
            return [marks, ()]
        case p.Concat() | p.Scan() if op.axis not in axes:
            return [marks] * len(node.inputs)
        case p.Reduce() if axes.isdisjoint(op.axes):
            return [marks]
        case p.MatMul() if len(node.inputs) == 2:
            last, rank = len(node.shape) - 1, len(node.inputs[1].shape)
            columns = (x._replace(axis=rank - 1) for x in marks if x.axis == last)
            right = sorted((*(x for x in marks if x.axis < rank - 2), *columns))
            return [tuple(x for x in marks if x.axis != last), tuple(right)]
        case p.Gather():
            pairs = [(x, at) for x in marks for at, axis in enumerate(op.follows) if axis == x.axis]
            if all(node.inputs[0].shape[at] == node.shape[x.axis] for x, at in pairs):
                data = tuple(x._replace(axis=at) for x, at in pairs)
                return [data, *[marks] * (len(node.inputs) - 1)]
    return None


def of_reader(node: Node, known: Mapping[Node, Marks]) -> Marks | None:
    """The marks that a node takes over from its operands, if it works on each token alone."""
    first = next((x for x in node.inputs if x in known), None)
    marks = first and known[first]
    if marks and isinstance(op := node.op, p.Transpose):
        marks = tuple(x._replace(axis=op.order.index(x.axis)) for x in marks)
    elif marks and isinstance(op, p.Reshape):
        marks = _reshaped(marks, node.inputs[0].shape, node.shape)
    if not marks or not all(_fits(x, node.shape) for x in marks):
        return None
    pairs = zip(node.inputs, needs, strict=True) if (needs := of_operands(node, marks)) else None
    return marks if pairs and all(known.get(x, need) == need for x, need in pairs) else None


def keeps(op: p.Slice, source: Shape, axis: int) -> bool:
    """Whether the slice takes all of an axis."""
    return (op.shape[axis], op.starts[axis], op.steps[axis]) == (source[axis], 0, 1)


def _fits(mark: Mark, shape: Shape) -> bool:
    is_there = 0 <= mark.axis < len(shape)
    return is_there and dims.exact_quotient(shape[mark.axis], mark.size * mark.step) is not None


def _reshaped(marks: Marks, source: Shape, result: Shape) -> Marks | None:
    """The marks in another shape of the same elements, unless that cuts one in two."""
    moved = []
    for mark in marks:
        stride = mark.step * dims.product(source[mark.axis + 1 :])
        for axis in range(len(result)):
            step = dims.exact_quotient(stride, dims.product(result[axis + 1 :]))
            if step is not None and _fits(found := mark._replace(axis=axis, step=step), result):
                moved.append(found)
                break
        else:
            return None
    return tuple(moved)


class Layout:
    """A marked shape, with its axes split so that each mark has one of its own."""

    def __init__(self, shape: Shape, marks: Marks) -> None:
        self._axes = [_split(n, (x for x in marks if x.axis == a)) for a, n in enumerate(shape)]
        pieces = [piece for axis in self._axes for piece in axis]
        self._pieces = [(Role.TEXT, 1)] * (Role.TEXT not in roles(marks)) + pieces
        self.axis = {role: axis for axis, (role, _) in enumerate(self._pieces) if role}
        """The axis of each role in the split shape. Texts always have one."""

    def split(self, sizes: Mapping[Role, Dim]) -> Shape:
        """The split shape, with other sizes for some roles. Unmarked texts stay at size 1."""
        own = _sized(self._pieces, sizes)
        return (1, *own[1:]) if self._pieces[0] == (Role.TEXT, 1) else own

    def merged(self, sizes: Mapping[Role, Dim]) -> Shape:
        """The shape in its own rank, with other sizes for some roles."""
        return tuple(dims.product(_sized(axis, sizes)) for axis in self._axes)


def _split(size: Dim, marks: Iterable[Mark]) -> list[tuple[Role | None, Dim]]:
    pieces: list[tuple[Role | None, Dim]] = []
    for mark in sorted(marks, key=lambda x: _factors(x.step), reverse=True):
        pieces += [(None, size // (mark.size * mark.step)), (mark.role, mark.size)]
        size = mark.step
    return [(role, n) for role, n in (*pieces, (None, size)) if role or n != 1]


def _factors(step: Dim) -> tuple[int, int]:
    """A key by which a step comes after those that divide it."""
    return len(dims.terms(step)[0][0]), dims.hint(step)


def _sized(pieces: Iterable[tuple[Role | None, Dim]], sizes: Mapping[Role, Dim]) -> Shape:
    return tuple(sizes.get(role, n) if role else n for role, n in pieces)


def resized(node: Node, marks: Marks, sizes: Mapping[Role, Dim]) -> Primitive:
    """The node's primitive, for operands whose marked coordinates have other sizes."""
    if isinstance(op := node.op, p.Reshape | p.Broadcast | p.Slice):
        return replace(op, shape=Layout(node.shape, marks).merged(sizes))
    return op
