"""Gives the convolutions and recurrences, whose states have a fixed size, a pool of slots."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from onnx import NodeProto

from onnxjit.compiler.frontend.host import operator_name
from onnxjit.compiler.frontend.schema import attributes_of
from onnxjit.generation.packing import ports
from onnxjit.generation.packing.draft import DOMAIN, Draft, Refused
from onnxjit.plan.paging import recurrent_shape

_KNOWN = {
    "com.microsoft.CausalConvWithState": {"activation", "channels_last", "dilation"},
    "com.microsoft.LinearAttention": {"kv_num_heads", "q_num_heads", "scale", "update_rule"},
}
"""The operators, with the attributes that their packed forms take."""

SLOTTED = frozenset(name.rpartition(".")[2] for name in _KNOWN)

_USUAL = {"ndim": 1, "state_channels_last": -1}
"""The defaults of their other attributes, where those are not 0."""

_STATE = 3
"""The position of the state among the inputs of both."""


def give_slots(draft: Draft, nodes: Sequence[NodeProto]) -> None:
    for node in nodes:
        if not (known := _KNOWN.get(operator_name(node))):
            continue
        given, past = attributes_of(node), "".join(node.input[_STATE : _STATE + 1])
        for name in given.keys() - known - {"chunk_size"}:
            if given[name] != _USUAL.get(name, 0):
                raise Refused(f"{node.name!r} has the attribute {name}")
        sizes = [n for n in (draft.port(past).shape or ())[1:] if isinstance(n, int)]
        if node.op_type == "LinearAttention" and len(sizes) == 3:
            slot = recurrent_shape(*sizes)
        elif node.op_type == "CausalConvWithState" and len(sizes) >= 2:
            reach = sizes.pop(0 if given.get("channels_last") else -1)
            slot = reach, math.prod(sizes)
        else:
            raise Refused(f"it leaves a size of its state {past!r} open")
        draft.add(
            f"{DOMAIN}.{node.op_type}",
            draft.input(ports.SLOTS + past, ("slots", *slot), np.dtype(np.float32)),
            draft.input(ports.PARTS, ("sequences", 3)),
            draft.input(ports.SAVES, (1, "tokens")),
            *node.input[:_STATE],
            *node.input[_STATE + 1 :],
            output=node.output[0],
            **{name: given[name] for name in known & given.keys()},
        )
