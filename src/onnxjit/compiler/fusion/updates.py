"""Finds the results of a body that can be made in the memory of one of its operands."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Body, Flow, While, every_node
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.repeat import LoopOperand
from onnxjit.compiler.graph.serial import Scatter
from onnxjit.plan import dims


class Updates(NamedTuple):
    """How a result is made from an operand, by steps that each keep most bytes where they are."""

    operand: int | None = None
    steps: tuple[Node, ...] = ()
    overwrites: bool = False
    """Whether a step may change bytes of an earlier value."""


def updates_of(
    op: Flow, body: Body, result: Node, devices: Mapping[Node, int], device: int
) -> Updates:
    steps, overwrites = [], False
    while found := _source(result, devices, device):
        steps.append(result)
        result, overwrites = found[0], overwrites or found[1]
    if not isinstance(result.op, LoopOperand) or (overwrites and _may_start_again(op, body, steps)):
        return Updates()
    return Updates(result.op.index, tuple(steps), overwrites)


def _source(node: Node, devices: Mapping[Node, int], device: int) -> tuple[Node, bool] | None:
    """The value in whose memory the node can lie, and whether that may then be overwritten."""
    match op := node.op:
        case p.Reshape() | p.Slice(whole=True):
            return node.inputs[0], False
        case p.Slice() if _is_prefix(node, op):
            return node.inputs[0], True  # by what is appended next
        case p.Concat() if devices[node] == device and set(node.shape[: op.axis]) <= {1}:
            return node.inputs[0], False
        case Scatter() if devices[node] == device:
            return node.inputs[0], True
        case p.Result() if isinstance(inner := (flow := node.inputs[0]).op, Flow):
            sound = [body for body in inner.bodies if not body.rejection]
            each = [updates_of(inner, x, x.outputs[op.index], devices, device) for x in sound]
            operands = {updates.operand for updates in each}
            if len(operands) == 1 and (operand := operands.pop()) is not None:
                fits = operand == op.index or not isinstance(inner, While)
                fits &= devices[flow] == device
                return (flow.inputs[operand], any(x.overwrites for x in each)) if fits else None
    return None


def _is_prefix(node: Node, op: p.Slice) -> bool:
    is_plain = set(op.starts) <= {0} and set(op.steps) <= {1}
    return is_plain and node.shape[1:] == node.inputs[0].shape[1:]


def _may_start_again(op: Flow, body: Body, steps: list[Node]) -> bool:
    """Whether a guard can hand the round to the next version after a step has written."""
    assert body.graph
    makers = (x.inputs[0] if isinstance(x.op, p.Result) else x for x in steps)
    epochs = [x.origin.epoch for x in makers if not isinstance(x.op, p.VIEWS)]
    if not (epochs and isinstance(op, While)) or body is op.bodies[-1]:
        return False
    early = (x.op for x in every_node(body.graph) if x.origin.epoch < min(epochs))
    known = {name for x in early if isinstance(x, p.Read | Flow) for name in x.symbols}
    late = op.owned - known - set(op.variables)
    return not late.isdisjoint(dims.symbols(*(guard.dim for guard in body.guards)))
