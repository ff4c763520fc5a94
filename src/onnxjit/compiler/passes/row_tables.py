"""Makes one gather of several copies that only move a tensor's rows.

Exporters spell a roll as slices and a Concat for each axis, and attention in shifted windows cuts
the result up once more. Where the sizes are known, the compiler takes the rows' numbers through all
of that, and a run copies each row once, or reads it in the kernel that comes next.
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.faults import FallbackLevel
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_SHORTEST_ROW, _MOST_ROWS = 16, 1 << 18


class _Moved(NamedTuple):
    source: Node
    concats: int
    """The most that a row passes through."""


def gather_moved_rows(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes, moved = graph.nodes(), dict[Node, _Moved]()
    if sum(isinstance(x.op, p.Concat) for x in nodes) < 2:
        return graph
    for node in filter(_moves_rows, nodes):
        sources, counts = zip(*(moved.get(x, (x, 0)) for x in node.inputs), strict=True)
        if len(set(sources)) == 1:
            moved[node] = _Moved(sources[0], max(counts) + isinstance(node.op, p.Concat))
    read = {*graph.outputs.values(), *(x for y in nodes if y not in moved for x in y.inputs)}
    if not (ends := {x for x in read if x in moved and moved[x].concats > 1}):
        return graph
    emit, new = Emit((), ()), dict[Node, Node]()
    for node in nodes:
        emit.origin = node.origin
        if node in ends:
            new[node] = _gathered(emit, new[moved[node].source], moved[node].source, node)
        else:
            new[node] = Node.of(node.op, (new[x] for x in node.inputs), node.origin)
    return graph.replaced(new)


def _alone(size: Dim) -> int:
    """The size for a batch of one."""
    return dims.static(dims.substitute(size, dict.fromkeys(dims.symbols(size), 1)))


def _batch(node: Node) -> Dim | None:
    """The number of samples, if each has a known number of rows that are worth a table."""
    if len(node.shape) < 2 or dims.symbols(*node.shape[1:]) or len(dims.terms(node.shape[0])) > 1:
        return None
    first, *inner, length = map(_alone, node.shape)
    is_worth = (
        length >= _SHORTEST_ROW and 0 < first * dims.static(dims.product(inner)) <= _MOST_ROWS
    )
    return dims.exact_quotient(node.shape[0], first) if is_worth else None


def _moves_rows(node: Node) -> bool:
    """Whether it keeps each row whole, and within its sample."""
    op, last = node.op, len(node.shape) - 1
    if not isinstance(op, p.Reshape | p.Transpose | p.Slice | p.Concat):
        return False
    if node.origin.level >= FallbackLevel.UNFUSED or (batch := _batch(node)) is None:
        return False
    if not all(_batch(x) == batch and x.shape[-1] == node.shape[-1] for x in node.inputs):
        return False
    kept = {last} if batch == 1 else {0, last}
    match op:
        case p.Transpose():
            return all(op.order[axis] == axis for axis in kept)
        case p.Slice():
            whole = all(op.steps[a] == 1 and op.shape[a] == node.inputs[0].shape[a] for a in kept)
            return whole and not dims.symbols(*op.starts)
        case p.Concat():
            return op.axis not in kept
    return True


def _gathered(emit: Emit, x: Node, source: Node, end: Node) -> Node:
    """`x` is the new node for `source`."""
    shape = (*map(_alone, source.shape[:-1]), 1)
    numbers = {source: np.arange(np.prod(shape), dtype=I64).reshape(shape)}
    for node in postorder([end], lambda y: () if y is source else y.inputs)[1:]:
        op = node.op
        if isinstance(op, p.Reshape | p.Slice):
            op = dataclasses.replace(op, shape=(*op.shape[:-1], 1))
        numbers[node] = op.compute(_alone, *(numbers[y] for y in node.inputs))
    batch, length, table = _batch(end), end.shape[-1], numbers[end].reshape(1, -1, 1)
    assert batch is not None
    rows = emit.reshape(x, (batch, numbers[source].size, length))
    index = emit.spread(emit.constant(table), (batch, table.size, length))
    return emit.reshape(emit(p.Gather((0, None, 2)), rows, index), end.shape)
