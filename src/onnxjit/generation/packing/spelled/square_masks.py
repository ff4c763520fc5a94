"""Extends a square causal mask to a step of many tokens after a past.

genai's builder makes a mask for the new tokens alone, and broadcasts it to all keys. That fails
unless there is one token or no past. Repeating its first column for the past gives the same in
both of those cases, and the proofs then decide whether it is causal in all others.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from onnx import NodeProto

from onnxjit.generation.packing.draft import Draft

_COMPARISONS = ("Less", "LessOrEqual", "Trilu")


def widen_square_masks(draft: Draft, nodes: Sequence[NodeProto], pasts: Collection[str]) -> None:
    """Such a mask compares positions, and depends on no input but the tokens."""
    tokens = draft.about.decoder.tokens
    of_tokens, of_others, of_pasts = {tokens}, draft.inputs.keys() - {tokens}, set(pasts)
    compared: set[str] = set()
    for node in nodes:
        for known in (of_tokens, of_others, of_pasts, compared):
            known.update(filter(None, node.output) if not known.isdisjoint(node.input) else ())
        compared.update(node.output if node.op_type in _COMPARISONS else ())
        if node.op_type == "Expand" and len(node.input) == 2:
            mask, shape = node.input
            if (
                mask in compared
                and mask in of_tokens
                and mask not in of_others
                and shape in of_pasts
            ):
                draft.add("Expand", _widened(draft, mask, shape), shape, output=node.output[0])


def _widened(draft: Draft, mask: str, shape: str) -> str:
    zero, one, last, end = (draft.constant([n]) for n in (0, 1, -1, 1 << 62))
    keys, own = (draft.add("Slice", x, last, end) for x in (shape, draft.add("Shape", mask)))
    missing = draft.add("Max", draft.add("Sub", keys, own), zero)
    earlier = draft.add("Expand", draft.add("Slice", mask, zero, one, last), missing)
    return draft.add("Concat", earlier, mask, axis=-1)
