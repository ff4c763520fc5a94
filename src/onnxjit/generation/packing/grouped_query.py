"""Gives GroupQueryAttention a paged cache."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.schema import attributes_of
from onnxjit.generation.packing.draft import DOMAIN, Draft, Refused

_INPUTS = """query key value past_key past_value lengths total cosines sines positions bias sink
key_scale value_scale query_gain key_gain counts""".split()  # noqa: SIM905

_PASSED_ON = ("cosines", "sines", "sink", "key_scale", "value_scale", "query_gain", "key_gain")


def page_grouped_queries(draft: Draft, nodes: Sequence[NodeProto]) -> None:
    writers: dict[str, tuple[str, str, str]] = {}
    """For each present key, the past keys and values that it comes from, and the layer's result."""
    for node in nodes:
        if operator_name(node) != "com.microsoft.GroupQueryAttention":
            continue
        given, how = dict.fromkeys(_INPUTS, ""), attributes_of(node)
        given.update(zip(_INPUTS, node.input, strict=False))
        is_plain = how.pop("causal", 1) and not how.pop("qk_output", 0)
        if given["bias"] or given["counts"] or not is_plain or how.get("local_window_size") == 0:
            raise Refused(f"{node.name!r} is no plain causal attention")
        how.pop("sliding_window_cache", None)  # a page keeps every position
        key, value, after = writers.get(given["past_key"]) or (
            given["past_key"],
            given["past_value"],
            "",
        )
        writers.update(dict.fromkeys(node.output[1:2], (key, value, after or node.output[0])))
        bits, sizes = how.get("kv_cache_bit_width"), (draft.size_of(key), draft.size_of(value))
        if bits == 4 and isinstance((draft.port(key).shape or (None,))[-1], int):
            sizes = 2 * sizes[0], 2 * sizes[1]
        dtype = np.dtype(draft.port(key).dtype)
        if bits:  # the kernel cannot widen float8, all of whose numbers float16 has
            dtype = np.dtype(np.int8 if dtype.kind in "iu" else np.float16)
        draft.add(
            f"{DOMAIN}.PagedAttention",
            *(given[name] for name in ("query", "key", "value")),
            *draft.paged(key, how.get("kv_num_heads", 1), sizes, dtype),
            given["positions"] or draft.positions(),
            *(given[name] for name in _PASSED_ON),
            after,
            output=node.output[0],
            value_size=sizes[1],
            **how,
        )
