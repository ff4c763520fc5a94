"""Sets the bodies of branches and loops apart, and hoists what a loop does not change.

A body is lowered among the nodes around it, so that the passes before these treat it like them.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Body, Flow, While
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopEnd, LoopOperand, Repeat
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.compiler.walk import postorder
from onnxjit.plan import dims

_NEVER_HOISTED = (LoopOperand, p.Read, p.Call, p.Gather, Scatter, Flow, Repeat)
"""These have effects, or can fail, which they must not in a loop of no rounds."""


class _Operands:
    """What a node passes to its bodies, which read each operand through a `LoopOperand`."""

    def __init__(self, first: Iterable[Node]) -> None:
        self.nodes, self._inner = list(first), dict[Node, Node]()

    def capture(self, node: Node) -> Node:
        if isinstance(node.op, p.Constant):  # it stays one, so that it is packed
            return node
        if node not in self._inner:
            self._inner[node] = _operand(node, len(self.nodes))
            self.nodes.append(node)
        return self._inner[node]


def _operand(like: Node, index: int) -> Node:
    return Node.of(LoopOperand(like.shape, like.dtype, index), (), like.origin)


def enclose_loops(graph: PrimitiveGraph) -> PrimitiveGraph:
    """Makes a `Repeat` of each loop with fixed shapes."""
    has_loops = any(isinstance(node.op, LoopEnd) for node in graph.nodes())
    return rewrite(graph, [], required=[(LoopEnd, _repeat)]) if has_loops else graph


def _repeat(emit: Emit, op: LoopEnd, end: Node) -> Node | None:
    if isinstance(op, Repeat):
        return None
    varying, results = end.inputs[: op.states + op.slices], end.inputs[op.states + op.slices :]
    operands = _Operands(node.inputs[0] for node in varying)
    inside = {node: _operand(node, index) for index, node in enumerate(varying)}

    def seen(node: Node) -> Node:
        return inside.get(node) or operands.capture(node)

    for node in postorder(results, lambda x: () if x in varying else x.inputs):
        if node not in varying and any(x in inside for x in node.inputs):
            inside[node] = dataclasses.replace(node, inputs=tuple(map(seen, node.inputs)))
    return emit(Repeat(op.count, op.states, op.slices, tuple(map(seen, results))), *operands.nodes)


def enclose_flow(graph: PrimitiveGraph) -> PrimitiveGraph:
    nodes, new = graph.nodes(), dict[Node, Node]()
    if not any(isinstance(node.op, Flow) for node in nodes):
        return graph
    for node in nodes:
        new[node] = _enclosed(node, tuple(map(new.__getitem__, node.inputs)))
    return graph.replaced(new)


def _dims_in(value: object) -> Iterator[dims.Expr]:
    if isinstance(value, dims.Expr):
        yield value
    elif isinstance(value, tuple):
        yield from (dim for item in value for dim in _dims_in(item))
    elif dataclasses.is_dataclass(value):
        yield from _dims_in(tuple(getattr(value, x.name) for x in dataclasses.fields(value)))


def _enclosed(node: Node, inputs: tuple[Node, ...]) -> Node:
    if not isinstance(op := node.op, Flow):
        return dataclasses.replace(node, inputs=inputs)
    operands, rest = _Operands(inputs[: op.states]), iter(inputs[op.states :])
    bodies = tuple(
        _body(node, body, [*itertools.islice(rest, body.effects + body.results)], operands)
        for body in op.bodies
    )
    return Node.of(dataclasses.replace(op, bodies=bodies), operands.nodes, node.origin)


def _body(owner: Node, body: Body, roots: Sequence[Node], operands: _Operands) -> Body:
    inside: dict[Node, Node] = {}
    hoisted: dict[Node, Node] = {}

    def is_own(node: Node) -> bool:
        return node.origin.epoch in body.epochs and not isinstance(node.op, p.Constant)

    def seen(node: Node) -> Node:
        return inside.get(node) or operands.capture(hoisted.get(node, node))

    for node in filter(is_own, postorder(roots, lambda x: x.inputs if is_own(x) else ())):
        if _is_invariant(node, owner) and not any(x in inside for x in node.inputs):
            origin = dataclasses.replace(node.origin, epoch=owner.origin.epoch)
            inputs = tuple(hoisted.get(x, x) for x in node.inputs)
            hoisted[node] = dataclasses.replace(node, inputs=inputs, origin=origin)
        else:
            inside[node] = dataclasses.replace(node, inputs=tuple(map(seen, node.inputs)))
    outputs = {str(i): seen(node) for i, node in enumerate(roots[body.effects :])}
    graph = PrimitiveGraph({}, outputs, tuple(map(seen, roots[: body.effects])))
    return dataclasses.replace(body, graph=graph)


def _is_invariant(node: Node, loop: Node) -> bool:
    """Whether the node can leave the loop, provided that its operands do."""
    if not isinstance(loop.op, While) or isinstance(node.op, _NEVER_HOISTED):
        return False
    return loop.op.owned.isdisjoint(dims.symbols(*_dims_in((node.shape, node.op))))
