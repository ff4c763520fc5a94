"""Replaces each attention that has been proved causal by the node for a paged cache."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto, helper

from onnxjit.compiler.graph.node import Node
from onnxjit.generation.packing.draft import DOMAIN, Draft, Refused
from onnxjit.generation.packing.spelled.attention import Attention, Finder, Operand
from onnxjit.generation.packing.spelled.merged import switches_in, take_branch
from onnxjit.generation.packing.spelled.probe import Probe, pasts_of
from onnxjit.generation.packing.spelled.remains import Remains
from onnxjit.generation.packing.spelled.rows import token_axes
from onnxjit.generation.packing.spelled.square_masks import widen_square_masks
from onnxjit.generation.packing.spelled.views import one_position, open_axis
from onnxjit.plan.records import DType


def page_spelled_attention(draft: Draft, nodes: Sequence[NodeProto]) -> None:
    logits, start = draft.about.decoder.logits, None
    if switches := switches_in(nodes):
        take_branch(start := draft.copy(), switches, has_past=False)
        take_branch(draft, switches, has_past=True)
        nodes = draft.needed([logits])
    if not (pasts := pasts_of(draft, nodes)):
        return
    widen_square_masks(draft, nodes, pasts)
    try:
        probe = Probe(draft, pasts)
        if start:
            found = _of_both_branches(Probe(start, pasts, has_past=False), probe)
        else:
            found = Finder(probe).attentions()
        if not found:
            raise Refused("no attention of a known form reads its caches")
        if len({x.past for x in found}) < len(found):
            raise Refused("several attentions read one cache")
        draft.token_axes = token_axes(probe, found, probe.values[logits])
        for attention in found:
            _replace(draft, attention, probe.values[attention.result])
        Remains(draft, probe).free()
    except RecursionError:
        raise Refused("its mask takes too many steps to follow") from None
    except (ArithmeticError, AssertionError, LookupError, ValueError) as error:
        raise Refused(f"the proof of its attention failed with {error!r}") from error


def _of_both_branches(start: Probe, later: Probe) -> list[Attention]:
    """The branch for a past was traced with one token, and may have no causal mask. Attention is
    causal if the other branch's is, and this one gives each further token the same view."""
    first, others = Finder(start), Finder(later, one_token=True)
    if first.settings() != others.settings():
        raise Refused("its two branches attend in different ways")
    return others.attentions()


def _replace(draft: Draft, attention: Attention, result: Node) -> None:
    heads, keys, values = attention.heads, attention.keys.features, attention.values.features
    first, sinks = heads[0], [head.sink for head in heads]
    cache = draft.paged(
        attention.past, len(keys), (keys.shape[1], values.shape[1]), attention.dtype
    )
    slopes = [float(head.slope) for head in heads]
    operands = attention.queries, attention.keys, attention.values
    mixed = draft.add(
        f"{DOMAIN}.PagedAttention",
        *(_by_tokens(draft, x, result.dtype) for x in operands),
        *cache,
        draft.positions(),
        *("", ""),
        draft.constant(np.array(sinks, result.dtype)) if max(sinks) > -math.inf else "",
        num_heads=len(heads),
        kv_num_heads=len(keys),
        value_size=values.shape[1],
        scale=float(first.scale),
        softcap=float(first.softcap),
        local_window_size=first.window or -1,
        slopes=slopes if any(slopes) else None,
    )
    draft.token_axes[mixed] = 1
    axis, shape = _tokens_axis(result), one_position(result.shape)
    order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
    spread = draft.add("Reshape", mixed, draft.constant([-1, *shape[:axis], *shape[axis + 1 :]]))
    draft.add("Transpose", spread, perm=order, output=attention.result)


def _by_tokens(draft: Draft, operand: Operand, dtype: DType) -> str:
    """The operand as `[1, tokens, heads * size]`."""
    axis, shape = _tokens_axis(operand.node), one_position(operand.node.shape)
    order = [axis, *range(axis), *range(axis + 1, len(shape))]
    x = draft.add("Transpose", operand.name, perm=order)
    x = draft.add("Reshape", x, draft.constant([1, -1, math.prod(shape)]))
    wanted = operand.features.ravel()
    if (np.diff(wanted) != 1).any():
        x = draft.add("Gather", x, draft.constant(wanted), axis=2)
    elif len(wanted) < math.prod(shape):
        x = draft.add("Slice", x, *map(draft.constant, (wanted[:1], wanted[-1:] + 1, [2])))
    return draft.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(dtype))


def _tokens_axis(node: Node) -> int:
    axis = open_axis(node.shape)
    assert axis is not None
    return axis
