"""Gives the states and results of branches and loops their cells.

A state has two cells, which swap after each round. One that a round only appends to has a single
cell and grows in place, also through the branches and loops on its way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from onnxjit.compiler.fusion import views
from onnxjit.compiler.fusion.groups import Groups
from onnxjit.compiler.fusion.terms import Term
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Body, Flow, While
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.repeat import LoopOperand
from onnxjit.compiler.problems import Access, BodyWork, Buffer, Cell, FlowWork, Work
from onnxjit.plan import dims

FuseBody: TypeAlias = Callable[
    [Body, Mapping[int, Term], Sequence[Access | None], Mapping[Node, Cell]], list[Work]
]
"""Fuses a body, given its operands, the places of its results, and the nodes that grow a cell."""


def in_cell(node: Node, cell: Cell, extends: bool = False) -> Access:
    buffer = Buffer(node.dtype, dims.product(node.shape), cell=cell, extends=extends)
    return views.dense(buffer, node.shape)


def append(groups: Groups, node: Node, cell: Cell) -> Access:
    """Writes a concatenation into the cell that holds its first part already."""
    assert isinstance(node.op, p.Concat)
    whole, (first, *parts) = in_cell(node, cell, extends=True), node.inputs
    groups.settled(first)
    offset = dims.product(first.shape)
    for part in parts:
        place = views.strided(whole.buffer, offset, part.shape, whole.strides)
        groups.store(part, place, node, "a copy, which is appended")
        groups.settled(part)
        offset += dims.product(part.shape)
    return whole


def fuse_flow(
    groups: Groups,
    node: Node,
    results: Sequence[Node],
    growing: Mapping[Node, Cell],
    fuse_body: FuseBody,
) -> dict[Node, Access]:
    """Adds the node's work, and returns the places of the results that are read."""
    op, device = node.op, groups.devices[node]
    assert isinstance(op, Flow)
    wanted = {x.op.index: x for x in results if isinstance(x.op, p.Result)}
    grown = {index: growing[x] for index, x in wanted.items() if x in growing}
    indices = range(op.states) if isinstance(op, While) else wanted
    cells = {index: grown.get(index) or Cell(device) for index in indices}
    spares = {index: Cell(device) for index in cells} if isinstance(op, While) else cells
    for index, first in enumerate(node.inputs[: op.states]):
        if index not in grown:
            place = in_cell(first, cells[index])
            groups.store(first, place, node, "a copy, as the first state", lasting=False)
        groups.settled(first)
    given = {i: groups.settled(x) for i, x in enumerate(node.inputs) if i >= op.states}
    bodies = []
    for body in op.bodies:
        assert body.graph
        states = {
            x.op.index: in_cell(x, cells[x.op.index])
            for x in body.graph.nodes()
            if isinstance(x.op, LoopOperand) and x.op.index < op.states
        }
        inner: dict[Node, Cell] = {}
        targets: list[Access | None] = [None] * body.results
        for index, output in enumerate(body.outputs):
            *steps, root = _growth(output, groups.devices, device)
            if index in grown or (index < op.states and _operand_index(root) == index):
                inner.update(dict.fromkeys(steps, cells[index]))
            elif index in cells:
                targets[index] = in_cell(output, spares[index])
        loads = {i: Term("load", x.memory.dtype, access=x) for i, x in states.items()}
        work = fuse_body(body, given | loads, targets, inner)
        swaps = tuple((cells[i], spares[i]) for i in range(op.states) if targets[i:] and targets[i])
        bodies.append(BodyWork(tuple(work), tuple(x.memory for x in states.values()), swaps))
    places = {result: in_cell(result, cells[index]) for index, result in wanted.items()}
    buffers = tuple(place.memory for place in places.values())
    groups.work.append(FlowWork(op, node.origin.name, tuple(bodies), buffers))
    return places


def _operand_index(node: Node) -> int | None:
    return node.op.index if isinstance(node.op, LoopOperand) else None


def _growth(node: Node, devices: Mapping[Node, int], device: int) -> list[Node]:
    """The node, the value whose bytes it starts with, and so on back to one that extends none."""
    chain = [node]
    while earlier := _extended(chain[-1], devices, device):
        chain.append(earlier)
    return chain


def _extended(node: Node, devices: Mapping[Node, int], device: int) -> Node | None:
    match op := node.op:
        case p.Reshape() | p.Slice(whole=True):
            return node.inputs[0]
        case p.Concat() if devices[node] == device and set(node.shape[: op.axis]) <= {1}:
            return node.inputs[0]
        case p.Result() if isinstance((flow := node.inputs[0]).op, Flow):
            outputs = (body.outputs[op.index] for body in flow.op.bodies if not body.rejection)
            roots = {_operand_index(_growth(x, devices, device)[-1]) for x in outputs}
            if len(roots) == 1 and (root := roots.pop()) is not None:
                fits = root == op.index or not isinstance(flow.op, While)
                return flow.inputs[root] if fits else None
    return None
