"""Leaves a convolution or a recurrence only its last state.

With `state_window` the builder has them keep the state after each of the last tokens, for genai's
own speculation. The next run reads only the last of those.
"""

from __future__ import annotations

from typing import Any

_STATE_INPUT, _STATE_OUTPUT = 3, 1


def drop_state_windows(model: Any) -> None:
    graph, states = model.graph, set[str]()
    for node in (x for x in graph.node if x.op_type in ("CausalConvWithState", "LinearAttention")):
        for window in (x for x in node.attribute if x.name == "state_window" and x.i):
            window.i = 0
            states.update(node.input[_STATE_INPUT:][:1], node.output[_STATE_OUTPUT:][:1])
    for value in (*graph.input, *graph.output, *graph.value_info):
        if value.name in states:
            del value.type.tensor_type.shape.dim[:1]
