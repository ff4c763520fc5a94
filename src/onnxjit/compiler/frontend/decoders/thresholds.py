"""Finds the lengths at which a language model changes its computation, as Phi's LongRoPE does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnx import NodeProto, TensorProto, numpy_helper

from onnxjit.compiler.frontend.loading.model import Model

_KEEPING = ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")

_COMPARISONS = {"Greater": 0, "LessOrEqual": 0, "GreaterOrEqual": 1, "Less": 1}
"""For each comparison of x with a constant c, the d for which it asks whether x > c - d."""


def length_thresholds(model: Model) -> tuple[int, ...]:
    return tuple(sorted({n for _, n in length_tests(model.nodes, model.initializers)}))


def integer_in(node: NodeProto, initializer: TensorProto | None) -> int | None:
    """The single integer of a value that comes from this node, or else from this initializer."""
    value = node.attribute[0] if node.op_type == "Constant" and node.attribute else None
    if value and value.HasField("i"):
        return value.i
    tensor = value.t if value else initializer or TensorProto()
    if tensor.data_type not in (TensorProto.INT32, TensorProto.INT64) or {*tensor.dims} - {1}:
        return None
    if tensor.data_location == TensorProto.EXTERNAL:
        return None
    try:
        return int(numpy_helper.to_array(tensor).item())
    except ValueError:  # lowering reports the damage, with the node's name
        return None


def length_tests(
    nodes: Sequence[NodeProto], initializers: Mapping[str, TensorProto]
) -> list[tuple[NodeProto, int]]:
    """Each comparison that asks whether the text has more than n tokens, with that n.

    A model learns that length from the width of the mask, or from the largest position.
    """
    producers = {name: node for node in nodes for name in node.output}

    def source(name: str) -> tuple[str, NodeProto]:
        while (node := producers.get(name)) and node.op_type in _KEEPING and node.input:
            name = node.input[0]
        return name, node or NodeProto()

    def integer(name: str) -> int | None:
        name, node = source(name)
        return integer_in(node, initializers.get(name))

    def beyond_length(name: str) -> int | None:
        """By how much a value exceeds the length, if it follows from that."""
        added, node = 0, source(name)[1]
        while node.op_type == "Add" and len(node.input) == 2:
            if (term := integer(node.input[1])) is None:
                return None
            added, node = added + term, source(node.input[0])[1]
        if node.op_type == "ReduceMax" and node.input:
            return added - 1 if source(node.input[0])[0] == "position_ids" else None
        if node.op_type == "Gather" and len(node.input) == 2 and integer(node.input[1]) in (1, -1):
            shape = source(node.input[0])[1]
            is_width = shape.op_type == "Shape" and "attention_mask" in shape.input
            return added if is_width else None
        return None

    found = []
    for node in (x for x in nodes if x.op_type in _COMPARISONS and len(x.input) == 2):
        beyond = beyond_length(node.input[0])
        if beyond is not None and (limit := integer(node.input[1])) is not None:
            found.append((node, limit - _COMPARISONS[node.op_type] - beyond))
    return [(node, n) for node, n in found if n > 1]
