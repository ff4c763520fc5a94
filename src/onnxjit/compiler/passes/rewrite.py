"""Rebuilds a graph under a table of rules, merging nodes that compute the same thing."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

from onnxjit.compiler.faults import FallbackLevel, blaming
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, Origin, Primitive, PrimitiveGraph

Emit: TypeAlias = Callable[..., Node]
"""`emit(op, *inputs)` makes a node, with the rules already applied to it."""

Rule: TypeAlias = Callable[[Emit, Any, Node], Node | None]
"""Given a node's primitive and the node, returns a replacement or None."""

Rules: TypeAlias = Sequence[tuple[type[Primitive] | tuple[type[Primitive], ...], Rule]]


class _Rewriter:
    """Applies the rules. A recursive closure would be a cycle, and would keep the weights alive."""

    def __init__(self, rules: Rules, required: Rules) -> None:
        self.origin = Origin()
        self._rules, self._required = [*required, *rules], required
        self._fitting: dict[tuple[type[Primitive], bool], list[Rule]] = {}
        self._made: dict[Hashable, Node] = {}

    def emit(self, op: Primitive, *inputs: Node) -> Node:
        key: Hashable = (op, inputs, self.origin.epoch)
        if type(op) is p.Constant and op.value.size <= 8 and not op.opaque:
            key = (op.value.dtype, op.value.shape, op.value.tobytes(), self.origin.epoch)
        if key not in self._made:
            case = type(op), (plain := self.origin.level >= FallbackLevel.UNFUSED)
            if case not in self._fitting:
                rules = self._required if plain else self._rules
                self._fitting[case] = [rule for kinds, rule in rules if isinstance(op, kinds)]
            node = Node.of(op, inputs, self.origin)
            replacements = (rule(self.emit, op, node) for rule in self._fitting[case])
            self._made[key] = next(filter(None, replacements), node)
        return self._made[key]


def rewrite(graph: PrimitiveGraph, rules: Rules, required: Rules = ()) -> PrimitiveGraph:
    """The `required` rules go first, and also apply to nodes that are compiled plainly."""
    rewriter = _Rewriter(rules, required)
    new: dict[Node, Node] = {}
    for node in graph.nodes():
        rewriter.origin = node.origin
        with blaming([node.origin.name]):
            new[node] = rewriter.emit(node.op, *(new[operand] for operand in node.inputs))
    return graph.replaced(new)
