"""Leaves out the products whose left factor is known to be 0: all but one of a one-hot row's, and
those of taps that cover nothing but padding.

The weights must be finite, since 0 times an infinity or a NaN would show in the sum.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxjit.compiler.dtypes import I64
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.fold import scalar_value, under_views
from onnxjit.compiler.passes.rewrite import Emit, Rules
from onnxjit.plan import dims
from onnxjit.plan.records import Array

_SMALL_TABLE = 1 << 16
"""The most elements of a table to which maps are applied while compiling."""


def _finite(weights: Node) -> Array | None:
    if type(op := weights.op) is not p.Constant or weights.dtype.kind != "f":
        return None
    return op.value if np.isfinite(op.value).all() else None


def _counts_columns(node: Node) -> bool:
    """Whether each row is 0, 1, 2 and so on."""
    row = node.inputs[0] if isinstance(node.op, p.Broadcast) else node
    if row.shape != (*[1] * (len(node.shape) - 1), node.shape[-1]) or row.dtype.kind not in "iu":
        return False
    if isinstance(op := row.op, p.Ramp):
        return (op.start, op.steps[-1]) == (0, 1)
    return type(op) is p.Constant and np.array_equal(op.value.ravel(), np.arange(op.value.size))


def _hot_column(rows: Node) -> Node | None:
    """If each row has a 1 in at most one column and is otherwise 0, that column."""
    while isinstance(rows.op, p.Cast) and rows.dtype.kind in "fiu":
        rows = rows.inputs[0]
    if rows.op == p.Map("select") and list(map(scalar_value, rows.inputs[1:])) == [1, 0]:
        rows = rows.inputs[0]
    for index, columns in (rows.inputs, rows.inputs[::-1]) if rows.op == p.Map("eq") else ():
        is_per_row = isinstance(index.op, p.Broadcast) and index.inputs[0].shape[-1] == 1
        if is_per_row and _counts_columns(columns):
            return index.inputs[0]
    return None


def _one_hot_as_gather(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    """A row of zeros at each end of the table serves the indices that match no column."""
    rows, weights, *horizon = node.inputs
    while isinstance(rows.op, p.Reshape) and rows.shape[-1:] == rows.inputs[0].shape[-1:]:
        rows = rows.inputs[0]
    if horizon or len(weights.shape) != 2 or not (index := _hot_column(rows)):
        return None
    if (values := _finite(weights)) is None or values.dtype != node.dtype:
        return None
    table = np.pad(values + 0, [(1, 1), (0, 0)])  # as in a sum, -0 becomes 0
    wide = index if index.dtype == I64 else emit(p.Cast(I64), index)
    place = emit.map("add", emit.map("min", emit.map("max", wide, -1), len(values)), 1)
    places = emit.spread(place, (*rows.shape[:-1], node.shape[-1]))
    picked = emit(p.Gather((None, len(rows.shape) - 1)), emit.constant(table), places)
    return emit.reshape(picked, node.shape)


def _map_the_table(emit: Emit, op: p.Map, node: Node) -> Node | None:
    """Applies a bias or an activation to a small table, and not to each row that is picked."""
    gather = next((x for x in node.inputs if isinstance(x.op, p.Gather)), None)
    if not gather or not isinstance(gather.op, p.Gather) or node.dtype.kind != "f":
        return None
    if gather.op.follows != (None, len(node.shape) - 1) or gather.origin.epoch != emit.origin.epoch:
        return None
    shape, places = gather.inputs[0].shape, gather.inputs[1]
    if dims.bounds(dims.product(shape))[1] > _SMALL_TABLE or shape[1] != node.shape[-1]:
        return None

    def is_table(x: Node) -> bool:
        if x.op == gather.op:
            return x.inputs[0].shape == shape and x.inputs[1] is places
        return isinstance(x.op, p.Broadcast) and set(x.inputs[0].shape[:-1]) <= {1}

    if not all(
        is_table(x) and type(under_views(x.inputs[0]).op) is p.Constant for x in node.inputs
    ):
        return None
    tables = (x.inputs[0] for x in node.inputs)
    mapped = emit.map(op.name, *(emit.reshape(x, x.shape[-2:]) for x in tables))
    return Node.of(gather.op, (mapped, places), gather.origin)


def _drop_padded_taps(emit: Emit, op: p.Conv | p.Window, node: Node) -> Node | None:
    """Such taps come with a window that is larger than a late layer's image, or widely dilated."""
    (x, *weights), sliding = node.inputs, op.sliding
    if op.fill or not weights:
        return None
    kept, before = [], list(sliding.before)
    for axis, (taps, gap) in enumerate(zip(sliding.taps, sliding.dilations, strict=True)):
        reach = (sliding.positions[axis] - 1) * sliding.strides[axis]
        low = dims.bounds(before[axis] - reach)[0]
        high = dims.bounds(before[axis] + x.shape[1 + axis])[1]
        live = [tap for tap in range(taps) if low <= tap * gap < high]
        if not live or dims.bounds(before[axis] - live[0] * gap)[0] < 0:
            live = list(range(taps))
        kept.append(range(live[0], live[-1] + 1))
        before[axis] -= live[0] * gap
    counts = tuple(map(len, kept))
    if counts == sliding.taps or (values := _finite(weights[0])) is None:
        return None
    groups = [slice(None)] * isinstance(op, p.Conv)
    inner = values[(*groups, *(slice(taps.start, taps.stop) for taps in kept))]
    smaller = dataclasses.replace(sliding, taps=counts, before=tuple(before))
    return emit(dataclasses.replace(op, sliding=smaller), x, emit.constant(inner))


KNOWN_ZERO_RULES: Rules = [
    (p.MatMul, _one_hot_as_gather),
    (p.Map, _map_the_table),
    ((p.Conv, p.Window), _drop_padded_taps),
]
