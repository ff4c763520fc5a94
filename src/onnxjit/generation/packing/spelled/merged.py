"""Takes a merged decoder apart. It has one graph for a text's start, and one for what follows."""

from __future__ import annotations

from collections.abc import Sequence

from onnx import NodeProto

from onnxjit.generation.layout import BRANCH
from onnxjit.generation.packing.draft import Draft


def switches_in(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    return [x for x in nodes if x.op_type == "If" and x.input[:] == [BRANCH]]


def take_branch(draft: Draft, switches: Sequence[NodeProto], has_past: bool) -> None:
    """Puts one branch of each switch in its place."""
    wanted = "then_branch" if has_past else "else_branch"
    for node in switches:
        for graph in (x.g for x in node.attribute if x.name == wanted):
            for tensor in graph.initializer:
                draft.add("Constant", output=tensor.name, value=tensor)
            for inner in graph.node:
                draft.put(inner)
            for own, outer in zip(graph.output, node.output, strict=False):
                if own.name != outer:
                    draft.add("Identity", own.name, output=outer)
