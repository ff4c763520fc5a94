"""Gives the states and results of branches and loops their cells.

A state has two cells, which swap after each round. One that a round only appends to, scatters into
or cuts short has a single cell and changes in place, also in the branches and loops on its way.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from onnxjit.compiler.fusion import terms, views
from onnxjit.compiler.fusion.groups import Groups, Results
from onnxjit.compiler.fusion.terms import Term
from onnxjit.compiler.fusion.updates import updates_of
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Flow, While
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopOperand
from onnxjit.compiler.problems import Access, BodyWork, Buffer, Cell, FlowWork, Work
from onnxjit.plan import dims


class InPlace(NamedTuple):
    """The cell in which a node is made from the value that is there."""

    cell: Cell
    overwrites: bool
    """Whether the cell's earlier values may be lost. Appending alone keeps them."""


FuseBody: TypeAlias = Callable[
    [Node, PrimitiveGraph, Mapping[int, Term], Sequence[Access | None], Mapping[Node, InPlace]],
    list[Work],
]
"""Fuses a node's body, given its operands, its results' places, and the nodes made in place."""


def in_cell(node: Node, cell: Cell, extends: bool = False) -> Access:
    buffer = Buffer(node.dtype, dims.product(node.shape), cell=cell, extends=extends)
    return views.dense(buffer, node.shape)


def take_over(groups: Groups, node: Node, place: InPlace) -> Access:
    """The place of a node whose first operand is in its cell already."""
    _vacate(groups, node, place, node.inputs[:1])
    return in_cell(node, place.cell, extends=True)


def _vacate(groups: Groups, writer: Node, place: InPlace, spent: Sequence[Node]) -> None:
    """Lets the kernels that may read the cell run first, and copies what is read from it later.

    The writer's reads of the `spent` operands do not count.
    """
    if not place.overwrites:
        return
    for node in filter(groups.is_pending, list(groups.values)):
        groups.settled(node)
    for node, value in list(groups.values.items()):
        cells = (access.memory.cell for access in terms.loads([value.term]))
        if groups.readers(node) > spent.count(node) and place.cell in cells:
            groups.move(node, writer, "a copy, since the state is about to change")


def append(groups: Groups, node: Node, place: InPlace) -> Access:
    """Writes a concatenation into the cell that holds its first part already."""
    assert isinstance(node.op, p.Concat)
    whole, (first, *parts) = take_over(groups, node, place), node.inputs
    groups.settled(first)
    offset = dims.product(first.shape)
    for part in parts:
        end = views.strided(whole.buffer, offset, part.shape, whole.strides)
        groups.store(part, end, node, "a copy, which is appended")
        groups.settled(part)
        offset += dims.product(part.shape)
    return whole


def fuse_flow(
    groups: Groups,
    node: Node,
    wanted: Results,
    in_place: Mapping[Node, InPlace],
    fuse_body: FuseBody,
) -> dict[Node, Access]:
    """Adds the node's work, and returns the places of the results that are read."""
    op, device = node.op, groups.devices[node]
    assert isinstance(op, Flow)
    lent = {index: in_place[x] for index, x in wanted.items() if x in in_place}
    indices = range(op.states) if isinstance(op, While) else wanted
    cells = {index: lent[index].cell if index in lent else Cell(device) for index in indices}
    spares = {index: Cell(device) for index in cells} if isinstance(op, While) else cells
    for index, first in enumerate(node.inputs[: op.states]):
        if index not in lent:
            place = in_cell(first, cells[index])
            groups.store(first, place, node, "a copy, as the first state", lasting=False)
        groups.settled(first)
    # A branch looks after its own operands. A loop reads them again after the cell has changed.
    spent = node.inputs[: op.states] if isinstance(op, While) else node.inputs
    for outer in lent.values():
        _vacate(groups, node, outer, spent)
    given = {i: groups.settled(x) for i, x in enumerate(node.inputs) if i >= op.states}
    bodies = []
    for body in op.bodies:
        assert body.graph
        states = {
            x.op.index: in_cell(x, cells[x.op.index])
            for x in body.graph.nodes()
            if isinstance(x.op, LoopOperand) and x.op.index < op.states
        }
        inner: dict[Node, InPlace] = {}
        targets: list[Access | None] = [None] * body.results
        for index, output in enumerate(body.outputs):
            updates = updates_of(op, body, output, groups.devices, device)
            if index in lent or (index < op.states and updates.operand == index):
                own = lent.get(index) or InPlace(cells[index], updates.overwrites)
                inner.update(dict.fromkeys(updates.steps, own))
            elif index in cells:
                targets[index] = in_cell(output, spares[index])
        loads = {i: terms.load(x) for i, x in states.items()}
        work = fuse_body(node, body.graph, given | loads, targets, inner)
        swaps = tuple((cells[i], spares[i]) for i in range(op.states) if targets[i:] and targets[i])
        bodies.append(BodyWork(tuple(work), tuple(x.memory for x in states.values()), swaps))
    places = {result: in_cell(result, cells[index]) for index, result in wanted.items()}
    buffers = tuple(place.memory for place in places.values())
    groups.work.append(FlowWork(op, node.origin.name, tuple(bodies), buffers))
    return places
