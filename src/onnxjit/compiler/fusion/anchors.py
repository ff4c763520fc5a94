"""Opens the group of a contraction or window: puts its operands in memory, as engines read them."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from onnxjit.compiler.fusion.groups import Groups
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.problems import Access, Body, Contraction, Problem, Stencil, Windows
from onnxjit.plan.records import Array


def anchor(groups: Groups, node: Node) -> Callable[[Body], Problem]:
    """A function that makes the node's problem, once its epilogue is known."""
    op, (x, *weights) = node.op, node.inputs
    a = groups.memory(x, node, lambda access: x.shape[-1] == 1 or access.strides[-1] == 1)
    if isinstance(op, p.Window):
        filters = groups.dense(weights[0], node) if weights else None
        windows = Windows(op.sliding, x.shape[1:-1])
        return lambda body: Stencil(body, op.name, a, filters, windows, op.fill)
    w, *bounds = weights
    b: Access | Array
    if isinstance(w.op, p.Constant):
        b = w.op.value
    elif isinstance(op, p.Conv):
        b = groups.dense(w, node)
        b = dataclasses.replace(b, strides=(b.strides[0], w.shape[-1], 1))
    else:
        b = groups.memory(w, node)
    if not isinstance(op, p.Conv):
        scaling = w.op.scaling if isinstance(w.op, p.BlockQuantizedConstant) else None
        horizon = groups.memory(bounds[0], node) if bounds else None
        return lambda body: Contraction(
            body, len(w.shape) - 2, w.shape[-2], a, b, None, scaling, horizon=horizon
        )

    # The groups of a convolution are the batch of a contraction, so their axis goes first.
    grouped = dataclasses.replace(a, strides=(w.shape[-2], *a.strides))
    rank = len(node.shape)
    order = (rank - 2, *range(rank - 2), rank - 1)

    def convolution(body: Body) -> Problem:
        shape = tuple(body.shape[axis] for axis in order)
        operands = tuple(
            dataclasses.replace(access, strides=tuple(access.strides[axis] for axis in order))
            for access in body.operands
        )
        body = dataclasses.replace(body, shape=shape, operands=operands)
        return Contraction(body, 1, w.shape[-2], grouped, b, Windows(op.sliding, x.shape[1:-1]))

    return convolution
