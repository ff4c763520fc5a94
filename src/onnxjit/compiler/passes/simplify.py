"""Folds constants, and removes or merges primitives where the result stays the same."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from onnxjit.compiler.dtypes import BF16, F16, F32, holds
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, Primitive, PrimitiveGraph
from onnxjit.compiler.passes.fold import fold_constant, fold_empty, scalar_value, under_views
from onnxjit.compiler.passes.rewrite import Emit, Rules, rewrite
from onnxjit.compiler.passes.softmax import softmax_of
from onnxjit.plan import dims
from onnxjit.plan.dims import Dim, Shape

_LONG_REDUCTION, _LARGE_TABLE = 1 << 15, 1 << 17


def simplify(graph: PrimitiveGraph, more: Rules = ()) -> PrimitiveGraph:
    return rewrite(graph, [*_RULES, *more], _REQUIRED)


def simplifying() -> Emit:
    """Makes nodes for a later pass, which are simplified as they are made."""
    return Emit(_RULES, _REQUIRED)


def _identity(emit: Emit, op: Primitive, node: Node) -> Node | None:
    x = node.inputs[0]
    if isinstance(op, p.Transpose) and op.order != tuple(sorted(op.order)):
        return None
    if isinstance(op, p.Slice) and (set(op.starts) - {0} or set(op.steps) - {1}):
        return None
    if isinstance(op, p.Scan) and x.shape[op.axis] != 1:
        return None
    return x if node.shape == x.shape else None


def _merge_views(emit: Emit, op: Primitive, node: Node) -> Node | None:
    x = node.inputs[0]
    if type(x.op) is not type(op):
        return None
    if isinstance(op, p.Transpose) and isinstance(x.op, p.Transpose):
        op = p.Transpose(tuple(x.op.order[axis] for axis in op.order))
    return emit(op, *x.inputs)


def _merged_axes(fine: Shape, coarse: Shape) -> list[list[int]] | None:
    """For each axis of `coarse`, the axes of `fine` that it joins, if that is all it does."""
    groups: list[list[int]] = []
    axis = 0
    for size in coarse:
        groups.append([])
        joined: Dim = 1
        while joined != size:
            if axis == len(fine):
                return None
            groups[-1].append(axis)
            joined, axis = joined * fine[axis], axis + 1
    return groups if axis == len(fine) else None


def _common_factors(source: Shape, result: Shape) -> Shape | None:
    """A shape of which both merge some neighbouring axes, if there is one."""
    factors: list[Dim] = []
    left, right = ([n for n in shape if n != 1] for shape in (source, result))
    while left and right:
        if (rest := dims.exact_quotient(left[-1], right[-1])) is None:
            left, right = right, left
            if (rest := dims.exact_quotient(left[-1], right[-1])) is None:
                return None
        factors.append(right.pop())
        left[-1:] = [rest] * (rest != 1)
    return None if left or right else tuple(reversed(factors))


def _transpose_before_merge(emit: Emit, op: p.Transpose, node: Node) -> Node | None:
    """Moves a merging reshape after a transpose, so that a later split can cancel it.

    Between two transposes, a reshape that splits as well is taken apart. Cutting an image into
    patches is then one copy.
    """
    merge = node.inputs[0]
    if not isinstance(merge.op, p.Reshape):
        return None
    (x,) = merge.inputs
    groups = _merged_axes(x.shape, merge.shape)
    if groups is None:
        fine = _common_factors(x.shape, merge.shape) if isinstance(x.op, p.Transpose) else None
        if not fine or not (groups := _merged_axes(fine, merge.shape)):
            return None
        if max(map(len, groups)) < 2:
            return None
        x = emit.reshape(x, fine)
    order = tuple(axis for group in op.order for axis in groups[group])
    return emit(p.Reshape(node.shape), emit(p.Transpose(order), x))


def _transpose_before_repeating(emit: Emit, op: p.Transpose, node: Node) -> Node | None:
    """A constant that is tiled for a batch is then transposed once, and not in each run."""
    (spread,) = node.inputs
    if not isinstance(spread.op, p.Broadcast) or type(spread.inputs[0].op) is not p.Constant:
        return None
    return emit(p.Broadcast(node.shape), emit(op, *spread.inputs))


def _slice_of_concat(emit: Emit, op: p.Slice, node: Node) -> Node | None:
    joined = node.inputs[0]
    if not isinstance(joined.op, p.Concat) or op.steps[axis := joined.op.axis] != 1:
        return None
    start = op.starts[axis]
    for part in joined.inputs:
        room = part.shape[axis] - start - op.shape[axis]
        if dims.bounds(start)[0] >= 0 and dims.bounds(room)[0] >= 0:
            starts = (*op.starts[:axis], start, *op.starts[axis + 1 :])
            return emit(dataclasses.replace(op, starts=starts, whole=False), part)
        start = start - part.shape[axis]
    return None


def _rejoin_slices(emit: Emit, op: p.Concat, node: Node) -> Node | None:
    """Neighbours that a Split has parted are one part again, which its kernel writes in place."""
    parts, axis = [node.inputs[0]], op.axis
    for part in node.inputs[1:]:
        first, second = parts[-1].op, part.op
        if isinstance(first, p.Slice) and isinstance(second, p.Slice):
            starts, shape = list(first.starts), list(first.shape)
            starts[axis] += shape[axis]
            shape[axis] += second.shape[axis]
            is_dense = first.steps == second.steps and first.steps[axis] == 1
            if is_dense and parts[-1].inputs == part.inputs and tuple(starts) == second.starts:
                parts[-1] = emit(p.Slice(tuple(shape), first.starts, first.steps), *part.inputs)
                continue
        parts.append(part)
    return emit(op, *parts) if len(parts) < len(node.inputs) else None


def _map_before_broadcast(emit: Emit, op: Primitive, node: Node) -> Node | None:
    if not all(isinstance(operand.op, p.Broadcast) for operand in node.inputs):
        return None
    small = [operand.inputs[0] for operand in node.inputs]
    shape = tuple(
        1 if all(x.shape[axis] == 1 for x in small) else size
        for axis, size in enumerate(node.shape)
    )
    if shape == node.shape:
        return None
    return emit(p.Broadcast(node.shape), emit(op, *(emit(p.Broadcast(shape), x) for x in small)))


def _gather_before_widening(emit: Emit, op: p.Gather, node: Node) -> Node | None:
    """Widens only the elements that are picked, as where an image of bytes is shrunk."""
    data, *indices = node.inputs
    if not isinstance(data.op, p.Cast) or data.inputs[0].dtype.itemsize >= data.dtype.itemsize:
        return None
    if dims.hint(dims.product(node.shape)) > dims.hint(dims.product(data.shape)):
        return None
    return emit(data.op, emit(op, *data.inputs, *indices))


def _narrow_table(emit: Emit, op: p.Gather, node: Node) -> Node | None:
    """Keeps an embedding in 16 bits if it fits them, as one that the model widens does."""
    table, *indices = node.inputs
    if type(table.op) is not p.Constant or table.dtype != F32 or op.follows[-1:] == (None,):
        return None
    if (values := table.op.value).size < _LARGE_TABLE:
        return None
    if (half := next((x for x in (BF16, F16) if holds(x, values)), None)) is None:
        return None
    return emit(p.Cast(F32), emit(op, emit.constant(values.astype(half)), *indices))


def _integer_zeros(emit: Emit, op: p.Map, node: Node) -> Node | None:
    """It comes before folding, which would copy all weights to subtract their zero points."""
    if op.name not in ("add", "sub") or node.dtype.kind not in "iu":
        return None
    zeros = under_views(node.inputs[1]).op
    return node.inputs[0] if type(zeros) is p.Constant and not zeros.borrowed().any() else None


def _cheaper_arithmetic(emit: Emit, op: p.Map, node: Node) -> Node | None:
    if op.name not in ("mul", "div", "pow") or (value := scalar_value(node.inputs[1])) is None:
        return None
    x = node.inputs[0]
    if value == 1:
        return x
    if op.name == "pow" and value in (2, 3):
        square = emit.map("mul", x, x)
        return square if value == 2 else emit.map("mul", square, x)
    if node.dtype.kind != "f":
        return None
    if op.name == "pow" and value == 0.5:
        # Unlike a root, a power gives +0 for -0, and infinity for minus infinity.
        root = emit.map("abs", emit.map("sqrt", x))
        return emit.map("select", emit.map("eq", x, -math.inf), math.inf, root)
    # Only a power of two has an exact reciprocal.
    if op.name == "div" and 1e-30 < abs(value) < 1e30 and abs(math.frexp(value)[0]) == 0.5:
        return emit.map("mul", x, 1 / value)
    return None


def _by_reciprocal(emit: Emit, node: Node, masks: int = 0) -> Node:
    """The node with a product in place of a division by a number, before up to so many masks."""
    if masks and node.op in (p.Map("add"), p.Map("select")):
        operands = tuple(_by_reciprocal(emit, x, masks - 1) for x in node.inputs)
        return node if operands == node.inputs else emit(node.op, *operands)
    value = scalar_value(node.inputs[1]) if node.op == p.Map("div") else None
    if node.dtype.kind != "f" or value is None or not 1e-30 < abs(value) < 1e30:
        return node
    return emit.map("mul", node.inputs[0], 1 / value)


def _evident_flags(emit: Emit, op: p.Map, node: Node) -> Node | None:
    """Exporters spell a mask without a pattern as `0 <= query's position`, and join it to that of
    the keys. This leaves one row of it for all queries."""
    if op.name == "le" and isinstance(ramp := under_views(node.inputs[1]).op, p.Ramp):
        is_natural = all(dims.bounds(x)[0] >= 0 for x in (ramp.start, *ramp.steps))
        if is_natural and scalar_value(node.inputs[0]) == 0:
            return emit.filled(node, True)
    if op.name == "and" and node.dtype.kind == "b":
        return next((b for a, b in (node.inputs, node.inputs[::-1]) if scalar_value(a)), None)
    return None


def _reciprocal_before_curve(emit: Emit, op: p.Map, node: Node) -> Node | None:
    """Divides by multiplying with a reciprocal, before functions that are approximations anyway."""
    if op.name not in ("erf", "tanh"):
        return None
    x = _by_reciprocal(emit, node.inputs[0])
    return None if x is node.inputs[0] else emit(op, x)


def _reciprocal_before_softmax(emit: Emit, op: p.Map, node: Node) -> Node | None:
    """Likewise for the scale of attention's scores, since a division takes six FMAs' time."""
    if op.name != "mul" or not (softmax := softmax_of(node)):
        return None
    if (scores := _by_reciprocal(emit, softmax.scores, masks=2)) is softmax.scores:
        return None

    def factors(x: Node) -> tuple[Node, Node]:
        last = (len(x.shape) - 1,)
        shifted = emit.map("sub", x, emit(p.Reduce("max_unordered", last), x))
        powers = emit.map("exp_nonpositive", shifted)
        return powers, emit.spread(emit.map("div", 1, emit(p.Reduce("add", last), powers)), x.shape)

    return emit(op, *factors(scores)) if factors(softmax.scores) == node.inputs else None


def _reciprocal_after_gate(emit: Emit, op: p.Map, node: Node) -> Node | None:
    """A hard sigmoid or swish that is spelled out divides by the top of its clamp.

    It multiplies instead, as those operators do, if the top still becomes exactly 1.
    """
    if op.name != "div" or node.dtype != F32 or not (top := scalar_value(node.inputs[1])):
        return None
    x = node.inputs[0]
    gates = x.inputs if x.op == p.Map("mul") else (x,)
    if not any(y.op == p.Map("min") and scalar_value(y.inputs[1]) == top for y in gates):
        return None
    is_exact = 1 < top < 1 << 16 and np.float32(top) * np.float32(1 / top) == 1
    return emit.map("mul", x, 1 / top) if is_exact else None


def _absorb_padding(emit: Emit, op: p.Conv | p.Window, node: Node) -> Node | None:
    """Moves zero padding into a window that sums. A maximum pads with another value."""
    moved = node.inputs[0]
    if (
        not isinstance(moved.op, p.Transpose)
        or op.fill
        or (isinstance(op, p.Window) and op.name != "add")
    ):
        return None
    (padded,) = moved.inputs
    if not isinstance(pad := padded.op, p.Pad) or scalar_value(padded.inputs[1]) != 0:
        return None
    batch, *spatial, channels = moved.op.order
    if any(side[axis] != 0 for side in (pad.before, pad.after) for axis in (batch, channels)):
        return None
    before = tuple(n + pad.before[a] for n, a in zip(op.sliding.before, spatial, strict=True))
    sliding = dataclasses.replace(op.sliding, before=before, contained=False)
    wider = dataclasses.replace(op, sliding=sliding)
    return emit(wider, emit(moved.op, padded.inputs[0]), *node.inputs[1:])


def _reduce_in_two_steps(emit: Emit, op: p.Reduce, node: Node) -> Node | None:
    """Splits a reduction to one number in two, since one thread would otherwise do all of it."""
    (x,) = node.inputs
    *outer, last = [axis for axis in op.axes if x.shape[axis] != 1] or [0]
    if not outer or set(node.shape) != {1} or dims.hint(dims.product(x.shape)) < _LONG_REDUCTION:
        return None
    rows = emit(p.Reduce(op.name, (last,)), x)
    return Node.of(op, [rows], node.origin)


_REQUIRED: Rules = [
    ((*p.VIEWS, p.Pad, p.Concat, p.Reduce, p.Scan), _identity),
    (Primitive, fold_empty),
]
"""The rules that fusion relies on."""

_RULES: Rules = [
    ((p.Reshape, p.Transpose, p.Broadcast), _merge_views),
    ((p.Map, p.Cast), _map_before_broadcast),
    (p.Map, _integer_zeros),
    (Primitive, fold_constant),
    (p.Transpose, _transpose_before_merge),
    (p.Transpose, _transpose_before_repeating),
    (p.Slice, _slice_of_concat),
    (p.Concat, _rejoin_slices),
    (p.Gather, _gather_before_widening),
    (p.Gather, _narrow_table),
    (p.Reduce, _reduce_in_two_steps),
    (p.Map, _cheaper_arithmetic),
    (p.Map, _evident_flags),
    (p.Map, _reciprocal_before_curve),
    (p.Map, _reciprocal_before_softmax),
    (p.Map, _reciprocal_after_gate),
    ((p.Conv, p.Window), _absorb_padding),
]
