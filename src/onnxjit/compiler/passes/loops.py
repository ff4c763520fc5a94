"""Sets the bodies of loops apart from the nodes around them."""

from __future__ import annotations

from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopEnd, Repeat, enclose
from onnxjit.compiler.passes.rewrite import Emit, rewrite


def enclose_loops(graph: PrimitiveGraph) -> PrimitiveGraph:
    has_loops = any(isinstance(node.op, LoopEnd) for node in graph.nodes())
    return rewrite(graph, [], required=[(LoopEnd, _enclose)]) if has_loops else graph


def _enclose(emit: Emit, op: LoopEnd, node: Node) -> Node | None:
    if isinstance(op, Repeat):
        return None
    repeat, operands = enclose(node)
    return emit(repeat, *operands)
