"""Edits a model so that it takes packed sequences, or else notes why it cannot."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxjit.compiler.frontend.decoders.thresholds import length_tests
from onnxjit.compiler.frontend.loading.nodes import all_nodes, reads
from onnxjit.errors import Error
from onnxjit.generation.layout import POSITIONS
from onnxjit.generation.packing import ports
from onnxjit.generation.packing.draft import DOMAIN, Draft, Refused
from onnxjit.generation.packing.grouped_query import page_grouped_queries
from onnxjit.generation.packing.scoring import score_some
from onnxjit.generation.packing.slots import give_slots
from onnxjit.generation.packing.spelled.rule import page_spelled_attention
from onnxjit.generation.packing.spelled.tail import score_tail

_RULES: tuple[Callable[[Draft, Sequence[NodeProto]], None], ...] = (
    page_spelled_attention,
    page_grouped_queries,
    give_slots,
)
"""Each replaces, among the nodes that the logits need, those of one kind that read a state."""

_MOVES = ("Add", "Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze")

_OVER_ALL_TOKENS = ("DynamicQuantizeLinear", "DynamicQuantizeMatMul")
"""These take one scale for a whole tensor, through which sequences would change each other."""


def pack(model: ModelProto, about: ports.About) -> bool:
    """Returns whether the model is packed. If not, only its metadata has changed."""
    decoder = about.decoder
    try:
        draft = _drafted(model, about)
        nodes = draft.needed([ports.LOGITS])
        _check(draft, nodes)
    except (Refused, Error) as refusal:
        model.metadata_props.add(key=ports.REFUSAL, value=str(refusal))
        return False
    graph, read = model.graph, {name for node in nodes for name in reads(node)}
    (logits,) = (x for x in graph.output if x.name == decoder.logits)
    width = [x.dim_value or None for x in logits.type.tensor_type.shape.dim[-1:]] or [None]
    result = helper.make_tensor_value_info(ports.LOGITS, TensorProto.FLOAT, [1, "scored", *width])
    inputs = [x for name, x in draft.inputs.items() if name in read]
    edited = helper.make_graph(nodes, graph.name, inputs, [result])
    for field in ("node", "input", "output", "value_info"):
        graph.ClearField(field)
        getattr(graph, field).extend(getattr(edited, field))
    model.opset_import.add(domain=DOMAIN, version=1)
    return True


def _drafted(model: ModelProto, about: ports.About) -> Draft:
    graph, decoder, draft = model.graph, about.decoder, Draft(model, about)
    names = (*draft.inputs, *draft.initializers, *draft.producers)
    is_own = any(x.domain == DOMAIN for x in all_nodes(graph.node))
    if is_own or any(name.startswith(ports.PREFIX) for name in names):
        raise Refused("it uses names that are kept for packing")
    if decoder.tokens not in draft.inputs or decoder.logits not in (x.name for x in graph.output):
        raise Refused(f"it lacks {decoder.tokens!r} or {decoder.logits!r}")
    _replace_length_tests(draft)
    for rule in _RULES:
        rule(draft, draft.needed([decoder.logits]))
    if POSITIONS in draft.inputs:
        port, positions = draft.port(POSITIONS), draft.positions()
        rank, (streams, *_) = len(port.shape or (0, 0)), port.shape or (None,)
        if rank == 3:  # time, height and width are equal in text
            shape = [streams if isinstance(streams, int) else 3, 1, 1]
            positions = draft.add("Expand", positions, draft.constant(shape))
        elif rank == 1:
            positions = draft.add("Reshape", positions, draft.constant([-1]))
        draft.compute_input(POSITIONS, positions)
    draft.compute_input(decoder.tokens, draft.input(ports.TOKENS, (1, "tokens")))
    if not score_tail(draft, decoder.logits):
        score_some(draft, decoder.logits)
    return draft


def _replace_length_tests(draft: Draft) -> None:
    """Whether a text has passed some length is decided for a whole step, by its floor."""
    tests = length_tests(draft.model.graph.node, draft.initializers)
    for node, threshold in tests:
        floor = draft.add("Size", draft.input(ports.FLOOR, ("floor",), np.dtype(np.uint8)))
        operands = floor, draft.constant(threshold + node.op_type.startswith("Less"))
        kind = "Less" if node.op_type.startswith("Less") else "Greater"
        draft.add(kind, *operands, output=node.output[0])
    thresholds = json.dumps(sorted({threshold for _, threshold in tests}))
    draft.model.metadata_props.add(key=ports.THRESHOLDS, value=thresholds)


def _check(draft: Draft, nodes: Sequence[NodeProto]) -> None:
    if not any(name.startswith((ports.CACHE, ports.SLOTS)) for name in draft.inputs):
        raise Refused("no node that reads its state is of a kind that can be packed")
    positional = {POSITIONS}
    for node in nodes:
        for name in reads(node):
            if name in draft.inputs and not name.startswith(ports.PREFIX):
                raise Refused(f"{node.op_type} {node.name!r} reads {name!r}")
        if positional.intersection(node.input[:1]) and node.op_type in _MOVES:
            positional.update(node.output)
        mixes = node.op_type.startswith("Reduce") and positional.intersection(node.input[:1])
        if mixes or any(x.op_type in _OVER_ALL_TOKENS for x in all_nodes([node])):
            raise Refused(f"{node.op_type} {node.name!r} looks at all tokens together")
