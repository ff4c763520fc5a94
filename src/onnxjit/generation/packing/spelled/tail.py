"""Leaves all that follows a model's last state to the tokens that get logits.

`rows.py` has shown that these nodes treat each token by itself, so copies of them can take fewer.
"""

from __future__ import annotations

from onnx import NodeProto, TensorProto

from onnxjit.compiler.frontend.loading.nodes import reads, subgraphs
from onnxjit.generation.packing import ports
from onnxjit.generation.packing.draft import DOMAIN, Draft


def score_tail(draft: Draft, logits: str) -> bool:
    """Makes `ports.LOGITS`, if the tokens' axis is known wherever they have to be picked."""
    nodes, varying = draft.needed([logits]), set(draft.inputs)
    for node in nodes:
        varying.update(node.output if not varying.isdisjoint(reads(node)) else ())
    stateful = draft.needed(x.output[0] for x in nodes if x.domain == DOMAIN)
    early = {name for node in stateful for name in node.output}
    axes = {name: axis for name, axis in draft.token_axes.items() if name in early}
    axes |= {ports.TOKENS: 1, ports.POSITIONS: 1}

    # Sizes and indices are not picked, but worked out again for the fewer tokens.
    wanted, tail = {logits}, []
    for node in reversed(nodes):
        if any(name in wanted and name in varying and name not in axes for name in node.output):
            if node.domain == DOMAIN or any(subgraphs(node)):
                return False
            wanted.update(node.input)
            tail.append(node)
    if not draft.token_axes or any(x in draft.inputs and x not in axes for x in wanted):
        return False

    rows = draft.add("Reshape", draft.input(ports.SCORED, ("scored", 1)), draft.constant([-1]))
    picked = {x: draft.add("Gather", x, rows, axis=axes[x]) for x in sorted(wanted & axes.keys())}
    for node in reversed(tail):
        (copy := NodeProto()).CopyFrom(node)
        copy.input[:] = [picked.get(name, name) for name in node.input]
        copy.output[:] = [name and f"{ports.PREFIX}scored {name}" for name in node.output]
        picked.update(zip(node.output, copy.output, strict=True))
        draft.put(copy)
    draft.add("Cast", picked.get(logits, logits), to=TensorProto.FLOAT, output=ports.LOGITS)
    return True
