"""Pushes slices up through work that is done row by row, so that unread rows are never computed.

A classifier reads one token of its encoder's last layer, and a language model the last one.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import NamedTuple

from onnxjit.compiler.faults import FallbackLevel
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, Primitive, PrimitiveGraph
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_MOST_KEPT = 7 / 8
"""A slice that keeps more of an axis saves less than rows with gaps between them may cost."""


class _Rows(NamedTuple):
    axis: int
    start: Dim
    length: Dim

    def of(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], self.length, *shape[self.axis + 1 :])


def push_down_slices(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes = graph.nodes()
    wanted: dict[Node, _Rows | None] = dict.fromkeys((*graph.outputs.values(), *graph.effects))
    asked: dict[Node, list[_Rows | None]] = {}
    readers = Counter(operand for node in nodes for operand in node.inputs)
    for node in reversed(nodes):
        rows = wanted.get(node) if node.origin.level < FallbackLevel.UNFUSED else None
        if isinstance(node.op, p.Slice) and readers[node.inputs[0]] == 1:
            rows = None  # its own cut goes on, which the parts of a split would not agree on
        if not (needs := rows and _needs(node, rows)):
            wanted[node], needs = None, [_cut(node)] * len(node.inputs)
        asked[node] = needs
        for operand, need in zip(node.inputs, needs, strict=True):
            wanted[operand] = need if wanted.get(operand, need) == need else None
    if not any(wanted.values()):
        return graph

    new: dict[Node, Node] = {}
    for node in nodes:
        op, operands = node.op, [new[operand] for operand in node.inputs]
        if rows := wanted[node]:
            if isinstance(op, p.Reshape | p.Broadcast | p.Slice):
                op = dataclasses.replace(op, shape=rows.of(node.shape))
            elif isinstance(op, p.Conv):
                fewer = dataclasses.replace(op.sliding, positions=rows.of(node.shape)[1:-2])
                op = dataclasses.replace(op, sliding=fewer)
            for i, (operand, need) in enumerate(zip(node.inputs, asked[node], strict=True)):
                if need and not wanted[operand]:
                    operands[i] = Node.of(_slice(need, operand.shape), [operands[i]], node.origin)
        elif isinstance(op, p.Slice) and wanted[node.inputs[0]]:
            new[node] = operands[0]
            continue
        new[node] = Node.of(op, operands, node.origin)
    return graph.replaced(new)


def _slice(rows: _Rows, shape: Shape) -> Primitive:
    starts = tuple(rows.start if axis == rows.axis else 0 for axis in range(len(shape)))
    return p.Slice(rows.of(shape), starts, (1,) * len(shape))


def _cut(node: Node) -> _Rows | None:
    """The part that a slice takes, if it leaves out enough of one axis."""
    if not isinstance(op := node.op, p.Slice) or set(op.steps) != {1}:
        return None
    if node.origin.level >= FallbackLevel.UNFUSED:
        return None
    source = node.inputs[0].shape
    axes = [axis for axis, size in enumerate(source) if size != op.shape[axis]]
    if len(axes) != 1 or dims.hint(op.shape[axes[0]]) > _MOST_KEPT * dims.hint(source[axes[0]]):
        return None
    rows = _Rows(axes[0], op.starts[axes[0]], op.shape[axes[0]])
    known = dims.symbols(rows.start, rows.length) <= dims.symbols(source[rows.axis])
    return rows if known and rows.length != 0 else None


def _needs(node: Node, rows: _Rows) -> list[_Rows | None] | None:
    """The rows of each operand that these rows of the node need, or None if it cannot be cut."""
    match op := node.op:
        case p.Map() | p.Cast():
            return [rows] * len(node.inputs)
        case p.Broadcast():
            return [rows if node.inputs[0].shape[rows.axis] != 1 else None]
        case p.Transpose():
            return [rows._replace(axis=op.order[rows.axis])]
        case p.Reduce() if rows.axis not in op.axes:
            return [rows]
        case p.MatMul() if len(node.inputs[1].shape) - 2 <= rows.axis < len(node.shape) - 1:
            return [rows, None]
        case p.Slice() if op.shape[rows.axis] == node.inputs[0].shape[rows.axis]:
            return [rows] if op.steps[rows.axis] == 1 else None
        case p.Conv() if 0 <= (axis := rows.axis - 1) < len(op.sliding.taps):
            sliding, stride = op.sliding, op.sliding.strides[axis]
            if sliding.padded(node.inputs[0].shape[1:-1])[axis]:
                return None
            reach = (rows.length - 1) * stride + (sliding.taps[axis] - 1) * sliding.dilations[axis]
            return [_Rows(rows.axis, rows.start * stride, reach + 1), None]
        case p.Gather() if not p.sources(*node.inputs[1:]):  # indices from data are all checked
            follows = (rows._replace(axis=a) for a, to in enumerate(op.follows) if to == rows.axis)
            return [next(follows, None), *[rows] * len(node.inputs[1:])]
        case p.Reshape():
            found = axis_after_reshape(node.shape, rows.axis, node.inputs[0].shape)
            return None if found is None else [rows._replace(axis=found)]
    return None


def axis_after_reshape(shape: Shape, axis: int, reshaped: Shape) -> int | None:
    """Where the axis is in another shape of the same elements, if it is still one axis there."""
    place = dims.product(shape[:axis]), shape[axis]
    same = (a for a, size in enumerate(reshaped) if (dims.product(reshaped[:a]), size) == place)
    return next(same, None)
