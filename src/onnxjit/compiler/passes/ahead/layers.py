"""Makes one layer of two that have nothing but a bias between them, where that is less work.

The product of their weights is rounded once. So the error stays that of the two sums, unless the
first would have been exact, as a difference of two inputs is.

An average pool after a 1×1 convolution moves ahead of it in the same way.
"""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from onnxjit.compiler.dtypes import F32, F64
from onnxjit.compiler.faults import FallbackLevel
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.kernels.weights import look_trained
from onnxjit.compiler.passes.ahead.resizes import is_pointwise
from onnxjit.compiler.passes.rewrite import Emit
from onnxjit.compiler.passes.simplify import simplify
from onnxjit.compiler.passes.slice_pushdown import axis_after_reshape
from onnxjit.plan import dims
from onnxjit.plan.records import Array

_MOST_PRODUCTS = 1 << 28
"""Multiplying larger weights would stall loading."""

_FEWEST_SAVED = 1 << 20
"""The multiplications that a run must be spared."""


class _Link(NamedTuple):
    """The way from one layer to the next."""

    first: Node
    views: list[tuple[Node, int]]
    """Each view, with the axis of its channels."""
    bias: Array


def merge_layers(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes, links = graph.nodes(), dict[Node, _Link]()
    readers = Counter([*(x for node in nodes for x in node.inputs), *graph.outputs.values()])
    for node in nodes:
        link, pays = _link(node, readers), _pool_pays if _is_summed(node) else _pays
        if link and link.first not in links and pays(link, node):
            links[node] = link
    if not links:
        return graph
    emit, new = Emit((), ()), dict[Node, Node]()
    for node in nodes:
        emit.origin = node.origin
        if link := links.get(node):
            make = _pooled_first if _is_summed(node) else _merged
            new[node] = make(emit, new[link.first.inputs[0]], link, node)
        else:
            new[node] = Node.of(node.op, (new[x] for x in node.inputs), node.origin)
    return simplify(graph.replaced(new))


def _weights(layer: Node) -> Array | None:
    """The `[..., depth, filters]` of a float32 matmul or convolution, if all rows share them."""
    is_layer = isinstance(layer.op, p.MatMul | p.Conv) and not layer.origin.half
    if not is_layer or layer.origin.level >= FallbackLevel.UNFUSED:
        return None
    w = layer.inputs[1]
    is_shared = w.shape[0] == 1 if isinstance(layer.op, p.Conv) else len(w.shape) == 2
    if type(w.op) is not p.Constant or w.op.frozen or w.dtype != F32 or not is_shared:
        return None
    return w.op.value


def _bias(node: Node, axis: int) -> Array | None:
    """The numbers of a constant that changes along this axis alone."""
    small = node.inputs[0] if isinstance(node.op, p.Broadcast) else node
    if type(small.op) is not p.Constant or small.op.value.size != small.shape[axis]:
        return None
    return small.op.value.ravel()


def _link(second: Node, readers: Counter[Node]) -> _Link | None:
    is_linear = isinstance(second.op, p.MatMul) or is_pointwise(second)
    if not _is_summed(second) and (not is_linear or _weights(second) is None):
        return None
    x, views, bias = second.inputs[0], list[tuple[Node, int]](), np.zeros(1)
    axis: int | None = len(x.shape) - 1
    while axis is not None and readers[x] == 1 and x.origin.epoch == second.origin.epoch:
        if _weights(x) is not None:
            return _Link(x, views, bias) if axis == len(x.shape) - 1 else None
        if isinstance(x.op, p.Transpose):
            views.insert(0, (x, axis))
            axis, x = x.op.order[axis], x.inputs[0]
        elif isinstance(x.op, p.Reshape):
            views.insert(0, (x, axis))
            axis, x = axis_after_reshape(x.shape, axis, x.inputs[0].shape), x.inputs[0]
        elif x.op == p.Map("add") and (term := _bias(x.inputs[1], axis)) is not None:
            bias, x = bias + term, x.inputs[0]
        elif x.op == p.Map("add") and (term := _bias(x.inputs[0], axis)) is not None:
            bias, x = bias + term, x.inputs[1]
        else:
            break
    return None


def _is_summed(node: Node) -> bool:
    """Whether the node adds up windows that cover no padding."""
    if not isinstance(op := node.op, p.Window) or node.origin.level >= FallbackLevel.UNFUSED:
        return False
    is_padded = any(op.sliding.padded(node.inputs[0].shape[1:-1]))
    return op.name == "add" and len(node.inputs) == 1 and not is_padded


def _pool_pays(link: _Link, pool: Node) -> bool:
    first, image = link.first, pool.inputs[0]
    is_reshaped = all(isinstance(view.op, p.Reshape) for view, _ in link.views)
    if not (is_pointwise(first) and is_reshaped and first.shape[:-2] == image.shape[:-1]):
        return False
    before, after = (dims.hint(dims.product(x.shape)) for x in (image, pool))
    weights = _weights(first)
    assert weights is not None
    return before >= 2 * after and look_trained(weights, 0)


def _pooled_first(emit: Emit, x: Node, link: _Link, pool: Node) -> Node:
    conv, window = link.first.op, pool.op
    assert isinstance(conv, p.Conv) and isinstance(window, p.Window)
    smaller = p.Conv(dataclasses.replace(conv.sliding, positions=window.sliding.positions))
    y = emit.reshape(emit(smaller, emit(window, x), link.first.inputs[1]), pool.shape)
    bias = emit.constant(link.bias * math.prod(window.sliding.taps), F32)
    return emit.map("add", y, bias) if link.bias.any() else y


def _pays(link: _Link, second: Node) -> bool:
    before, after = _weights(link.first), _weights(second)
    assert before is not None and after is not None
    merged = before.size // before.shape[-1] * after.shape[-1]
    saved = before.size + after.size - merged
    return (
        4 * saved >= merged
        and saved * dims.hint(dims.product(second.shape[:-1])) >= _FEWEST_SAVED
        and before.size * after.shape[-1] <= _MOST_PRODUCTS
        and look_trained(before, 0)
        and look_trained(after, 0)
    )


def _merged(emit: Emit, x: Node, link: _Link, second: Node) -> Node:
    before, after = _weights(link.first), _weights(second)
    assert before is not None and after is not None
    matrix, width = after.reshape(after.shape[-2:]).astype(F64, order="C"), after.shape[-1]

    def times_second(rows: Array) -> Node:
        """By einsum's own loops, since folded constants must not come out of a BLAS."""
        return emit.constant(np.einsum("...k,kn->...n", rows.astype(F64, order="C"), matrix), F32)

    bias = times_second(np.broadcast_to(link.bias, matrix.shape[:1]))
    y = emit.map("add", emit(link.first.op, x, times_second(before)), bias)
    for view, axis in link.views:
        op = view.op
        if isinstance(op, p.Reshape):
            op = dataclasses.replace(op, shape=(*op.shape[:axis], width, *op.shape[axis + 1 :]))
        y = emit(op, y)
    return emit.reshape(y, second.shape)
