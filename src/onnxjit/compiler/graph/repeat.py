"""The primitives of a loop whose count and shapes are known before it starts.

A body is lowered among the nodes around it, so that passes treat it like them. `enclose` then sets
it apart. Whatever does not change from round to round thereby stays outside.
"""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, Primitive, ancestry
from onnxjit.compiler.walk import postorder
from onnxjit.plan.dims import Dim, Shape
from onnxjit.plan.records import DType


@dataclass(frozen=True, eq=False)
class LoopVariable(Primitive):
    """A value that changes in each round: the next slice of its operand, or a state that starts as
    it."""

    sliced: bool

    def infer(self, *inputs: Node) -> tuple[Shape, DType]:
        return inputs[0].shape[self.sliced :], inputs[0].dtype


@dataclass(frozen=True, eq=False)
class LoopEnd(p.Step):
    """Closes a body. Takes the states, the slices, the next states, and then what is collected.

    Its results are the last states, and then what was collected, along a new first axis.
    """

    count: Dim
    states: int
    slices: int


@dataclass(frozen=True, eq=False)
class LoopOperand(Primitive):
    """In an enclosed body, what an operand of the `Repeat` is in this round."""

    shape: Shape
    dtype: DType
    index: int


@dataclass(frozen=True, eq=False)
class Repeat(LoopEnd):
    """A loop as one primitive.

    It takes the first states, the sliced operands, then the invariants.
    """

    body: tuple[Node, ...]
    """The body's results: the next states, and then the values that are collected."""


def within(ends: Node) -> list[Node]:
    """The nodes of a body that change from round to round, each after its operands."""
    assert isinstance(ends.op, LoopEnd)
    varying = ends.inputs[: ends.op.states + ends.op.slices]
    inside = dict.fromkeys(varying)
    for node in postorder(ends.inputs, lambda node: () if node in varying else node.inputs):
        if any(operand in inside for operand in node.inputs):
            inside[node] = None
    return list(inside)


def enclose(ends: Node) -> tuple[Repeat, list[Node]]:
    """The loop as one primitive, and its operands."""
    op = ends.op
    assert isinstance(op, LoopEnd)
    given = op.states + op.slices
    operands = [node.inputs[0] for node in ends.inputs[:given]]
    twins = {
        node: Node.of(LoopOperand(node.shape, node.dtype, index), (), node.origin)
        for index, node in enumerate(ends.inputs[:given])
    }

    def twin(node: Node) -> Node:
        if node not in twins:
            if isinstance(node.op, p.Constant):  # stays one, so that it is packed
                return node
            twins[node] = Node.of(
                LoopOperand(node.shape, node.dtype, len(operands)), (), node.origin
            )
            operands.append(node)
        return twins[node]

    for node in within(ends)[given:]:
        twins[node] = dataclasses.replace(node, inputs=tuple(map(twin, node.inputs)))
    body = tuple(map(twin, ends.inputs[given:]))
    return Repeat(op.count, op.states, op.slices, body), operands


def nodes_in(node: Node) -> list[Node]:
    """The node, and those of its body if it has one."""
    return [node, *ancestry(node.op.body)] if isinstance(node.op, Repeat) else [node]
