"""Leaves the work after a model's last attention to the tokens that get logits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from onnx import NodeProto

from onnxjit.compiler.frontend.decoders.thresholds import integer_in
from onnxjit.compiler.frontend.loading.model import port_of
from onnxjit.compiler.frontend.loading.nodes import reads
from onnxjit.compiler.frontend.schema import attributes_of
from onnxjit.generation.packing import ports
from onnxjit.generation.packing.draft import DOMAIN, Draft, Refused

_ELEMENTWISE = frozenset(
    "Add Cast Clip Div FastGelu Gelu Identity Mul QuickGelu Relu Sigmoid Sub Tanh".split()  # noqa: SIM905
)
_SKIP_NORMS = ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")


def _works_by_rows(node: NodeProto, varying: Collection[str]) -> bool:
    """Whether the node works on each vector along the last axis by itself."""
    if node.op_type in _ELEMENTWISE or node.op_type in _SKIP_NORMS:
        return True
    is_last = all(x.i == -1 for x in node.attribute if x.name == "axis")
    is_known = node.op_type in ("MatMul", "MatMulNBits") or (node.op_type in _NORMS and is_last)
    return is_known and not any(name in varying for name in node.input[1:])


def _undo_pruning(draft: Draft, logits: str) -> None:
    """A pruned head takes only the row's last token, which would be that of the last sequence."""
    name = logits
    while (node := draft.producers.get(name)) and node.input and _works_by_rows(node, ()):
        name = node.input[0]
    if node and node.op_type == "Unsqueeze":
        node = draft.producers.get(node.input[0])
    is_gather = node and node.op_type == "Gather" and attributes_of(node).get("axis") in (1, -2)
    for index in node.input[1:2] if node and (is_gather or node.op_type == "Slice") else ():
        maker = draft.producers.get(index, NodeProto())
        if node and integer_in(maker, draft.initializers.get(index)) == -1:
            draft.add("Identity", node.input[0], output=name)
            return
    (port,) = (port_of(x) for x in draft.model.graph.output if x.name == logits)
    if port.shape and port.shape[1:-1] in ((), (1,)):
        raise Refused("it gives logits for only one token")


def _after_late_norms(draft: Draft, nodes: Sequence[NodeProto], varying: set[str]) -> set[str]:
    """The first results of the nodes that read nothing but norms after the last state.

    Tokens meet only in states, so such a block treats each by itself, even if it reshapes and
    routes them as a mixture of experts does.
    """
    stateful = (name for node in nodes if node.domain == DOMAIN for name in node.input if name)
    early = {name for node in draft.needed(stateful) for name in node.output}
    normalized, found = set[str](), set[str]()
    for node in nodes:
        given, is_plain = varying.intersection(reads(node)), set(reads(node)) <= set(node.input)
        if node.domain == DOMAIN or not given or node.output[0] in early:
            continue
        if given <= normalized and is_plain:
            normalized.update(node.output)
            found.add(node.output[0])
        elif node.op_type in (*_NORMS, *_SKIP_NORMS) and _works_by_rows(node, varying):
            normalized.update(node.output)
    return found


def _tail(
    nodes: Sequence[NodeProto], logits: str, varying: set[str], blocks: set[str]
) -> list[NodeProto]:
    """The nodes that work by rows or lie in `blocks`, and that no others need."""
    readers = Counter([logits, *(name for node in nodes for name in set(reads(node)))])
    late, tail = Counter([logits]), []
    for node in reversed(nodes):
        is_late = all(late[name] == readers[name] for name in node.output if name)
        is_by_rows = node.output[0] in blocks or _works_by_rows(node, varying)
        if is_late and node.output[0] in varying and is_by_rows:
            late.update(set(node.input))
            tail.append(node)
    return tail


def score_some(draft: Draft, logits: str) -> None:
    """Makes `ports.LOGITS`. The tokens are picked as early as nothing else needs the others."""
    _undo_pruning(draft, logits)
    nodes, varying = draft.needed([logits]), set(draft.inputs)
    for node in nodes:
        varying.update(node.output if not varying.isdisjoint(reads(node)) else ())
    blocks = _after_late_norms(draft, nodes, varying)
    tail = _tail(nodes, logits, varying, blocks)
    if not blocks <= {node.output[0] for node in tail}:  # a block's own values may have any axes
        tail = _tail(nodes, logits, varying, set())

    rows = draft.add("Reshape", draft.input(ports.SCORED, ("scored", 1)), draft.constant([-1]))
    picked = {name: name for node in tail for name in node.output}

    def pick(name: str) -> str:
        if name in varying and name not in picked:
            picked[name] = draft.add("Gather", name, rows, axis=-2)
        return picked.get(name, name)

    for node in tail:
        (copy := NodeProto()).CopyFrom(node)
        copy.input[:] = [name and pick(name) for name in node.input]
        draft.put(copy)
    draft.add("Cast", pick(logits), to=1, output=ports.LOGITS)
