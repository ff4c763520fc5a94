"""Arranges the inputs of convolutions that have too few channels to fill an inner loop."""

from __future__ import annotations

import dataclasses

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node, PrimitiveGraph
from onnxjit.compiler.passes.rewrite import Emit, rewrite
from onnxjit.plan import dims

_FEW_CHANNELS = 8


def pad_shallow_inputs(graph: PrimitiveGraph) -> PrimitiveGraph:
    return rewrite(graph, [(p.Conv, _pad_in_memory)])


def _pad_in_memory(emit: Emit, op: p.Conv, node: Node) -> Node | None:
    """With its padding stored, a row of the window is one run of `taps * channels` elements.

    Such an input is usually an image that has to be copied to channels-last anyway.
    """
    x, w = node.inputs
    sliding = op.sliding
    few = w.shape[0] == 1 and dims.static(w.shape[-2]) < _FEW_CHANNELS
    if sliding.contained or not few or sliding.taps[-1] == 1 or sliding.dilations[-1] != 1:
        return None
    before, after = sliding.before[-1], dims.maximum(sliding.overhang(x.shape[1:-1])[-1], 0)
    if before == 0 and after == 0:
        return None
    others = (0,) * (len(x.shape) - 2)
    padded = emit(p.Pad((*others, before, 0), (*others, after, 0)), x, emit.constant(0, x.dtype))
    inside = dataclasses.replace(sliding, before=(*sliding.before[:-1], 0), contained=True)
    return emit(p.Conv(inside), padded, w)
