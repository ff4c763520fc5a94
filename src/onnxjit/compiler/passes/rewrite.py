"""Rebuilds a graph under a table of rules, merging nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Graph, Node, Origin, Primitive

Emit: TypeAlias = Callable[..., Node]
"""`emit(op, *inputs)` makes a node, with the rules already applied to it."""

Rule: TypeAlias = Callable[[Emit, Any, Node], Node | None]
"""Given a node's primitive and the node, returns a replacement or None."""

Rules: TypeAlias = Sequence[tuple[type[Primitive] | tuple[type[Primitive], ...], Rule]]


def rewrite(graph: Graph, rules: Rules) -> Graph:
    made: dict[Hashable, Node] = {}
    by_type: dict[type[Primitive], list[Rule]] = {}
    origin = Origin()

    def emit(op: Primitive, *inputs: Node) -> Node:
        key: Hashable = (op, inputs, origin.epoch)
        if isinstance(op, p.Constant) and op.value.size <= 8 and not op.opaque:
            key = (op.value.dtype, op.value.shape, op.value.tobytes(), origin.epoch)
        if key not in made:
            if type(op) not in by_type:
                by_type[type(op)] = [rule for kinds, rule in rules if isinstance(op, kinds)]
            node = Node.of(op, inputs, origin)
            made[key] = next(filter(None, (r(emit, op, node) for r in by_type[type(op)])), node)
        return made[key]

    new: dict[Node, Node] = {}
    for node in graph.nodes():
        origin = node.origin
        new[node] = emit(node.op, *(new[operand] for operand in node.inputs))
    return Graph(
        {name: new[node] for name, node in graph.inputs.items()},
        {name: new[node] for name, node in graph.outputs.items()},
        tuple(new[node] for node in graph.effects),
    )
