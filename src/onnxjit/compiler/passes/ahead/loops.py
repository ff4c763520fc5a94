"""Multiplies all rows of a tensor, where a loop would multiply one in each round.

A recurrent layer that was exported as a Loop then reads its input's weights once, not once a step:
the new product depends on no round, so `passes/flow.py` moves it out of the loop.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from onnxjit.compiler.dtypes import I32, I64
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import While
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.ahead.gathers import gathered
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim


def before_loop(loops: Mapping[str, While], emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    picked, weights, *horizon = node.inputs
    while isinstance(picked.op, p.Reshape):
        picked = picked.inputs[0]
    if horizon or len(weights.shape) != 2 or not (found := _picked_place(picked)):
        return None
    (axis, place), x = found, picked.inputs[0]
    loop = next((loops[name] for name in dims.symbols(place) if name in loops), None)
    if not loop or axis == len(x.shape) - 1 or x.shape[-1] != weights.shape[0]:
        return None
    computed = (y for y in (x, weights) if not isinstance(y.op, p.Constant))
    changes = any(y.origin.epoch >= loop.bodies[0].epochs.start for y in computed)
    if changes or not _takes_as_many_rounds(loop, x.shape[axis]):
        return None
    shape = (*picked.shape[:-1], weights.shape[1])
    if isinstance(picked.op, p.Slice):
        row = emit(dataclasses.replace(picked.op, shape=shape), emit(op, x, weights))
    else:
        index = emit.spread(emit(p.Ramp((), place, ())), shape)
        row = gathered(emit, picked, picked.op, emit(op, x, weights), index)
    return emit.reshape(row, node.shape)


def _picked_place(node: Node) -> tuple[int, Dim] | None:
    """The axis and the index, if the node takes one whole slice of its operand by a size."""
    op = node.op
    if isinstance(op, p.Slice):
        cut = [a for a, n in enumerate(node.inputs[0].shape) if op.shape[a] != n]
        if len(cut) == 1 and op.shape[cut[0]] == 1 and set(op.steps) == {1}:
            return cut[0], op.starts[cut[0]]
    if isinstance(op, p.Gather) and len(node.inputs) == 2:
        x, index = node.inputs
        while isinstance(index.op, p.Reshape | p.Broadcast | p.Cast) and index.dtype in (I32, I64):
            index = index.inputs[0]
        keeps_rows = op.follows[-1] == len(node.shape) - 1 and node.shape[-1] == x.shape[-1]
        if isinstance(index.op, p.Ramp) and not index.shape and keeps_rows:
            return op.follows.index(None), index.op.start
    return None


def _takes_as_many_rounds(loop: While, rows: Dim) -> bool:
    """Whether the loop's length follows from that number of rows alone, and is likely no less."""
    counter, goes_on = loop.variables[:2]
    conditions = (body.sizes[1] for body in loop.bodies if not body.rejection)
    stops = [dims.substitute(loop.stop, {goes_on: x}) for x in conditions]
    if dims.symbols(*stops) != dims.symbols(rows) | {counter}:
        return False
    return all(dims.hint(dims.substitute(x, {counter: rows - 2})) <= 0 for x in stops)
