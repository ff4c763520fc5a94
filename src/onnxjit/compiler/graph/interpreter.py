"""Evaluates primitives one at a time in NumPy: it folds constants, and tests trust it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from onnxjit.compiler.graph.node import Graph, Node
from onnxjit.compiler.graph.primitives import Input
from onnxjit.plan import dims
from onnxjit.plan.records import Array


def compute(node: Node, operands: Sequence[Array], sizes: Mapping[str, int] | None = None) -> Array:
    """The value of one node. `sizes` gives the symbols, if it has any."""
    with np.errstate(all="ignore"):
        result = node.op.compute(lambda dim: dims.evaluate(dim, sizes or {}), *operands)
        return np.asarray(result, node.dtype)


def interpret(graph: Graph, feeds: Mapping[str, Array]) -> dict[str, Array]:
    """The outputs of a graph that has no host nodes."""
    sizes: dict[str, int] = {}
    values: dict[Node, Array] = {}
    for node in graph.nodes():
        if isinstance(node.op, Input):
            values[node] = feeds[node.op.name]
            sizes.update(zip(node.op.symbols, values[node].shape, strict=True))
        else:
            values[node] = compute(node, [values[operand] for operand in node.inputs], sizes)
    return {name: values[node] for name, node in graph.outputs.items()}
