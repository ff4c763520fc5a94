"""Finds the inputs that are only appended to, such as a KV cache, which starts out empty."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from onnx import NodeProto

from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.loading.nodes import all_nodes
from onnxjit.plan.interface import Port

_PAST_INPUTS = {
    "Attention": (4, 5),
    "com.microsoft.Attention": (4,),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
    "com.microsoft.QAttention": (8,),
}
"""The operators that append to a cache, and where they take it."""

_PASSING = ("Cast", "Gather", "Identity", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def past_inputs(node: NodeProto) -> list[str]:
    positions = _PAST_INPUTS.get(operator_name(node), ())
    return [name for position, name in enumerate(node.input) if position in positions]


def growing_axes(nodes: Sequence[NodeProto], ports: Sequence[Port]) -> set[tuple[str, int]]:
    """The inputs' axes for which one plan should cover the size 0 as well.

    This only saves compiles. An operator that cannot take an empty operand still guards it.
    """
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in all_nodes(nodes):
        for name in node.input:
            readers[name].append(node)
    axes = {
        (port.name, axis)
        for port in ports
        if port.shape
        for axis in _appended_axes(port.name, len(port.shape), readers)
    }
    sizes = {(x.name, axis): size for x in ports for axis, size in enumerate(x.shape or ())}
    shared = {size for key, size in sizes.items() if key not in axes and isinstance(size, str)}
    return {key for key in axes if sizes[key] not in shared or not str(sizes[key]).isidentifier()}


def _appended_axes(source: str, rank: int, readers: dict[str, list[NodeProto]]) -> set[int]:
    axes: set[int] = set()
    pending, seen = [source], {source, ""}
    while pending:
        for node in readers[name := pending.pop()]:
            if node.op_type in _PASSING and name == node.input[0]:
                pending += (output for output in node.output if output not in seen)
                seen.update(node.output)
            elif node.op_type == "Concat" and name == source:
                axes.update(x.i % rank for x in node.attribute if x.name == "axis")
            elif node.op_type == "Concat" or name in past_inputs(node):
                axes.update(range(rank > 1, rank))  # the first axis is the batch
            elif node.op_type != "Shape":
                return set()
    return axes
