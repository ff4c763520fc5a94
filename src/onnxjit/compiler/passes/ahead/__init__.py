"""Moves a product with constant weights ahead of the work before it, where it then is smaller."""

from __future__ import annotations

import functools

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import While
from onnxjit.compiler.graph.node import PrimitiveGraph
from onnxjit.compiler.passes.ahead import gathers, layers, loops, resizes
from onnxjit.compiler.passes.rewrite import rewrite


def multiply_ahead(graph: PrimitiveGraph, takes_shortcuts: bool) -> PrimitiveGraph:
    nodes = graph.nodes()
    if any(map(gathers.gathered_rows, nodes)):
        graph = rewrite(graph, [(p.MatMul, gathers.before_gather)])
    if any(map(resizes.enlarged_parts, nodes)):
        graph = rewrite(graph, [(p.Conv, resizes.before_enlarging)])
    if takes_shortcuts:
        graph = layers.merge_layers(graph)
    if found := {x.op.variables[0]: x.op for x in nodes if isinstance(x.op, While)}:
        graph = rewrite(graph, [(p.MatMul, functools.partial(loops.before_loop, found))])
    return graph
