"""Sets the bodies of loops apart from the nodes around them."""

from __future__ import annotations

from onnxjit.compiler.graph.node import Graph, Node
from onnxjit.compiler.graph.repeat import Ends, Repeat, enclose
from onnxjit.compiler.passes.rewrite import Emit, rewrite


def enclose_loops(graph: Graph) -> Graph:
    has_loops = any(isinstance(node.op, Ends) for node in graph.nodes())
    return rewrite(graph, [], required=[(Ends, _enclose)]) if has_loops else graph


def _enclose(emit: Emit, op: Ends, node: Node) -> Node | None:
    if isinstance(op, Repeat):
        return None
    repeat, operands = enclose(node)
    return emit(repeat, *operands)
