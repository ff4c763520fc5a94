"""Gives each primitive to the first device that will take it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from onnxjit.compiler.dtypes import F64
from onnxjit.compiler.family import DeviceTarget, Family
from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.flow import Flow, every_node
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.graph.repeat import LoopOperand, nodes_in
from onnxjit.plan.records import HOST

_NO_KERNEL = (
    p.RuntimeValue,
    p.Constant,
    p.Ramp,
    p.Host,
    p.Read,
    p.Call,
    p.Result,
    LoopOperand,
    Flow,
)


class Refusal(NamedTuple):
    """A node that no listed provider takes, and that is left to the CPU."""

    operator: str
    node: str
    reason: str


def place(
    graph: PrimitiveGraph, sites: Sequence[DeviceTarget], preference: Sequence[int]
) -> tuple[dict[Node, int], list[Refusal]]:
    devices: dict[Node, int] = {}
    refusals = []
    for node in every_node(graph):
        order = list(preference)
        if isinstance(node.op, p.VIEWS) and not isinstance(node.inputs[0].op, _NO_KERNEL):
            order.insert(0, devices[node.inputs[0]])  # it costs nothing where its operand is
        elif isinstance(node.op, p.Call):
            order = [HOST]
        device = next((d for d in order if not _objection(sites[d], node)), None)
        devices[node] = HOST if device is None else device
        if device is None and not isinstance(node.op, _NO_KERNEL):
            reason = ", and ".join(_objection(sites[d], node) for d in preference)
            refusals.append(Refusal(node.origin.operator, node.origin.name, reason))
    return devices, refusals


def family_of(sites: Sequence[DeviceTarget], preference: Sequence[int], node: Node) -> Family:
    """The device that a contraction will go to."""
    return sites[next((d for d in preference if not _objection(sites[d], node)), HOST)].family


def _objection(site: DeviceTarget, node: Node) -> str:
    """Why a device does not take a node. A loop goes to one device as a whole."""
    return next(filter(None, (_own_objection(site, part) for part in nodes_in(node))), "")


def _own_objection(site: DeviceTarget, node: Node) -> str:
    if node.origin.operator in site.excluded:
        return f"{site.name} excludes it"
    bodies = node.op.bodies if isinstance(node.op, Flow) else ()
    values = (node, *node.inputs, *(x for body in bodies for x in body.outputs))
    if not site.family.has_float64 and any(value.dtype == F64 for value in values):
        return f"{site.name} has no float64"
    return ""
