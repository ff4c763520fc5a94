"""Sets the bodies of branches and loops apart, and hoists what a loop does not change."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Body, Flow, While
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopOperand, Repeat
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims

_NEVER_HOISTED = (LoopOperand, p.Read, p.Call, p.Gather, Scatter, Flow, Repeat)
"""These have effects, or can fail, which they must not in a loop of no rounds."""


def enclose_flow(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes = graph.nodes()
    if not any(isinstance(node.op, Flow) for node in nodes):
        return graph
    new: dict[Node, Node] = {}
    for node in nodes:
        node_now = dataclasses.replace(node, inputs=tuple(map(new.__getitem__, node.inputs)))
        new[node] = _Enclosure(node_now).run() if isinstance(node.op, Flow) else node_now
    return graph.replaced(new)


def _dims_in(value: object) -> Iterator[dims.Expr]:
    if isinstance(value, dims.Expr):
        yield value
    elif isinstance(value, tuple):
        yield from (dim for item in value for dim in _dims_in(item))
    elif dataclasses.is_dataclass(value):
        yield from _dims_in(tuple(getattr(value, x.name) for x in dataclasses.fields(value)))


class _Enclosure:
    def __init__(self, node: Node) -> None:
        assert isinstance(node.op, Flow)
        self._node, self._op = node, node.op
        self._operands = list(node.inputs[: node.op.states])
        self._captured: dict[Node, Node] = {}

    def run(self) -> Node:
        op, rest = self._op, iter(self._node.inputs[self._op.states :])
        bodies = [
            self._body(x, [*itertools.islice(rest, x.effects + x.results)]) for x in op.bodies
        ]
        enclosed = dataclasses.replace(op, bodies=tuple(bodies))
        return Node.of(enclosed, self._operands, self._node.origin)

    def _body(self, body: Body, roots: Sequence[Node]) -> Body:
        inside: dict[Node, Node] = {}
        hoisted: dict[Node, Node] = {}

        def is_own(node: Node) -> bool:
            return node.origin.epoch in body.epochs and not isinstance(node.op, p.Constant)

        def seen(node: Node) -> Node:
            return inside.get(node) or self._capture(hoisted.get(node, node))

        for node in filter(is_own, postorder(roots, lambda x: x.inputs if is_own(x) else ())):
            if self._is_invariant(node) and not any(x in inside for x in node.inputs):
                origin = dataclasses.replace(node.origin, epoch=self._node.origin.epoch)
                operands = tuple(hoisted.get(x, x) for x in node.inputs)
                hoisted[node] = dataclasses.replace(node, inputs=operands, origin=origin)
            else:
                inside[node] = dataclasses.replace(node, inputs=tuple(map(seen, node.inputs)))
        outputs = {str(i): seen(node) for i, node in enumerate(roots[body.effects :])}
        graph = PrimitiveGraph({}, outputs, tuple(map(seen, roots[: body.effects])))
        return dataclasses.replace(body, graph=graph)

    def _is_invariant(self, node: Node) -> bool:
        """Whether the node can leave the loop, provided that its operands do."""
        if not isinstance(self._op, While) or isinstance(node.op, _NEVER_HOISTED):
            return False
        return self._op.owned.isdisjoint(dims.symbols(*_dims_in((node.shape, node.op))))

    def _capture(self, node: Node) -> Node:
        if isinstance(node.op, p.Constant):  # it stays one, so that it is packed
            return node
        if node not in self._captured:
            operand = LoopOperand(node.shape, node.dtype, len(self._operands))
            self._captured[node] = Node.of(operand, (), node.origin)
            self._operands.append(node)
        return self._captured[node]
