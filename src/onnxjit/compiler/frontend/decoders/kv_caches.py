"""Finds the inputs that are KV caches: they start out empty, and can be updated in place."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence

from onnx import NodeProto

from onnxjit.compiler.dtypes import COMPILED
from onnxjit.compiler.frontend.decoders.thresholds import length_thresholds
from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.loading.model import Model, element_type
from onnxjit.compiler.frontend.loading.nodes import all_nodes, subgraphs
from onnxjit.compiler.walk import postorder
from onnxjit.plan.interface import Port
from onnxjit.plan.records import State

_PAST_INPUTS = {
    "Attention": (4, 5),
    "com.microsoft.Attention": (4,),
    "com.microsoft.GroupQueryAttention": (3, 4),
    "com.microsoft.MultiHeadAttention": (6, 7),
    "com.microsoft.QAttention": (8,),
}
"""The operators that append to a cache, and where they take it."""

_OVERWRITTEN = {
    "ScatterElements": {0: 0},
    "ScatterND": {0: 0},
    "TensorScatter": {0: 0},
    "com.microsoft.DecoderMaskedMultiHeadAttention": {5: 1, 6: 2},
    "com.microsoft.GroupQueryAttention": {3: 1, 4: 2},
}
"""The operators that write into a cache of fixed capacity, with the output for each such input."""

_PASSING = ("Cast", "Gather", "Identity", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze")


def past_inputs(node: NodeProto) -> list[str]:
    positions = _PAST_INPUTS.get(operator_name(node), ())
    return [name for position, name in enumerate(node.input) if position in positions]


def _readers(nodes: Sequence[NodeProto]) -> dict[str, list[NodeProto]]:
    """For each value, the nodes that read more of it than its shape."""
    readers = defaultdict(list)
    for node in all_nodes(nodes):
        for name in node.input if node.op_type != "Shape" else ():
            readers[name].append(node)
    return readers


def states_of(model: Model) -> tuple[State, ...]:
    """The inputs that one node turns into an output, by overwriting a part or by appending."""
    readers = _readers(model.nodes)
    outputs = {port.name for port in model.interface.outputs}
    states, branches, top = [], _switched(model), set(map(id, model.nodes))
    for port in model.interface.inputs:
        if port.dtype in COMPILED and len(readers[port.name]) == 1:
            (node,) = readers[port.name]
            updated, appends = _updated(node)
            position = updated.get(list(node.input).index(port.name), len(node.output))
            copies = _copies(node.output[position : position + 1], port, readers)
            if appends and id(node) not in top:
                copies = [branches[name] for name in copies if name in branches]
            if output := next((name for name in copies if name in outputs), None):
                states.append(State(port.name, output, appends))
    thresholds = length_thresholds(model) if states else ()
    return tuple(state._replace(thresholds=thresholds) for state in states)


def _switched(model: Model) -> dict[str, str]:
    """The outer name of each result of a branch that an input picks, as in a merged decoder. Such a
    branch is compiled in its node's place, and no other can append to a cache in place."""
    inputs = {port.name for port in model.interface.inputs}
    switches = (x for x in model.nodes if x.op_type == "If" and inputs.issuperset(x.input))
    return {
        inner.name: outer
        for node in switches
        for graph in subgraphs(node)
        for inner, outer in zip(graph.output, node.output, strict=False)
    }


def _copies(names: list[str], port: Port, readers: dict[str, list[NodeProto]]) -> list[str]:
    """The values, and those that equal them. Exporters cast a cache to the type that it has."""

    def same(name: str) -> list[str]:
        copying = (x for x in readers[name] if x.op_type in ("Identity", "Cast") and name)
        casts = ((x, [element_type(y.i) for y in x.attribute if y.name == "to"]) for x in copying)
        return [x.output[0] for x, types in casts if types in ([], [port.dtype]) and x.output]

    return postorder(names, same)[::-1]


def _updated(node: NodeProto) -> tuple[Mapping[int, int], bool]:
    """The node's output for each of its caches, and whether it appends to them."""
    name = operator_name(node)
    if name == "com.microsoft.MultiHeadAttention":
        return {6: 1, 7: 2}, not any(node.input[8:9])
    if name == "Concat" and len(node.input) == 2 and any(x.i in (2, -2) for x in node.attribute):
        return {0: 0}, True
    return ({4: 1, 5: 2}, True) if name == "Attention" else (_OVERWRITTEN.get(name, {}), False)


def growing_axes(nodes: Sequence[NodeProto], ports: Sequence[Port]) -> set[tuple[str, int]]:
    """The inputs' axes for which one plan should cover the size 0 as well.

    This only saves compiles. An operator that cannot take an empty operand still guards it.
    """
    readers = _readers(nodes)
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
            else:
                return set()
    return axes
