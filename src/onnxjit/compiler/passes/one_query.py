"""Lets one query read a cache where it lies.

Exporters spell grouped heads as a repeated copy of the keys and values, and scale the keys before
the product. For a single query, either step would cost more than the product itself.
"""

from __future__ import annotations

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.passes.fold import scalar_value
from onnxjit.compiler.passes.rewrite import Emit, Rules


def _has_one_query(node: Node) -> bool:
    a, b = node.inputs
    return len(a.shape) == len(b.shape) > 2 and a.shape[-2] == 1 and node.dtype.kind == "f"


def _scale_the_query(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    a, b = node.inputs
    if not _has_one_query(node) or b.op != p.Map("mul"):
        return None
    keys, factor = b.inputs
    # Any other factor could make the query overflow, or lose its bits, where the keys would not.
    if not isinstance(factor.op, p.Broadcast) or not 2**-8 <= abs(scalar_value(factor) or 0) <= 1:
        return None
    return emit(op, emit.map("mul", a, *factor.inputs), keys)


def _group_the_queries(emit: Emit, op: p.MatMul, node: Node) -> Node | None:
    """Makes rows of the heads that share a repeated head of the right operand."""
    a, b = node.inputs
    if not _has_one_query(node) or not isinstance(b.op, p.Reshape):
        return None
    (split,) = b.inputs
    rank = len(b.shape) + 1
    swap = p.Transpose((*range(rank - 2), rank - 1, rank - 2))
    repeated = split.inputs[0] if split.op == swap else split
    if not isinstance(repeated.op, p.Broadcast) or len(split.shape) != rank:
        return None
    *batch, heads, group, depth, width = split.shape
    (once,) = repeated.inputs
    if b.shape != (*batch, heads * group, depth, width):
        return None
    if once.shape != (*batch, heads, 1, *repeated.shape[-2:]):
        return None
    right = emit(swap, once) if split.op == swap else once
    right = emit(p.Reshape((*batch, heads, depth, width)), right)
    left = emit(p.Reshape((*batch, heads, group, 1, depth)), a)
    return emit(p.Reshape(node.shape), emit(op, left, right))


ONE_QUERY_RULES: Rules = [(p.MatMul, _scale_the_query), (p.MatMul, _group_the_queries)]
