"""Checks that the tokens of a step meet nowhere but in attention."""

from __future__ import annotations

from collections.abc import Sequence

from onnxjit.compiler.graph import primitives as p
from onnxjit.compiler.graph.node import Node
from onnxjit.compiler.graph.serial import NonZero, Scatter, Sort
from onnxjit.compiler.walk import postorder
from onnxjit.generation.packing.draft import Refused
from onnxjit.generation.packing.slots import SLOTTED
from onnxjit.generation.packing.spelled.attention import Attention
from onnxjit.generation.packing.spelled.probe import Probe
from onnxjit.generation.packing.spelled.views import open_axis

_BY_ELEMENTS = p.Map | p.Cast | p.BitCast | p.Stored | p.Reshape | p.Transpose | p.Broadcast

_ROUTING = p.Gather | Scatter | NonZero | p.IndexedMatMul
"""Experts get their tokens through these, which hand each result back to its own token."""


def token_axes(probe: Probe, found: Sequence[Attention], logits: Node) -> dict[str, int]:
    """Makes the check, and gives the tokens' axis in each value of floats that they lead to."""
    skips = {x.mix: [x.queries.node, x.keys.node, x.values.node] for x in found}

    def operands(node: Node) -> Sequence[Node]:
        return node.inputs[:1] if isinstance(node.op, NonZero) else skips.get(node, node.inputs)

    from_tokens: set[Node] = set()
    for node in postorder([logits], operands):
        if isinstance(node.op, p.Input) or not from_tokens.isdisjoint(operands(node)):
            from_tokens.add(node)
        is_checked = node in from_tokens or not isinstance(node.op, p.Slice | p.Scan)
        is_checked &= node.origin.operator not in SLOTTED  # they have a rule of their own
        if is_checked and node not in skips and node.inputs and _mixes_tokens(node):
            origin = node.origin
            raise Refused(f"{origin.operator} {origin.name!r} looks at several tokens together")
    return {
        name: axis
        for name, node in probe.values.items()
        if node in from_tokens and node.dtype.kind in "fV"
        if (axis := open_axis(node.shape)) is not None and node.shape[axis] == probe.tokens
    }


def _mixes_tokens(node: Node) -> bool:
    """Every axis whose size is open counts tokens."""
    shape = node.inputs[0].shape
    match node.op:
        case p.Reduce(_, axes):
            along = [shape[axis] for axis in axes]
        case p.Scan(axis) | p.Concat(axis):
            along = [node.shape[axis]]
        case p.MatMul() | Sort():
            along = [shape[-1]]
        case p.Slice(_, _, steps):
            cuts = zip(shape, node.shape, steps, strict=True)
            along = [old for old, new, step in cuts if (new, step) != (old, 1)]
        case p.Pad():
            along = [new for old, new in zip(shape, node.shape, strict=True) if new != old]
        case _:
            return not isinstance(node.op, _BY_ELEMENTS | _ROUTING)
    return not all(isinstance(size, int) for size in along)
