"""Multiplies rows before a gather repeats them, so that a graph network multiplies each node's
features once, not once for each edge."""

from __future__ import annotations

import dataclasses

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, Primitive
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim

_DEEP, _MANY_ROWS = 128, 32
"""A shallower product, or one of fewer rows, costs little more than another gather."""


def gathered_rows(product: Node) -> list[Node]:
    """A gather of computed rows that may repeat, and the maps from there to a wide product."""
    if not isinstance(product.op, p.MatMul) or len(product.shape) != 2:
        return []
    node, weights, *_ = product.inputs
    if not isinstance(weights.op, p.Constant) or dims.static(weights.shape[0]) < _DEEP:
        return []
    path = [node]
    while isinstance(node.op, p.Map) and all(map(_is_one_row, node.inputs[1:])):
        path.insert(0, node := node.inputs[0])
    if not isinstance(node.op, p.Gather) or node.op.follows != (None, 1):
        return []
    x, index = node.inputs
    by_rows = isinstance(index.op, p.Broadcast) and index.inputs[0].shape == (node.shape[0], 1)
    if not by_rows or x.shape[1] != node.shape[1] or isinstance(x.op, p.Constant):
        return []
    have, picked = x.shape[0], node.shape[0]
    is_likely_part = dims.symbols(picked) <= dims.symbols(have) and dims.hint(picked - have) <= 0
    is_few = dims.bounds(picked)[1] < _MANY_ROWS
    may_be_empty = min(dims.bounds(n)[0] for n in (have, picked)) < 1
    return [] if is_likely_part or is_few or may_be_empty else path


def _is_one_row(node: Node) -> bool:
    return isinstance(node.op, p.Broadcast) and node.inputs[0].shape[0] == 1


def before_gather(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    """Only a run knows whether more rows are picked than there are, so there is a gather on each
    side of the product. One of the two then takes its rows in order."""
    if not (path := gathered_rows(node)):
        return None
    gather, *maps = path
    (x, spread), (picked, depth) = gather.inputs, gather.shape
    index, fewer = spread.inputs[0], dims.minimum(x.shape[0], picked)
    repeats = emit.map("lt", *(emit(p.Ramp((), n, ())) for n in (x.shape[0], picked)))

    def in_order(count: Dim) -> Node:
        return emit(p.Ramp((count, 1), 0, (1, 0)))

    first = emit(p.Slice((fewer, 1), (0, 0), (1, 1)), index)
    before = emit.map("select", repeats, in_order(fewer), first)
    rows = gathered(emit, gather, gather.op, x, emit.spread(before, (fewer, depth)))
    for step in maps:
        rows = emit(step.op, rows, *(emit.spread(y.inputs[0], rows.shape) for y in step.inputs[1:]))
    after = emit.map("select", repeats, index, in_order(picked))
    product = Node.of(op, (rows, node.inputs[1]), node.origin)
    return gathered(emit, gather, gather.op, product, emit.spread(after, node.shape))


def gathered(emit: Emit, old: Node, op: Primitive, *inputs: Node) -> Node:
    """A gather in place of another. An index that is out of range still names the old node."""
    return Node.of(op, inputs, dataclasses.replace(old.origin, epoch=emit.origin.epoch))
