"""Drops the channels that have died in training or pruning, and keeps their subnormal numbers out.

Weight decay leaves such channels with subnormal weights and biases, and Intel's cores take over a
hundred cycles for each product of one. Kernels never flush, since a later node could show it.
These rewrites avoid the products instead, and lose nothing.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import F32, F64
from onnxjit.compiler.faults import FallbackLevel
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.interpreter import compute
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.compiler.passes.slice_pushdown import axis_after_reshape
from onnxjit.plan.records import Array

_VANISHING = 2.0**-63
"""The square of a smaller float32 is subnormal."""

_NEARLY_SUBNORMAL = 2.0**-100
_NOTHING = 2.0**-150
"""Adding a smaller product changes no float32."""

_WHOLE_VECTORS = 16
"""Fewer channels than a multiple of this would save nothing."""


def avoid_subnormals(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes = graph.nodes()
    layers = [x for x in nodes if _weights(x) is not None]
    if not (faint := [x for x in layers if _columns_under(x, _NEARLY_SUBNORMAL).any()]):
        return graph
    readers: dict[Node, list[int]] = defaultdict(list)
    for number, node in enumerate(nodes):
        for operand in node.inputs:
            readers[operand].append(number)
    exposed, cleared = {*graph.outputs.values(), *graph.effects}, dict[tuple[Node, int], Array]()
    cuts: dict[Node, list[_Cut]] = defaultdict(list)
    for layer in faint:
        axes = _reach(layer, nodes, readers)
        if axes and not any(x in exposed for x, axis in axes.items() if axis is not None):
            changed, kept = _cleared(layer, axes)
            cleared |= changed
            if kept is None:
                continue
            for node, axis in axes.items():
                cuts[node].append(_Cut(-2 if axis is None else -1 if node is layer else axis, kept))
    new: dict[Node, Node] = {}
    for node in nodes:
        new[node] = _remade(node, [new[x] for x in node.inputs], cleared, cuts.get(node, ()))
    return rewrite(graph.replaced(new), [(p.ANCHORS, _scale_faint_filters)])


class _Cut(NamedTuple):
    """The channels that a node keeps, and their axis in its constants."""

    axis: int
    kept: Array


def _remade(
    node: Node,
    operands: list[Node],
    cleared: Mapping[tuple[Node, int], Array],
    cuts: Sequence[_Cut],
) -> Node:
    op, sizes = node.op, {cut.axis: len(cut.kept) for cut in cuts}
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(node.shape))
    for place, old in enumerate(operands):
        is_cut = cuts and (place == 1 or not isinstance(op, p.ANCHORS))
        if (is_cut or (node, place) in cleared) and (value := _constant(old)) is not None:
            value = cleared.get((node, place), value)
            for axis, kept in cuts:
                value = value.take(kept, axis) if value.shape[axis] > 1 else value
            operands[place] = Node.of(p.Constant(value), (), node.origin)
            if isinstance(old.op, p.Broadcast):
                operands[place] = Node.of(p.Broadcast(shape), [operands[place]], node.origin)
    return Node.of(p.Reshape(shape) if isinstance(op, p.Reshape) else op, operands, node.origin)


def _constant(node: Node) -> Array | None:
    """The elements of a constant, before any broadcast."""
    op = node.inputs[0].op if isinstance(node.op, p.Broadcast) else node.op
    return op.value if type(op) is p.Constant and not op.frozen else None


def _weights(node: Node) -> Array | None:
    """A layer's float32 weights, whose last axis is that of its result."""
    if not isinstance(node.op, p.ANCHORS) or node.origin.level >= FallbackLevel.UNFUSED:
        return None
    last = node.inputs[-1]
    if len(node.inputs) < 2 or last.dtype != F32 or isinstance(last.op, p.Broadcast):
        return None
    is_batched = len(last.shape) > 2 if isinstance(node.op, p.MatMul) else last.shape[0] != 1
    return None if is_batched and not isinstance(node.op, p.Window) else _constant(last)


def _columns_under(layer: Node, limit: float) -> Array:
    """Which filters have no weight above the limit. Their first weights rule out most."""
    weights = _weights(layer)
    assert weights is not None
    found: Array = np.abs(weights[(0,) * (weights.ndim - 1)]) <= limit
    if found.any():
        found[found] = (np.abs(weights[..., found]) <= limit).reshape(-1, found.sum()).all(0)
    return found


def _scale_faint_filters(emit: Emit, op: p.MatMul | p.Conv | p.Window, node: Node) -> Node | None:
    """Multiplies such a filter by a power of two, and divides its sum by that. The sizes of its
    weights then add up to less than 1, so the sum cannot overflow."""
    if (weights := _weights(node)) is None:
        return None
    faint, shifts = _columns_under(node, _NEARLY_SUBNORMAL), np.zeros(weights.shape[-1], np.int32)
    sizes = np.abs(weights[..., faint]).sum(tuple(range(weights.ndim - 1)), F64)
    shifts[faint] = np.minimum(-np.frexp(sizes)[1], 126)
    if not shifts.any():
        return None
    sums = emit(op, node.inputs[0], emit(p.Constant(np.ldexp(weights, shifts))))
    factors = np.ldexp(F32.type(1), -shifts).reshape(*[1] * (len(node.shape) - 1), -1)
    return emit.map("mul", sums, emit.constant(factors))


def _reach(
    layer: Node, nodes: Sequence[Node], readers: Mapping[Node, list[int]]
) -> dict[Node, int | None] | None:
    """Follows a layer's result through work on each channel by itself, up to the next layers.

    It gives the channels' axis in each node on the way, and None for those layers. If anything
    else reads one of the nodes, it gives up.
    """
    axes: dict[Node, int | None] = {layer: len(layer.shape) - 1}
    waiting = list(readers[layer])
    while waiting:
        if (node := nodes[heapq.heappop(waiting)]) in axes:
            continue
        axis, *others = {axes.get(x) for x in node.inputs} - {None}
        assert axis is not None
        first = node.inputs[0]
        if _weights(node) is not None and axis == len(first.shape) - 1:
            axes[node] = None
            continue
        if isinstance(node.op, p.Transpose):
            axis = node.op.order.index(axis)
        elif isinstance(node.op, p.Reshape):
            axis = axis_after_reshape(first.shape, axis, node.shape)
        elif others or not _is_map_of_channels(node, axis, axes):
            return None
        if axis is None:
            return None
        axes[node] = axis
        for reader in readers[node]:
            heapq.heappush(waiting, reader)
    return axes


def _is_map_of_channels(node: Node, axis: int, axes: Mapping[Node, int | None]) -> bool:
    """Whether it is a map whose other operands are constants with one value for each channel."""
    others = (_constant(x) for x in node.inputs if axes.get(x) is None)
    return isinstance(node.op, p.Map) and all(
        x is not None and x.size == x.shape[axis] for x in others
    )


class _Term(NamedTuple):
    """What the dead channels add to the sums of a next layer."""

    is_nan: Array
    is_nothing: Array


def _cleared(
    layer: Node, axes: Mapping[Node, int | None]
) -> tuple[dict[tuple[Node, int], Array], Array | None]:
    """New constants, by their reader and their place among its operands, and the channels to keep
    if some can go.

    A filter of zeros gives 0, or NaN where its input is not finite, so all that follows from it is
    known. Where it adds nothing to the next layers, with or without its vanishing constants, those
    become 0. One such channel is then enough to hand on a NaN.
    """
    dead = _columns_under(layer, 0)
    constants = {
        (node, place): value
        for node in list(axes)[1:]
        for place, operand in enumerate(node.inputs)
        if (value := _constant(operand)) is not None and value.size > 1 and value.dtype == F32
    }

    def channel_axis(node: Node) -> int:
        own = axes[node]
        return own if own is not None else -1 if isinstance(node.op, p.Window) else -2

    def without_vanishing(channels: Array) -> dict[tuple[Node, int], Array]:
        changed = {}
        for (node, place), value in constants.items():
            moved = np.moveaxis(value, channel_axis(node), -1)
            if (drop := channels & (np.abs(moved) < _VANISHING) & (moved != 0)).any():
                changed[node, place] = np.moveaxis(np.where(drop, 0, moved), -1, channel_axis(node))
        return changed

    def terms(changed: Mapping[tuple[Node, int], Array]) -> list[_Term]:
        values, found = {layer: np.full((len(dead), 2), [0, np.nan], F32).T}, []
        for node in list(axes)[1:]:
            operands = []
            for place, x in enumerate(node.inputs):
                if (value := changed.get((node, place), _constant(x))) is not None:
                    moved = np.moveaxis(value, channel_axis(node), -1)
                    value = moved.reshape(-1, moved.shape[-1])
                operands.append(values[x] if value is None else value)
            if axes[node] is None:
                with np.errstate(invalid="ignore"):
                    most = np.abs(operands[0]) * np.abs(operands[1]).max(0).astype(F64)
                found.append(_Term(np.isnan(operands[0]), most < _NOTHING))
            else:
                values[node] = (
                    compute(node, operands) if isinstance(node.op, p.Map) else operands[0]
                )
        return found

    if not dead.any():
        return {}, None
    for old, new in zip(before := terms({}), terms(without_vanishing(dead)), strict=True):
        dead &= ((old.is_nan & new.is_nan) | (old.is_nothing & new.is_nothing)).all(0)
    is_depthwise = any(isinstance(node.op, p.Window) for node in axes)
    can_cut = dead.any() and before and not is_depthwise
    return without_vanishing(dead), _kept(dead, before) if can_cut else None


def _kept(dead: Array, terms: Sequence[_Term]) -> Array | None:
    """The live channels, and enough dead ones to hand on every NaN and to fill whole vectors."""
    nans = np.concatenate([term.is_nan for term in terms]) & dead
    needed = ~dead
    needed[nans.argmax(1)[nans.any(1)]] = True
    count = -(-max(needed.sum(), 1) // _WHOLE_VECTORS) * _WHOLE_VECTORS
    return np.sort(np.argsort(~needed, kind="stable")[:count]) if count < len(dead) else None
