"""Opens the group of a contraction or window: puts its operands in memory, as engines read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxjit.compiler.fusion import views
from onnxjit.compiler.fusion.groups import Group, Groups
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.problems import (
    Access,
    Body,
    Contraction,
    Problem,
    Stencil,
    StoredTensor,
    Windows,
)
from onnxjit.plan.records import Array


def anchored(groups: Groups, node: Node) -> Group:
    """The node's group, which makes its problem once the epilogue is known."""
    op, (x, *weights), device = node.op, node.inputs, groups.devices[node]
    if isinstance(op, p.Conv) and op.along_lines and groups.families[device].has_planar:
        return Group(
            node.shape, device, _convolution(groups, node, groups.memory(x, node), True), -3
        )
    is_window = isinstance(op, p.Window)
    axes = groups.families[device].window_axes(node.shape) if is_window else (-1,)

    def contiguous(access: Access) -> list[int]:
        return [axis for axis in axes if views.is_contiguous(access, x.shape, axis)]

    order = views.innermost(axes[0], len(x.shape))
    a = groups.memory(x, node, lambda access: bool(contiguous(access)), order)
    along = next(iter(contiguous(a)), axes[0])  # an empty tensor has no strides to speak of
    if not isinstance(op, p.Window):
        return Group(node.shape, device, _contraction(groups, node, a))
    filters = groups.dense(weights[0], node) if weights else None
    known = op.name, a, filters, Windows(op.sliding, x.shape[1:-1]), op.fill, along != -1
    return Group(node.shape, device, lambda body: Stencil(body, *known), along)


def _contraction(groups: Groups, node: Node, a: Access) -> Callable[[Body], Problem]:
    if isinstance(node.op, p.Conv):
        return _convolution(groups, node, a, False)
    _, w, *others = node.inputs
    b = w.op.value if isinstance(w.op, p.Constant) else groups.memory(w, node)
    scaling = w.op.scaling if isinstance(w.op, p.BlockQuantizedConstant) else None
    third, known = groups.memory(others[0], node) if others else None, (w.shape[-2], a, b)
    if isinstance(node.op, p.IndexedMatMul):
        return lambda body: Contraction(
            body, 0, *known, scaling=scaling, picks=third, matrices=w.shape[0]
        )
    rank = len(w.shape) - 2
    if third and others[0].shape:
        counts = StoredTensor(third, others[0].shape)
        return lambda body: Contraction(body, rank, *known, key_counts=counts)
    return lambda body: Contraction(body, rank, *known, scaling=scaling, horizon=third)


def _weights(groups: Groups, node: Node, along_lines: bool) -> Access | Array:
    if isinstance((w := node.inputs[1]).op, p.Constant):
        return w.op.value
    rank = len(w.shape)
    order = [0, rank - 1, rank - 2, *range(1, rank - 2)] if along_lines else None
    strides = views.dense(None, w.shape, order).strides
    b = groups.memory(w, node, lambda access: access.strides == strides, order)
    return dataclasses.replace(b, strides=(b.strides[0], w.shape[-1], 1))


def _convolution(
    groups: Groups, node: Node, a: Access, along_lines: bool
) -> Callable[[Body], Problem]:
    """The groups of a convolution are the batch of a contraction, so their axis goes first."""
    op, (x, w), rank = node.op, node.inputs, len(node.shape)
    assert isinstance(op, p.Conv)
    depth, b = w.shape[-2], _weights(groups, node, along_lines)
    step = a.strides[-1] if along_lines else 1
    grouped = dataclasses.replace(a, strides=(depth * step, *a.strides))
    order = (rank - 2, *range(rank - 2), rank - 1)

    def convolution(body: Body) -> Problem:
        shape = tuple(body.shape[axis] for axis in order)
        operands = tuple(
            dataclasses.replace(access, strides=tuple(access.strides[axis] for axis in order))
            for access in body.operands
        )
        body = dataclasses.replace(body, shape=shape, operands=operands)
        windows = Windows(op.sliding, x.shape[1:-1], fill=op.fill)
        return Contraction(body, 1, depth, grouped, b, windows, along_lines=along_lines)

    return convolution
