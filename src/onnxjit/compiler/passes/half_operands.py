"""Gives a contraction on tensor cores its operands as 16-bit floats.

Where the model declares such a type for them, they are rounded to it. Otherwise they must have been
widened from it, and then only the order of the sum changes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np

from onnxjit.compiler.dtypes import F32, HALVES
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.compiler.walk import postorder
from onnxjit.plan.records import DType

_MOVES = (*p.VIEWS, p.Pad, p.Concat)


def use_half_operands(
    graph: PrimitiveGraph, types_for: Callable[[Node], Collection[str]]
) -> PrimitiveGraph:
    """Rewrites the graph. `types_for` names the types that a contraction's device multiplies."""
    return rewrite(graph, [((p.MatMul, p.Conv), functools.partial(_narrow, types_for))])


def _narrow(
    types_for: Callable[[Node], Collection[str]], emit: Emit, op: p.MatMul | p.Conv, node: Node
) -> Node | None:
    if {x.dtype for x in node.inputs} != {F32}:
        return None
    upstream = postorder(node.inputs, lambda x: x.inputs if isinstance(x.op, _MOVES) else ())
    sources = [x for x in upstream if not isinstance(x.op, _MOVES)]
    sources.sort(key=lambda x: isinstance(x.op, p.Constant))  # these take long to check
    fitting = (
        half
        for half in HALVES
        if half.name in types_for(node)
        and (half == node.origin.half or all(_holds(half, x) for x in sources))
    )
    if (half := next(fitting, None)) is None:
        return None
    stored: dict[Node, Node] = {}
    for x in upstream:
        if isinstance(x.op, p.Constant):
            with np.errstate(over="ignore"):
                stored[x] = emit(p.Constant(x.op.value.astype(half)))
        elif isinstance(x.op, _MOVES):
            origin = dataclasses.replace(x.origin, epoch=node.origin.epoch)
            stored[x] = Node.of(x.op, map(stored.__getitem__, x.inputs), origin)
        else:
            stored[x] = x.inputs[0] if _holds(half, x) else emit(p.Cast(half), x)
    return emit(op, *map(stored.__getitem__, node.inputs))


def _holds(half: DType, x: Node) -> bool:
    if type(x.op) is p.Constant:
        with np.errstate(over="ignore"):
            return np.array_equal(x.op.value.astype(half).astype(F32), x.op.value, equal_nan=True)
    return isinstance(x.op, p.Cast) and x.inputs[0].dtype == half
